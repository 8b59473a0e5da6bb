"""Checkpoints that are quantised, hold more than a model uses, or also see pictures."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.engine.startup.test_selection import assert_serves, refusal
from tests.support.families import HEADS, PACKED
from tests.support.local import local_server
from tests.support.models import save_tiny_model, sentencepiece_tokenizer, tiny_model

FP8 = torch.float8_e4m3fn
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def rewrite(folder, tensors_for, quantization=None, kind="llama", **sizes):
    """Saves a tiny model with each weight stored as `tensors_for` says, which may also change it in
    place to what the stored form stands for. Returns that model."""
    model = tiny_model(kind, **sizes)
    save_tiny_model(folder, kind, **sizes)
    stored = {}
    for name, weight in model.state_dict().items():
        stored |= tensors_for(name, weight) or {name: weight}
    save_file(
        {name: own.contiguous() for name, own in stored.items()}, folder / "model.safetensors"
    )
    if quantization is not None:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(
            json.dumps(config | {"quantization_config": quantization})
        )
    return model


def in_fp8(scale_name, block):
    def tensors_for(name, weight):
        if not name.endswith("proj.weight"):
            return None
        sides = block or (1, weight.shape[1])
        counts = [-(-size // side) for size, side in zip(weight.shape, sides, strict=True)]
        scales = 0.004 + 0.01 * torch.rand(counts)
        spread = torch.kron(scales, torch.ones(sides))[: len(weight), : weight.shape[1]]
        rounded = (weight / spread).to(FP8)
        weight.copy_(rounded.float() * spread)
        return {name: rounded, f"{name}_{scale_name}": scales}

    return tensors_for


def assert_quantized(folder, model, method):
    with local_server(str(folder)) as api:
        assert assert_serves(api, model, "packed")["quantization"] == method


def test_fp8_in_blocks(tmp_path):
    settings = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    assert_quantized(tmp_path, rewrite(tmp_path, in_fp8("scale_inv", (16, 16)), settings), "fp8")


def test_fp8_whose_last_block_is_short_is_refused(tmp_path):
    settings = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    rewrite(tmp_path, in_fp8("scale_inv", (16, 16)), settings, intermediate_size=24)
    assert "blocks of 16 do not divide" in refusal(tmp_path)


def compressed(layout, weights, **more):
    group = {"targets": ["Linear"], "weights": weights | {"symmetric": True}, **more}
    settings = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
    return settings | {"format": layout, "ignore": ["lm_head"], "config_groups": {"0": group}}


def test_compressed_tensors_in_fp8_with_scales_for_activations(tmp_path):
    def tensors_for(name, weight):
        own = in_fp8("scale", None)(name, weight)
        return own and own | {name.replace("weight", "input_scale"): torch.ones(1)}

    fp8 = {"num_bits": 8, "type": "float"}
    inputs = fp8 | {"strategy": "tensor"}
    settings = compressed(
        "float-quantized", fp8 | {"strategy": "channel"}, input_activations=inputs
    )
    assert_quantized(tmp_path, rewrite(tmp_path, tensors_for, settings), "compressed-tensors")


def in_integers(bits):
    def tensors_for(name, weight):
        if not name.endswith("proj.weight"):
            return None
        half, count = 1 << bits - 1, 32 // bits
        levels = torch.randint(-half, half, weight.shape)
        scales = (0.24 + 0.48 * torch.rand(len(weight), weight.shape[1] // 16)) / half
        weight.copy_(levels * scales.repeat_interleave(16, 1))
        packed = ((levels + half).unflatten(1, (-1, count)) << bits * torch.arange(count)).sum(-1)
        parts = {"packed": packed.int(), "scale": scales, "shape": torch.tensor(weight.shape)}
        return {f"{name}_{part}": own for part, own in parts.items()}

    return tensors_for


FOUR_BITS = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 16}


def test_compressed_tensors_in_four_bits(tmp_path):
    model = rewrite(tmp_path, in_integers(4), compressed("pack-quantized", FOUR_BITS))
    assert_quantized(tmp_path, model, "compressed-tensors")


def test_compressed_tensors_with_a_scheme_for_each_kind_of_layer(tmp_path):
    settings = compressed("pack-quantized", FOUR_BITS)
    settings["config_groups"] = {
        part: {"targets": [f"re:.*{part}.*proj"], "weights": FOUR_BITS | {"num_bits": bits}}
        for part, bits in (("self_attn", 4), ("mlp", 8))
    }
    model = rewrite(
        tmp_path, lambda name, x: in_integers(8 if "mlp" in name else 4)(name, x), settings
    )
    assert_quantized(tmp_path, model, "compressed-tensors")


def test_a_missing_scale_is_refused(tmp_path):
    def tensors_for(name, weight):
        own = in_fp8("scale_inv", (16, 16))(name, weight)
        return {name: own[name]} if "1.mlp.down" in name else own

    rewrite(tmp_path, tensors_for, {"quant_method": "fp8", "weight_block_size": [16, 16]})
    assert "lacks the scale of model.layers.1.mlp.down_proj.weight" in refusal(tmp_path)


def test_what_transformers_would_leave_out_is_refused(tmp_path):
    settings = compressed("pack-quantized", FOUR_BITS)
    rotation = {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "input"}]}
    transforms = {"transform_config": {"config_groups": {"0": rotation}}}
    rewrite(tmp_path, in_integers(4), settings | transforms)
    assert "rotates activations" in refusal(tmp_path)
    scale = {"model.layers.0.mlp.experts.0.up_proj.weight_global_scale": torch.ones(1)}
    rewrite(tmp_path, lambda name, x: {name: x} | scale, settings)
    assert "NVFP4 experts" in refusal(tmp_path)


def test_mxfp4(tmp_path):
    def tensors_for(name, weight):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return None
        experts, inputs, outputs = weight.shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        exponents = torch.randint(-5, -2, codes.shape[:-1])
        weight.copy_((FP4[codes] * 2.0 ** exponents[..., None]).flatten(2).mT)
        blocks = codes[..., ::2] | codes[..., 1::2] << 4
        return {f"{name}_blocks": blocks.byte(), f"{name}_scales": (exponents + 127).byte()}

    model = rewrite(
        tmp_path, tensors_for, {"quant_method": "mxfp4"}, "gpt_oss", **PACKED["gpt_oss"][1]
    )
    assert_quantized(tmp_path, model, "mxfp4")


@pytest.mark.parametrize(
    ("settings", "file", "words"),
    [
        (None, "hf_quant_config.json", "is quantised with modelopt;"),
        ({"quant_method": "modelopt"}, None, "is quantised with modelopt;"),
        ({"quant_method": "gptq", "bits": 4}, None, "is quantised with gptq;"),
        ({"load_in_4bit": True}, None, "is quantised with bitsandbytes;"),
        ({"bits": 4, "group_size": 64}, None, "is quantised with MLX;"),
        (None, None, "weight_scale, which the model would not use; it may be quantised"),
        ({"quant_method": "fp8"}, None, "weight_scale"),
    ],
)
def test_scales_that_would_go_unused_are_refused(tmp_path, settings, file, words):
    rewrite(tmp_path, in_fp8("scale", None), settings)
    if file:
        (tmp_path / file).write_text("{}")
    assert words in refusal(tmp_path)


def with_extra(folder, name):
    path = folder / "model.safetensors"
    save_tiny_model(folder)
    save_file(
        {key: own.clone() for key, own in load_file(path).items()} | {name: torch.ones(32)}, path
    )
    return str(folder)


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.1.self_attn.q_norm.weight",
        "model.layers.2.input_layernorm.weight",
        "lm_head.bias",
    ],
)
def test_a_tensor_that_would_change_results_is_refused(tmp_path, name):
    assert f"holds {name}," in refusal(with_extra(tmp_path, name))


def test_another_head_is_only_mentioned(tmp_path, caplog):
    with local_server(with_extra(tmp_path, "v_head.summary.weight")) as api:
        assert assert_serves(api, tiny_model(), "packed")["quantization"] is None
    assert "such as v_head.summary.weight" in caplog.text


def test_an_adapter_that_would_go_unused_is_refused(tmp_path):
    save_tiny_model(tmp_path)
    save_file({"lora_A.weight": torch.ones(1)}, tmp_path / "adapter_model.safetensors")
    assert "holds an adapter" in refusal(tmp_path)


_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}


@pytest.mark.parametrize(
    ("kind", "text", "vision"),
    [
        ("mistral3", {"model_type": "mistral"}, {"num_hidden_layers": 1, "num_attention_heads": 2}),
        (
            "qwen3_vl",
            {"rope_parameters": _MROPE},
            {"depth": 1, "num_heads": 2, "out_hidden_size": 32},
        ),
    ],
)
def test_a_model_that_sees_pictures_is_served_for_its_text(tmp_path, kind, text, vision):
    text |= HEADS | {"vocab_size": 512, "hidden_size": 32, "intermediate_size": 64}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
    vision |= {"hidden_size": 16, "intermediate_size": 16}
    config = AutoConfig.for_model(
        kind, text_config=text | {"initializer_range": 0.3}, vision_config=vision
    )
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(tmp_path)
    sentencepiece_tokenizer().save_pretrained(tmp_path)
    with local_server(str(tmp_path)) as api:
        assert_serves(api, model, "packed")
