"""Quantised checkpoints give the numbers of their dequantised weights, or are refused."""

import json
from dataclasses import replace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from logprobe_workers.checkpoints.checkpoint import open_checkpoint
from logprobe_workers.checkpoints.packing.tensor import PackedTensor, plain
from logprobe_workers.checkpoints.reading import StackedExperts
from logprobe_workers.engine.startup import selection
from logprobe_workers.engine.startup.hardware import cpu, find_hardware
from logprobe_workers.engine.startup.resources import HOST_MEMORY
from logprobe_workers.engine.startup.selection import build_runner
from logprobe_workers.engine.startup.weights import load_model, widening
from logprobe_workers.messages.errors import StartupError
from logprobe_workers.messages.options import ModelOptions
from tests.engine.startup.test_selection import assert_serves, refusal
from tests.support.adapters import assert_adapters_share_steps
from tests.support.bench import Bench, assert_reports_match, job
from tests.support.families import DELTA, HEADS
from tests.support.local import local_server
from tests.support.quantized import (
    AWQ,
    CHECKPOINTS,
    GPTQ,
    INT4,
    MIXED,
    W4A16,
    Recipe,
    compressed,
    dequantized_model,
    fp8,
    in_fp8,
    in_gptq,
    quantize_folder,
    save_quantized,
)


def loaded(folder, dtype="float32", free=1 << 30):
    options = ModelOptions(model=str(folder), dtype=dtype)
    hardware = replace(find_hardware(options), memory=replace(HOST_MEMORY, free=lambda _: free))
    return load_model(open_checkpoint(options, weights=True), options, hardware)


def assert_same_weights(model, expected, rtol=0):
    """To the last bit, whichever types hold them."""
    states = ({name: plain(x) for name, x in own.state_dict().items()} for own in (model, expected))
    torch.testing.assert_close(*states, rtol=rtol, atol=0, check_dtype=False)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_each_format_gives_the_weights_that_it_stands_for(tmp_path, name):
    save_quantized(tmp_path, recipe := CHECKPOINTS[name])
    model, expected = loaded(tmp_path), dequantized_model(tmp_path)
    # The reciprocal of NVFP4's global scale is rounded to float32.
    assert_same_weights(model, expected, rtol=2**-22 * ("NVFP4" in name))
    is_packed = any(isinstance(weight, PackedTensor) for weight in model.parameters())
    note = f"100% of its quantised weights are widened ({recipe.widened_for})"
    assert (is_packed, widening(model)) == ((False, note) if recipe.widened_for else (True, None))


def test_half_precision_rounds_only_what_is_not_packed(tmp_path):
    save_quantized(tmp_path, CHECKPOINTS["AWQ"])
    half, expected = loaded(tmp_path, "bfloat16"), dequantized_model(tmp_path)
    assert half.lm_head.weight.equal(expected.lm_head.weight.bfloat16())
    assert_same_weights(half.model.layers, expected.model.layers)


@pytest.mark.parametrize("without", [(), ("native-layers",)])
def test_adapters_go_on_packed_weights(tmp_path, without):
    save_quantized(tmp_path, CHECKPOINTS["GPTQ with act-order"])
    runner = build_runner(loaded(tmp_path), 64, cpu().without(*without))
    assert_adapters_share_steps(runner, dequantized_model(tmp_path), tmp_path / "adapters")


def test_the_plain_runner_takes_packed_weights(tmp_path):
    save_quantized(tmp_path, CHECKPOINTS["AWQ experts"])
    with mock.patch.object(selection, "packing_obstacle", return_value="it is told so"):
        runner = build_runner(loaded(tmp_path), 64, cpu())
    assert runner.kind == "plain"
    echo = job(list(range(300, 313)), max_tokens=2, top_k=2)
    assert_reports_match(Bench(runner).run(echo), echo, dequantized_model(tmp_path))


def test_gptq_as_autogptq_saves_it(tmp_path):
    recipe = CHECKPOINTS["GPTQ with act-order"]
    save_quantized(tmp_path, replace(recipe, settings=None))
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 16}')
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-16g.safetensors")
    assert_same_weights(loaded(tmp_path), dequantized_model(tmp_path))


def rewrite(folder, ending, change):
    """Changes the stored tensors whose names have that ending."""
    stored = load_file(folder / "model.safetensors").items()
    changed = {name: (change(x) if name.endswith(ending) else x).clone() for name, x in stored}
    save_file(changed, folder / "model.safetensors")


_ASYMMETRIC = {"sym": False, "meta": {"quantizer": ["optimum:1.24.0", "gptqmodel:2.2.0"]}}
_THREE_BITS = [0x24924924, 0x92492492, 0x49249249]


