"""Tiny quantised checkpoints, written by hand from each format's definition.

A packer takes a weight's name and values. It returns the tensors that are stored in its place, and
the values that those stand for; or None for a weight that stays as it is.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.families import EXPERTS, HEADS, LLAMA4, PACKED
from tests.support.models import save_tiny_model

FP8 = torch.float8_e4m3fn
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass(frozen=True)
class Recipe:
    packer: Callable
    settings: dict | None
    kind: str = "llama"
    sizes: dict = field(default_factory=dict)


def save_quantized(folder, recipe):
    save_tiny_model(folder, recipe.kind, **recipe.sizes)
    quantize_folder(folder, recipe.packer, recipe.settings)


def quantize_folder(folder, packer, settings):
    """Rewrites a saved model, and saves what it then stands for in its subfolder `dequantized`."""
    stored, meant = {}, {}
    for name, weight in load_file(folder / "model.safetensors").items():
        tensors, meant[name] = packer(name, weight) or ({name: weight}, weight)
        stored |= tensors
    config = json.loads((folder / "config.json").read_text())
    described = config if settings is None else config | {"quantization_config": settings}
    (folder / "dequantized").mkdir(exist_ok=True)
    for place, tensors, written in (
        (folder / "dequantized", meant, config),
        (folder, stored, described),
    ):
        copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
        save_file(copies, place / "model.safetensors")
        (place / "config.json").write_text(json.dumps(written))


def dequantized_model(folder, kind=AutoModelForCausalLM):
    return kind.from_pretrained(
        folder / "dequantized", dtype=torch.float32, attn_implementation="eager"
    ).eval()


def projections(packer):
    def where_it_applies(name, weight):
        return packer(name, weight) if name.endswith("proj.weight") and weight.ndim == 2 else None

    return where_it_applies


def _spread(scales, sides, shape):
    return torch.kron(scales.float(), torch.ones(sides))[: shape[0], : shape[1]]


def in_fp8(scale_name, block, stored_as=lambda scales: scales, **more):
    """None in `block` stands for a whole side."""

    @projections
    def packer(name, weight):
        sides = [side or size for side, size in zip(block, weight.shape, strict=True)]
        counts = [-(-size // side) for size, side in zip(weight.shape, sides, strict=True)]
        scales = (0.004 + 0.01 * torch.rand(counts)).bfloat16()
        spread = _spread(scales, sides, weight.shape)
        codes = (weight / spread).to(FP8)
        module = name.removesuffix("weight")
        tensors = {"weight": codes, scale_name: stored_as(scales)} | more
        return {module + part: value for part, value in tensors.items()}, codes.float() * spread

    return packer


def in_mx(scale_name, four_bits):
    """Groups of 32 with a power of two each, in a byte."""

    @projections
    def packer(name, weight):
        exponents = torch.randint(-5, -2, (len(weight), weight.shape[1] // 32))
        codes = torch.randint(16, weight.shape)
        stored = _in_nibbles(codes).view(torch.int8) if four_bits else FP4[codes].to(FP8)
        tensors = {name: stored, name.replace("weight", scale_name): (exponents + 127).byte()}
        return tensors, FP4[codes] * _spread(2.0**exponents, (1, 32), weight.shape)

    return packer


@projections
def in_int8(name, weight):
    levels = torch.randint(-128, 128, weight.shape, dtype=torch.int8)
    scales = (0.002 + 0.004 * torch.rand(len(weight), 1)).bfloat16()
    return {name: levels, f"{name}_scale": scales}, levels * scales.float()


def in_words(bits, symmetric=True):
    """Integers in groups of 16, several to an int32."""
    half, count = 1 << bits - 1, 32 // bits

    def pack(levels):
        return (
            ((levels + half).unflatten(1, (-1, count)) << bits * torch.arange(count)).sum(-1).int()
        )

    @projections
    def packer(name, weight):
        levels = torch.randint(-half, half, weight.shape)
        scales = ((0.24 + 0.48 * torch.rand(len(weight), weight.shape[1] // 16)) / half).bfloat16()
        parts = {"packed": pack(levels), "scale": scales, "shape": torch.tensor(weight.shape)}
        if not symmetric:
            zeros = torch.randint(-2, 3, scales.shape)
            parts["zero_point"] = pack(zeros.T).T
            levels = levels - zeros.repeat_interleave(16, 1)
        tensors = {f"{name}_{part}": value for part, value in parts.items()}
        return tensors, levels * _spread(scales, (1, 16), weight.shape)

    return packer


@projections
def in_nvfp4(name, weight):
    codes = torch.randint(16, weight.shape)
    scales = (100 + 200 * torch.rand(len(weight), weight.shape[1] // 16)).to(FP8)
    divisor = 1500 + 1000 * torch.rand(1)
    parts = {"packed": _in_nibbles(codes), "scale": scales, "global_scale": divisor}
    tensors = {f"{name}_{part}": value for part, value in parts.items()}
    return tensors, FP4[codes] * _spread(scales.float() / divisor, (1, 16), weight.shape)


def in_mxfp4(name, weight):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return None
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
    exponents = torch.randint(-5, -2, codes.shape[:-1])
    tensors = {f"{name}_blocks": _in_nibbles(codes), f"{name}_scales": (exponents + 127).byte()}
    return tensors, (FP4[codes] * 2.0 ** exponents[..., None]).flatten(2).mT


@projections
def not_yet_rounded(name, weight):
    scales = weight.abs().amax(1, keepdim=True) / 7
    return {name: weight, f"{name}_scale": scales}, (weight / scales).round() * scales


def as_linear_experts(packer):
    """Llama 4's stacks [experts, inputs, outputs] are quantised as a linear layer each."""

    def unstacking(name, weight):
        module, _, last = name.rpartition(".")
        if not module.endswith(".experts"):
            return packer(name, weight)
        kinds, tensors, meant = last.split("_")[:-1], {}, weight.clone()
        for number, expert in enumerate(meant):
            for kind, layer in zip(kinds, expert.T.chunk(len(kinds)), strict=True):
                stored, layer[:] = packer(f"{module}.{number}.{kind}_proj.weight", layer)
                tensors |= stored
        return tensors, meant

    return unstacking


