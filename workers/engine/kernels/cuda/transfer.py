"""Many arrays as one copy through pinned memory. A copy from other memory waits for the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from logprobe_workers.engine.kernels.interface import Array

_ALIGNMENT = 16  # or Triton would compile a kernel again
_DTYPES = {
    np.dtype(name): getattr(torch, name)
    for name in ("uint8", "int32", "int64", "float32", "float64")
}


def cuda_fence() -> Callable[[], None]:
    """Returns a wait for the work that has been launched so far, and for none that comes later."""
    event = torch.cuda.Event()
    event.record()
    return event.synchronize


@dataclass(frozen=True)
class StagedTransfer:
    device: torch.device
    pinned: bool = True
    fence: Callable[[], Callable[[], None]] = cuda_fence

    def upload(self, arrays: Sequence[Array]) -> list[Tensor]:
        return views_of(self.stage(arrays).to(self.device, non_blocking=True), arrays)

    def stage(self, arrays: Sequence[Array]) -> Tensor:
        """Packs the arrays into one pinned buffer, which torch keeps until its copy has run."""
        *starts, size = _offsets(arrays)
        staged = torch.empty(size, dtype=torch.uint8, pin_memory=self.pinned)
        memory = staged.numpy()
        for start, array in zip(starts, arrays, strict=True):
            np.ndarray(array.shape, array.dtype, memory, start)[...] = array
        return staged

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Array]]:
        """Begins one copy. Floats must be float32; integers and booleans arrive as int32."""
        forms = [(np.float32 if t.is_floating_point() else np.int32, t.shape) for t in tensors]
        words = [t.view(torch.int32) if t.is_floating_point() else t.int() for t in tensors]
        ends = list(accumulate(tensor.numel() for tensor in tensors))
        staged = torch.empty(ends[-1], dtype=torch.int32, pin_memory=self.pinned)
        staged.copy_(torch.cat([part.flatten() for part in words]), non_blocking=True)
        wait = self.fence()

        def arrays() -> list[Array]:
            wait()
            pieces = zip(np.split(staged.numpy(), ends[:-1]), forms, strict=True)
            return [piece.view(dtype).reshape(shape) for piece, (dtype, shape) in pieces]

        return arrays


def views_of(buffer: Tensor, arrays: Sequence[Array]) -> list[Tensor]:
    """Views of the arrays in a buffer that `stage` has filled."""
    return [
        buffer[start : start + array.nbytes].view(_DTYPES[array.dtype]).view(array.shape)
        for start, array in zip(_offsets(arrays), arrays, strict=False)
    ]


def _offsets(arrays: Sequence[Array]) -> list[int]:
    return [0, *accumulate(array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays)]