@pytest.mark.parametrize(
    ("bits", "zero", "taken", "settings"),
    [
        (4, None, [0x11111111], _ASYMMETRIC),
        (3, None, _THREE_BITS, _ASYMMETRIC),
        (3, None, None, {"sym": False, "meta": {"quantizer": ["gptqmodel:7.0.0"]}}),
        (3, 4, _THREE_BITS, {"sym": True}),
        (4, 8, [0], {"sym": True}),  # the second version under the first one's name
    ],
)
def test_gptq_s_zero_points_as_gptqmodel_saves_them(tmp_path, bits, zero, taken, settings):
    packer = in_gptq(bits, 16, stored_less=int(taken is None), zero=zero)
    recipe = replace(CHECKPOINTS["GPTQ with act-order"], packer=packer, settings=GPTQ | settings)
    save_quantized(tmp_path, recipe)
    if taken is not None:
        rewrite(tmp_path, "qzeros", lambda x: (x - torch.tensor(taken * 96)[: x.shape[1]]).int())
    assert_same_weights(loaded(tmp_path), dequantized_model(tmp_path))


def test_a_g_idx_of_zeros_stands_for_none(tmp_path):
    save_quantized(tmp_path, Recipe(in_gptq(4, 16), GPTQ | {"desc_act": False}))
    rewrite(tmp_path, "g_idx", torch.zeros_like)
    assert_same_weights(loaded(tmp_path), dequantized_model(tmp_path))


@pytest.mark.parametrize(
    ("name", "words"),
    [("GPTQ with act-order", "lacks model.layers.0"), ("W4A16 with act-order", "does not deal")],
)
def test_an_order_that_is_lost_is_refused(tmp_path, name, words):
    save_quantized(tmp_path, CHECKPOINTS[name])
    rewrite(tmp_path, "g_idx", torch.zeros_like)
    assert words in refusal(tmp_path)


def test_a_weight_that_is_also_stored_plain_is_refused(tmp_path):
    save_quantized(tmp_path, CHECKPOINTS["AWQ"])
    stored = {key: own.clone() for key, own in load_file(tmp_path / "model.safetensors").items()}
    stored["model.layers.0.mlp.up_proj.weight"] = torch.zeros(128, 32)
    save_file(stored, tmp_path / "model.safetensors")
    assert "up_proj.weight both quantised and plain" in refusal(tmp_path)


@pytest.mark.parametrize("place", [".", "dequantized"])
def test_a_config_with_other_sizes_is_refused(tmp_path, place):
    save_quantized(tmp_path, CHECKPOINTS["AWQ"])
    config = tmp_path / place / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"intermediate_size": 64}))
    words = "down_proj.weight with the shape [32, 128], but its config implies [32, 64]."
    assert words in refusal(config.parent)


def test_fp8_s_code_for_nan_is_refused(tmp_path):
    save_quantized(tmp_path, CHECKPOINTS["FP8 by tensor"])
    stored = {key: own.clone() for key, own in load_file(tmp_path / "model.safetensors").items()}
    stored["model.layers.1.mlp.up_proj.weight"].view(torch.uint8)[3, 5] = 255
    save_file(stored, tmp_path / "model.safetensors")
    assert "one of its FP8 weights is NaN" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("name", "method"),
    [("e5m2", "fp8"), ("W4A16 experts", "compressed-tensors"), ("MXFP4", "mxfp4")],
)
def test_a_quantised_model_is_served_in_float32(tmp_path, name, method):
    save_quantized(tmp_path, CHECKPOINTS[name])
    with local_server(str(tmp_path)) as api:
        described = assert_serves(api, dequantized_model(tmp_path), "packed")
    assert (described["quantization"], described["dtype"]) == (method, "float32")
    assert described["runner_reason"].endswith("widened (float8_e5m2)") == (name == "e5m2")


def test_a_rank_reads_its_own_part_of_a_stack_of_experts():
    stack = torch.arange(3 * 4 * 6).reshape(3, 4, 6)
    lazy = StackedExperts([list(expert.T.chunk(2)) for expert in stack])
    part = slice(1, 3), slice(0, 2), slice(2, 5)
    assert lazy.get_shape() == [3, 4, 6]
    assert torch.equal(lazy[part], stack[part])


