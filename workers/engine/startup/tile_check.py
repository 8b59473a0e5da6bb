"""Start-up's check of an x86 executor's linear layer, on more rows than the comparison has."""

import torch
from torch import Tensor

from logprobe_workers.engine.kernels.interface import Backend, Context
from logprobe_workers.engine.kernels.program import Buffer, Linear, Matrix, Program, View
from logprobe_workers.engine.runners.runner import UnsupportedModelError

_ROWS, _WIDTH, _DEPTH = 117, 75, 410  # none fills its last tile
# The largest error of an output, whose spread is 1.
_TOLERANCE = {torch.float32: 3e-6, torch.float16: 1e-4, torch.bfloat16: 2e-2}


def check_tiles(backend: Backend, _: object) -> None:
    assert backend.executor is not None
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(_ROWS, _DEPTH, generator=generator)
    weights = (torch.randn(_WIDTH, _DEPTH, generator=generator) / _DEPTH**0.5).bfloat16()
    layer = backend.executor().compile(linear_program(weights))
    for precision in {torch.float32, backend.precision}:
        together, alone = (layer([part], Context(precision)) for part in (rows, rows[-1:]))
        if not (together - rows.double() @ weights.double().T).abs().max() <= _TOLERANCE[precision]:
            raise UnsupportedModelError("its products differ from float64's")
        if not alone.equal(together[-1:]):
            raise UnsupportedModelError("a token's products depend on the size of the step")


def linear_program(weights: Tensor) -> Program:
    """The program of one linear layer, whose weights are [width, depth]."""
    target, source = (View(Buffer(size), 0, (1, size), (size, 1)) for size in weights.shape)
    stage = Linear(target, (source,), Matrix(weights[None]), None)
    return Program((source.buffer,), (stage,), target.buffer)
