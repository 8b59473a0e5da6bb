"""A float32 tensor whose values are packed weights.

transformers renames, shards, stacks and transposes it as it would any weight. It stays packed
through views, and through copies and joins of whole rows. Any other operation dequantises the
rows that it reads.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from logprobe_workers.checkpoints.packing.weights import PackedWeights, join_rows

aten = torch.ops.aten

_FACTORIES = (aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full)


@dataclass(frozen=True)
class _Place:
    """Where a view lies in its weights."""

    axis: int  # of the view, along which the columns run
    first: int  # row
    axes: tuple[tuple[int, int], ...]  # the view's others: each one's size, and its stride in rows
    start: int
    stop: int

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size for size, _ in self.axes)

    @property
    def run(self) -> slice | None:
        """The rows, if they follow one another."""
        count = 1
        for size, step in reversed(self.axes):
            if size > 1 and step != count:
                return None
            count *= size
        return slice(self.first, self.first + count)

    def rows(self, device: torch.device) -> Tensor:
        """The rows' numbers. They are made on the device, since sending them would wait for it."""
        rows = torch.full((), self.first, device=device)
        for size, step in self.axes:
            rows = rows[..., None] + torch.arange(size, device=device) * step
        return rows


class PackedTensor(Tensor):
    weights: PackedWeights
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, weights: PackedWeights, view: Tensor | None = None) -> "PackedTensor":
        """[rows, depth], or with the shape, strides and offset of `view`."""
        # torch refuses a view that is an inference tensor of a base that is none.
        with torch.inference_mode(False):
            tensor: PackedTensor = Tensor._make_wrapper_subclass(
                cls,
                (len(weights), weights.depth) if view is None else view.shape,
                (weights.depth, 1) if view is None else view.stride(),
                0 if view is None else view.storage_offset(),
                dtype=torch.float32,
                device=weights.words.device,
            )
        tensor.weights = weights
        return tensor

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"PackedTensor({list(self.shape)}, {self.weights.layout})"

    def packed_rows(self) -> PackedWeights | None:
        """Its rows, in the order of its leading axes, if its last axis runs along the codes."""
        place = self._place()
        return self._at(place) if place is not None and place.axis == self.ndim - 1 else None

    def dequantized(self) -> Tensor:
        """Its values, as a plain tensor."""
        if not self.numel():
            return torch.empty(self.shape, device=self.device)
        if (place := self._place()) is not None:
            return _values(self._rows_at(place), place, place.shape, place.axis)
        depth, offset = self.weights.depth, int(self.storage_offset())
        reach = sum((n - 1) * step for n, step in zip(self.shape, self.stride(), strict=True))
        rows = self.weights.rows(slice(offset // depth, (offset + reach) // depth + 1))
        return rows.dequantize().as_strided(self.shape, self.stride(), offset % depth)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords, packet = keywords or {}, operation.overloadpacket
        if (result := operation.decompose(*arguments, **keywords)) is not NotImplemented:
            return result
        first, *rest = arguments
        if packet in (aten.cat, aten.stack):
            result = _joined(first, packet is aten.stack, *rest, **keywords)
        else:
            result = first._keep_packed(operation, rest, keywords) if type(first) is cls else None
        if result is not None:
            return result
        arguments, keywords = tree_map_only(cls, cls.dequantized, (arguments, keywords))
        return operation(*arguments, **keywords)

    def _keep_packed(self, operation: Any, rest: list[Any], keywords: dict[str, Any]) -> Any:
        """The operation's result, if it can be had without dequantising the whole tensor."""
        packet = operation.overloadpacket
        if operation._schema.is_mutable:
            raise TypeError("its code changes a quantised weight")
        if operation.is_view or packet is aten._unsafe_view:
            whole = torch.empty(len(self.weights), self.weights.depth, device="meta")
            twin = whole.as_strided(self.shape, self.stride(), self.storage_offset())
            if packet is aten._unsafe_view:  # it counts on a clone's being contiguous
                if not self.is_contiguous():
                    return self.dequantized().reshape(*rest)
                operation = aten.view.default
            views = operation(twin, *rest, **keywords)
            return tree_map_only(Tensor, lambda view: PackedTensor(self.weights, view), views)
        if packet in _FACTORIES:
            return operation(torch.empty(0, device=self.device), *rest, **keywords)
        if packet is aten._to_copy and keywords.get("dtype") in (None, torch.float32):
            return PackedTensor(self.weights.to(keywords.get("device") or self.device), self)
        if (place := self._place()) is None:
            return None
        if packet is aten.clone:
            # Packed weights never change, so all of them need no copy.
            if self.numel() == len(self.weights) * self.weights.depth and place.run:
                return PackedTensor(self.weights, self)
            rows = place.rows(self.device).flatten()
            part = self.weights.rows(rows).columns(place.start, place.stop)
            return None if part is None else _arranged(part, place.shape, place.axis)
        if place.axis and (chosen := _chosen_rows(packet, rest)) is not None:
            rows, axis = place.rows(self.device)[chosen], place.axis + chosen.ndim - 1
            return _values(self.weights.rows(rows.flatten()), place, rows.shape, axis)
        return None

    def _place(self) -> _Place | None:
        depth, axes = self.weights.depth, list(zip(self.shape, self.stride(), strict=True))
        within_rows = [axis for axis, (size, step) in enumerate(axes) if size > 1 and step % depth]
        if len(within_rows) != 1 or not self.numel():
            return None
        first, start = divmod(int(self.storage_offset()), depth)
        columns, step = axes.pop(within_rows[0])
        if step != 1 or start + columns > depth:
            return None
        others = tuple((size, step // depth) for size, step in axes)
        return _Place(within_rows[0], first, others, start, start + columns)

    def _rows_at(self, place: _Place) -> PackedWeights:
        return self.weights.rows(place.run or place.rows(self.device).flatten())

    def _at(self, place: _Place) -> PackedWeights | None:
        return self._rows_at(place).columns(place.start, place.stop)


def plain(tensor: Tensor) -> Tensor:
    """The tensor, dequantised if it is packed."""
    return tensor.dequantized() if isinstance(tensor, PackedTensor) else tensor


def _values(weights: PackedWeights, place: _Place, rows: Sequence[int], axis: int) -> Tensor:
    """The place's columns of the weights, dequantised, with the axes of `_arranged`."""
    values = weights.dequantize()[:, place.start : place.stop]
    return values.view(*rows, values.shape[1]).movedim(-1, axis)


def _arranged(weights: PackedWeights, rows: Sequence[int], axis: int) -> Tensor:
    """The weights as a tensor whose `axis` has the columns, and whose other axes are `rows`."""
    view = torch.empty(*rows, weights.depth, device="meta").movedim(-1, axis)
    return PackedTensor(weights, view)


def _chosen_rows(packet: Any, arguments: list[Any]) -> Tensor | None:
    """The indices on the first axis, if the operation does nothing but take those."""
    chosen: Tensor | None = None
    if packet is aten.embedding:
        chosen = arguments[0]
    elif packet is aten.index_select and arguments[0] == 0 and arguments[1].ndim:
        chosen = arguments[1]
    elif packet is aten.index and len(arguments[0]) == 1:
        chosen = arguments[0][0]
    return chosen if chosen is not None and chosen.dtype in (torch.int32, torch.int64) else None


def _joined(tensors: Sequence[Tensor], is_stack: bool, dim: int = 0) -> Tensor | None:
    """`cat` or `stack`, if it joins whole rows of one layout."""
    parts, numbers, axes, count = [], [], set(), 0
    for tensor in tensors:
        if not isinstance(tensor, PackedTensor) or (place := tensor._place()) is None:
            return None
        if (part := tensor._at(place)) is None:
            return None
        parts.append(part)
        numbers.append(torch.arange(count, count + len(part), device="cpu").view(place.shape))
        axes.add(place.axis)
        count += len(part)
    dim %= tensors[0].ndim + is_stack
    axis = axes.pop()
    axis += is_stack and dim <= axis
    if axes or axis == dim or (weights := join_rows(parts)) is None:
        return None
    rows = (torch.stack if is_stack else torch.cat)(numbers, dim - (dim > axis))
    if (rows.flatten().diff() != 1).any():
        weights = weights.rows(rows.flatten())
    return _arranged(weights, rows.shape, axis)
