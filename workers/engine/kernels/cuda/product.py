"""Float32 rows times 16-bit weights through cuBLAS, for layers that PyTorch runs.

The rows' pieces are stacked, so the weights are read once. cuBLAS chooses its order of summation
by the number of rows, so a token's bits follow the step.
"""

import torch
from torch import Tensor

from logprobe_workers.engine.kernels.cuda.pieces import scales_for

# By the weights' type: the pieces of a row when exact, and in half precision.
_PIECES = {torch.float16: (2, 1), torch.bfloat16: (3, 2)}
_EXACT_DEPTH = 1024  # of one call, since a tensor core truncates its running sum


def product(rows: Tensor, weights: Tensor, precision: torch.dtype) -> Tensor:
    """[rows, depth] and [width, depth] -> float32 [rows, width]"""
    is_exact, (width, depth) = precision == torch.float32, weights.shape
    pieces = weights.new_empty((_PIECES[weights.dtype][not is_exact], len(rows), depth))
    rest = rows / (scales := scales_for(rows))
    for piece in pieces:
        rest -= piece.copy_(rest)
    step = _EXACT_DEPTH if is_exact else depth
    pairs = zip(pieces.flatten(0, 1).split(step, 1), weights.split(step, 1), strict=True)
    parts = (torch.mm(left, right.T, out_dtype=torch.float32) for left, right in pairs)
    total = next(parts)
    for part in parts:
        total += part
    return total.view(len(pieces), len(rows), width).sum(0).mul_(scales)