def test_a_weight_and_its_scale_may_lie_in_two_files(tmp_path):
    save_quantized(tmp_path, CHECKPOINTS["FP8 experts"])
    stored = load_file(tmp_path / "model.safetensors")
    places = {name: f"{'scale' in name}.safetensors" for name in stored}
    for file in set(places.values()):
        save_file({name: stored[name] for name in stored if places[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_same_weights(loaded(tmp_path), dequantized_model(tmp_path))


def test_weights_that_fit_only_in_half_precision_are_told_so(tmp_path):
    save_quantized(tmp_path, CHECKPOINTS["e5m2"])
    free = 2.1 * loaded(tmp_path).num_parameters()
    with pytest.raises(StartupError, match=r"With --dtype bfloat16, .* fit"):
        loaded(tmp_path, free=free)
    assert loaded(tmp_path, "bfloat16", free).lm_head.weight.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("kind", "text", "vision", "auto_class"),
    [
        (
            "mistral3",
            HEADS | {"model_type": "mistral"},
            {"num_hidden_layers": 1, "num_attention_heads": 2},
            AutoModelForImageTextToText,
        ),
        ("qwen3_5", DELTA, {"depth": 1, "num_heads": 2}, AutoModelForCausalLM),  # the text's class
    ],
)
def test_a_quantised_model_that_sees_pictures(tmp_path, kind, text, vision, auto_class):
    text = text | {"vocab_size": 512, "hidden_size": 32, "intermediate_size": 64}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 4}
    vision = vision | {"hidden_size": 16, "intermediate_size": 16}
    config = AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    quantize_folder(tmp_path, in_fp8("weight_scale_inv", (16, 16)), fp8([16, 16]))
    assert_same_weights(loaded(tmp_path), dequantized_model(tmp_path, auto_class))


@pytest.mark.parametrize(
    ("name", "part", "words"),
    [
        ("FP8 in blocks of 128", "weight_scale_inv", "lacks the scale of {}.weight."),
        ("W4A16", "weight_scale", "lacks the scale of {}.weight_packed."),
        ("NVFP4", "weight_global_scale", "lacks {}.weight_global_scale."),
        ("asymmetric experts", "weight_zero_point", "lacks {}.weight_zero_point."),
        ("W4A16 with act-order", "weight_g_idx", "lacks {}.weight_g_idx."),
        ("GPTQ with act-order", "g_idx", "lacks {}.g_idx."),
        ("AWQ", "qzeros", "lacks {}.qzeros."),
    ],
)
def test_a_weight_without_one_of_its_parts_is_refused(tmp_path, name, part, words):
    module = "model.layers.1.self_attn.o_proj"
    save_quantized(tmp_path, CHECKPOINTS[name])
    stored = {key: own.clone() for key, own in load_file(tmp_path / "model.safetensors").items()}
    del stored[f"{module}.{part}"]
    save_file(stored, tmp_path / "model.safetensors")
    assert words.format(module) in refusal(tmp_path)


_ROTATION = {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "input"}]}


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("W4A16", W4A16 | {"transform_config": {"config_groups": {"0": _ROTATION}}}, "rotates"),
        ("W4A16", MIXED, "weight_packed does not hold the 8 bits of its scheme"),
        ("W4A16", compressed("pack-quantized", INT4 | {"type": "?"}), "rejects its config_groups"),
        ("W8A8", CHECKPOINTS["saved uncompressed"].settings, "do not name the format of"),
        ("experts in FP8 blocks", fp8([8, 8]), "[3, 2], which does not fit a weight of [32, 16]"),
        ("asymmetric experts", W4A16, "weight_zero_point is not 0"),
        ("AWQ", GPTQ | {"desc_act": False}, "do not fit each other: qweight is int32 ["),
        ("GPTQ with act-order", AWQ, "do not fit each other"),
    ],
)
def test_tensors_that_are_not_what_the_config_says_are_refused(tmp_path, name, settings, words):
    save_quantized(tmp_path, replace(CHECKPOINTS[name], settings=settings))
    assert words in refusal(tmp_path)


@pytest.mark.parametrize(
    ("settings", "file", "words"),
    [
        (None, "hf_quant_config.json", "is quantised with modelopt;"),
        ({"quant_method": "modelopt"}, None, "is quantised with modelopt;"),
        (AWQ | {"version": "GEMV"}, None, "with awq in the version gemv;"),
        (GPTQ | {"checkpoint_format": "marlin"}, None, "with gptq in the version marlin;"),
        ({"load_in_4bit": True}, None, "is quantised with bitsandbytes;"),
        ({"bits": 4, "group_size": 64}, None, "is quantised with MLX;"),
        (None, None, "weight_scale, which the model would not use; it may be quantised"),
    ],
)
def test_scales_that_would_go_unused_are_refused(tmp_path, settings, file, words):
    save_quantized(tmp_path, Recipe(in_fp8("weight_scale", (1, None)), settings))
    if file:
        (tmp_path / file).write_text("{}")
    assert words in refusal(tmp_path)
