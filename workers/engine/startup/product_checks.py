"""Start-up's checks of the CUDA products. The comparison with eager transformers has only small
steps and no adapters, so these compile and check what it does not reach."""

from collections.abc import Callable, Hashable

import numpy as np
import torch
from torch import Tensor

from logprobe_workers.checkpoints.packing.tensor import plain
from logprobe_workers.engine.kernels.cuda.codes import lay_out, zero_points_of
from logprobe_workers.engine.kernels.cuda.pieces import Pieces, pack
from logprobe_workers.engine.kernels.interface import Backend, Changes, Context, Factors
from logprobe_workers.engine.kernels.program import (
    Buffer,
    Linear,
    Matrix,
    Program,
    Projection,
    View,
    packed_rows,
)
from logprobe_workers.engine.runners.packed import PackedRunner
from logprobe_workers.engine.runners.runner import UnsupportedModelError
from logprobe_workers.engine.runners.tracing.passes import with_joined_projections
from logprobe_workers.engine.startup.random_inputs import normal

# The largest error of an output, as a share of the length of its terms.
_EXACT, _HALF = 1e-5, 4e-3
_COMPARED = 64  # columns, against float64


def check_linear(backend: Backend, runner: PackedRunner) -> None:
    """For each shape and layout of the model's products, demands the same bits from every tile and
    split, and compares them with float64. The model keeps its weights."""
    programs = runner.trace()
    if backend.joins_projections:
        programs = tuple(map(with_joined_projections, programs))
    nodes = [node for program in programs for node in program.nodes if isinstance(node, Linear)]
    for node in {_kind_of(node): node for node in nodes}.values():
        _check_node(backend, node)
    _check_adapters(backend)


def check_split_products(backend: Backend, _: object) -> None:
    """Checks `Backend.product`. A GPU older than Ampere refuses its bfloat16."""
    rows = _normal(backend, 3, 4096)
    for dtype in (torch.float16, torch.bfloat16):
        weights = _normal(backend, _COMPARED, 4096).to(dtype)
        _compare(backend, backend.product(rows, weights, backend.precision), rows, weights)


def _kind_of(node: Linear) -> Hashable:
    rows, matrix = node.inputs[0], node.matrix
    has_zero_points = matrix.layout and all(zero_points_of(packed_rows(x)) for x in matrix.parts)
    held = matrix.shape, matrix.dtype, matrix.layout, matrix.order is None, has_zero_points
    return held, node.bias is None, rows.shape, rows.strides[0] == 0


def _check_node(backend: Backend, node: Linear) -> None:
    from logprobe_workers.engine.kernels.cuda import linear

    weights, each = Matrix(*node.matrix.parts).take(), node.output.shape[0]
    (groups, width, depth), packed = weights.shape, lay_out(Matrix(weights))
    repeats = each if node.inputs[0].strides[0] == 0 else 1
    sizes = linear.variant_sizes(each, packed, is_grouped=len(node.inputs) > 1)
    rows = _normal(backend, sizes[-1] * each // repeats, depth)
    choices = torch.arange(sizes[-1] * each, device=backend.device).view(-1, each) % groups

    def result(tokens: int) -> Tensor:
        cut = Pieces(*(x[0] for x in pack(rows[None, : tokens * each // repeats])))
        grouping = None
        if len(node.inputs) > 1:
            grouping = linear.group_rows(choices[:tokens].float(), groups)
        return linear.multiply(cut, packed, backend.precision, node.bias, grouping, repeats)

    columns = slice(None, None, max(width // _COMPARED, 1))
    outputs = _same_for_all(result, sizes)[:, columns]
    for row in (0, len(outputs) - 1):
        group = row % groups
        bias = None if node.bias is None else node.bias[group, columns]
        _compare(backend, outputs[row], rows[row // repeats], plain(weights[group, columns]), bias)


def _check_adapters(backend: Backend) -> None:
    """Checks a layer of zeros, to which an adapter adds its `up`. The gains undo its `down`."""
    assert backend.executor is not None
    size, executor = 64, backend.executor()
    inputs, outputs = (View(Buffer(size), 0, (1, size), (size, 1)) for _ in range(2))
    rows, up = _normal(backend, 40, size), _normal(backend, size, size)
    node = Linear(outputs, (inputs,), Matrix(0 * up[None]), None, (Projection("layer", 0, size),))
    layer = executor.compile(Program((inputs.buffer,), (node,), outputs.buffer))
    factors = Factors(2 * torch.eye(size, device=backend.device), up, up.new_full((size,), 0.5))
    loaded = {1: executor.pack_adapter(Changes({"layer": factors}))}

    def result(tokens: int) -> Tensor:
        arrays = backend.transfer.upload(executor.adapter_arrays(loaded, np.ones(tokens, int)))
        return layer([rows[:tokens]], Context(backend.precision, adapters=arrays))

    _compare(backend, _same_for_all(result, [2, len(rows)]), rows, up)


def _same_for_all(result: Callable[[int], Tensor], sizes: list[int]) -> Tensor:
    """Returns the result for the last and largest number of tokens, which begins with the rest."""
    *smaller, largest = map(result, sizes)
    if not all(largest[: len(each)].equal(each) for each in smaller):
        raise UnsupportedModelError("a token's products depend on the size of the step")
    return largest


def _compare(
    backend: Backend, actual: Tensor, rows: Tensor, weights: Tensor, bias: Tensor | None = None
) -> None:
    rows, weights = rows.double(), weights.double()
    added = weights.new_zeros(1) if bias is None else bias.double()
    lengths = (rows.square() @ weights.T.square() + added.square()).sqrt()
    tolerance = _EXACT if backend.precision == torch.float32 else _HALF
    if not ((actual - rows @ weights.T - added).abs() <= tolerance * lengths).all():
        raise UnsupportedModelError("its products differ from float64's")


def _normal(backend: Backend, *shape: int) -> Tensor:
    return normal(*shape).to(backend.device)
