import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from logprobe_workers.engine.kernels.reference.draw import draw, probabilities
from logprobe_workers.engine.kernels.reference.transfer import SharedMemory
from logprobe_workers.messages.jobs import Sampling, StopRules, Views
from tests.support.bench import Bench, cpu_runner, job
from tests.support.drawing import settings_of
from tests.support.models import tiny_model

SIZE = 3001
PROMPT = [1, 7, 7, 30]
UPLOAD = SharedMemory().upload
EVERY_PROBABILITY = Views(post_sampling=True, extra_ids=tuple(range(512)))


def probs_for(rows, samplings):
    return probabilities(rows.clone(), settings_of(samplings), UPLOAD)


def drawn_from(runner, eager, *jobs):
    """For each job and generated token: what came before, the model's logits, and the sampler's
    probabilities. The jobs share their steps."""
    bench = Bench(runner)
    tasks = [bench.add(each) for each in jobs]
    bench.finish()
    for task, each in zip(tasks, jobs, strict=True):
        [report], prompt = bench.reports(task), each.prompts[0].tolist()
        ids = [*prompt, *report.generated["ids"].tolist()]
        with torch.inference_mode():
            rows = eager(torch.tensor([ids])).logits[0, len(prompt) - 1 : -1].double()
        for place, probs in enumerate(report.generated["extra_probs"]):
            yield (
                each,
                ids[: len(prompt) + place],
                rows[place].clone(),
                torch.tensor(probs).double(),
            )


def logits(rows=1):
    return 3 * torch.randn(rows, SIZE, generator=torch.Generator().manual_seed(0))


def test_a_batch_of_different_settings_equals_transformers_processors():
    temperature, top_k, top_p = TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper
    min_p = MinPLogitsWarper
    cases = [
        (Sampling(), []),
        (Sampling(temperature=0.3), [temperature(0.3)]),
        (Sampling(temperature=0), [top_k(1)]),
        (Sampling(top_k=7), [top_k(7)]),
        (Sampling(top_k=10**9), []),
        (Sampling(top_p=0.9), [top_p(0.9)]),
        (Sampling(top_p=0), [top_k(1)]),
        (Sampling(min_p=0.02), [min_p(0.02)]),
        (
            Sampling(1.5, 200, 0.8, 0.05),
            [temperature(1.5), top_k(200), top_p(0.8), min_p(0.05)],
        ),
        (
            Sampling(0.5, 40, 0.95, 0.05, temperature_last=True),
            [top_k(40), top_p(0.95), min_p(0.05), temperature(0.5)],
        ),
    ]
    raw = logits(len(cases))
    together = probs_for(raw, [sampling for sampling, _ in cases])
    for row, (sampling, processors) in enumerate(cases):
        scores = raw[row : row + 1].double()
        for processor in processors:
            scores = processor(torch.tensor([[*PROMPT, 9]]), scores)
        expected = scores.softmax(-1)[0]
        alone = probs_for(raw[row : row + 1], [sampling])[0]
        for probs in (together[row], alone):
            torch.testing.assert_close(probs.double(), expected, rtol=1e-4, atol=1e-30)


def test_repetition_penalties_equal_transformers_processors(runner, eager):
    samplings = [
        Sampling(seed=0, repetition_penalty=1.7),
        Sampling(1.5, 200, 0.8, 0.05, repetition_penalty=0.6, seed=1),
    ]
    jobs = [
        job(prompt, max_tokens=5, sampling=sampling, views=EVERY_PROBABILITY)
        for prompt, sampling in zip([PROMPT, [9] * 11], samplings, strict=True)
    ]
    for each, ids, row, probs in drawn_from(runner, eager, *jobs):
        own, scores = each.sampling, row[None]
        for processor in (
            RepetitionPenaltyLogitsProcessor(own.repetition_penalty),
            *(TemperatureLogitsWarper(own.temperature), TopKLogitsWarper(own.top_k or 512)),
            *(TopPLogitsWarper(own.top_p), MinPLogitsWarper(own.min_p)),
        ):
            scores = processor(torch.tensor([ids]), scores)
        torch.testing.assert_close(probs, scores.softmax(-1)[0], rtol=1e-4, atol=1e-30)


def test_bias_and_openai_penalties_count_only_generated_tokens(runner, eager):
    bias = ((7, 12.0), (3, 12.0))
    sampling = Sampling(presence_penalty=0.5, frequency_penalty=0.25, logit_bias=bias, seed=0)
    biased = job(PROMPT, max_tokens=6, sampling=sampling, views=EVERY_PROBABILITY)
    for _, ids, expected, probs in drawn_from(runner, eager, biased):
        generated = ids[len(PROMPT) :]
        expected[[7, 3]] += 12
        for token in set(generated):
            expected[token] -= 0.5 + 0.25 * generated.count(token)
        torch.testing.assert_close(probs, expected.softmax(-1), rtol=1e-4, atol=0)
    assert len(set(generated)) < len(generated)


