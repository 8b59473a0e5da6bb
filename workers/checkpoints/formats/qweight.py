"""What AWQ and GPTQ share: a layer's `qweight`, `qzeros` and `scales`, with its inputs first."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from logprobe_workers.checkpoints.formats.stored import StoredTensors
from logprobe_workers.checkpoints.formats.weight import FormatError, Weight


def layer_weights(
    tensors: StoredTensors, model: Any, weight_of: Callable[[str], Weight]
) -> Iterator[Weight]:
    """The weight of each quantised layer. `weight_of` takes the path of a linear layer."""
    # transformers may rename the start of a path.
    modules = [(_ending(path), module) for path, module in model.named_modules()]
    transposed = {ending for ending, module in modules if isinstance(module, Conv1D)}
    biased = {ending for ending, module in modules if getattr(module, "bias", None) is not None}
    for path in (name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")):
        for name in (f"{path}.{part}" for part in ("qweight", "qzeros", "scales")):
            if name not in tensors:
                raise FormatError(f"its checkpoint lacks {name}")
            is_words = tensors[name].dtype == torch.int32
            if tensors[name].ndim != 2 or is_words == name.endswith(".scales"):
                raise misfit(tensors, path)
        weight, bias = weight_of(path), f"{path}.bias"
        # AutoGPTQ stores zeros for a layer that has no bias.
        if bias in tensors and _ending(path) not in biased and not tensors.read(bias).any():
            weight = replace(weight, parts=(*weight.parts, bias))
        yield weight.transposed() if _ending(path) in transposed else weight


def group_span(stated: Any, depth: int, groups: int) -> int | None:
    """The columns of a group. A layer may have another size than the stated one, but only groups
    of that may be cut short."""
    if isinstance(stated, int) and stated > 0 and -(-depth // stated) == groups:
        return stated
    return depth // groups if groups and depth % groups == 0 else None


def misfit(tensors: StoredTensors, path: str) -> FormatError:
    parts = {part: tensors.get(f"{path}.{part}") for part in ("qweight", "qzeros", "scales")}
    shapes = (
        f"{part} is {str(x.dtype).removeprefix('torch.')} {list(x.shape)}"
        for part, x in parts.items()
        if x is not None
    )
    return FormatError(f"the tensors of {path} do not fit each other: {', '.join(shapes)}")


def _ending(path: str) -> tuple[str, ...]:
    return tuple(path.split(".")[-2:])
