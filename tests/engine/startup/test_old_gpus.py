"""A GPU older than Ampere, by a stand-in that refuses what torch's source refuses there."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from logprobe_workers.engine.startup import hardware
from logprobe_workers.engine.startup.selection import build_runner
from tests.support.bench import Bench, job
from tests.support.fake_gpu import fake_gpu, only
from tests.support.families import WINDOW
from tests.support.models import tiny_model
from tests.support.oracle import token_logprobs

PROMPT = list(range(300, 340))


@pytest.mark.parametrize(
    ("major", "dtype", "is_native"),
    [(7, torch.bfloat16, False), (7, torch.float16, True), (8, torch.bfloat16, True)],
)
def test_half_precision_runs_on_what_the_gpu_has(monkeypatch, major, dtype, is_native):
    narrow_products, multiply = [], torch.mm

    def cublas(left, right, out_dtype):
        if left.dtype == torch.bfloat16 and major < 8:
            raise RuntimeError("only supported for CUDA devices with compute capability 8.0")
        narrow_products.append(left.dtype)
        return multiply(left.to(out_dtype), right.to(out_dtype))

    with monkeypatch.context() as gpu:
        gpu.setattr(torch.cuda, "is_available", lambda: True)
        gpu.setattr(torch.cuda, "current_device", lambda: 0)
        gpu.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=major))
        gpu.setattr(hardware, "StagedTransfer", lambda device: SimpleNamespace(device=device))
        gpu.setattr(hardware, "_keep_compiled_code", lambda: None)
        found = hardware.gpu()
    assert ("compiled-layers" in [part.name for part in found.for_dtype(dtype).parts]) == is_native

    monkeypatch.setattr(torch, "mm", cublas)
    on_cpu = replace(fake_gpu().backend, float32_head=found.backend.float32_head)
    runner = build_runner(tiny_model().to(dtype), WINDOW, only(replace(found, backend=on_cpu)))
    assert (runner.kind, runner.dtype, bool(narrow_products)) == ("packed", dtype, is_native)
    [report] = Bench(runner).run(job(PROMPT, top_k=1))
    assert abs(report.scored["logprobs"] - token_logprobs(tiny_model(), PROMPT)).mean() < 0.1
