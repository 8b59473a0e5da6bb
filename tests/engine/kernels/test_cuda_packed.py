"""The Triton kernels for packed weights, on a GPU or else under Triton's interpreter."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from logprobe_workers.checkpoints.packing.tensor import PackedTensor, plain
from logprobe_workers.checkpoints.packing.weights import Factor, PackedWeights
from logprobe_workers.engine.kernels.program import Matrix
from logprobe_workers.engine.runners import graphs
from logprobe_workers.engine.runners.runner import UnsupportedModelError
from logprobe_workers.engine.startup.parts import with_parts
from logprobe_workers.engine.startup.product_checks import check_linear
from logprobe_workers.engine.startup.selection import build_runner
from tests.support.adapters import assert_adapters_share_steps
from tests.support.bench import Bench, assert_reports_match, job
from tests.support.fake_gpu import only
from tests.support.families import PACKED, WINDOW
from tests.support.models import tiny_model
from tests.support.packed import LAYOUTS, pack_model, random_tensor, random_weights
from tests.support.same_bits import Trial, awkward_model, load_adapters

pytest.importorskip("triton")

from logprobe_workers.engine.kernels.cuda import codes, linear
from tests.engine.kernels.test_cuda_programs import DEVICE, TUNED, normal, run, traced
from tests.support.triton_interpreter import HARDWARE, interpreter_without_gpu  # noqa: F401

TOLERANCE = {torch.float32: 1.5e-6, torch.float16: 1e-3}


def packed(name, *shape, orders=0):
    return random_tensor(name, *shape, orders=orders).to(DEVICE)


def product_error(weights, rows, precision=torch.float32):
    """The largest, as a share of the length of an output's terms."""
    actual = run(lambda tracer, x: tracer.linear(x, weights[None], None), rows, precision=precision)
    rows, weights = rows[:, 0].double(), plain(weights).double()
    return ((actual - rows @ weights.T) / (rows.square() @ weights.T.square()).sqrt()).abs().max()


@pytest.mark.parametrize(
    ("name", "orders"), [*((name, 0) for name in LAYOUTS), ("GPTQ", 1), ("AWQ", 1)]
)
def test_products_and_lookups_are_those_of_the_dequantised_weights(name, orders):
    weights = packed(name, 19, 290, orders=orders)
    assert product_error(weights, normal(3, 1, 290)) <= TOLERANCE[torch.float32]
    indices = torch.tensor([[7.0], [40.0]], device=DEVICE)
    assert run(lambda tracer, x: tracer.lookup(weights, x), indices).equal(plain(weights)[[7, 18]])


@pytest.mark.parametrize("precision", TOLERANCE, ids=str)
def test_scales_and_offsets_far_beyond_float16(precision):
    weights = random_weights("Q5_1", 20, 200)
    sizes = 2.0 ** torch.arange(-70, 70, 7)[:, None] * 2.0 ** torch.arange(-15, 20, 5)
    scales, offsets = ((Factor(x.values.float() * sizes, x.span),) for x in weights.factors)
    weights = PackedTensor(replace(weights, scales=scales, offsets=offsets)).to(DEVICE)
    rows = normal(3, 1, 200) * torch.tensor([1, 1e-9, 1e9], device=DEVICE)[:, None, None]
    assert product_error(weights, rows, precision) <= TOLERANCE[precision]


def test_offsets_do_not_cancel_large_sums_where_all_inputs_are_positive():
    weights, rows = packed("Q4_K", 20, 2048), normal(2, 1, 2048).abs()
    assert product_error(weights, rows) <= 3e-6


@pytest.mark.parametrize("shift", [0, 0.3, 3000])
def test_only_zero_points_that_leave_codes_exact_are_taken_from_them(shift):
    weights = random_weights("GPTQ", 5, 128)
    scale, zeros = weights.offsets
    zeros = Factor(zeros.values.float() + shift, zeros.span)
    weights = replace(weights, offsets=(scale, zeros))
    assert bool(codes.zero_points_of(weights)) == (shift == 0)
    assert product_error(PackedTensor(weights).to(DEVICE), normal(2, 1, 128)) <= 3e-6


def test_each_expert_has_its_own_order_and_offsets():
    weights, bias, rows = packed("AWQ", 3, 21, 130, orders=3), normal(3, 21), normal(4, 1, 130)
    choices = torch.tensor([[0, 2], [2, 1], [3, 0], [1, 2]], device=DEVICE)

    def experts(tracer, x, groups):
        return tracer.linear(x.expand(2, 130), weights, bias, groups)

    together, known = run(experts, rows, choices.float()), choices.clamp(max=2)
    expected = (plain(weights)[known] @ rows[..., None])[..., 0] + bias[known]
    torch.testing.assert_close(together.view(4, 2, 21), expected * (choices < 3)[..., None])
    assert run(experts, rows[1:2], choices[1:2].float()).equal(together[1:2])


