"""Joined projections and compiled layers, which need no GPU to be checked."""

import pytest
import torch

from logprobe_workers.engine.runners.joining import (
    JoinedProjection,
    join_projections,
    separate_projections,
)
from logprobe_workers.engine.startup.selection import build_runner
from tests.support.bench import Bench, assert_reports_match, job
from tests.support.fake_gpu import fake_gpu, only
from tests.support.families import PACKED, WINDOW, family_model


@pytest.mark.parametrize("name", PACKED)
def test_each_layer_is_one_graph_for_any_number_of_tokens(name):
    compilations, calls = [], []

    def compiler(graph, inputs):
        compilations.append(graph)
        run = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return lambda *arguments: calls.append(1) or run(*arguments)

    hardware = only(fake_gpu(compiler=compiler), "joined-projections", "compiled-layers")
    runner = build_runner(family_model(name), WINDOW, hardware)
    assert runner.reason.endswith("(joined-projections, compiled-layers)")
    dense_and_sparse = 2 if name.startswith("deepseek") else 1
    assert 1 <= len(compilations) <= dense_and_sparse * len({x.rule for x in runner.layers})
    compilations.clear()
    bench, echo = Bench(runner, step_tokens=32), job(range(3, 60), [4, 5, 6], max_tokens=3, top_k=2)
    calls.clear()
    assert_reports_match(bench.run(echo), echo, family_model(name))
    assert not compilations
    assert len(calls) >= 2 * (bench.stats.steps - 1)  # the last step has a lone token


def test_joined_weights_are_held_once_and_another_input_gets_its_own_product():
    model, inputs = family_model("qwen2"), torch.randn(2, 3, 32)
    attention = model.model.layers[0].self_attn
    attention.k_proj.bias.data.normal_()
    expected = [attention.k_proj(part) for part in inputs]
    join_projections(model)
    parts = attention.q_proj, attention.k_proj, attention.v_proj
    assert len({part.weight.untyped_storage().data_ptr() for part in parts}) == 1
    attention.q_proj(first := inputs[0])
    torch.testing.assert_close([attention.k_proj(first), attention.k_proj(inputs[1])], expected)
    separate_projections(model)
    assert not any(isinstance(module, JoinedProjection) for module in model.modules())
    torch.testing.assert_close(attention.k_proj(first), expected[0])
