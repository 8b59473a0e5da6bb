"""CUDA graphs, each with one buffer of inputs that a single copy fills."""

from collections.abc import Callable

import torch
from torch import Tensor

from logprobe_workers.engine.kernels.cuda.transfer import StagedTransfer, views_of
from logprobe_workers.engine.kernels.interface import Array

Work = Callable[[], Tensor]
Shapes = tuple[tuple[int, ...], ...]


class CudaCapture:
    """Captures CUDA graphs. They share one memory pool, so the largest should come first."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, work: Work) -> Work:
        # A wait would break the capture half-way, which CUDA does not always recover from.
        torch.cuda.set_sync_debug_mode("error")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        graph = torch.cuda.CUDAGraph()
        # After a failed capture torch would leave this thread on the capture's stream.
        with torch.cuda.stream(torch.cuda.current_stream()):
            # Ray's threads run beside this one.
            capture = torch.cuda.graph(
                graph, self._pool, self._stream, capture_error_mode="thread_local"
            )
            with capture:
                result = work()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


class BufferedGraphs:
    def __init__(self, transfer: StagedTransfer, capture: Callable[[Work], Work]) -> None:
        self._transfer = transfer
        self._capture = capture
        self._recorded: dict[Shapes, tuple[Tensor, Work]] = {}

    def __contains__(self, arrays: list[Array]) -> bool:
        return _shapes(arrays) in self._recorded

    def record(self, arrays: list[Array], work: Callable[[list[Tensor]], Tensor]) -> None:
        buffer = self._transfer.stage(arrays).to(self._transfer.device)
        inputs = views_of(buffer, arrays)
        work(inputs)  # compiles, which a capture must not
        self._recorded[_shapes(arrays)] = buffer, self._capture(lambda: work(inputs))

    def replay(self, arrays: list[Array]) -> Tensor:
        buffer, replay = self._recorded[_shapes(arrays)]
        buffer.copy_(self._transfer.stage(arrays), non_blocking=True)
        return replay()


def _shapes(arrays: list[Array]) -> Shapes:
    return tuple(array.shape for array in arrays)
