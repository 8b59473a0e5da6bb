"""PEFT's settings beyond two factors, against the model that `peft` loads from the same files."""

import copy
import json
from functools import cache

import pytest
import safetensors.torch
import torch

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.namespace import Namespace
from tests.support.adapters import (
    assert_adapters_share_steps,
    load_trained,
    save_trained,
    stored_adapter,
)
from tests.support.bench import Bench, assert_reports_match, cpu_runner, job
from tests.support.models import tiny_model
from tests.support.packed import pack_model

PREFIX = "base_model.model."
ECHO = job([5, 6, 7, 300], max_tokens=2, top_k=2)
BOTH = pytest.mark.parametrize("native", [True, False], ids=["traced", "eager"])
ON_BOTH_ENDS = {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}


def runner_for(model, native):
    runner = cpu_runner(model, native=native)
    assert ("native-layers," in runner.reason) == native, runner.reason
    return runner


def tied_model():
    return tiny_model(tie_word_embeddings=True, num_hidden_layers=1)


@pytest.fixture(scope="module")
def tied_runner():
    return cache(lambda native: runner_for(tied_model(), native))


def edit_tensors(folder, edit):
    path = folder / "adapter_model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    edited = {name: edit(name.removeprefix(PREFIX), value) for name, value in tensors.items()}
    safetensors.torch.save_file({k: v for k, v in edited.items() if v is not None}, path)


def assert_gives(runner, folder, expected):
    runner.adapters.load(1, stored_adapter(folder))
    assert_echoes(runner, expected)


def assert_echoes(runner, expected):
    task = (bench := Bench(runner)).add(ECHO, adapter=1)
    bench.finish()
    assert_reports_match(bench.reports(task), ECHO, expected)


@BOTH
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"], "use_dora": True},
        ON_BOTH_ENDS | {"use_dora": True},
        ON_BOTH_ENDS | {"ensure_weight_tying": True},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["embed_tokens"], "save_embedding_layers": True},
        {"modules_to_save": ["lm_head", "embed_tokens"], "save_embedding_layers": True},
        {"save_embedding_layers": True},
    ],
    ids=str,
)
def test_a_tied_head_follows_what_peft_loads(tied_runner, native, settings, tmp_path):
    trained_on = tied_model()  # saved base layers then differ from ours
    trained_on.lm_head.weight.data += 0.1 * trained_on.lm_head.weight.data.roll(1, 0)
    save_trained(trained_on, tmp_path, **settings)
    assert_gives(tied_runner(native), tmp_path, load_trained(tied_model(), tmp_path))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@BOTH
def test_a_file_in_16_bits(tied_runner, native, dtype, tmp_path):
    saved = ["embed_tokens", "lm_head", "norm"]
    save_trained(tied_model(), tmp_path, modules_to_save=saved, use_dora=True)
    edit_tensors(tmp_path, lambda _, values: values.to(dtype))
    assert_gives(tied_runner(native), tmp_path, load_trained(tied_model(), tmp_path))


@BOTH
def test_a_head_with_a_bias(native, tmp_path):
    model = tiny_model("phi", num_hidden_layers=1)
    for name, values in model.named_parameters():
        values.data += torch.randn(values.shape) * name.endswith("bias")
    assert_adapters_share_steps(runner_for(copy.deepcopy(model), native), model, tmp_path)


@BOTH
def test_dora_on_packed_weights(native, tmp_path):
    model, widened = pack_model(tiny_model(num_hidden_layers=1))
    assert_adapters_share_steps(runner_for(model, native), widened, tmp_path)


def test_base_layers_that_equal_the_models_are_not_held_twice(tied_runner, tmp_path):
    save_trained(tied_model(), tmp_path, **ON_BOTH_ENDS)
    tensors = safetensors.torch.load_file(tmp_path / "adapter_model.safetensors")
    assert f"{PREFIX}lm_head.base_layer.weight" in tensors
    (adapters := tied_runner(True).adapters).load(1, stored_adapter(tmp_path))
    packed = adapters._loaded[1].layout
    assert packed.own_head is None
    assert sum(x.numel() for x in packed.layout.tensors) < tied_model().lm_head.weight.numel()


def test_adapters_go_on_new_base_weights(tmp_path):
    def update(model):
        for layer in (model.lm_head, model.model.layers[0].self_attn.q_proj):
            layer.weight.data *= 1.5

    runner = cpu_runner(served := tied_model(), native=False)
    save_trained(updated := tied_model(), tmp_path, use_dora=True, **ON_BOTH_ENDS)
    runner.adapters.load(1, stored_adapter(tmp_path))
    with runner.adapters.changing_base():
        update(served)
    update(updated)
    assert_echoes(runner, load_trained(updated, tmp_path))


def test_cached_states_meet_the_head_of_an_adapter_that_was_loaded_again(tied_runner, tmp_path):
    expected = save_trained(tied_model(), tmp_path, modules_to_save=["lm_head"])
    bench = Bench(runner := tied_runner(True))
    for number, top_k in [(1, 1), (2, 30)]:  # the cache does not keep so many
        runner.adapters.load(number, stored_adapter(tmp_path))
        echo = job([5, 6, 7, 300], top_k=top_k)
        task = bench.add(echo, namespace=Namespace(adapter="digest", adapter_number=number))
        bench.finish()
        runner.adapters.drop(number)
        assert_reports_match(bench.reports(task), echo, expected)
    assert (bench.stats.computed_tokens, bench.stats.head_rows) == (4, 6)


def test_the_first_pattern_that_matches_counts(tied_runner, tmp_path):
    ranks, digests = {"mlp.up_proj": 2, ".*_proj": 7, "proj": 1}, set()
    save_trained(tied_model(), tmp_path, rank_pattern=ranks)
    config = json.loads((path := tmp_path / "adapter_config.json").read_text())
    for alphas in ({"q_proj": 20, "self_attn.*": 1}, {"self_attn.*": 1, "q_proj": 20}):
        path.write_text(json.dumps(config | {"alpha_pattern": alphas}))
        assert_gives(tied_runner(True), tmp_path, load_trained(tied_model(), tmp_path))
        digests.add(stored_adapter(tmp_path).digest)
    assert len(digests) == 2


@pytest.mark.parametrize(
    ("settings", "left_out", "words"),
    [
        ({"modules_to_save": ["mlp"]}, "nothing", r"mlp.\w+.weight is no factor"),
        ({"modules_to_save": ["norm"]}, "model.norm", "lacks model.norm.weight"),
        ({"use_dora": True}, "up_proj.lora_magnitude", "up_proj has no lora_magnitude_vector"),
        (ON_BOTH_ENDS, "lora_embedding_B", "embed_tokens has only lora_embedding_A"),
        (ON_BOTH_ENDS | {"ensure_weight_tying": True}, "lm_head", "nothing for lm_head"),
    ],
)
def test_what_cannot_be_served_is_named(tied_runner, settings, left_out, words, tmp_path):
    save_trained(tied_model(), tmp_path, **settings)
    edit_tensors(tmp_path, lambda name, values: None if left_out in name else values)
    with pytest.raises(RequestError, match=words):
        tied_runner(True).adapters.load(1, stored_adapter(tmp_path))
