"""Says which rows of a GGUF's tensors make each of transformers' parameters.

llama.cpp's converter reorders, splits and joins only whole rows, and a block never spans two rows.
So all of that can be undone on the raw blocks, with no weight dequantised.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from logprobe_workers.checkpoints.gguf.header import StoredTensor, quoted
from logprobe_workers.checkpoints.gguf.metadata import Metadata

FLOAT_TYPES = GGMLQuantizationType.F32, GGMLQuantizationType.F16, GGMLQuantizationType.BF16


@dataclass(frozen=True)
class Rows:
    """Some rows of a stored tensor. A vector, such as a bias or a norm, has one number a row."""

    tensor: StoredTensor
    is_vector: bool = False
    chosen: NDArray[np.intp] | None = None  # all, if None
    # Their place among the weight's rows.
    place: slice = field(default_factory=lambda: slice(None))

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes if self.chosen is None else len(self.chosen) * self._row_bytes

    @property
    def _row_bytes(self) -> int:
        shape = self.tensor.shape
        return self.tensor.nbytes // math.prod(shape if self.is_vector else shape[:-1])

    def read(self, wanted: slice) -> NDArray[np.uint8]:
        """The raw blocks [rows, bytes of a row] of a range of these rows, counted through a stack.
        They have the type `tensor.type`."""
        chosen = None if self.chosen is None else self.chosen[wanted]
        ends = (wanted.start, wanted.stop) if chosen is None else (chosen.min(), chosen.max() + 1)
        size = self._row_bytes
        blocks = self.tensor.read(*(int(end) * size for end in ends)).reshape(-1, size)
        return blocks if chosen is None else blocks[chosen - ends[0]]


@dataclass(frozen=True)
class GgufWeight:
    name: str  # in transformers' model
    shape: tuple[int, ...]  # [..., rows, columns]; a vector has one column
    parts: tuple[Rows, ...]  # each may have a type of its own
    is_transposed: bool = False  # whether the model holds it as [..., columns, rows]
    added: float = 0.0  # what the converter has added to each value

    @property
    def model_shape(self) -> tuple[int, ...]:
        *stack, rows, columns = self.shape
        if self.parts[0].is_vector:
            return (*stack, rows)
        return (*stack, columns, rows) if self.is_transposed else self.shape


def plan_weights(
    settings: dict[str, Any], tensors: dict[str, StoredTensor], metadata: Metadata
) -> list[GgufWeight]:
    """All weights of the model. It refuses a tensor that is missing, misshapen or left over."""
    planner = _Planner(settings, tensors, metadata)
    weights = list(planner.model())
    if unused := tensors.keys() - planner.used:
        raise metadata.refusal(f"it holds {quoted(min(unused))}, which the model would not use")
    return weights


class _Planner:
    def __init__(
        self, settings: dict[str, Any], tensors: dict[str, StoredTensor], metadata: Metadata
    ) -> None:
        self._settings, self._tensors, self._metadata = settings, tensors, metadata
        self._kind, self._width = settings["model_type"], settings["hidden_size"]
        self.used: set[str] = set()

    def model(self) -> Iterator[GgufWeight]:
        embeddings = self._settings["vocab_size"], self._width
        yield self._whole("model.embed_tokens.weight", "token_embd.weight", *embeddings)
        if not self._settings["tie_word_embeddings"]:
            yield self._whole("lm_head.weight", "output.weight", *embeddings)
        yield self._norm("model.norm", "output_norm", self._width)
        for layer in range(self._settings["num_hidden_layers"]):
            block = f"blk.{layer}"
            for weight in (*self._norms(block), *self._attention(block), *self._mlp(block)):
                yield replace(weight, name=f"model.layers.{layer}.{weight.name}")

    def _norms(self, block: str) -> Iterator[GgufWeight]:
        names = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
        if self._kind in ("gemma3_text", "gpt_oss"):
            names["post_attention_layernorm"] = "post_attention_norm"
        if self._kind == "gemma3_text":
            names["pre_feedforward_layernorm"] = "ffn_norm"
            names["post_feedforward_layernorm"] = "post_ffw_norm"
        for name, stored in names.items():
            yield self._norm(name, f"{block}.{stored}", self._width)
        if self._kind in ("qwen3", "qwen3_moe", "gemma3_text"):
            for role in "qk":
                stored = f"{block}.attn_{role}_norm"
                yield self._norm(f"self_attn.{role}_norm", stored, self._settings["head_dim"])

    def _attention(self, block: str) -> Iterator[GgufWeight]:
        heads, head_dim = self._settings["num_attention_heads"], self._settings["head_dim"]
        queries, keys = heads * head_dim, self._settings["num_key_value_heads"] * head_dim
        sizes = {"q": queries, "k": keys, "v": keys}
        output = f"{block}.attn_output"
        yield self._whole("self_attn.o_proj.weight", f"{output}.weight", self._width, queries)
        if self._kind == "gpt_oss":
            yield self._whole("self_attn.o_proj.bias", f"{output}.bias", self._width)
            yield self._whole("self_attn.sinks", f"{block}.attn_sinks.weight", heads)
        if self._kind == "phi3":
            shape = queries + 2 * keys, self._width
            yield self._whole("self_attn.qkv_proj.weight", f"{block}.attn_qkv.weight", *shape)
            return
        for suffix in ("weight", "bias") if self._kind in ("qwen2", "gpt_oss") else ("weight",):
            for role, rows in self._projections(block, suffix, sizes).items():
                if self._kind == "llama" and role != "v":
                    rows = _in_halves(rows, sizes[role], head_dim)
                shape = sizes[role], 1 if rows.is_vector else self._width
                yield GgufWeight(f"self_attn.{role}_proj.{suffix}", shape, (rows,))

    def _mlp(self, block: str) -> Iterator[GgufWeight]:
        if "num_experts" in self._settings:
            yield from self._experts(block)
            return
        width, inner = self._width, self._settings["intermediate_size"]
        yield self._whole("mlp.down_proj.weight", f"{block}.ffn_down.weight", width, inner)
        if self._kind == "phi3":
            yield self._whole("mlp.gate_up_proj.weight", f"{block}.ffn_up.weight", 2 * inner, width)
        else:
            yield self._whole("mlp.gate_proj.weight", f"{block}.ffn_gate.weight", inner, width)
            yield self._whole("mlp.up_proj.weight", f"{block}.ffn_up.weight", inner, width)

    def _experts(self, block: str) -> Iterator[GgufWeight]:
        count, width = self._settings["num_experts"], self._width
        inner = self._settings.get("moe_intermediate_size", self._settings["intermediate_size"])
        # gpt-oss alternates the rows of gate and up, and holds its experts transposed.
        is_gpt_oss = self._kind == "gpt_oss"
        halves = slice(inner), slice(inner, None)
        places = (slice(0, None, 2), slice(1, None, 2)) if is_gpt_oss else halves

        def gate_up(name: str, suffix: str, *columns: int) -> GgufWeight:
            names = (f"{block}.ffn_{role}_exps.{suffix}" for role in ("gate", "up"))
            both = (self._rows(stored, count, inner, *columns) for stored in names)
            parts = (replace(rows, place=place) for rows, place in zip(both, places, strict=True))
            return GgufWeight(name, (count, 2 * inner, *(columns or [1])), tuple(parts))

        router = "mlp.router" if is_gpt_oss else "mlp.gate"
        down, gate = f"{block}.ffn_down_exps", f"{block}.ffn_gate_inp"
        yield self._whole(f"{router}.weight", f"{gate}.weight", count, width)
        for weight in (
            gate_up("mlp.experts.gate_up_proj", "weight", width),
            self._whole("mlp.experts.down_proj", f"{down}.weight", count, width, inner),
        ):
            yield replace(weight, is_transposed=is_gpt_oss)
        if is_gpt_oss:
            yield self._whole(f"{router}.bias", f"{gate}.bias", count)
            yield gate_up("mlp.experts.gate_up_proj_bias", "bias")
            yield self._whole("mlp.experts.down_proj_bias", f"{down}.bias", count, width)

    def _projections(self, block: str, suffix: str, sizes: dict[str, int]) -> dict[str, Rows]:
        """The rows of query, key and value, which a file may hold as one tensor."""
        columns = () if suffix == "bias" else (self._width,)
        if (fused := f"{block}.attn_qkv.{suffix}") not in self._tensors:
            return {
                role: self._rows(f"{block}.attn_{role}.{suffix}", size, *columns)
                for role, size in sizes.items()
            }
        rows = self._rows(fused, sum(sizes.values()), *columns)
        ends = accumulate(sizes.values())
        return {
            role: replace(rows, chosen=np.arange(end - size, end))
            for (role, size), end in zip(sizes.items(), ends, strict=True)
        }

    def _norm(self, name: str, stored: str, size: int) -> GgufWeight:
        norm = self._whole(f"{name}.weight", f"{stored}.weight", size)
        return replace(norm, added=1.0) if self._kind == "gemma3_text" else norm

    def _whole(self, name: str, stored: str, *shape: int) -> GgufWeight:
        rows = self._rows(stored, *shape)
        return GgufWeight(name, (*shape, 1) if rows.is_vector else shape, (rows,))

    def _rows(self, name: str, *shape: int) -> Rows:
        if (tensor := self._tensors.get(name)) is None:
            raise self._metadata.refusal(f"it lacks the tensor {name}")
        if tensor.shape != shape:
            raise self._metadata.refusal(
                f"{name} has the shape {list(tensor.shape)}, but its metadata implies {list(shape)}"
            )
        is_vector = len(shape) == 1 or name.endswith(".bias")
        if is_vector and tensor.type not in FLOAT_TYPES:
            raise self._metadata.refusal(
                f"{name} is {tensor.type.name}, which only matrices may be"
            )
        self.used.add(name)
        return Rows(tensor, is_vector)


def _in_halves(rows: Rows, count: int, head_dim: int) -> Rows:
    """Reorders each head's rows. llama.cpp's Llama rotates neighbours, and transformers' pairs the
    first half of a head with the second."""
    chosen = np.arange(count) if rows.chosen is None else rows.chosen
    return replace(rows, chosen=chosen.reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel())
