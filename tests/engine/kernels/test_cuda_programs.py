"""The Triton executor's stages against PyTorch, on a GPU or else under Triton's interpreter."""

import math
from functools import partial
from types import SimpleNamespace
from typing import get_args

import numpy as np
import pytest
import torch
from torch.nn import functional

from logprobe_workers.engine.kernels.interface import Context
from logprobe_workers.engine.kernels.program import Collective, History, Program, Scan, Unary
from logprobe_workers.engine.runners.runner import UnsupportedModelError
from logprobe_workers.engine.runners.tracing.passes import as_stages
from logprobe_workers.engine.runners.tracing.rules import RULES
from logprobe_workers.engine.runners.tracing.tracer import Tracer
from logprobe_workers.engine.startup import random_inputs
from logprobe_workers.engine.startup.parts import with_parts
from logprobe_workers.engine.startup.product_checks import check_linear

pytest.importorskip("triton")

from logprobe_workers.engine.kernels.cuda import linear, recurrence, row_source
from tests.support.triton_interpreter import HARDWARE, interpreter_without_gpu  # noqa: F401

TUNED = with_parts(HARDWARE.backend, HARDWARE.parts)
DEVICE = TUNED.device


def normal(*shape):
    return random_inputs.normal(*shape).to(DEVICE)


def traced(function, *shapes):
    """The program of `function(tracer, *inputs)`."""
    tracer = Tracer(RULES, DEVICE)
    inputs = [tracer.new(shape) for shape in shapes]
    with tracer:
        result = function(tracer, *inputs).clone()
    buffers = tuple(tracer.view(x).buffer for x in inputs)
    return Program(buffers, as_stages(tracer.nodes), tracer.view(result).buffer)


def run(function, *inputs, precision=torch.float32, moves=None):
    program = TUNED.executor().compile(traced(function, *(x.shape[1:] for x in inputs)))
    program.allocate(4)
    return program(inputs, Context(precision, states=moves))


@pytest.mark.parametrize("name", get_args(Unary)[1:])
def test_functions_are_as_exact_as_float32(name):
    function = getattr(torch, name, functional.softplus)
    values = torch.logspace(-6, 5 if name in ("sin", "cos") else 1.4, 300, device=DEVICE)
    values = torch.stack([values, values if name in ("log", "sqrt") else -values])
    actual = run(lambda _, x: function(x), values)
    torch.testing.assert_close(actual.double(), function(values.double()), rtol=3e-6, atol=0)


def rotated(x):
    return x * 2 + torch.cat([-x[:, 35:], x[:, :35]], -1)


def overwritten(x):
    before = x + 1
    x[:, ::2] = x[:, 1::2].exp()
    total = x.sum()
    twice = total * 2
    total += x.amax()
    return before * x / total + twice


@pytest.mark.parametrize("tile", [2, 512], ids=["in loops", "at once"])
@pytest.mark.parametrize(
    "function",
    [
        rotated,
        overwritten,
        lambda x: functional.layer_norm(x, [70]).T.softmax(-1),
        lambda x: torch.cat(x.flatten().topk(3)),
        lambda x: (x[:, None, :7] * x[None, :, 7:14]).sum(-1).clamp(-1, 1),
    ],
    ids=["rotated", "overwritten", "norms", "top", "products"],
)
def test_row_operations(monkeypatch, function, tile):
    monkeypatch.setattr(row_source, "_WARP_NUMBERS", tile)
    values = normal(2, 5, 70)
    expected = torch.stack([function(x.clone()).flatten() for x in values])
    torch.testing.assert_close(run(lambda _, x: function(x).flatten(), values), expected)


@pytest.mark.parametrize(
    ("dtype", "precision", "tolerance"),
    [
        (torch.bfloat16, torch.float32, 1.5e-6),
        (torch.float32, torch.float32, 1.5e-6),
        (torch.bfloat16, torch.bfloat16, 1e-3),
    ],
    ids=str,
)
def test_a_deep_product_of_rows_and_weights_of_any_size(dtype, precision, tolerance):
    rows = normal(3, 1, 4100) * torch.tensor([1, 1e-12, 1e12], device=DEVICE)[:, None, None]
    weights = (normal(1, 20, 4100) * torch.logspace(-9, 9, 20, device=DEVICE)[:, None]).to(dtype)
    actual = run(lambda tracer, x: tracer.linear(x, weights, None), rows, precision=precision)
    rows, weights = rows[:, 0].double(), weights[0].double()
    lengths = (rows.square() @ weights.T.square()).sqrt()
    assert ((actual - rows @ weights.T) / lengths).abs().max() <= tolerance


@pytest.fixture
def in_parts(monkeypatch):
    """A model of one layer that has three parts, which steps of up to 128 tokens split."""
    monkeypatch.setattr(linear, "_LEAST_PART", 128)
    monkeypatch.setattr(linear, "_FULL", 2)
    weights, bias = normal(1, 50, 330).bfloat16(), normal(1, 50)
    program = traced(lambda tracer, x: tracer.linear(x, weights, bias), (1, 330))
    return SimpleNamespace(trace=lambda: [program])


