"""cuBLAS's products in pieces, by a stand-in that refuses what torch refuses before Ampere."""

import pytest
import torch

from logprobe_workers.engine.startup.selection import build_runner
from tests.support.bench import Bench, job
from tests.support.fake_gpu import fake_cublas, fake_gpu, only
from tests.support.families import WINDOW
from tests.support.models import tiny_model
from tests.support.oracle import TOLERANCE, token_logprobs

PROMPT = list(range(300, 340))


@pytest.mark.parametrize("has_bfloat16", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_weights_are_exact_on_what_the_gpu_has(monkeypatch, dtype, has_bfloat16):
    operands = fake_cublas(monkeypatch, has_bfloat16)
    runner = build_runner(tiny_model().to(dtype), WINDOW, only(fake_gpu(), "split-products"))
    assert ("split-products failed" in runner.reason) != has_bfloat16
    operands.clear()
    [report] = Bench(runner).run(job(PROMPT, top_k=1))
    assert set(operands) == ({dtype} if has_bfloat16 else set())
    expected = token_logprobs(tiny_model().to(dtype).float(), PROMPT)
    assert abs(report.scored["logprobs"] - expected).max() < TOLERANCE
