"""Shows transformers a quantised checkpoint as a plain one, whose weights are repacked as they are
read. So it renames, stacks and shards only whole weights, and never sees a scale.

Its quantised layers would fetch their kernels from the Hub, and some round a token by what shares
its step. Its dequantisation cuts scales as if they were weights, and leaves some of them out.
"""

import math
import re
from collections import defaultdict
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from logprobe_workers.checkpoints.checkpoint import Checkpoint
from logprobe_workers.checkpoints.formats.stored import StoredTensors
from logprobe_workers.checkpoints.formats.weight import FormatError, Weight, is_code
from logprobe_workers.checkpoints.narrowing import narrowest
from logprobe_workers.checkpoints.packing.tensor import PackedTensor
from logprobe_workers.checkpoints.quantization import quantization_settings

_MODULES = {"compressed-tensors": "compressed"}
_MATRIX = re.compile(r"(weight|_proj)$")
_LLAMA4_EXPERT = re.compile(r"(.*\.feed_forward\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


class LazyWeight:
    """Stands where transformers expects a slice of a safetensors file, and is read as lazily."""

    def __init__(self, weight: Weight, reading: "Reading") -> None:
        self._weight, self._reading, self.shape = weight, reading, weight.shape

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> Tensor:
        return self._reading.read(self._weight, index)


class Reading:
    """Reads weights for one rank, and notes which of the quantised ones it has had to widen."""

    def __init__(self, precision: torch.dtype) -> None:
        self._precision = precision
        self._counts: list[int] = []  # of the quantised weights; several threads append
        self._causes: set[str] = set()

    def read(self, weight: Weight, index: Any) -> Tensor:
        whole = weight.read()
        # A rank's share is copied, or it would keep the whole weight in memory.
        share = whole if index is ... else whole[index].clone()
        if weight.is_quantized:
            self._counts.append(share.numel())
        if isinstance(share, PackedTensor):
            return share
        if weight.is_quantized:
            is_cut = isinstance(whole, PackedTensor)
            self._causes.add(
                "cut between ranks"
                if is_cut
                else weight.widened_for or "uneven groups, or zero points with float32 scales"
            )
        if share.dtype == torch.float32 and share.ndim > 1 and _MATRIX.search(weight.name):
            share = narrowest(share.to(self._precision))
        return share.contiguous()

    def widening(self, model: Any) -> str | None:
        """A clause that says how much is widened, if anything is. transformers itself widens the
        layers that it joins, if they differ in their layouts."""
        held = (getattr(x, "_local_tensor", x) for x in model.parameters())  # of a sharded one
        packed = sum(x.numel() for x in held if isinstance(x, PackedTensor))
        if packed >= (total := sum(self._counts)):
            return None
        causes = ", ".join(sorted(self._causes)) or "joined layers of several formats"
        percent = math.ceil(100 * (total - packed) / total)
        return f"{percent}% of its quantised weights are widened ({causes})"


class StackedExperts:
    """A lazy slice of a stack [experts, inputs, outputs], given each expert's linear layers."""

    def __init__(self, experts: list[list[Tensor | LazyWeight]]) -> None:
        self._experts = experts

    def get_shape(self) -> list[int]:
        layers = self._experts[0]
        return [len(self._experts), layers[0].shape[1], sum(layer.shape[0] for layer in layers)]

    def __getitem__(self, index: Any) -> Tensor:
        chosen, *within = (slice(None),) if index is ... else index
        joined = (torch.cat([layer[...] for layer in expert]).T for expert in self._experts[chosen])
        return torch.stack([weight[tuple(within)].contiguous() for weight in joined])


def stored_weights(checkpoint: Checkpoint, model: Any) -> list[Weight]:
    """The checkpoint's weights. `model` is its class on the meta device."""
    if checkpoint.gguf is not None:
        from logprobe_workers.checkpoints.formats import ggml  # slow to import

        return list(map(ggml.weight_of, checkpoint.gguf.weights))
    assert checkpoint.quantization is not None
    stored, method = StoredTensors(checkpoint.path), checkpoint.quantization
    # It is imported on demand, since compressed-tensors is an extra.
    form = import_module(f"logprobe_workers.checkpoints.formats.{_MODULES.get(method, method)}")
    settings = quantization_settings(checkpoint.config, checkpoint.path)
    weights: list[Weight] = list(form.quantized_weights(stored, settings, model))
    used = {name for weight in weights for name in weight.parts}
    plain = {name: tensor for name, tensor in stored.items() if name not in used}
    if twice := plain.keys() & {weight.name for weight in weights}:
        raise FormatError(f"its checkpoint holds {min(twice)} both quantised and plain")
    for name, tensor in plain.items():
        last = name.rpartition(".")[2]
        is_quantized = is_code(tensor) or last.endswith(("_packed", "_blocks", "qweight"))
        if is_quantized and "scale" not in last and "zero_point" not in last:
            raise FormatError(f"its checkpoint lacks the scale of {name}")
    return weights + list(map(stored.plain_weight, plain))


def lazy_state(checkpoint: Checkpoint, weights: list[Weight], reading: Reading) -> dict[str, Any]:
    """The weights as `from_pretrained` takes them."""
    state = {weight.name: LazyWeight(weight, reading) for weight in weights}
    is_llama4 = checkpoint.config.get_text_config().model_type == "llama4_text"
    return _with_stacked_experts(state) if is_llama4 else state


def _with_stacked_experts(state: dict[str, Any]) -> dict[str, Any]:
    """Stacks Llama 4's experts. They are linear layers only in its quantised checkpoints, so
    transformers does not stack them as it does other models'."""
    others: dict[str, Any] = {}
    stacks: dict[str, dict[int, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for name, weight in state.items():
        if match := _LLAMA4_EXPERT.fullmatch(name):
            stack = f"{match[1]}.{'down' if match[3] == 'down' else 'gate_up'}_proj"
            stacks[stack][int(match[2])].insert(match[3] == "up", weight)  # the gate comes first
        else:
            others[name] = weight
    return others | {
        name: StackedExperts([experts[number] for number in sorted(experts)])
        for name, experts in stacks.items()
    }
