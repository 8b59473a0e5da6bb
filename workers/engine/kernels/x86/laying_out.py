"""Turns a matrix into panels, with as little memory beside the model's as it can."""

import torch
from torch import Tensor

from logprobe_workers.engine.kernels.program import Matrix
from logprobe_workers.engine.kernels.x86 import packed_linear
from logprobe_workers.engine.kernels.x86.panels import DEPTH_MULTIPLE, pack_panels
from logprobe_workers.engine.kernels.x86.simd import LANES
from logprobe_workers.machine import release_free_memory

_IN_PLACE_FROM_BYTES = 32 << 20
_RELEASED_FROM_BYTES = 1 << 20
_ROWS_AT_ONCE = 8 * LANES


def lay_out(matrix: Matrix) -> Tensor:
    """Takes the matrix's weights, and returns their panels."""
    if matrix.layout is not None:
        panels = packed_linear.pack_panels(matrix.take())
    else:
        weights, is_shared = _taken(matrix)
        panels = pack_panels(weights) if is_shared or not _fits(weights) else _in_place(weights)
        del weights
    if panels.nbytes >= _RELEASED_FROM_BYTES:  # the next panels seldom fit the weights' hole
        release_free_memory()
    return panels


def _taken(matrix: Matrix) -> tuple[Tensor, bool]:
    """The weights, and whether any other tensor has their memory."""
    weights = matrix.take()
    storage, fresh = weights.untyped_storage(), weights.new_empty(0)
    place = weights.storage_offset(), weights.shape, weights.stride()
    del weights  # and with it the tensor that it is a view of, unless another holds that
    is_shared = torch._C._storage_Use_Count(storage._cdata) > 1
    return fresh.set_(storage, *place), is_shared


def _fits(weights: Tensor) -> bool:
    """Whether they are large, and each panel would take just the memory of its own rows."""
    _, width, depth = weights.shape
    is_whole = weights.is_contiguous() and weights.nbytes == weights.untyped_storage().nbytes()
    has_padding = width % LANES or depth % DEPTH_MULTIPLE
    return is_whole and not has_padding and weights.nbytes >= _IN_PLACE_FROM_BYTES


def _in_place(weights: Tensor) -> Tensor:
    """An embedding in 16 bits can be half of a quantised model, too much to hold twice."""
    groups, _, depth = weights.shape
    for rows in weights.view(-1, depth).split(_ROWS_AT_ONCE):
        rows.copy_(pack_panels(rows[None]).view_as(rows))
    return weights.view(groups, -1, depth, LANES)
