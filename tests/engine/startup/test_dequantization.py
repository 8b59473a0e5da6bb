"""Quantised checkpoints give the numbers of their dequantised weights, or are refused."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from logprobe_workers.checkpoints.checkpoint import open_checkpoint
from logprobe_workers.checkpoints.dequantization import StackedExperts
from logprobe_workers.checkpoints.packing.tensor import plain
from logprobe_workers.engine.startup.hardware import find_hardware
from logprobe_workers.engine.startup.resources import HOST_MEMORY
from logprobe_workers.engine.startup.weights import load_model
from logprobe_workers.messages.errors import StartupError
from logprobe_workers.messages.options import ModelOptions
from tests.engine.startup.test_selection import assert_serves, refusal
from tests.support.families import DELTA, HEADS
from tests.support.local import local_server
from tests.support.quantized import (
    CHECKPOINTS,
    INT4,
    MIXED,
    W4A16,
    Recipe,
    compressed,
    dequantized_model,
    fp8,
    in_fp8,
    quantize_folder,
    save_quantized,
)


def loaded(folder, dtype="float32", free=1 << 30):
    options = ModelOptions(model=str(folder), dtype=dtype)
    hardware = replace(find_hardware(options), memory=replace(HOST_MEMORY, free=lambda _: free))
    return load_model(open_checkpoint(options, weights=True), options, hardware)


def assert_same_weights(model, expected):
    """To the last bit, whichever types hold them."""
    states = ({name: plain(x) for name, x in own.state_dict().items()} for own in (model, expected))
    torch.testing.assert_close(*states, rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_each_format_widens_to_the_weights_that_it_stands_for(tmp_path, name):
    save_quantized(tmp_path, CHECKPOINTS[name])
    expected = dequantized_model(tmp_path)
    assert_same_weights(loaded(tmp_path), expected)
    half = loaded(tmp_path, "bfloat16")
    assert_same_weights(half.bfloat16(), expected.bfloat16())


@pytest.mark.parametrize(
    ("name", "method"),
    [("FP8 by tensor", "fp8"), ("W4A16 experts", "compressed-tensors"), ("MXFP4", "mxfp4")],
)
def test_a_quantised_model_is_served_in_float32(tmp_path, name, method):
    save_quantized(tmp_path, CHECKPOINTS[name])
    with local_server(str(tmp_path)) as api:
        described = assert_serves(api, dequantized_model(tmp_path), "packed")
    assert (described["quantization"], described["dtype"]) == (method, "float32")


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
    save_quantized(tmp_path, CHECKPOINTS["FP8 by tensor"])
    free = 2.1 * loaded(tmp_path).num_parameters()
    with pytest.raises(StartupError, match=r"With --dtype bfloat16, .* fit"):
        loaded(tmp_path, free=free)
    assert loaded(tmp_path, "bfloat16", free).lm_head.weight.dtype == torch.bfloat16


def test_mxfp4s_experts_take_16_bits(tmp_path):
    save_quantized(tmp_path, CHECKPOINTS["MXFP4"])
    assert loaded(tmp_path).model.layers[0].mlp.experts.down_proj.dtype == torch.bfloat16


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
        ({"quant_method": "gptq", "bits": 4}, None, "is quantised with gptq;"),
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
