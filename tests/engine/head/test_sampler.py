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

from tests.support.bench import Bench, job
from workers.engine.head.sampler import draw
from workers.engine.scheduling.sequence import Continuation, Sequence
from workers.messages.jobs import Sampling, StopRules, Views

SIZE = 3001
PROMPT = [1, 7, 7, 30]


def sequence(sampling, generated=(), **fields):
    continuation = Continuation(job(PROMPT, sampling=sampling, **fields), 0, 8, None, None)
    made = Sequence(0, np.array(PROMPT), "", score_from=4, views=Views(), continuation=continuation)
    made.length += len(generated)
    made.tokens[4 : made.length] = generated
    return made


def logits(rows=1):
    return 3 * torch.randn(rows, SIZE, generator=torch.Generator().manual_seed(0))


def test_a_batch_of_different_settings_equals_transformers_processors():
    temperature, top_k, top_p = TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper
    penalty, min_p = RepetitionPenaltyLogitsProcessor, MinPLogitsWarper
    cases = [
        (Sampling(), []),
        (Sampling(temperature=0.3), [temperature(0.3)]),
        (Sampling(temperature=0), [top_k(1)]),
        (Sampling(top_k=7), [top_k(7)]),
        (Sampling(top_k=10**9), []),
        (Sampling(top_p=0.9), [top_p(0.9)]),
        (Sampling(top_p=0), [top_k(1)]),
        (Sampling(min_p=0.02), [min_p(0.02)]),
        (Sampling(repetition_penalty=1.7), [penalty(1.7)]),
        (
            Sampling(1.5, 200, 0.8, 0.05, repetition_penalty=0.6),
            [penalty(0.6), temperature(1.5), top_k(200), top_p(0.8), min_p(0.05)],
        ),
        (
            Sampling(0.5, 40, 0.95, 0.05, temperature_last=True),
            [top_k(40), top_p(0.95), min_p(0.05), temperature(0.5)],
        ),
    ]
    raw = logits(len(cases))
    together = draw(raw.clone(), [sequence(sampling, [9]) for sampling, _ in cases]).probs
    for row, (sampling, processors) in enumerate(cases):
        scores = raw[row : row + 1].double()
        for processor in processors:
            scores = processor(torch.tensor([[*PROMPT, 9]]), scores)
        expected = scores.softmax(-1)[0]
        alone = draw(raw[row : row + 1].clone(), [sequence(sampling, [9])]).probs[0]
        for probs in (together[row], alone):
            torch.testing.assert_close(probs.double(), expected, rtol=1e-4, atol=1e-30)


def test_bias_and_openai_penalties_count_only_generated_tokens():
    sampling = Sampling(presence_penalty=0.5, frequency_penalty=0.25, logit_bias=((3, 2.0),))
    expected = logits()[0].double()
    expected[3] += 2
    expected[9] -= 0.5 + 2 * 0.25
    expected[30] -= 0.5 + 0.25
    probs = draw(logits(), [sequence(sampling, [9, 30, 9])]).probs[0]
    torch.testing.assert_close(probs.double(), expected.softmax(-1), rtol=1e-4, atol=0)


def test_min_tokens_bans_stop_ids_until_it_is_reached():
    stops = StopRules(token_ids=frozenset([2]), min_tokens=2)
    batch = [sequence(Sampling(), tokens, stops=stops) for tokens in ([9], [9, 9])]
    assert (draw(logits(2), batch).probs[:, 2] > 0).tolist() == [False, True]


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
    assert draw(tied, [sequence(sampling)]).probs[0].nonzero()[:, 0].tolist() == kept


@pytest.mark.parametrize("temperature", [1e-300, 1e-8])
def test_a_vanishing_temperature_is_greedy(temperature):
    draws = draw(logits(), [sequence(Sampling(temperature=temperature))])
    assert draws.tokens.item() == logits().argmax().item()
    assert draws.probs.max().item() == 1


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