def test_a_penalty_sees_a_prompt_that_came_wholly_from_the_cache(runner):
    bench = Bench(runner)
    penalised = job(
        PROMPT,
        max_tokens=1,
        samples=3,
        sampling=Sampling(repetition_penalty=3),
        views=EVERY_PROBABILITY,
    )
    first, *others = (report.generated["extra_probs"] for report in bench.run(penalised))
    bench.run(job([40, 41, 42, 43, 44]))
    for probs in [*others, bench.run(penalised)[0].generated["extra_probs"]]:
        np.testing.assert_allclose(probs, first, rtol=1e-5)


def test_min_tokens_bans_stop_ids_until_it_is_reached(runner, eager):
    stops = StopRules(token_ids=frozenset([2]), min_tokens=2)
    held = job(
        PROMPT, max_tokens=3, sampling=Sampling(seed=0), stops=stops, views=EVERY_PROBABILITY
    )
    assert [probs[2] > 0 for *_, probs in drawn_from(runner, eager, held)] == [False, False, True]


@pytest.mark.parametrize(
    ("sampling", "kept"),
    [
        (Sampling(temperature=0), [4]),
        (Sampling(top_k=2), [4, 8]),
        (Sampling(top_p=0.6), [4, 8, 70]),
    ],
)
def test_ties_go_to_the_lower_id(sampling, kept):
    tied = torch.full((1, SIZE), -50.0)
    tied[0, [900, 70, 8, 4]] = 1
    assert probs_for(tied, [sampling])[0].nonzero()[:, 0].tolist() == kept


@pytest.mark.parametrize("temperature", [1e-300, 1e-8])
def test_a_vanishing_temperature_is_greedy(temperature):
    samplings = [Sampling(temperature=temperature)]
    assert draw(logits(), settings_of(samplings), UPLOAD).item() == logits().argmax().item()
    assert probs_for(logits(), samplings).max().item() == 1


def test_frequencies_fit_the_reported_probabilities(runner):
    sampling, views = Sampling(temperature=1.5, top_k=12, seed=11), Views(12, post_sampling=True)
    reports = Bench(runner).run(
        job(PROMPT, max_tokens=1, samples=4000, sampling=sampling, views=views)
    )
    ids, probs = reports[0].generated["drawn_ids"][0], reports[0].generated["drawn_probs"][0]
    assert len({token // 256 for token in ids}) > 1, "both levels of the draw must be exercised"
    counts = np.bincount([report.generated["ids"][0] for report in reports], minlength=512)[ids]
    assert counts.sum() == 4000
    assert chisquare(counts, probs.astype(float) / probs.sum(dtype=float) * 4000).pvalue > 0.01


def test_a_seed_gives_the_same_sample_whatever_else_runs(runner):
    seeded = job(PROMPT, max_tokens=30, samples=3, sampling=Sampling(seed=-5, top_p=0.95))
    alone = [report.generated["ids"].tolist() for report in Bench(runner).run(seeded)]
    bench = Bench(runner, step_tokens=3)
    bench.add(job([4] * 40, [1, 7], max_tokens=20, sampling=Sampling(top_k=3)))
    assert [report.generated["ids"].tolist() for report in bench.run(seeded)] == alone
    assert len(set(map(tuple, alone))) == 3


RELEASED_SAMPLES = [
    (Sampling(seed=0), [471, 329, 258, 177, 480, 116, 397, 80]),
    (Sampling(0.7, top_p=0.9, seed=2**63 + 5), [112, 375, 342, 56, 468, 350, 406, 327]),
    (
        Sampling(1.3, 40, 0.95, 0.05, temperature_last=True, seed=-1),
        [295, 221, 256, 258, 145, 423, 78, 256],
    ),
    (
        Sampling(frequency_penalty=1, repetition_penalty=1.5, logit_bias=((9, 4),), seed=7),
        [212, 362, 145, 376, 246, 9, 133, 31],
    ),
]


@pytest.mark.parametrize("views", [Views(), Views(post_sampling=True)], ids=["plain", "viewed"])
@pytest.mark.parametrize("native", [True, False], ids=["native", "reference"])
def test_seeded_samples_never_change(native, views):
    bench = Bench(cpu_runner(tiny_model(), native=native))
    for sampling, expected in RELEASED_SAMPLES:
        reports = bench.run(job(PROMPT, max_tokens=8, samples=2, sampling=sampling, views=views))
        assert reports[1].generated["ids"].tolist() == expected
