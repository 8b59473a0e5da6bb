"""LoRA adapters as two launches for each linear stage, however many share a step."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from triton import cdiv

from logprobe_workers.engine.kernels.adapter_tables import PackedAdapter, Sites, table_addresses
from logprobe_workers.engine.kernels.cuda import adapter_kernels as kernels
from logprobe_workers.engine.kernels.cuda import linear
from logprobe_workers.engine.kernels.cuda.pieces import BLOCK, Pieces, pack, padded
from logprobe_workers.engine.kernels.interface import Array, Changes, Context, Upload
from logprobe_workers.engine.kernels.program import Linear, Lookup, Projection

_TILE_TOKENS, _TILE_RANK = kernels.TILE_TOKENS.value, kernels.TILE_RANK.value
_SPARE_PROGRAMS = 7  # for the tiles that several adapters leave part empty
_MOST_PARTS = 16
_LEAST_PART = 512  # columns


class _Layer(NamedTuple):
    """A layer's record in an adapter's table."""

    rank: int = 0
    down: int = 0  # `Pieces` [rank, 2, depth]; an embedding's is float32 [rows, rank]
    down_scales: int = 0
    up: int = 0  # float32 [rank, width]
    gains: int = 0
    rows: int = 0  # an embedding's own, as `Pieces`
    row_scales: int = 0
    row_pieces: int = 0


class TritonAdapters:
    def __init__(self, device: torch.device, upload: Upload) -> None:
        self.sites = Sites(len(_Layer._fields))
        self._upload = upload
        self._projections: dict[tuple[Projection, ...], Tensor] = {}  # as the kernels take them
        self._most_parts = 1  # of the low-rank values of any stage
        self._low_rank = torch.empty(0, device=device)  # outside the graphs' memory, so it can grow

    def add_stage(self, node: Linear | Lookup) -> None:
        """Gives the stage's layers, if it has any, their places in the tables."""
        if (projections := _projections_of(node)) and projections not in self._projections:
            rows = [(self.sites.word_of(x.path), x.first, x.width) for x in projections]
            [self._projections[projections]] = self._upload([np.array(rows)])
            if isinstance(node, Lookup):
                self.sites.embeddings.add(node.path)
            parts = len(rows) * _parts(padded(node.matrix.shape[2]))[0]
            self._most_parts = max(self._most_parts, parts)

    def pack(self, changes: Changes) -> PackedAdapter:
        # A fresh copy is aligned as the constant is that it replaces.
        vectors = {name: values.clone() for name, values in changes.vectors.items()}
        kept = list(vectors.values())

        def addresses(*tensors: Tensor) -> list[int]:
            kept.extend(tensor.contiguous() for tensor in tensors)
            return [tensor.data_ptr() for tensor in kept[-len(tensors) :]]

        records: dict[str, _Layer] = {}
        for path, factors in changes.factors.items():
            padding = (0, 0, 0, -len(factors.down) % _TILE_RANK)
            down, up = pad(factors.down, padding), pad(factors.up.T, padding)
            is_embedding = path in self.sites.embeddings
            downs = [*addresses(down.T), 0] if is_embedding else addresses(*pack(down[None]))
            gains = [0] if factors.gains is None else addresses(factors.gains)
            records[path] = _Layer(len(up), *downs, *addresses(up), *gains)
        for path, rows in changes.tables.items():
            numbers, scales = addresses(*(own := pack(rows[None])))
            fields = {"rows": numbers, "row_scales": scales, "row_pieces": own.numbers.shape[2]}
            records[path] = records.get(path, _Layer())._replace(**fields)
        [table] = self._upload([self.sites.table(records, vectors)])
        return PackedAdapter(table, kept, max((x.rank for x in records.values()), default=0))

    def arrays(self, adapters: Mapping[int, PackedAdapter], numbers: Array) -> list[Array]:
        """The kernels' `tables`, `step`, `tiles` and `order`. Only the count of tokens decides
        their shapes."""
        tables = table_addresses(adapters, numbers)
        order, tiles, count = tables.argsort(kind="stable"), np.zeros((len(tables), 3), np.int64), 0
        distinct, firsts, sizes = np.unique(tables[order], return_index=True, return_counts=True)
        for table, first, size in zip(distinct, firsts, sizes, strict=True):
            starts = np.arange(first, first + size if table else first, _TILE_TOKENS)
            own, count = tiles[count : count + len(starts)], count + len(starts)
            own[:, 0], own[:, 1], own[:, 2] = table, starts, first + size
        rank = max((adapter.rank for adapter in adapters.values()), default=0)
        if (size := self._most_parts * len(tables) * rank) > len(self._low_rank):
            self._low_rank = self._low_rank.new_empty(size)
        return [tables, np.array([count, self._low_rank.data_ptr(), rank]), tiles, order]

    def add_products(self, node: Linear, rows: Pieces, outputs: Tensor, context: Context) -> None:
        """Applies each token's adapter to the `outputs` that the stage made of the `rows`."""
        (tokens, _, depth), inputs = rows.numbers.shape, context.adapters[1:]
        parts, part_depth = _parts(depth)
        grid = _programs(tokens), len(node.projections) * parts, kernels.RANK_PROGRAMS.value
        kernels.shrink[grid](
            *(*inputs, self._projections[node.projections], *rows),
            *(tokens, parts, depth, part_depth),
            PIECES=linear.pieces_for(context.precision),
            BLOCK=BLOCK,
            num_warps=2,
            enable_fp_fusion=False,
        )
        self._expand(node.projections, inputs, outputs, node.bias, parts)

    def look_up(self, node: Lookup, indices: Tensor, outputs: Tensor, context: Context) -> None:
        """Applies each token's adapter to the `outputs` that the stage found for the `indices`."""
        (tables, *inputs), (_, width, depth) = context.adapters, node.matrix.shape
        kernels.look_up[(len(indices),)](
            *(inputs[0], tables, indices, outputs, self.sites.word_of(node.path)),
            *(indices.stride(0), width, depth, padded(depth)),
        )
        self._expand(_projections_of(node), inputs, outputs, None, 1)

    def _expand(
        self,
        projections: tuple[Projection, ...],
        inputs: Sequence[Tensor],
        outputs: Tensor,
        bias: Tensor | None,
        parts: int,
    ) -> None:
        (tokens, width), widest = outputs.shape, max(part.width for part in projections)
        grid = _programs(tokens), cdiv(widest, kernels.TILE_WIDTH.value), len(projections)
        kernels.expand[grid](
            *(*inputs, self._projections[projections], outputs, bias, tokens, parts, width),
            enable_fp_fusion=False,
        )


def _projections_of(node: Linear | Lookup) -> tuple[Projection, ...]:
    if isinstance(node, Linear):
        return node.projections
    return (Projection(node.path, 0, node.output.size),) if node.path else ()


def _programs(tokens: int) -> int:
    return int(min(tokens, cdiv(tokens, _TILE_TOKENS) + _SPARE_PROGRAMS))


def _parts(depth: int) -> tuple[int, int]:
    """How many parts of a depth are summed side by side, and each one's size."""
    size = padded(cdiv(depth, min(max(depth // _LEAST_PART, 1), _MOST_PARTS)))
    return cdiv(depth, size), size
