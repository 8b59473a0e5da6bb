"""New weights reach every place where a runner holds the old ones."""

import gc
import weakref

import pytest
import torch
from safetensors.torch import load_file

from logprobe_workers.engine.kernels.cuda import pieces
from logprobe_workers.engine.pools import Pools
from logprobe_workers.engine.runners.derivations import Derivations
from logprobe_workers.engine.runners.live_weights import LiveWeights
from logprobe_workers.engine.runners.packed import PackedRunner
from logprobe_workers.engine.runners.stored_weights import compute_in_float32
from logprobe_workers.engine.startup.hardware import cpu
from logprobe_workers.engine.startup.parts import with_parts
from logprobe_workers.engine.startup.selection import build_runner
from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.weights import Folder
from tests.support.bench import Bench, assert_reports_match, job
from tests.support.families import PACKED, RECURRENT, WINDOW, family_model
from tests.support.models import tiny_model
from tests.support.same_bits import awkward_model
from tests.support.trainer import PROMPT, trained
from tests.support.updating import update, updater_of

ECHO = job(PROMPT, max_tokens=2, top_k=2)


def traced_runner(model, hardware, held=torch.float32):
    """Without start-up's comparisons, which would take most of the time."""
    compute_in_float32(model, held)
    runner = PackedRunner(model, WINDOW, hardware.backend, LiveWeights(model))
    runner.allocate(Pools(8, 8, WINDOW))
    runner.use(with_parts(hardware.backend, hardware.parts))
    return runner


def assert_computes(runner, model, echo=ECHO):
    assert_reports_match(Bench(runner).run(echo), echo, model)


@pytest.mark.parametrize("name", PACKED | RECURRENT)
def test_a_traced_model_takes_its_parameters_and_its_checkpoint(name, tmp_path):
    model = family_model(name)
    runner = traced_runner(family_model(name), cpu())
    updater = updater_of(runner, model.config)
    update(updater, (first := trained(model, 1)).state_dict())
    assert_computes(runner, first)
    (second := trained(model, 2)).save_pretrained(tmp_path)
    update(updater, Folder(str(tmp_path), None, "path"))
    assert_computes(runner, second)


@pytest.mark.parametrize("held", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("name", "kind"),
    [("gpt_oss", "packed"), ("deepseek_v3", "packed"), ("mamba", "packed"), ("bloom", "plain")],
)
def test_layers_that_pytorch_runs_take_an_update(name, kind, held):
    runner = build_runner(family_model(name).bfloat16(), WINDOW, cpu(native=False), held)
    assert runner.kind == kind
    later = trained(family_model(name), 1)
    later.load_state_dict({key: tensor.to(held) for key, tensor in later.state_dict().items()})
    later_buffers = dict(later.named_buffers())
    for key, buffer in family_model(name).bfloat16().named_buffers():
        if key not in later.state_dict():  # no update has these
            later_buffers[key].copy_(buffer)
    update(updater_of(runner, later.config), later.state_dict())
    assert_computes(runner, later)


@pytest.mark.parametrize("held", [torch.float32, torch.bfloat16], ids=str)
def test_one_of_joined_projections_changes_alone_and_gives_a_fresh_start_s_bits(held):
    def rounded(model):
        model.load_state_dict({key: tensor.to(held) for key, tensor in model.state_dict().items()})
        return model

    runner = traced_runner(awkward_model("qwen2"), cpu(), held)
    updater, later = updater_of(runner, awkward_model("qwen2").config), awkward_model("qwen2")
    for seed, part in enumerate(["k_proj", "up_proj", "1.input_layernorm"]):
        later = rounded(trained(later, seed, part))
        update(updater, {key: x for key, x in later.state_dict().items() if part in key})
    assert_computes(runner, later)
    [updated], [fresh] = (Bench(x).run(ECHO) for x in (runner, traced_runner(later, cpu(), held)))
    assert updated.scored["top_logprobs"].tolist() == fresh.scored["top_logprobs"].tolist()


def test_cuda_s_kernels_and_graphs_see_an_update():
    pytest.importorskip("triton")
    from tests.support.triton_interpreter import HARDWARE, ON_GPU, interpreting

    model = tiny_model("gemma2", num_hidden_layers=1, head_dim=16, num_key_value_heads=2)
    later, hardware = trained(model, 1), HARDWARE if ON_GPU else HARDWARE.without("graphs")
    with pytest.MonkeyPatch.context() if ON_GPU else interpreting():
        runner = traced_runner(model.to(hardware.backend.device), hardware)
        bench, echo = Bench(runner), job([5, 6, 7], max_tokens=1, top_k=1)
        matrices = runner.weights._executor.matrices
        addresses = [part.data_ptr() for held in matrices.values() for part in held]
        update(updater_of(runner, later.config), later.state_dict())
        assert addresses == [part.data_ptr() for held in matrices.values() for part in held]
        assert_reports_match(bench.run(echo), echo, later)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_cuda_s_pieces_are_written_as_they_are_packed(dtype):
    weights = torch.randn(2, 50, 70, generator=torch.Generator().manual_seed(0)).to(dtype)
    held = pieces.pack(weights)
    weights[:, 7:30] *= -3
    pieces.write(held, 7, weights[:, 7:30])
    assert all(map(torch.equal, held, pieces.pack(weights)))


def test_a_traced_model_keeps_no_second_copy_of_its_matrices():
    model = family_model("gemma2")
    compute_in_float32(model, torch.float32)
    matrices = [weakref.ref(x.untyped_storage()) for x in model.parameters() if x.ndim > 1]
    runner = build_runner(model, WINDOW, cpu(), torch.float32)
    gc.collect()
    assert runner.weights.obstacle is None
    assert [matrix() for matrix in matrices] == [None] * len(matrices)


def test_derivations_are_repeated_from_the_same_start():
    weight, total = torch.tensor([1.0, 2.0]), torch.ones(2)
    with Derivations([weight]) as derivations:
        total.add_(weight.exp().flip(0))
        doubled = (total * 2)[1:]
    weight.zero_()
    derivations.repeat()
    assert (total.tolist(), doubled.tolist()) == ([2, 2], [4])
    assert not derivations.left_pytorch
    with derivations:
        float(doubled)
    assert derivations.left_pytorch


def test_a_model_that_changes_its_own_weights_refuses():
    model = tiny_model("rwkv", rescale_every=1, context_length=WINDOW)
    runner = build_runner(model, WINDOW, cpu(), torch.float32)
    with pytest.raises(RequestError, match="its code changes its own weights"):
        update(updater_of(runner, model.config), model.state_dict())


def test_experts_come_whole_or_not_at_all(tmp_path):
    model = family_model("qwen3_moe")
    updater = updater_of(traced_runner(family_model("qwen3_moe"), cpu()), model.config)
    model.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    name = "model.layers.1.mlp.experts.{}.up_proj.weight".format
    for absent in (0, 3):
        without = {key: tensor for key, tensor in saved.items() if key != name(absent)}
        for given in (without, without | {name(7): saved[name(absent)]}):
            with pytest.raises(RequestError, match=f"{name(absent)}' is missing"):
                update(updater, given)
