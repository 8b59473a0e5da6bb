"""Layers whose numbers, in transformers, depend on how a sequence is cut into passes."""

import copy
from functools import partial

import numpy as np
import pytest
from transformers.models.deepseek_v32 import modeling_deepseek_v32

from tests.engine.runners.test_architectures import TRUNK, assert_matches_eager
from tests.support.bench import Bench, assert_reports_match, cpu_runner, job
from tests.support.families import PACKED, RECURRENT
from tests.support.models import tiny_model
from tests.support.oracle import distributions

ZAMBA2 = {"layers_block_type": ["mamba", "hybrid"], "mamba_d_state": 4, "n_mamba_heads": 4}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("zamba2", ZAMBA2 | {"chunk_size": 8, "time_step_min": 0.01}),
        ("granitemoehybrid", RECURRENT["granite4"][1] | {"time_step_limit": (0.0, 2.0)}),
    ],
)
def test_a_step_of_one_token_keeps_the_time_step_within_its_limits(kind, settings):
    assert assert_matches_eager(tiny_model(kind, **settings)).kind == "packed"


def sparse_model(heads):
    """It begins to leave keys out beyond the length of the start-up comparison."""
    indexer = {"index_n_heads": heads, "index_head_dim": 8, "index_topk": 26}
    return tiny_model("deepseek_v32", **PACKED["deepseek_v3"][1] | indexer)


def test_sparse_attention_without_ties_is_eager_transformers():
    assert assert_matches_eager(sparse_model(heads=64)).kind == "plain"


def test_sparse_attention_settles_ties_whatever_follows(monkeypatch):
    model = sparse_model(heads=2)
    change = distributions(model, TRUNK)[:35] - distributions(model, TRUNK[:35])
    assert np.abs(change).max() > 0.05
    bench = Bench(cpu_runner(copy.deepcopy(model)))
    jobs = job(TRUNK[:35], max_tokens=8, top_k=3), job(TRUNK, top_k=3)
    results = [bench.run(echo) for echo in jobs]
    # The oracle is transformers with its own switch for ties, which this family leaves off.
    select = partial(modeling_deepseek_v32.select_topk_indices, deterministic=True)
    monkeypatch.setattr(modeling_deepseek_v32, "select_topk_indices", select)
    for echo, reports in zip(jobs, results, strict=True):
        assert_reports_match(reports, echo, model)
