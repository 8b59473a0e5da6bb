"""Real models against eager transformers, along every path that a score can take.

Each token costs a real model milliseconds, so the texts are short. Tiny models get longer ones.
"""

import numpy as np
import pytest
import torch

from logprobe_workers.messages.jobs import ChoicesJob, Question
from tests.support.bench import Bench, assert_reports_match, distinct_prefixes, job
from tests.support.models import GPT2, SMOL
from tests.support.oracle import assert_scores_match, distributions, eager_model, hf_tokenizer

TEXT = "The ferry left at dawn, and by noon the island's lighthouse was a thin white line astern."
OTHER = "Seven plus five is twelve; def add(a, b): return a + b  # 🦉 naïve"


@pytest.fixture(scope="module", params=[GPT2, SMOL])
def name(request):
    return request.param


@pytest.fixture
def make(name, load_real):
    return lambda **settings: Bench(load_real(name)[0], **settings)


@pytest.fixture
def ids(name):
    return hf_tokenizer(name).encode(TEXT)[:10]


@pytest.fixture
def other(name):
    return hf_tokenizer(name).encode(OTHER)[:10]


@pytest.mark.parametrize("step_tokens", [1, 3, 512])
def test_alone_cold_and_warm_at_each_chunk_size(name, make, ids, step_tokens):
    bench, echo = make(step_tokens=step_tokens), job(ids, max_tokens=1, top_k=5)
    assert_reports_match(bench.run(echo), echo, name)
    cold = bench.stats
    assert cold.computed_tokens == cold.head_rows == len(ids)
    assert cold.steps == -(-len(ids) // step_tokens)

    assert_reports_match(bench.run(echo), echo, name)
    assert (bench.stats.computed_tokens, bench.stats.head_rows) == (len(ids), len(ids))


@pytest.mark.parametrize("together", [True, False], ids=["packed", "one by one"])
def test_a_branch_at_every_offset(name, make, ids, other, together):
    ids = ids[:5]
    prompts = [ids] + [ids[:offset] + other[:3] for offset in range(len(ids) + 1)]
    bench = make()
    for part in [prompts] if together else [[prompt] for prompt in prompts]:
        echo = job(*part, top_k=2)
        assert_reports_match(bench.run(echo), echo, name)
    assert bench.stats.computed_tokens == distinct_prefixes(prompts)


def test_a_growing_k_needs_no_backbone(name, make, ids):
    bench = make()
    bench.run(job(ids, max_tokens=1))
    for top_k in (0, 1, 5, 20, 21, 256, 3):
        echo = job(ids, max_tokens=1, top_k=top_k)
        [report] = bench.run(echo)
        assert report.scored["top_ids"].shape == (len(ids) - 1, top_k)
        assert_reports_match([report], echo, name)
    assert bench.stats.computed_tokens == len(ids)


def test_under_eviction(name, make, ids, other):
    prompts = [ids, other, ids[:4] + other[:4], other[:2] + ids, ids]
    bench = make(slots=16, step_tokens=7)
    for echo in [job(*prompts, max_tokens=2, top_k=3)] * 2:
        assert_reports_match(bench.run(echo), echo, name)
    assert bench.stats.computed_tokens > 1.5 * distinct_prefixes(prompts)


def test_after_cancelling_the_owner_of_a_shared_prefix(name, make, ids, other):
    bench = make(step_tokens=3)  # so that three steps end within the shared prefix
    owner = bench.add(job(ids + other, top_k=1))
    bench.step()
    echo = job(ids + other[::-1], max_tokens=2, top_k=4)
    follower = bench.add(echo)
    bench.step()
    bench.step()
    bench.core.remove(owner)
    bench.finish()
    assert_reports_match(bench.reports(follower), echo, name)
    assert bench.stats.computed_tokens == len(echo.prompts[0]) + 1


def test_a_long_prompt(name, make):
    ids = hf_tokenizer(name).encode(" ".join(f"{n}. {TEXT} {OTHER}" for n in range(30)))
    echo = job(ids[: 1000 if name == SMOL else 520], top_k=1)  # either takes two steps
    assert_reports_match(make(slots=1024).run(echo), echo, name)


def test_greedy_output_equals_generate(name, make, ids, other):
    reports = make().run(job(ids[:8], other[:6], max_tokens=8))
    padded = torch.tensor([ids[:8], [0, 0, *other[:6]]])
    expected = eager_model(name).generate(
        padded, attention_mask=padded != 0, do_sample=False, max_new_tokens=8, eos_token_id=None
    )
    assert [report.generated["ids"].tolist() for report in reports] == expected[:, 8:].tolist()


def test_choices(name, make, ids, other):
    choices = [other[:1], other[:4], other[:2] + ids[:3], ids[5:6]]
    question = Question(np.array(ids), tuple(map(np.array, choices)))
    bench = make()
    for choice, report in zip(choices, bench.run(ChoicesJob((question,))), strict=True):
        assert_scores_match(report.scored, distributions(name, ids + choice)[len(ids) - 1 : -1])
    assert bench.stats.computed_tokens == distinct_prefixes([ids + c[:-1] for c in choices])
