"""Brings a step's results to the host. A copy from a GPU waits for it, so there is only one."""

import numpy as np
import torch

from workers.engine.head.views import Columns
from workers.messages.reports import Scores


def to_host(parts: list[Columns]) -> list[Scores]:
    """Floats must be float32; integers and booleans arrive as int32."""
    tensors = [
        tensor if tensor.is_floating_point() else tensor.int()
        for part in parts
        for tensor in part.values()
    ]
    if all(tensor.is_cpu for tensor in tensors):
        arrays = iter([tensor.numpy() for tensor in tensors])
    else:
        arrays = iter(copy_together(tensors))
    return [Scores({name: next(arrays) for name in part}) for part in parts]


def copy_together(tensors: list[torch.Tensor]) -> list[np.ndarray]:
    words = torch.cat([tensor.contiguous().view(torch.int32).flatten() for tensor in tensors])
    pieces = np.split(words.cpu().numpy(), np.cumsum([tensor.numel() for tensor in tensors])[:-1])
    return [
        piece.view(np.float32 if tensor.is_floating_point() else np.int32).reshape(tensor.shape)
        for piece, tensor in zip(pieces, tensors, strict=True)
    ]
