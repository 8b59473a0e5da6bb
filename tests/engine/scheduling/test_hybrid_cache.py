"""Models that cannot resume at just any slot: recurrent states, sliding windows, a RoPE switch."""

import copy
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logprobe_workers.engine.scheduling.forks import Forks
from logprobe_workers.engine.scheduling.tasks import tree_order
from logprobe_workers.messages.jobs import ChoicesJob, Question, Sampling
from tests.support.bench import Bench, assert_reports_match, cpu_runner, distinct_prefixes, job
from tests.support.families import PACKED, RECURRENT, family_model, long_rope
from tests.support.models import tiny_model
from tests.support.oracle import assert_scores_match, distributions
from tests.support.traffic import ARRIVALS, SIZE, Faulty, play

RANDOM = np.random.default_rng(0)
TRUNK, OTHER = RANDOM.integers(3, 500, (2, 120)).tolist()
SMALL = {
    "recurrent": (RECURRENT["qwen3_5"], {"states": st.integers(4, 12)}),
    "sliding": (PACKED["gpt_oss"], {"sliding_slots": st.integers(8, 16)}),
    "all sliding": (PACKED["mistral"], {"sliding_slots": st.integers(8, 16)}),
    "LongRoPE": (("phi3", long_rope(7)), {}),
}


@cache
def small(name):
    kind, sizes = SMALL[name][0]
    model = tiny_model(kind, **sizes | {"vocab_size": SIZE, "initializer_range": 0.2})
    return model, cpu_runner(copy.deepcopy(model))


@cache
def long_windowed(name):
    kind, sizes = (PACKED | RECURRENT)[name]
    model = tiny_model(kind, **sizes | {"max_position_embeddings": 2048})
    return model, cpu_runner(copy.deepcopy(model), 2048)


@cache
def oracle(name, *ids):
    """With so few tokens, the same texts come up again and again."""
    return distributions(small(name)[0], ids)


