"""LoRA: after a linear layer, each run of tokens with one adapter adds that adapter's product."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from logprobe_workers.engine.kernels.interface import Array, Factors
from logprobe_workers.engine.kernels.x86.panels import (
    BLOCK_ROWS,
    Panels,
    block_bytes,
    gather_block,
    multiply_block,
    pack_panels,
)
from logprobe_workers.engine.kernels.x86.simd import LANES, atomic_increment, offset
from logprobe_workers.engine.kernels.x86.stages import (
    Place,
    as_words,
    integers,
    locate,
    own_scratch,
    read_frame,
    reader,
    stage_kernel,
)

_RUN_TOKENS = BLOCK_ROWS // 2


class AdaptedRecord(NamedTuple):
    """One of the model's layers."""

    number: int  # among an adapter's `_Pair`s
    inputs: Place
    outputs: Place


class _Pair(NamedTuple):
    down: Panels
    up: Panels


class _Run(NamedTuple):
    first: int
    size: int
    pairs: int
    block_bytes: int


_read_adapted, _read_pair, _read_run = reader(AdaptedRecord), reader(_Pair), reader(_Run)


@dataclass(frozen=True)
class PackedAdapter:
    pairs: Array  # for each layer that can be adapted; of zeros where it is not
    panels: list[Tensor]
    block_bytes: int
    rank: int

    @classmethod
    def of(cls, factors: Mapping[str, Factors], paths: list[str]) -> "PackedAdapter":
        kept: list[Tensor] = []

        def packed(factor: Tensor) -> Panels:
            kept.append(pack_panels(factor[None]))
            return Panels(kept[-1].data_ptr(), 0, *factor.shape)

        absent = _Pair(Panels(0, 0, 0, 0), Panels(0, 0, 0, 0))
        pairs = {path: _Pair(packed(x.down), packed(x.up)) for path, x in factors.items()}
        deepest = max(max(pair.down.depth, pair.up.depth) for pair in pairs.values())
        rank = max(pair.down.width for pair in pairs.values())
        return cls(
            as_words(*(pairs.get(x, absent) for x in paths)), kept, block_bytes(deepest), rank
        )

    @property
    def scratch_bytes(self) -> int:
        return self.block_bytes + _RUN_TOKENS * (3 * 8 + 4 * self.rank)


def runs_of(numbers: Array, adapters: Mapping[int, PackedAdapter]) -> Array:
    """The records of a step, given each token's adapter."""
    edges = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(numbers)]
    runs = [
        _Run(first, min(_RUN_TOKENS, end - first), adapter.pairs.ctypes.data, adapter.block_bytes)
        for start, end in pairwise(edges)
        if (adapter := adapters.get(numbers[start])) is not None
        for first in range(start, end, _RUN_TOKENS)
    ]
    return np.array(runs, np.int64)


@stage_kernel
def adapt(record: int, frame_at: int, counter: Any, like: Any) -> None:
    stage, frame = _read_adapted(record, 0), read_frame(frame_at, 0)
    block = own_scratch(frame)
    while True:
        job = atomic_increment(counter)
        if job >= frame.adapter_runs:
            return
        run = _read_run(frame.adapters, job)
        down, up = _read_pair(run.pairs, stage.number)
        if not down.width:
            continue
        inputs = integers(block + run.block_bytes)
        between, outputs = offset(inputs, _RUN_TOKENS), offset(inputs, 2 * _RUN_TOKENS)
        for place in range(run.size):
            inputs[place] = locate(frame, 0, stage.inputs, run.first + place)
            between[place] = block + run.block_bytes + 3 * 8 * _RUN_TOKENS + 4 * place * down.width
            outputs[place] = locate(frame, 0, stage.outputs, run.first + place)
        for second in range(2):
            matrix, sources, targets = (up, between, outputs) if second else (down, inputs, between)
            gather_block(sources, run.size, matrix.depth, like, block)
            panels = np.int64(0), -(-matrix.width // LANES)
            multiply_block(block, run.size, matrix, like, panels, targets, second > 0)