@pytest.mark.parametrize("name", LAYOUTS)
def test_weights_stay_packed(name):
    weights = random_weights(name, 3, 3072)
    held = codes.lay_out(Matrix(PackedTensor(weights)[None]))
    assert held.vectors.nbytes + held.factors.nbytes <= 1.02 * weights.nbytes
    assert held.arrangement.has_zero_points == (name == "GPTQ")


def model_of(*matrices):
    bias, shape = normal(*matrices[0].shape[:2]), (1, matrices[0].shape[2])
    programs = [traced(lambda t, x, own=own: t.linear(x, own, bias), shape) for own in matrices]
    return SimpleNamespace(trace=lambda: programs)


@pytest.mark.parametrize("precision", TOLERANCE, ids=str)
def test_every_tile_and_split_gives_the_same_bits_and_no_matrix_is_widened(monkeypatch, precision):
    plans, plan, widened, dequantize = [], linear._plan, [], PackedWeights.dequantize
    monkeypatch.setattr(linear, "_LEAST_PART", 64)
    monkeypatch.setattr(linear, "_FULL", 3)
    monkeypatch.setattr(linear, "variant_sizes", lambda *_, **__: [1, 17, 65, 129])
    monkeypatch.setattr(linear, "_plan", lambda *given: plans.append(plan(*given)) or plans[-1])
    monkeypatch.setattr(
        PackedWeights, "dequantize", lambda x: widened.append(len(x)) or dequantize(x)
    )
    backend = with_parts(HARDWARE.in_precision(precision).backend, HARDWARE.parts)
    check_linear(backend, model_of(packed("Q4_K", 1, 130, 190)))
    variants = [(each.tile.rows, each.is_split) for each in plans[:4]]
    assert variants[:2] == [(16, True), (64, True)]
    assert variants[3] == (128 if linear._is_hopper() else 64, False)
    assert max(widened) == 65


def test_start_up_checks_each_layout(monkeypatch):
    def wrong_for_six_bits(matrix):
        held = lay_out(matrix)
        held.vectors.add_(held.arrangement.zero == 32)
        return held

    lay_out = codes.lay_out
    monkeypatch.setattr(
        "logprobe_workers.engine.startup.product_checks.lay_out", wrong_for_six_bits
    )
    with pytest.raises(UnsupportedModelError, match="differ from float64's"):
        check_linear(TUNED, model_of(packed("Q6_K", 1, 8, 64), packed("Q4_0", 1, 8, 64)))


@pytest.mark.filterwarnings("ignore:All-NaN")  # the padding
def test_a_packed_model_in_graphs_and_with_an_adapter(monkeypatch, tmp_path):
    monkeypatch.setattr(graphs, "BUCKETS", (4,))
    kind, settings = PACKED["llama"]
    settings = settings | {"num_key_value_heads": 1, "num_hidden_layers": 1, "vocab_size": 100}
    settings |= {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model, widened = pack_model(tiny_model(kind, **settings, tie_word_embeddings=True), ["Q4_K"])
    parts = only(HARDWARE, "attention", "joined-projections", "compiled-layers", "graphs").parts
    hardware = replace(HARDWARE, parts=tuple(replace(part, check=None) for part in parts))
    runner = build_runner(moved(model), WINDOW, hardware)
    assert runner.reason.endswith("compiled-layers, graphs)")
    short = job([5, 6], max_tokens=2, top_k=1)
    assert_reports_match(Bench(runner).run(short), short, widened)
    monkeypatch.setattr(runner, "allocate", lambda _: None)  # keeps the pools and their graphs
    assert_adapters_share_steps(runner, widened, tmp_path, short)


def moved(model):
    """`Module.to` would change only the wrapper of a packed tensor, and not what it holds."""
    new = {id(x): torch.nn.Parameter(x.to(DEVICE), requires_grad=False) for x in model.parameters()}
    for module in model.modules():
        module._parameters.update(
            {k: new[id(x)] for k, x in module._parameters.items() if x is not None}
        )
    return model.to(DEVICE)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", TOLERANCE, ids=str)
@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_at_a_real_size(name, precision):
    backend = with_parts(HARDWARE.in_precision(precision).backend, HARDWARE.parts)
    check_linear(backend, model_of(*(packed(name, 1, 4096, 14336, orders=n) for n in (0, 1))))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "gpt_oss", "qwen3_moe", "deepseek_v3"])
def test_a_packed_family_has_the_same_bits_in_every_step(name, tmp_path):
    model, widened = pack_model(awkward_model(name))
    runner = build_runner(moved(model), WINDOW, HARDWARE)
    assert "failed" not in runner.reason
    Trial(runner, 2, adapters=load_adapters(runner, widened, tmp_path)).run()
    echo = job(range(300, 340), top_k=2)
    assert_reports_match(Bench(runner).run(echo), echo, widened)


@pytest.mark.gpu
def test_pytorchs_layers_have_graphs_on_packed_weights():
    model, widened = pack_model(awkward_model("llama"), ["MXFP4", "Q4_K"])
    runner = build_runner(moved(model), WINDOW, HARDWARE.without("compiled-layers"))
    assert "failed" not in runner.reason
    echo = job(range(300, 340), top_k=2)
    assert_reports_match(Bench(runner).run(echo), echo, widened)
