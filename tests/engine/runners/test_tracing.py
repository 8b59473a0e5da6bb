"""Each operation that can be traced, against PyTorch, and what is refused."""

import pytest
import torch
from torch.nn import functional

from logprobe_workers.engine.kernels.program import Linear
from logprobe_workers.engine.runners.runner import UnsupportedModelError
from logprobe_workers.engine.runners.tracing.model import trace_function
from logprobe_workers.engine.runners.tracing.passes import with_joined_projections
from logprobe_workers.engine.startup.hardware import cpu
from logprobe_workers.engine.startup.parts import with_parts
from tests.support.programs import new_tracer, normal, traced

pytestmark = pytest.mark.skipif(not cpu().parts, reason="needs AVX2")

GAIN, TABLE, HEADS = normal(60), normal(60, 7), normal(3, 20, 9)


def in_place(x):
    y = torch.zeros(3, 30)
    y[:, ::3] = x.view(3, 20)[:, 5:15]
    y[1] += 2
    y[x[:3] > 0] = 7
    y[:, 1:] = y[:, :-1].clone()
    return y.mul_(x[0])


def grouped_routing(x):
    best = x.view(6, 10).topk(2).values.sum(-1).topk(3, sorted=False).indices
    allowed = torch.zeros(6).scatter_(0, best, 1)[:, None].expand(6, 10).reshape(-1)
    return x.gather(0, x.masked_fill(~allowed.bool(), -9.0).topk(4).indices)


def rotated(x):
    pairs = torch.view_as_complex(x.view(3, 10, 2))
    return torch.view_as_real(pairs * (torch.polar(torch.ones(10), x[:10]) * 1.5))


FUNCTIONS = {
    "arithmetic": lambda x: (2 - x) * -x / (x.abs() + 1) + torch.sub(x, GAIN, alpha=3),
    "powers": lambda x: x**3 + (x**2 + 1).rsqrt() + (x * x) ** 0.5 + (x * x + 1) ** -1,
    "comparisons": lambda x: torch.where((x >= 0.5) & (x != x[3]) | (x <= -1), x, GAIN) * (x > -2),
    "rounding": lambda x: (3 * x).floor() + (x * 1e8).trunc() / 1e8 + (x * x).log1p(),
    "integers": lambda x: (i := x.topk(9).indices - 30) // 7 + torch.fmod(i, 7) + i % 4,
    "the best": lambda x: sum(x.view(3, 20).max(1)) + x.max() + x[:3].max(x[3:6]),
    "booleans": lambda x: ((x > 0) + (x > 1)) * x.expm1(),
    "spread": lambda x: x.view(3, 20).std(1, False, True) + x.view(20, 3).var(0) + x.std(),
    "gather from some rows": lambda x: x.view(3, 20).gather(1, x[None, :20].topk(2).indices),
    "indices from the end": lambda x: TABLE[x.topk(4).indices - 30],
    "clamps": lambda x: x.clamp(-1, 0.5) + x.clamp(max=GAIN) + x.relu() + x.clamp_min(1),
    "gelu": lambda x: functional.gelu(x) + 2 * functional.gelu(x, approximate="tanh"),
    "silu and softplus": lambda x: functional.silu(x) + functional.softplus(x, 2, 3),
    "layer norm": lambda x: functional.layer_norm(x.view(3, 4, 5), (4, 5), GAIN[:20].view(4, 5)),
    "rms norm": lambda x: functional.rms_norm(x, [60], GAIN, 1e-5),
    "normalise": lambda x: functional.normalize(x.view(3, 20)) + functional.normalize(x, 1, 0)[:20],
    "softmax over an outer axis": lambda x: x.view(20, 3).softmax(0) + x.view(20, 3).softmax(1),
    "reductions": lambda x: x.view(3, 4, 5).sum((0, 2)) + x.view(15, 4).amin(0) + x.mean(),
    "many axes": lambda x: x.view(2, 3, 2, 5).permute(2, 1, 0, 3) * GAIN[:5] + x[:3, None, None],
    "strides": lambda x: torch.stack([-x[1::2], x[::2] * x[:30]], dim=-1),
    "repeats": lambda x: x.view(2, 30).repeat(2, 2).flatten() + x.repeat_interleave(4),
    "padding": lambda x: functional.pad(x.view(3, 20), (2, -1, 0, 1), value=4.0),
    "in place": in_place,
    "top k with ties": lambda x: x.clamp(max=0.5).topk(3, largest=False)[0] + x.topk(3)[1],
    "grouped routing": grouped_routing,
    "scatter": lambda x: GAIN.scatter(0, x.topk(5).indices, x[:5]),
    "look-ups": lambda x: TABLE[(best := x.topk(2).indices)] * GAIN[best][:, None],
    "complex": rotated,
    "products": lambda x: torch.cat([x @ TABLE, TABLE.T @ x, x.view(3, 20) @ x[:20]]),
    "a product for each head": lambda x: x.view(3, 1, 20) @ HEADS + x.view(3, 1, 20) @ HEADS[0],
}


def executor():
    return with_parts(cpu().backend, cpu().parts).executor()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_traced_function_is_pytorchs(name):
    inputs, function = normal(9, 60), FUNCTIONS[name]
    expected = torch.stack([function(row.clone()).flatten() for row in inputs]).float()
    actual = traced(executor(), function, torch.float32, 60)(inputs)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def test_of_equal_values_the_first_wins_also_when_they_are_impossible():
    best = traced(executor(), lambda x: x.topk(4).indices, torch.float32, 5)
    inputs = torch.tensor([[1, 2, 1, 2, 1], [-torch.inf, -torch.inf, 0, -torch.inf, -torch.inf]])
    assert best(inputs).tolist() == [[1, 3, 0, 2], [2, 0, 1, 3]]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x * x[0].item(), "aten._local_scalar_dense"),
        (lambda x: x * x.tolist()[0], "reads a token's values"),
        (lambda x: x * float(x.numpy()[0]), "reads a token's values"),
        (lambda x: x.to("meta"), "another device"),
        (lambda x: x % 0.3, "remainder of floats"),
        (lambda x: x[x > 0], "by a mask"),
        (lambda x: x.bfloat16(), "computes in torch.bfloat16"),
        (lambda x: x.long(), "rounds values"),
        (lambda x: x.topk(2).indices * 1_000_003, "multiplies integers"),
        (lambda x: x.view(torch.int32), "aten.view"),
        (lambda x: x**1.7, "unusual power"),
    ],
)
def test_what_a_program_cannot_do_is_refused(function, words):
    with pytest.raises(UnsupportedModelError, match=words):
        traced(executor(), function, torch.float32, 60)


def test_products_are_joined_unless_their_input_changes_between_them():
    def function(x):
        first, second = x @ TABLE, x @ (2 * TABLE)
        x @ (3 * TABLE)  # unused
        return first + second * (x.mul_(2) @ TABLE)

    tracer = new_tracer()
    with torch.inference_mode():
        program = with_joined_projections(trace_function(tracer, function, [tracer.new([60])]))
    assert [x.output.size for x in program.stages if isinstance(x, Linear)] == [14, 7]
