"""Random arrivals and cancellations of requests with images, in caches that are far too small."""

import pickle
from functools import cache

import numpy as np
import pytest

from tests.engine.vision.support import SeeingBench, ask, choices, echo, loaded, numbers
from tests.support.traffic import Faulty

ROUNDS = 2
POOLS = {
    "smolvlm": [{}],
    "qwen3_vl": [{}],
    "qwen3_5": [{"states": 6}, {"states": 12}],
    "gemma3": [{"sliding_slots": 36}, {"sliding_slots": 50}],
}
PARTS = [
    ((0,), "Snow?"),
    ((0,), "A pear?"),
    ((1,), "Snow?"),
    ((0,), "or", (2, 16, 16)),
    ("The owl", (1,)),
    ("Snow is white.",),
]


class AsAnotherRank(Faulty):
    def forward(self, feed):
        return self._runner.forward(pickle.loads(pickle.dumps(feed)))


@cache
def jobs_and_numbers(name):
    prompts = [ask(name, *parts) for parts in PARTS]
    jobs = [echo(name, seen, max_tokens=8, samples=2) for seen in prompts]
    jobs += [choices(*prompts[:3]), echo(name, *prompts[1:5], max_tokens=0)]
    longest = max(len(seen.ids) for seen in prompts) + 10
    return jobs, [numbers(SeeingBench(loaded(name)).run(job)) for job in jobs], longest


@pytest.mark.parametrize("seed", range(ROUNDS))
@pytest.mark.parametrize("name", POOLS)
def test_every_request_gets_the_bits_that_it_has_alone(name, seed):
    (jobs, expected, longest), random = jobs_and_numbers(name), np.random.default_rng(seed)
    pools = random.choice(POOLS[name]) | {"feature_tokens": int(random.choice([0, 25, 50]))}
    sizes = int(longest * random.uniform(1, 3)), int(random.choice([3, 8, 40]))
    runner = AsAnotherRank(loaded(name).runner, overlaps=seed % 2 == 1)
    bench, kept = SeeingBench(loaded(name), *sizes, runner, **pools), {}
    for place in random.integers(len(jobs), size=7).tolist():
        kept[task := bench.add(jobs[place])] = place
        for _ in range(random.integers(8)):
            bench.step()
        if random.random() < 0.25:
            bench.core.remove(task)
            del kept[task]
    bench.finish()
    assert not bench.errors
    assert [numbers(bench.reports(task)) for task in kept] == [expected[x] for x in kept.values()]
