"""Writes quantised models of published shapes, whose codes are random and whose scales are small.

No more than a layer is in memory at a time.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import gguf
import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import AutoConfig, PreTrainedTokenizerFast

from logprobe_workers.engine.startup.weights import empty_model

_SPREAD = 0.02  # of the weights
_CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_AWQ_SPAN = 128

_Stored = dict[str, Tensor]
_Type = gguf.GGMLQuantizationType


@dataclass(frozen=True)
class RandomModel:
    name: str  # of its file or folder
    write: Callable[[Path, dict[str, Any]], None]
    sizes: dict[str, Any]  # of a transformers configuration


def write_q4_k_m(path: Path, sizes: dict[str, Any]) -> None:
    """A Llama, with the types that llama-quantize would choose."""
    config = AutoConfig.for_model("llama", **sizes)
    layers, writer = config.num_hidden_layers, gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_block_count(layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    _add_vocabulary(writer, config.vocab_size)
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers), []
    for name, weight in empty_model(config, torch.float32).named_parameters():
        stored = str(names.get_name(name, try_suffixes=(".weight",)))
        kind = _Type.F32 if weight.ndim == 1 else _k_type(stored, layers)
        shape = gguf.quant_shape_to_byte_shape(weight.shape, kind)
        writer.add_tensor_info(stored, shape, np.dtype(np.uint8), int(np.prod(shape)), kind)
        tensors.append((kind, shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    generator = np.random.default_rng(0)
    for kind, shape in tensors:
        writer.write_tensor_data(_random_blocks(kind, int(np.prod(shape)), generator))
    writer.close()


def write_awq(folder: Path, sizes: dict[str, Any]) -> None:
    def quantized(name: str, shape: torch.Size) -> _Stored | None:
        if not name.endswith("proj.weight"):
            return None
        (outputs, inputs), layer = shape, name.removesuffix(".weight")
        groups = inputs // _AWQ_SPAN
        return {
            f"{layer}.qweight": _random_bytes(inputs, outputs // 2).view(torch.int32),
            f"{layer}.qzeros": (_random_bytes(groups, outputs // 2) & 0x11)
            .add_(0x77)
            .view(torch.int32),
            f"{layer}.scales": ((0.5 + torch.rand(groups, outputs)) * _SPREAD / 4.6).half(),
        }

    settings = {"quant_method": "awq", "bits": 4, "group_size": _AWQ_SPAN, "version": "gemm"}
    config = AutoConfig.for_model("llama", **sizes, dtype=torch.float16)
    _write_folder(folder, config, settings, quantized)


def write_mxfp4(folder: Path, sizes: dict[str, Any]) -> None:
    def quantized(name: str, shape: torch.Size) -> _Stored | None:
        if not name.endswith("_proj"):
            return None
        experts, inputs, outputs = shape
        return {
            f"{name}_blocks": _random_bytes(experts, outputs, inputs // 32, 16),
            f"{name}_scales": (_random_bytes(experts, outputs, inputs // 32) & 1) + (127 - 8),
        }

    config = AutoConfig.for_model("gpt_oss", **sizes, dtype=torch.bfloat16)
    _write_folder(folder, config, {"quant_method": "mxfp4"}, quantized)


def _write_folder(
    folder: Path,
    config: Any,
    settings: dict[str, Any],
    quantized: Callable[[str, torch.Size], _Stored | None],
) -> None:
    def plain(name: str, shape: torch.Size) -> _Stored:
        values = torch.empty(shape, dtype=config.dtype)
        return {name: values.fill_(1) if "norm" in name else values.normal_(0, _SPREAD)}

    torch.manual_seed(0)
    shards: dict[str, list[tuple[str, torch.Size]]] = {}
    for name, weight in empty_model(config, config.dtype).named_parameters():
        part = name.split(".")[2] if ".layers." in name else name
        shards.setdefault(f"{part}.safetensors", []).append((name, weight.shape))
    folder.mkdir(exist_ok=True)
    files: dict[str, str] = {}
    for file, weights in shards.items():
        tensors = {k: x for own in weights for k, x in (quantized(*own) or plain(*own)).items()}
        save_file(tensors, folder / file)
        files |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    config.quantization_config = settings
    config.save_pretrained(folder)
    _save_tokenizer(folder, config.vocab_size)


def _random_bytes(*shape: int) -> Tensor:
    words = torch.empty(-(-int(np.prod(shape)) // 8), dtype=torch.int64).random_(-(2**63), None)
    return words.view(torch.uint8)[: int(np.prod(shape))].view(shape)


def _k_type(name: str, layers: int) -> _Type:
    if not name.startswith("blk."):
        return _Type.Q6_K  # the head, which is the embedding too
    _, number, role, _ = name.split(".")
    layer, first = int(number), layers // 8
    has_more_bits = not first <= layer < 7 * layers // 8 or (layer - first) % 3 == 2
    return _Type.Q6_K if has_more_bits and role in ("attn_v", "ffn_down") else _Type.Q4_K


def _random_blocks(kind: _Type, size: int, generator: np.random.Generator) -> Any:
    if kind == _Type.F32:
        return np.ones(size // 4, np.float32)
    blocks = generator.integers(256, size=size, dtype=np.uint8)
    halves = blocks.view(np.float16).reshape(-1, gguf.GGML_QUANT_SIZES[kind][1] // 2)
    # The divisors are the spreads of the products of random codes and random scales.
    if kind == _Type.Q4_K:
        halves[:, :2] = _SPREAD / 260, 7.5 * _SPREAD / 260
    else:
        halves[:, -1] = _SPREAD / 1370
    return blocks


def _vocabulary(size: int) -> tuple[list[str], list[tuple[str, str]]]:
    """The tokens and the merges of byte-level BPE, for short runs of letters."""

    def merges() -> Iterator[tuple[str, str]]:
        for length in range(1, 5):
            for *start, last in product("Ġ" + ascii_lowercase, *[ascii_lowercase] * length):
                yield "".join(start), last

    first = _CONTROLS + sorted(pre_tokenizers.ByteLevel.alphabet())
    pairs = list(islice(merges(), size - len(first)))
    return first + ["".join(pair) for pair in pairs], pairs


def _add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    tokens, merges = _vocabulary(size)
    controls = [gguf.TokenType.CONTROL] * len(_CONTROLS)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types(controls + [gguf.TokenType.NORMAL] * (size - len(controls)))
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(2)
    writer.add_chat_template(_TEMPLATE)


def _save_tokenizer(folder: Path, size: int) -> None:
    tokens, merges = _vocabulary(size)
    backend = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(_CONTROLS)
    PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=_CONTROLS[0],
        eos_token=_CONTROLS[2],
        chat_template=_TEMPLATE,
    ).save_pretrained(folder)


_IDS = {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": None}
_ONE_BILLION = _IDS | {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192}
_ONE_BILLION |= {"num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8}
_ONE_BILLION |= {"head_dim": 64, "max_position_embeddings": 131072, "tie_word_embeddings": True}
_AS_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 2048}
# The first three have Llama 3.2 1B's shapes.
MODELS = {
    "Q4_K_M": RandomModel("1b-Q4_K_M.gguf", write_q4_k_m, _ONE_BILLION),
    "AWQ": RandomModel("1b-awq", write_awq, _ONE_BILLION),
    "MXFP4": RandomModel("1b-mxfp4", write_mxfp4, _ONE_BILLION | _AS_EXPERTS),
    "gpt-oss-20b": RandomModel(
        "gpt-oss-20b", write_mxfp4, _IDS | {"num_hidden_layers": 24, "num_local_experts": 32}
    ),
}
