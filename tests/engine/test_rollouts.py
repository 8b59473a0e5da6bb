"""What a rollout carries, from the engine: the sampler's logprobs and masks, and routed experts."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from logprobe_workers.engine.head.views import mask_words
from logprobe_workers.engine.pools import Pools
from logprobe_workers.engine.runners.plain import PlainRunner
from logprobe_workers.engine.runners.routing import Routing
from logprobe_workers.engine.scheduling.masks import with_mask_ids
from logprobe_workers.engine.startup.hardware import cpu
from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.jobs import Sampling, Views
from logprobe_workers.messages.reports import Scores
from tests.support.bench import Bench, cpu_runner, job
from tests.support.families import WINDOW, family_model
from tests.support.oracle import assert_close, token_logprobs
from tests.support.rollouts import assert_routes_match, masks_of, sampled_from
from tests.support.traffic import Faulty

PROMPTS = [list(range(300, 330)), [*range(300, 320), 7, 8], [5]]
ROUTED = Views(routed_experts=True)
SAMPLERS = [
    Sampling(0.7, top_p=0.8),
    Sampling(0.7, top_k=2),
    Sampling(1.3, top_k=40, top_p=0.9, min_p=0.05, repetition_penalty=1.4),
    Sampling(0.02),  # most probabilities underflow
    Sampling(0),
]


def carrying(sampling, prompts=PROMPTS, **fields):
    views = Views(4, temperature=sampling.temperature or 1, processed=True)
    views = replace(views, sampling_mask=sampling.truncates)
    return job(*prompts, max_tokens=5, sampling=replace(sampling, seed=3), views=views, **fields)


def listed(reports):
    return [
        {name: [np.asarray(row).tolist() for row in column] for name, column in columns.items()}
        for columns in (report.generated.columns for report in reports)
    ]


@pytest.mark.parametrize("sampling", SAMPLERS, ids=range(len(SAMPLERS)))
def test_processed_values_and_masks_are_those_of_transformers_sampler(runner, eager, sampling):
    asked = carrying(sampling)
    settings = sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p
    for prompt, report in zip(PROMPTS, reports := Bench(runner).run(asked), strict=True):
        scores = report.generated
        rows = sampled_from(eager, prompt, scores["ids"], *settings, sampling.repetition_penalty)
        scale = min(1, 2 * sampling.temperature) or 1  # a low temperature magnifies every rounding
        assert_close(scale * scores["logprobs"], scale * rows[range(5), scores["ids"]])
        assert_close(scale * scores["top_logprobs"], scale * -np.sort(-rows)[:, :4])
        raw = token_logprobs(eager, [*prompt, *scores["ids"]])[-5:]
        assert_close(scores.raw_logprobs, raw)
        if sampling.truncates:
            assert [mask.tolist() for mask in scores["sampling_masks"]] == masks_of(rows)
    plain = Bench(runner).run(replace(asked, views=Views()))
    for name, twin in (("ids", "ids"), ("raw_logprobs", "logprobs")):
        assert [x[name] for x in listed(reports)] == [x[twin] for x in listed(plain)]


def test_they_have_the_same_bits_in_any_company(runner):
    jobs = [carrying(sampling, samples=2) for sampling in SAMPLERS]
    bench = Bench(Faulty(runner, overlaps=True), slots=60, step_tokens=7)
    tasks = list(map(bench.add, jobs))
    bench.finish()
    assert bench.stats.pauses
    together = [listed(bench.reports(task)) for task in tasks]
    for sampling, samples in zip(SAMPLERS, together, strict=True):
        for at, prompt in enumerate(PROMPTS):
            assert listed(Bench(runner).run(carrying(sampling, [prompt]))) == [samples[2 * at]]


def test_without_cuts_they_have_a_scorers_bits(runner):
    [report] = Bench(runner).run(carrying(Sampling(0.7), PROMPTS[:1]))
    ids = [*PROMPTS[0], *report.generated["ids"]]
    [echo] = Bench(runner).run(job(ids, prompt_views=Views(4, temperature=0.7)))
    for name in ("logprobs", "top_logprobs"):
        assert echo.scored[name][-5:].tolist() == report.generated[name].tolist()


@pytest.mark.parametrize("size", [1, 31, 32, 515])
def test_a_masks_bits_give_its_ids(size):
    probs = torch.rand(5, size, generator=torch.Generator().manual_seed(0)).round()
    probs[1], probs[2], probs[4] = 0, 1e-40, 0
    masks = with_mask_ids(Scores({"mask_words": mask_words(probs).numpy()}))["sampling_masks"]
    assert [mask.tolist() for mask in masks] == [row.nonzero()[:, 0].tolist() for row in probs]


def test_masks_beyond_their_limit_and_a_draw_of_nothing_fail_only_their_jobs(runner):
    bench, asked = Bench(runner), carrying(Sampling(top_k=10))
    fits, too_large = (bench.add(replace(asked, mask_limit=limit)) for limit in (150, 149))
    empty = bench.add(carrying(Sampling(top_k=10, allowed_ids=(7,), logit_bias=((7, -np.inf),))))
    bench.finish()
    assert bench.errors.keys() == {too_large, empty}
    assert "more than 149 ids" in str(bench.errors[too_large])
    assert "leave no token" in str(bench.errors[empty])
    assert isinstance(bench.errors[empty], RequestError)
    assert len(bench.reports(fits)) == len(PROMPTS)


def plain_runner(model):
    runner = PlainRunner(model, WINDOW, cpu(native=False).backend)
    runner.allocate(Pools(8, 8, WINDOW))
    return runner


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("qwen3_moe", cpu_runner),
        ("deepseek_v3", cpu_runner),  # its first layer is dense
        ("qwen3_next", cpu_runner),
        ("gpt_oss", lambda model: cpu_runner(model, native=False)),
        ("deepseek_v3", plain_runner),
    ],
    ids=["x86", "dense layer", "recurrent", "PyTorch's layers", "plain runner"],
)
def test_routed_experts_are_the_routers_choices_for_cached_tokens_too(name, start):
    runner, model = start(family_model(name)), family_model(name)
    bench = Bench(runner, step_tokens=16)
    bench.run(job(*PROMPTS, max_tokens=1))
    before, cached = bench.stats, job(*PROMPTS, views=ROUTED)
    assert_routes_match(bench.run(cached), cached, model)
    assert bench.stats.computed_tokens == before.computed_tokens
    assert bench.stats.head_rows == before.head_rows

    sampled = job(*PROMPTS, max_tokens=9, samples=2, sampling=Sampling(seed=1), views=ROUTED)
    bench = Bench(Faulty(runner, overlaps=runner.kind == "packed"), slots=44, step_tokens=7)
    assert_routes_match(bench.run(sampled), sampled, model)
    assert bench.stats.pauses


@pytest.mark.parametrize("name", ["llama", "scaled queries"])
def test_some_models_have_no_choices_to_report(name):
    assert Routing(family_model(name)).width == 0  # Llama 4's experts get no numbers
