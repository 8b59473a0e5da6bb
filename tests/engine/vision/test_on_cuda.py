"""The tower's layers on the Triton kernels, on a GPU or else under Triton's interpreter."""

import pytest
import torch

from logprobe_workers.engine.runners.stored_weights import compute_in_float32
from logprobe_workers.engine.startup.parts import with_parts
from logprobe_workers.engine.vision.layers import install_linear
from tests.support.fake_gpu import only

pytest.importorskip("triton")

from tests.support.triton_interpreter import HARDWARE, interpreter_without_gpu  # noqa: F401


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_linear_layers_take_rows_of_any_shape_and_strides(dtype):
    torch.manual_seed(0)
    backend = with_parts(HARDWARE.backend, only(HARDWARE, "compiled-layers").parts)
    layers = torch.nn.Sequential(torch.nn.Linear(20, 27), torch.nn.Linear(27, 9, bias=False))
    layers.to(backend.device, dtype)
    rows = torch.randn(2, 20, 3, device=backend.device).mT
    expected = layers.double()(rows.double())
    compute_in_float32(layers.to(dtype))
    with torch.inference_mode():
        install_linear(layers, lambda: backend)
        assert (layers(rows) - expected).abs().max() < 2e-6
    assert [layer.weight for layer in layers] == [None, None]