def _in_nibbles(codes):
    return (codes[..., ::2] | codes[..., 1::2] << 4).byte()


def fp8(block=None):
    return {"quant_method": "fp8", "weight_block_size": block}


def compressed(layout, weights, **more):
    group = {"targets": ["Linear"], "weights": {"symmetric": True} | weights, **more}
    settings = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
    return settings | {"format": layout, "ignore": ["lm_head"], "config_groups": {"0": group}}


FLOAT8 = {"num_bits": 8, "type": "float"}
INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 16}
W4A16 = compressed("pack-quantized", INT4)
NVFP4 = compressed("nvfp4-pack-quantized", INT4 | {"type": "float", "strategy": "tensor_group"})
ASYMMETRIC = compressed("pack-quantized", INT4 | {"symmetric": False})
MIXED = W4A16 | {
    "config_groups": {
        "0": {"targets": ["Linear"], "weights": INT4},
        "1": {"targets": ["re:.*mlp.*proj"], "weights": INT4 | {"num_bits": 8}},
    }
}
MIXTURE = "qwen3_moe", HEADS | EXPERTS
_BLOCKS = FLOAT8 | {"strategy": "block", "block_structure": [12, 12]}
_ONE = torch.ones(1)

CHECKPOINTS = {
    "FP8 in blocks of 128": Recipe(  # each of two ranks gets a block and a half
        in_fp8("weight_scale_inv", (128, 128), torch.Tensor.float),
        fp8([128, 128]),
        sizes={"intermediate_size": 384, "hidden_size": 256, "num_key_value_heads": 4}
        | {"initializer_range": 0.05},
    ),
    "FP8 with a short last block": Recipe(
        in_fp8("weight_scale_inv", (16, 16)), fp8([16, 16]), sizes={"intermediate_size": 24}
    ),
    "FP8 by tensor": Recipe(  # as vLLM's tools write it
        in_fp8("weight_scale", (None, None), torch.Tensor.squeeze, input_scale=_ONE[0]),
        {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]},
    ),
    "FP8 with a list of scales": Recipe(in_fp8("weight_scale", (1, None), torch.flatten), fp8()),
    "FP8 experts": Recipe(in_fp8("weight_scale_inv", (16, 16)), fp8([16, 16]), *MIXTURE),
    "MXFP8": Recipe(in_mx("weight_scale_inv", four_bits=False), fp8([1, 32])),
    "FP4 under FP8's name": Recipe(in_mx("scale", four_bits=True), fp8([128, 128])),
    "MXFP4": Recipe(in_mxfp4, {"quant_method": "mxfp4"}, *PACKED["gpt_oss"]),
    "FP8 by channel": Recipe(
        in_fp8("weight_scale", (1, None), input_scale=_ONE),
        compressed(
            "float-quantized",
            FLOAT8 | {"strategy": "channel"},
            input_activations=FLOAT8 | {"strategy": "tensor"},
        ),
    ),
    "experts in FP8 blocks": Recipe(
        in_fp8("weight_scale", (12, 12)), compressed("float-quantized", _BLOCKS), *MIXTURE
    ),
    "W8A8": Recipe(in_int8, compressed("int-quantized", INT8)),
    "W8A8 experts": Recipe(in_int8, compressed("int-quantized", INT8), *MIXTURE),
    "W4A16": Recipe(in_words(4), W4A16),
    "W4A16 experts": Recipe(in_words(4), W4A16, *MIXTURE),
    "Llama 4's experts": Recipe(
        as_linear_experts(in_words(4)), W4A16, "llama4_text", LLAMA4 | {"num_local_experts": 11}
    ),
    "asymmetric experts": Recipe(in_words(4, symmetric=False), ASYMMETRIC, *MIXTURE),
    "NVFP4": Recipe(in_nvfp4, NVFP4),
    "NVFP4 experts": Recipe(in_nvfp4, NVFP4, *MIXTURE),
    "a scheme for each kind of layer": Recipe(
        lambda name, weight: in_words(8 if "mlp" in name else 4)(name, weight), MIXED, *MIXTURE
    ),
    "saved uncompressed": Recipe(
        not_yet_rounded,
        compressed("dense", INT8 | {"num_bits": 4}) | {"quantization_status": "frozen"},
    ),
}