@pytest.mark.parametrize("precision", [torch.float32, torch.float16], ids=str)
def test_every_tile_and_split_gives_the_same_bits(monkeypatch, in_parts, precision):
    plans, plan = [], linear._plan
    monkeypatch.setattr(linear, "variant_sizes", lambda *_, **__: [1, 17, 65, 129])
    monkeypatch.setattr(linear, "_plan", lambda *given: plans.append(plan(*given)) or plans[-1])
    check_linear(with_parts(HARDWARE.in_precision(precision).backend, HARDWARE.parts), in_parts)
    variants = [(each.tile.rows, each.is_split) for each in plans[:4]]
    assert variants == [(16, True), (64, True), (128, True), (128, False)]


def test_start_up_notices_parts_that_follow_the_step(monkeypatch, in_parts):
    plan = linear._plan

    def whole_if_unsplit(*given):
        own = plan(*given)
        return own if own.is_split else own._replace(part_depth=384)

    monkeypatch.setattr(linear, "_plan", whole_if_unsplit)
    with pytest.raises(UnsupportedModelError, match="depend on the size of the step"):
        check_linear(TUNED, in_parts)


def test_a_row_of_no_group_gives_zeros():
    weights, bias, rows = normal(3, 70, 40), normal(3, 70), normal(20, 2, 40)
    choices = torch.tensor([[0, 2]] * 18 + [[3, -1], [math.nan, 2]], device=DEVICE)
    actual = run(lambda tracer, x, groups: tracer.linear(x, weights, bias, groups), rows, choices)
    expected = [
        weights[int(group)] @ row + bias[int(group)] if 0 <= group < 3 else 0 * bias[0]
        for row, group in zip(rows.flatten(0, 1), choices.flatten(), strict=True)
    ]
    torch.testing.assert_close(actual.view(40, 70), torch.stack(expected))


def test_a_lookup_returns_16_bit_weights_as_they_were():
    table = (normal(4, 70) * torch.logspace(-5, 0, 70, device=DEVICE)).bfloat16()
    indices = torch.tensor([[2], [9], [-1], [math.nan]], device=DEVICE)
    actual = run(lambda tracer, index: tracer.lookup(table, index), indices)
    assert actual.equal(table[[2, 3, 0, 0]].float())


def test_an_exchange_in_place_leaves_its_input():
    def exchanged(tracer, x):
        kind = partial(Collective, exchange=lambda rows: rows.mul_(2))
        return tracer.record(kind, tracer.new((3,)), x[1:]) + x[1:]

    assert run(exchanged, values := normal(2, 4)).equal(2 * values[:, 1:] + values[:, 1:])


@pytest.mark.parametrize("seed", range(3))
def test_recurrences_side_by_side_equal_one_token_after_another(monkeypatch, seed):
    monkeypatch.setattr(recurrence, "_MOST_SIDE_BY_SIDE", 3)  # later runs then come first
    random = np.random.default_rng(seed)
    moves = np.where(random.random((2, 12)) < [[0.6], [0.2]], random.integers(4, size=(2, 12)), -1)
    moves[0, 0], inputs = 0, normal(12, 2, 3) / 2

    def recorded(tracer, x):
        last = tracer.record(History, tracer.new((3, 6)), x.flatten())
        decay = x.sigmoid()[:, :, None].expand(2, 3, 3)
        scanned = tracer.record(Scan, tracer.new((2, 3)), x[:1], x[1:], x, decay, x[0, :2])
        return torch.cat([last.flatten(), scanned.flatten()])

    saved, expected = [(inputs.new_zeros(2, 6), inputs.new_zeros(2, 3, 3))] * 4, []
    for x, (source, target) in zip(inputs, moves.T, strict=True):
        if source >= 0:
            last, state = saved[source]
        last, state = torch.cat([last[-2:], x.view(1, 6)]), state * x.sigmoid()[:, :, None]
        state = state + x[1, :, None] * (x[0, :2, None] * (x - x[1] @ state))[:, None]
        expected.append(torch.cat([last.flatten(), (x[0] @ state).flatten()]))
        if target >= 0:
            saved[target] = last, state
    actual = run(recorded, inputs, moves=torch.tensor(moves, device=DEVICE))
    torch.testing.assert_close(actual, torch.stack(expected))


@pytest.mark.parametrize(
    ("loads", "saves", "firsts"),
    [
        ([0, 1, 2], [0, 1, 2], [0, 1, 2]),  # decoding
        ([3, -1, 3, -1], [-1, 0, -1, 1], [0, 2]),  # two prompts from one state
        ([3, 1, 0, 2], [0, -1, -1, -1], [0, 3]),  # a state is saved, and then loaded
        ([0, 1, 2], [-1, 0, -1], [0, 2]),  # loaded, and then overwritten
        ([3, 3, 3], [-1, 0, 0], [0, 1]),  # saved twice
    ],
)
def test_only_tokens_that_share_no_saved_state_run_side_by_side(loads, saves, firsts):
    bounds = recurrence._run_bounds(torch.tensor([loads, saves]), 4).tolist()
    assert bounds == firsts + [len(loads)] * (len(loads) + 1 - len(firsts))
