"""Sharing, fairness and preemption, by counts, on a tiny model."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logprobe_workers.messages.jobs import ChoicesJob, Question, Sampling, Views
from tests.support.bench import Bench, assert_reports_match, cpu_runner, distinct_prefixes, job
from tests.support.models import tiny_model


def random_prompts(count, length, seed=0):
    return np.random.default_rng(seed).integers(3, 512, (count, length)).tolist()


def generated(reports):
    return [report.generated["ids"].tolist() for report in reports]


def test_few_shot_prompts_compute_each_distinct_prefix_once(runner, eager):
    [header], questions = random_prompts(1, 150), random_prompts(8, 10, seed=1)
    prompts = [header + q + answer for q in questions for answer in random_prompts(4, 3, seed=2)]
    bench = Bench(runner, slots=2048, step_tokens=64)
    jobs = [job(*prompts[start::4], max_tokens=1, top_k=1) for start in range(4)]
    tasks = [bench.add(echo) for echo in jobs]
    bench.finish()
    assert bench.stats.computed_tokens == distinct_prefixes(prompts)
    assert sum(r.computed for task in tasks for r in bench.reports(task)) == distinct_prefixes(
        prompts
    )
    for task, echo in zip(tasks, jobs, strict=True):
        assert_reports_match(bench.reports(task), echo, eager)


@pytest.mark.parametrize("together", [True, False], ids=["packed", "one by one"])
def test_a_branch_at_every_offset(runner, eager, together):
    [trunk] = random_prompts(1, 24)
    prompts = [trunk] + [[*trunk[:offset], 0, 1, 2] for offset in range(len(trunk) + 1)]
    bench = Bench(runner)
    for part in [prompts] if together else [[prompt] for prompt in prompts]:
        echo = job(*part, top_k=2)
        assert_reports_match(bench.run(echo), echo, eager)
    assert bench.stats.computed_tokens == distinct_prefixes(prompts)


def test_samples_compute_their_prompt_once(runner):
    bench = Bench(runner)
    reports = bench.run(job(*random_prompts(1, 50), max_tokens=1, samples=16, sampling=Sampling()))
    assert len(reports) == 16
    assert (bench.stats.computed_tokens, bench.stats.head_rows) == (50, 1)


def test_a_later_turn_reuses_the_earlier_prompt_and_reply(runner):
    bench, [prompt] = Bench(runner), random_prompts(1, 20)
    [reply] = generated(bench.run(job(prompt, max_tokens=10)))
    [report] = bench.run(job([*prompt, *reply, 5, 6, 7], max_tokens=1))
    assert report.computed == 4  # the reply's last token, and the three new ones


def test_views_over_a_cached_prefix_need_no_backbone(runner):
    bench, [prompt] = Bench(runner), random_prompts(1, 30)
    bench.run(job(prompt, max_tokens=1))
    assert bench.stats.head_rows == 1
    views = Views(
        3,
        ranks=True,
        entropy=True,
        nucleus_p=0.9,
        nucleus_limit=8,
        extra_ids=(4,),
        extra_ranks=True,
    )
    [report] = bench.run(job(prompt, prompt_views=views))
    assert len(report.scored["entropies"]) == 29
    assert bench.stats.computed_tokens == 30


def test_a_request_gets_only_the_columns_it_asks_for(runner):
    [report] = Bench(runner).run(job([1, 2, 3], max_tokens=1, top_k=2))
    assert set(report.generated.columns) == {"ids", "logprobs", "top_ids", "top_logprobs"}


@pytest.mark.parametrize("step_tokens", [7, 20, 512])
def test_255_single_token_choices_cost_one_prompt_pass_and_one_head_row(runner, step_tokens):
    bench, [prompt] = Bench(runner, step_tokens=step_tokens), random_prompts(1, 40)
    question = Question(np.array(prompt), tuple(np.array([token]) for token in range(255)))
    assert len(bench.run(ChoicesJob((question,)))) == 255
    assert (bench.stats.computed_tokens, bench.stats.head_rows) == (40, 1)


def test_32_open_ended_chats_finish_in_a_pool_smaller_than_two_windows(runner):
    window = 96
    jobs = [
        job(prompt, max_tokens=window - 4, sampling=Sampling(seed=seed), stream=True)
        for seed, prompt in enumerate(random_prompts(32, 4))
    ]
    tight = Bench(runner, slots=2 * window - 1)
    tasks = [tight.add(chat) for chat in jobs]
    tight.step()
    assert all(tight.reports(task) for task in tasks), "no chat may reserve the window"
    tight.finish()
    assert tight.stats.pauses > 0
    preempted = [generated(tight.reports(task)) for task in tasks]

    roomy = Bench(runner, slots=32 * window + 32)
    tasks = [roomy.add(chat) for chat in jobs]
    roomy.finish()
    assert roomy.stats.pauses == 0
    assert preempted == [generated(roomy.reports(task)) for task in tasks]
    assert all(len(tokens) == window - 4 for [tokens] in preempted)


@pytest.mark.parametrize(
    ("slots", "max_sequences", "max_tokens"),
    [(60_000, 256, 1), (1000, 256, 50), (60_000, 4, 50)],
    ids=["scoring", "bulk holds the slots", "bulk fills max_sequences"],
)
def test_a_new_chat_starts_at_once_beside_a_bulk_request(runner, slots, max_sequences, max_tokens):
    bench = Bench(runner, slots=slots, step_tokens=128, max_sequences=max_sequences)
    bulk = bench.add(job(*random_prompts(200, 200), max_tokens=max_tokens, top_k=1))
    for _ in range(12):
        bench.step()
    chat = bench.add(job(*random_prompts(1, 100, seed=1), max_tokens=20, stream=True))
    bench.step()
    bench.step()
    assert bench.reports(chat)
    assert len(bench.reports(bulk)) < 20


def test_requests_get_equal_parts_of_a_step(runner):
    bench = Bench(runner, slots=8192, step_tokens=2048)
    tasks = [bench.add(job(*random_prompts(30, 64, seed), top_k=1)) for seed in range(4)]
    bench.step()
    assert [len(bench.reports(task)) for task in tasks] == [8] * 4


def test_cancelling_frees_the_work_and_the_slots(runner):
    bench = Bench(runner)
    task = bench.add(job(*random_prompts(3, 20), max_tokens=100))
    bench.step()
    assert bench.stats.pinned_slots == 60
    bench.core.remove(task)
    assert (bench.core.has_work, bench.stats.pinned_slots) == (False, 0)


_PROMPTS = st.lists(st.lists(st.integers(3, 5), min_size=1, max_size=14), min_size=1, max_size=4)
_JOBS = st.builds(
    lambda prompts, **fields: job(*prompts, **fields),
    _PROMPTS,
    max_tokens=st.integers(0, 6),
    top_k=st.sampled_from([None, 0, 2, 25]),
    samples=st.integers(1, 2),
    sampling=st.sampled_from([Sampling(temperature=0), Sampling(seed=1)]),
    stream=st.booleans(),
    salt=st.sampled_from(["", "other"]),
)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(_JOBS, st.integers(0, 3), st.booleans()), min_size=1, max_size=5),
    st.integers(20, 60),
    st.integers(1, 40),
    st.integers(1, 6),
)
def test_any_mix_of_jobs_gives_exact_results(runner, eager, arrivals, slots, budget, max_sequences):
    bench, kept = Bench(runner, slots, budget, max_sequences), []
    for each, steps, cancel in arrivals:
        task = bench.add(each)
        for _ in range(steps):
            bench.step()
        if cancel:
            bench.core.remove(task)
        else:
            kept.append((task, each))
    bench.finish()
    assert bench.stats.backlog_tokens == 0
    for task, each in kept:
        reports = bench.reports(task)
        assert_reports_match(reports, each, eager)
        assert {len(report.generated) for report in reports} == set(each.max_tokens)


def test_a_large_echo_never_holds_more_than_a_chunk_of_logits(monkeypatch):
    runner = cpu_runner(tiny_model(vocab_size=50_257, max_position_embeddings=1024), 1024)
    logits, sizes = runner.logits, []

    def recording(slots, adapters):
        sizes.append(len(slots) * 50_257 * 4)
        return logits(slots, adapters)

    monkeypatch.setattr(runner, "logits", recording)
    bench = Bench(runner, slots=16_384, step_tokens=16_384)
    assert len(bench.run(job(*random_prompts(16, 1000), top_k=5))) == 16
    assert sum(sizes) > 3e9
    assert max(sizes) <= 12 << 20


def test_a_new_chat_starts_at_once_when_bulk_requests_outnumber_the_room(runner):
    bench = Bench(runner, slots=900, step_tokens=512)
    bulks = [bench.add(job(*random_prompts(40, 200, seed), top_k=1)) for seed in range(5)]
    for _ in range(12):
        bench.step()
    chat = bench.add(job([1, 2, 3, 4], max_tokens=20, stream=True))
    bench.step()
    assert bench.reports(chat)
    assert all(bench.reports(bulk) for bulk in bulks), "the bulk requests take turns too"


def test_small_requests_cannot_keep_a_large_one_waiting_for_ever(runner):
    bench = Bench(runner, slots=256)
    bench.add(job([3] * 20, max_tokens=10))
    bench.step()
    large = bench.add(job(*random_prompts(1, 250)))
    for prompt in random_prompts(60, 10, seed=1):
        bench.add(job(prompt, max_tokens=10))
        bench.step()
    assert bench.reports(large)
