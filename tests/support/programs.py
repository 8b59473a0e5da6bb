"""Small programs, traced from functions, and what any executor must make of them."""

import torch

from logprobe_workers.engine.kernels.interface import Context
from logprobe_workers.engine.runners.tracing.model import trace_function
from logprobe_workers.engine.runners.tracing.rules import RULES
from logprobe_workers.engine.runners.tracing.tracer import Tracer
from logprobe_workers.engine.startup.random_inputs import normal


def traced(executor, function, dtype, *sizes, tracer=None):
    """The function of one token's inputs [size], as a function of many tokens' [tokens, size]."""
    tracer = tracer or new_tracer()
    with torch.inference_mode():
        program = trace_function(tracer, function, [tracer.new([size], dtype) for size in sizes])
    executable = executor.compile(program)
    return lambda *inputs, precision=torch.float32: executable(inputs, Context(precision))


def new_tracer():
    return Tracer(RULES, torch.device("cpu"))


def linear_layer(executor, weight, bias=None):
    tracer, bias = new_tracer(), None if bias is None else bias[None]

    def layer(row):
        return tracer.linear(row[None], weight[None], bias)

    return traced(executor, layer, torch.float32, weight.shape[1], tracer=tracer)


def assert_linear_layer_is_sound(executor, weight, tolerance, precision=torch.float32):
    bias, inputs = normal(len(weight)), normal(211, weight.shape[1])
    layer = linear_layer(executor, weight, bias)
    together = layer(inputs, precision=precision)
    expected = inputs.double() @ weight.double().T + bias
    torch.testing.assert_close(together.double(), expected, rtol=0, atol=tolerance)
    for rows in (*range(1, 19), 33, 96, 97):
        assert layer(inputs[5 : 5 + rows], precision=precision).equal(together[5 : 5 + rows])


def assert_experts_are_sound(executor, tolerance):
    """Of six experts, the third has no rows, and the first has more than a block holds."""
    weights, biases = (normal(6, 45, 70) / 8).bfloat16(), normal(6, 45)
    inputs, tracer = normal(130, 2, 70), new_tracer()
    chosen = torch.tensor([[0, 3], [5, 0], [0, 6], [1, 0], [4, torch.nan]]).repeat(26, 1)

    def experts(rows, groups):
        return tracer.linear(rows.view(2, 70), weights, biases, groups)

    layer = traced(executor, experts, torch.float32, 140, 2, tracer=tracer)
    known = chosen.nan_to_num(0).long().clamp(max=5)
    expected = (weights[known].double() @ inputs[..., None].double())[..., 0] + biases[known]
    expected = (expected * (chosen < 6)[..., None]).flatten(1)
    together = layer(inputs, chosen)
    torch.testing.assert_close(together.double(), expected, rtol=0, atol=tolerance)
    assert layer(inputs[3:4], chosen[3:4]).equal(together[3:4])
