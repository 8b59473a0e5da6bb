"""The CUDA backend on a CPU. Its kernels run only inside `triton_interpreter.interpreting`."""

from dataclasses import replace

import torch

from logprobe_workers.engine.kernels.cuda.transfer import StagedTransfer
from logprobe_workers.engine.startup import hardware


def staged(device="cpu"):
    return StagedTransfer(torch.device(device), pinned=False, fence=lambda: lambda: None)


def fake_capture(work):
    """As a graph, it reruns the recorded call on the same tensors, and into the same result.
    Memory that nothing writes, as for padding, holds NaN."""
    result = work().clone()

    def replay():
        torch.use_deterministic_algorithms(True)
        try:
            return result.copy_(work())
        finally:
            torch.use_deterministic_algorithms(False)

    return replay


def fake_cublas(monkeypatch, has_bfloat16=True):
    """Gives `torch.mm` the `out_dtype` that it has on CUDA. Returns its operands' types so far."""
    seen, multiply = [], torch.mm

    def mm(left, right, out_dtype=None):
        if out_dtype is None:
            return multiply(left, right)
        if left.dtype == torch.bfloat16 and not has_bfloat16:
            raise RuntimeError("only supported for CUDA devices with compute capability 8.0")
        seen.append(left.dtype)
        return multiply(left.to(out_dtype), right.to(out_dtype))

    monkeypatch.setattr(torch, "mm", mm)
    return seen


def fake_gpu(device="cpu", capture=fake_capture):
    real = hardware.cuda(staged(device), lambda: capture)
    return replace(real, memory=hardware.cpu(native=False).memory)


def only(whole, *names):
    return whole.without(*(part.name for part in whole.parts if part.name not in names))
