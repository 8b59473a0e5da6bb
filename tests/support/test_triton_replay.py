"""A replayed operation gives what Triton's own interpreter gives."""

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from tests.support import triton_interpreter  # noqa: E402


@triton.jit
def _mix(source, target, count):
    program = tl.program_id(0)
    places = program * 4 + tl.arange(0, 4)
    own = tl.load(source + places, places < count, 0.0)
    # The first call of each has the same tensor twice, a zero `other`, or an equal constant.
    products = own * own + own * (own + 1)
    fallback = tl.load(source, program < 0, program.to(tl.float32))
    signs = tl.where(1 / (own * 0.0) == 1 / (own * -0.0), 0.0, 1.0)
    shifted = ((places - 6) >> 1) // 2 % 3
    tl.store(target + places, products.to(tl.float16) + fallback + signs + shifted, places < count)


def mixed():
    source, target = torch.linspace(-3, 5, 12), torch.zeros(12)
    with triton_interpreter.interpreting():
        _mix[3,](source, target, 11)
    return target


def test_replays_have_the_interpreter_s_bits(monkeypatch):
    replayed = mixed()
    monkeypatch.setattr(triton_interpreter, "replay_operations", lambda _: None)
    assert replayed.equal(mixed())
    assert replayed.count_nonzero() == 11
