"""Every family on a real GPU, with all parts that it can have, against eager transformers."""

import numpy as np
import pytest
import torch

from logprobe_workers.engine.startup.hardware import gpu
from logprobe_workers.engine.startup.selection import build_runner
from logprobe_workers.messages.jobs import Sampling
from tests.support.adapters import assert_adapters_share_steps
from tests.support.bench import Bench, assert_reports_match, job
from tests.support.families import PACKED, PLAIN, RECURRENT, WINDOW, family_model
from tests.support.oracle import token_logprobs

pytestmark = pytest.mark.gpu

TRUNK, OTHER = np.random.default_rng(1).integers(3, 500, (2, 45)).tolist()
PROMPTS = [TRUNK, TRUNK[:3] + OTHER[:9], TRUNK[:33] + OTHER[:5], OTHER[:2]]


def gpu_runner(name, dtype):
    runner = build_runner(family_model(name).to("cuda", dtype), WINDOW, gpu().in_precision(dtype))
    print(runner.reason)
    assert runner.kind == ("plain" if name in PLAIN else "packed"), runner.reason
    return runner


@pytest.mark.parametrize("name", PACKED | RECURRENT | PLAIN)
def test_float32_is_exact(name, tmp_path):
    runner = gpu_runner(name, torch.float32)
    bench = Bench(runner, step_tokens=20)
    sampled = job(*PROMPTS, max_tokens=6, top_k=3, samples=2, sampling=Sampling(seed=1))
    assert_reports_match(bench.run(sampled), sampled, family_model(name))
    assert_adapters_share_steps(runner, family_model(name), tmp_path, step_tokens=20)
    assert "failed" not in runner.reason


@pytest.mark.parametrize("name", PACKED | RECURRENT)
def test_bfloat16_has_a_third_of_transformers_own_error(name):
    runner = gpu_runner(name, torch.bfloat16)
    reports = Bench(runner, step_tokens=20).run(job(*PROMPTS, top_k=1))
    rounded = family_model(name).bfloat16()
    ours = np.concatenate([report.scored["logprobs"] for report in reports])
    theirs, exact = (
        np.concatenate([token_logprobs(model, prompt) for prompt in PROMPTS])
        for model in (rounded, family_model(name).bfloat16().float())
    )
    assert np.median(abs(ours - exact)) <= np.median(abs(theirs - exact)) / 3
    assert "failed" not in runner.reason
