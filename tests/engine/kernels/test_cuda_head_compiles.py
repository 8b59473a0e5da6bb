"""The CUDA kernels after the logits compile, each to one binary for all rows."""

import pytest
import torch

from logprobe_workers.messages.jobs import Sampling
from tests.support.drawing import settings_of

pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

from tests.support.triton_compiler import compiled

SIZE = 128_256


def launch_all(backend, logits, count, sampling, probs=None):
    backend.summarise(logits, count)[0].entropies()
    backend.draw(logits, settings_of([sampling] * len(logits)), backend.transfer.upload, probs)


@pytest.mark.parametrize("capability", [80, 90])
def test_the_heads_kernels_compile_ahead_of_time(launches, on_meta, capability):
    launch_all(on_meta, torch.empty(2, SIZE, device="meta"), 20, Sampling(top_p=0.9))
    assert len([compiled(*launch, capability) for launch in launches]) == 6


def test_no_argument_chooses_another_binary(launches, on_meta):
    """Another binary might sum in another order, which the interpreter cannot show."""

    def specialisation(kernel, arguments):
        target = make_backend(GPUTarget("cuda", 90, 32))
        bind = create_function_from_signature(kernel.signature, kernel.params, target)
        return kernel.__name__, *bind(**arguments)[1:]

    memory = torch.empty(16, SIZE + 1, device="meta")
    assert memory[1:].data_ptr() % 16
    launch_all(on_meta, torch.empty(16, SIZE, device="meta"), 1, Sampling())
    launch_all(on_meta, memory[1:2, :SIZE], 16, Sampling(top_k=3), memory[2:3, :SIZE])
    found = [specialisation(*launch) for launch in launches]
    assert found[:6] == found[6:]
