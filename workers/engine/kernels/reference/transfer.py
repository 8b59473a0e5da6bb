"""The transfer for a model on the CPU, where nothing need be copied."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from logprobe_workers.engine.kernels.interface import Array


class SharedMemory:
    def upload(self, arrays: Sequence[Array]) -> list[Tensor]:
        return [torch.from_numpy(array) for array in arrays]

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Array]]:
        return lambda: [tensor.numpy() for tensor in tensors]
