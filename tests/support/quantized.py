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
    widened_for: str | None = None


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


def in_fp8(scale_name, block, stored_as=lambda scales: scales, dtype=FP8, **more):
    """None in `block` stands for a whole side."""

    @projections
    def packer(name, weight):
        sides = [side or size for side, size in zip(block, weight.shape, strict=True)]
        counts = [-(-size // side) for size, side in zip(weight.shape, sides, strict=True)]
        scales = (0.004 + 0.01 * torch.rand(counts)).bfloat16()
        spread = _spread(scales, sides, weight.shape)
        codes = (weight / spread).to(dtype)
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
    half = 1 << bits - 1

    def pack(levels):
        return _strings(levels + half, bits)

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


def _strings(codes, bits):
    """int32 words, in which each row's codes are a string of bits."""
    stream = (codes[..., None] >> torch.arange(bits) & 1).flatten(1)
    return (stream.unflatten(1, (-1, 32)) << torch.arange(32)).sum(-1).int()


def _in_groups(weight, bits, span, act_order=False, zero=None):
    """Codes [outputs, inputs], zero points and scales [outputs, groups], each input's group, and
    the weight that they stand for."""
    rows, depth = weight.shape
    numbers = torch.arange(depth) // (span or depth)
    if act_order:  # layers that share their inputs have one order
        numbers = numbers[torch.randperm(depth, generator=torch.Generator().manual_seed(depth))]
    codes, grid = torch.randint(2**bits, weight.shape), (rows, numbers.max() + 1)
    zeros = torch.randint(2**bits, grid) if zero is None else torch.full(grid, zero)
    scales = ((0.3 + 0.3 * torch.rand(grid)) / 2**bits).half()
    return codes, zeros, scales, numbers, (codes - zeros[:, numbers]) * scales.float()[:, numbers]


def in_awq(span):
    def pack(codes):
        return _strings(codes.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    @projections
    def packer(name, weight):
        codes, zeros, scales, _, meant = _in_groups(weight, 4, span)
        parts = {"qweight": pack(codes), "qzeros": pack(zeros), "scales": scales.T}
        return {name.replace("weight", part): value for part, value in parts.items()}, meant

    return packer


def in_gptq(bits, span, stored_less=1, zero_bias=False, **grouping):
    @projections
    def packer(name, weight):
        codes, zeros, scales, numbers, meant = _in_groups(weight, bits, span, **grouping)
        parts = {"qweight": _strings(codes, bits).T, "scales": scales.T, "g_idx": numbers.int()}
        parts["qzeros"] = _strings(zeros.T - stored_less, bits)
        parts |= {"bias": torch.zeros(len(weight)).half()} if zero_bias else {}
        return {name.replace("weight", part): value for part, value in parts.items()}, meant

    return packer


def as_conv1d(packer):
    """GPT-2's layers hold [inputs, outputs], and are quantised as linear layers are."""

    def transposing(name, weight):
        packed = packer(name, weight.T) if weight.ndim == 2 else None
        return packed and (packed[0], packed[1].T)

    return transposing


@projections
def in_words_with_act_order(name, weight):
    codes, _, scales, numbers, meant = _in_groups(weight, 4, 16, act_order=True, zero=8)
    parts = {"packed": _strings(codes, 4), "scale": scales, "g_idx": numbers.int()}
    parts["shape"] = torch.tensor(weight.shape)
    return {f"{name}_{part}": value for part, value in parts.items()}, meant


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
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 16, "desc_act": True}
_WIDE = {"intermediate_size": 96, "num_key_value_heads": 4}  # three bits need 32 outputs
_BY_LAYER = {"up_proj": in_gptq(3, None), "q_proj": in_gptq(2, 32), "down_proj": in_gptq(8, 48)}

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
        in_fp8("weight_scale", (12, 12)),
        compressed("float-quantized", _BLOCKS),
        *MIXTURE,
        "groups of 12",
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
        widened_for="the format dense",
    ),
    "e5m2": Recipe(
        in_fp8("weight_scale", (1, None), dtype=torch.float8_e5m2), fp8(), widened_for="float8_e5m2"
    ),
    "W4A16 with act-order": Recipe(
        in_words_with_act_order, compressed("pack-quantized", INT4 | {"actorder": "group"})
    ),
    "AWQ": Recipe(in_awq(32), AWQ, sizes={"intermediate_size": 128}),
    "AWQ experts": Recipe(in_awq(16), AWQ | {"group_size": 16, "version": "GEMM"}, *MIXTURE),
    "AWQ in groups of 8": Recipe(in_awq(8), AWQ | {"group_size": 8}, widened_for="groups of 8"),
    "GPTQ with act-order": Recipe(
        in_gptq(4, 16, act_order=True, zero=8, zero_bias=True), GPTQ, sizes=_WIDE
    ),
    "GPTQ v2 experts": Recipe(
        in_gptq(4, 16, stored_less=0, act_order=True),
        GPTQ | {"checkpoint_format": "gptq_v2"},
        *MIXTURE,
    ),
    "GPTQ with bits for each kind of layer": Recipe(
        lambda name, weight: _BY_LAYER.get(name.split(".")[-2], in_gptq(4, 16))(name, weight),
        GPTQ | {"dynamic": {r"+:.*\.up_proj": {"bits": 3, "group_size": -1}}},
        sizes=_WIDE,
    ),
    "GPTQ of GPT-2": Recipe(as_conv1d(in_gptq(4, 16)), GPTQ, "gpt2"),
}
