"""The same bits from the CUDA kernels. A GPU tries every way for every family. Triton's
interpreter is slow, so there a few small models are prefilled, batched and echoed."""

from dataclasses import replace

import pytest
import torch

from logprobe_workers.engine.startup.selection import build_runner
from tests.support.fake_gpu import only
from tests.support.families import PACKED, RECURRENT, WINDOW
from tests.support.same_bits import Trial, awkward_model, load_adapters

pytest.importorskip("triton")

from tests.support.triton_interpreter import HARDWARE, interpreter_without_gpu  # noqa: F401


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", PACKED | RECURRENT)
def test_every_way_gives_the_same_bits(name, precision, tmp_path):
    runner = build_runner(awkward_model(name).cuda(), WINDOW, HARDWARE.in_precision(precision))
    assert runner.varies_because is None, runner.reason
    Trial(runner, 0).run()
    Trial(runner, 1, adapters=load_adapters(runner, awkward_model(name), tmp_path)).run()
