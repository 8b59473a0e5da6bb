"""The CUDA kernels after the logits compile."""

import pytest
import torch

from logprobe_workers.messages.jobs import Sampling
from tests.support.drawing import settings_of

pytest.importorskip("triton")

from tests.support.triton_compiler import compiled


@pytest.mark.parametrize("capability", [80, 90])
def test_the_heads_kernels_compile_ahead_of_time(launches, on_meta, capability):
    logits = torch.empty(2, 128_256, device="meta")
    on_meta.summarise(logits, 20)
    on_meta.draw(logits, settings_of([Sampling(top_p=0.9)] * 2), on_meta.transfer.upload)
    assert len([compiled(*launch, capability) for launch in launches]) == 3
