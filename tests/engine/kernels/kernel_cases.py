"""The kernel against the reference. `test_kernel.py` runs this file in a process of its own,
because Triton chooses between its interpreter and its compiler when it is imported."""

import numpy as np
import pytest
import torch

from tests.support.bench import Bench, assert_reports_match, job
from tests.support.families import WINDOW, family_model
from workers.engine.kernels.cuda import attention as kernel_attention
from workers.engine.kernels.cuda.attention import KernelAttention
from workers.engine.kernels.reference.attention import AttentionRule, ReferenceAttention
from workers.engine.scheduling.step import Segment
from workers.engine.startup import selection
from workers.engine.startup.selection import build_runner

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TOLERANCE = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}
# The interpreter computes in numpy, which has no bfloat16.
HALVES = [torch.float16] + [torch.bfloat16] * (DEVICE.type == "cuda")
SLOTS = np.random.default_rng(0).permutation(np.arange(1, 300))


def segment(new, *parts):
    slots = np.concatenate([SLOTS[start:end] for start, end in parts])
    return Segment(slots, slots, len(slots) - new)


# A chunk after its cached start, two branches from it, a fresh prompt and a lone token.
RAGGED = [
    segment(37, (0, 100)),
    segment(3, (0, 80), (100, 103)),
    segment(1, (0, 64), (110, 111)),
    segment(17, (120, 137)),
    segment(1, (140, 141)),
]
DECODING = [segment(1, (0, 129)), segment(1, (0, 63), (150, 151)), segment(1, (160, 161))]


def assert_matches(segments, heads, kv_heads, dim, rule, dtype=torch.float32, value_dim=None):
    torch.manual_seed(0)
    tokens = sum(segment.new_count for segment in segments)
    queries = torch.randn(heads, tokens, dim).transpose(0, 1).to(DEVICE, dtype)
    keys = torch.randn(300, kv_heads, dim).to(DEVICE, dtype)
    values = torch.randn(300, kv_heads, value_dim or dim).to(DEVICE, dtype)
    unused = np.setdiff1d(np.arange(300), np.concatenate([s.slots for s in segments]))
    keys[unused] = values[unused] = torch.nan  # reading one of these would show, even if masked
    actual = KernelAttention(segments, DEVICE)(queries, keys, values, rule)
    expected = ReferenceAttention(segments, DEVICE)(
        queries.float(), keys.float(), values.float(), rule
    )
    assert actual.dtype == dtype
    torch.testing.assert_close(actual.float(), expected, rtol=0, atol=TOLERANCE[dtype])


@pytest.fixture(params=[RAGGED, DECODING], ids=["ragged", "decoding"])
def segments(request):
    return request.param


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
@pytest.mark.parametrize("dim", [64, 80, 128, 256])
def test_head_sizes(segments, dim, dtype):
    assert_matches(segments, 4, 1, dim, AttentionRule(dim**-0.5), dtype)


@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (6, 2), (7, 1), (35, 1)])
def test_grouped_heads(segments, heads, kv_heads):
    assert_matches(segments[1:], heads, kv_heads, 64, AttentionRule(0.2))


@pytest.mark.parametrize("softcap", [None, 1.5])
@pytest.mark.parametrize("window", [None, 1, 4, 33])
def test_windows_and_caps(segments, window, softcap):
    assert_matches(segments, 2, 2, 64, AttentionRule(0.3, window, softcap))


def test_a_window_that_hides_whole_key_tiles_from_a_row():
    assert_matches([segment(200, (0, 200))], 1, 1, 64, AttentionRule(0.1, 4), torch.float16)


def test_values_narrower_than_keys(segments):
    assert_matches(segments, 2, 2, 96, AttentionRule(0.1), value_dim=64)


def test_a_model_on_the_kernel():
    runner = build_runner(family_model("gemma2").to(DEVICE), WINDOW, kernel=True)
    assert runner.reason.endswith(", with the Triton kernel")
    prompt = list(range(300, 340))
    echo = job(prompt, prompt[:35] + prompt[:3], max_tokens=3, top_k=2)
    assert_reports_match(Bench(runner, step_tokens=30).run(echo), echo, family_model("gemma2"))


@pytest.mark.parametrize("checked", [True, False], ids=["by its own check", "by the comparison"])
def test_a_wrong_kernel_is_caught(monkeypatch, checked):
    class Unscaled(ReferenceAttention):
        def __call__(self, queries, keys, values, rule):
            return super().__call__(queries, keys, values, AttentionRule(1.0))

    monkeypatch.setattr(kernel_attention, "KernelAttention", Unscaled)
    if not checked:
        monkeypatch.setattr(selection, "check_attention", lambda *_: None)
    runner = build_runner(family_model("llama").to(DEVICE), WINDOW, kernel=True)
    assert (runner.kind, runner.attention) == ("packed", ReferenceAttention)
    words = "it differs from PyTorch's attention" if checked else "its logprobs differ"
    assert f"the Triton kernel failed: {words}" in runner.reason