def assert_each_is_its_own_pass(reports, asked, name):
    if isinstance(asked, ChoicesJob):
        [question] = asked.questions
        for choice, report in zip(question.choices, reports, strict=True):
            rows = oracle(name, *question.context, *choice)
            assert_scores_match(report.scored, rows[len(question.context) - 1 : -1])
        return
    assert len(reports) == len(asked.prompts) * asked.samples
    for report in reports:
        ids = asked.prompts[report.index // asked.samples].tolist()
        if asked.prompt_views is not None:
            assert_scores_match(report.scored, oracle(name, *ids)[:-1])
        drawn = report.generated["ids"].tolist()
        if name == "LongRoPE":
            rows = [oracle(name, *ids, *drawn[:n])[-1] for n in range(len(drawn))]
        else:
            rows = oracle(name, *ids, *drawn)[len(ids) - 1 : -1]
        assert_scores_match(report.generated, np.array(rows))


@pytest.mark.parametrize("name", SMALL)
@settings(max_examples=40)
@given(
    data=st.data(),
    arrivals=st.lists(ARRIVALS, min_size=1, max_size=5),
    room=st.tuples(st.integers(17, 60), st.integers(1, 30), st.integers(1, 8)),
    fault=st.sampled_from([None, None, "raises", "NaN", "memory"]),
    overlaps=st.booleans(),
)
def test_any_traffic_in_pools_that_are_too_small(name, data, arrivals, room, fault, overlaps):
    runner = small(name)[1]
    pools = data.draw(st.fixed_dictionaries(SMALL[name][1]))
    for asked, reports in play(Faulty(runner, overlaps, fault), arrivals, room, True, **pools):
        if isinstance(reports, list):
            assert_each_is_its_own_pass(reports, asked, name)
        else:
            assert fault in ("raises", "NaN")


@pytest.mark.parametrize("name", ["qwen3_5", "gpt_oss"])
def test_a_prompt_that_gets_a_second_share_of_one_step(name):
    model, runner = long_windowed(name)
    bench = Bench(runner, step_tokens=100, sliding_slots=256 * (name == "gpt_oss"))
    bench.run(job(TRUNK[:20], max_tokens=1))
    task = bench.add(asked := job(TRUNK, top_k=1))
    bench.add(job(OTHER[:5], top_k=1))
    bench.finish()
    assert_reports_match(bench.reports(task), asked, model)


@pytest.mark.parametrize("name", RECURRENT)
def test_branches_whose_snapshots_are_evicted(name):
    model = family_model(name)
    far = distributions(model, OTHER[:1] + TRUNK[1:12])[-1] - distributions(model, TRUNK[:12])[-1]
    assert np.abs(far).max() > 0.01  # a lost state would show
    bench = Bench(cpu_runner(copy.deepcopy(model)), step_tokens=25, states=4)
    prompts = [TRUNK[:end] + OTHER[:3] for end in (60, 7, 59, 33, 8, 34, 1, 60)]
    for prompt in prompts:
        asked = job(prompt, max_tokens=3, top_k=2, samples=2, sampling=Sampling(seed=1))
        assert_reports_match(bench.run(asked), asked, model)
    assert bench.stats.computed_tokens > 1.5 * distinct_prefixes(prompts)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next", "gpt_oss"])
def test_five_more_tokens_cost_five(name):
    model, runner = long_windowed(name)
    bench = Bench(runner, slots=2048, sliding_slots=256 * (name == "gpt_oss"))
    bench.run(job([7] * 1000, max_tokens=1))
    asked = job([7] * 1000 + OTHER[:5], max_tokens=1, top_k=1)
    [report] = bench.run(asked)
    assert (report.computed, bench.stats.computed_tokens) == (5, 1005)
    assert_reports_match([report], asked, model)


@pytest.mark.parametrize("prompts_per_request", [256, 16, 4, "choices"])
def test_64_questions_behind_one_header(prompts_per_request):
    random, bench = np.random.default_rng(1), Bench(long_windowed("lfm2")[1], slots=8192)
    header = random.integers(3, 500, 1000)
    contexts = [np.append(header, random.integers(3, 500, 25)) for _ in range(64)]
    questions = [Question(ids, tuple(random.integers(3, 500, (4, 5)))) for ids in contexts]
    prompts = [[*q.context.tolist(), *choice] for q in questions for choice in q.choices]
    if prompts_per_request == "choices":
        reports = bench.run(ChoicesJob(tuple(questions)))
        prompts = [prompt[:-1] for prompt in prompts]
    else:
        starts = range(0, 256, prompts_per_request)
        jobs = [job(*prompts[at:][:prompts_per_request], max_tokens=1, top_k=1) for at in starts]
        reports = [report for each in jobs for report in bench.run(each)]
    assert bench.stats.computed_tokens == sum(report.computed for report in reports)
    assert bench.stats.computed_tokens <= 1.3 * distinct_prefixes(prompts)


def test_a_next_turn_goes_on_from_the_reply_or_from_near_the_prompt_s_end():
    bench = Bench(long_windowed("lfm2")[1])
    [report] = bench.run(job(TRUNK, max_tokens=10))
    assert bench.run(job([*TRUNK, *report.generated["ids"], 5, 6, 7]))[0].computed == 4
    assert bench.run(job([*TRUNK[:-2], 5, 6, 7]))[0].computed == 8 - 2 + 3


def test_recurrent_sequences_decode_as_one_batch():
    model = family_model("qwen3_5")
    bench, batches = Bench(cpu_runner(model, native=False)), []
    asked = job(*([token] * 5 for token in range(3, 19)), max_tokens=4)
    mixer = model.model.layers[0].linear_attn
    mixer.out_proj.register_forward_pre_hook(lambda _, x: batches.append(x[0].shape[:2]))
    bench.run(asked)
    assert batches == [(16, 5), (16, 1), (16, 1), (16, 1)]


def test_sliding_layers_hold_only_the_sliding_window_pool():
    model = family_model("gemma3")
    runner = cpu_runner(copy.deepcopy(model))
    bench = Bench(runner, sliding_slots=16)
    assert [len(layer.keys) - 1 for layer in runner.layers] == [16, 512]
    asked = job(TRUNK, OTHER, max_tokens=40, top_k=2)
    assert_reports_match(bench.run(asked), asked, model)
    assert bench.stats.computed_tokens == 2 * 159
    branch = job(TRUNK[:50] + OTHER[:5], top_k=2)
    assert_reports_match(reports := bench.run(branch), branch, model)
    assert reports[0].computed == 55  # what it saw at the branch has gone


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=5), min_size=1, max_size=8))
def test_forks_are_where_later_paths_leave_the_new_part(lists):
    paths = [np.array(lists[place]) for place in tree_order(list(map(np.array, lists)))]
    forks = Forks(lambda: paths)

    def shared(left, right):
        return sum(
            np.array_equal(left[:n], right[:n]) for n in range(1, 1 + min(len(left), len(right)))
        )

    for place, path in enumerate(paths):
        old = max((shared(path, earlier) for earlier in paths[:place]), default=0)
        later = {shared(path, other) for other in paths[place + 1 :]}
        assert forks.of(place) == sorted(length for length in later if length > old)
