"""Splitting, placement and the scaling policy, without a cluster."""

import asyncio
import pickle
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from logprobe_workers.messages.images import Image, PlacedImage
from logprobe_workers.messages.jobs import GenerationJob
from serve_app.cluster.scaling import BacklogPolicy
from serve_app.dispatch.announcements import Announcer
from serve_app.dispatch.partitioning import Part, prompts_of, select, split
from serve_app.dispatch.placement import Placer
from serve_app.settings import Settings
from tests.cluster.load import random_ids
from tests.support.server import wait_until

NAMES = ["a", "b"]


def job_of(prompts, max_tokens=0):
    return GenerationJob(tuple(map(np.array, prompts)), (max_tokens,) * len(prompts))


def distinct_prefixes(prompts):
    nodes = {}
    for prompt in prompts:
        node = None
        for token in prompt:
            node = nodes.setdefault((node, token), len(nodes))
    return len(nodes)


def place(placer, prompt, salt="", names=NAMES, finish=True, max_tokens=0):
    job = job_of([prompt], max_tokens)
    hint = placer.hint(split(job, 1)[0], job.prompts, salt)
    chosen = hint.choose(names)
    if finish:
        hint.close()
    return chosen


@given(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=4), min_size=1), st.integers(1, 9))
def test_parts_hold_each_prompt_once_and_know_their_work(outlines, most_parts):
    prompts = [[t for seed in outline for t in random_ids(seed, 300)] for outline in outlines]
    parts = split(job_of(prompts), most_parts)
    assert 1 <= len(parts) <= most_parts
    assert sorted(at for part in parts for at in part.places) == list(range(len(prompts)))
    for part in parts:
        assert part.shareable == distinct_prefixes(prompts[at] for at in part.places)


def test_cuts_fall_between_headers_even_when_that_is_uneven():
    headers = [0] * 26 + [1] * 20 + [2] * 22 + [3] * 20
    prompts = [random_ids(h, 500) + random_ids(10 + at, 50) for at, h in enumerate(headers)]
    parts = split(job_of(prompts), 4)
    assert sorted(sorted({headers[at] for at in part.places}) for part in parts) == [
        [header] for header in range(4)
    ]


def test_a_small_batch_stays_whole():
    assert len(split(job_of([random_ids(seed, 50) for seed in range(20)]), 8)) == 1


def test_a_batch_under_one_header_is_spread_over_all_replicas():
    job = job_of([random_ids(0, 1000) + random_ids(seed, 40) for seed in range(1, 401)])
    placer, names = Placer(100_000), list("abcd")
    chosen = [placer.hint(part, job.prompts, "").choose(names) for part in split(job, 4)]
    assert sorted(chosen) == names


def test_a_prefix_keeps_its_replica_until_that_is_overloaded():
    placer, header = Placer(100_000), random_ids(0, 300)
    home = place(placer, header)
    assert {place(placer, header + random_ids(seed, 9)) for seed in range(50)} == {home}
    streams = [place(placer, header, finish=False, max_tokens=4000) for _ in range(40)]
    assert streams[:3] == [home] * 3
    assert abs(streams.count("a") - streams.count("b")) <= 2


def test_two_ingresses_agree_on_where_a_prefix_goes():
    async def homes():
        hearing, sent = Placer(100_000), []

        async def send(placements):
            hearing.learn(pickle.loads(pickle.dumps(placements)))
            sent.extend(placements)

        telling, headers = Placer(100_000, Announcer(send)), [random_ids(s, 300) for s in range(8)]
        told = [place(telling, header) for header in headers]
        await asyncio.to_thread(wait_until, lambda: len(sent) >= len(headers))
        return told, [place(hearing, [*header, 7]) for header in reversed(headers)][::-1]

    told, heard = asyncio.run(homes())
    assert told == heard
    assert set(told) == set(NAMES)


def test_the_front_scales_out_by_default_only_on_many_cores(monkeypatch):
    for cores, most in ((2, (1, 1)), (16, (4, 2)), (192, (8, 8))):
        monkeypatch.setattr("serve_app.settings.available_cores", lambda cores=cores: cores)
        settings = Settings(models=[{}])
        assert (settings.max_ingress_replicas, settings.models[0].max_tokenizer_replicas) == most


def test_another_salt_is_another_prefix():
    placer, prompt = Placer(100_000), random_ids(0, 300)
    assert place(placer, prompt, "one") != place(placer, prompt, "other")


def test_memory_is_bounded_by_the_cache_and_by_the_living_replicas():
    placer = Placer(1000)
    for seed in range(200):
        place(placer, random_ids(seed, 300), names=["a", str(seed // 50)])
    assert set(placer._replicas) == {"a", "3"}
    for replica in placer._replicas.values():
        assert replica.load == 0
        assert 0 < sum(replica.prefixes.values()) == replica.remembered <= 1000


def test_a_retry_avoids_the_failed_replica_unless_it_is_the_only_one():
    placer, job = Placer(1000), job_of([random_ids(0, 300)])
    failed = place(placer, job.prompts[0])
    hint = placer.hint(split(job, 1)[0], job.prompts, "", avoid={failed})
    assert hint.choose(NAMES) != failed
    assert hint.choose([failed]) == failed
    assert pickle.loads(pickle.dumps(hint)) is None


def test_load_follows_the_replica_that_accepts_and_ends_with_the_hint():
    placer, job = Placer(1000), job_of([random_ids(0, 300)])
    hint = placer.hint(split(job, 1)[0], job.prompts, "")
    assert hint.choose(NAMES) == "a"
    hint.accepted_by("b")
    assert [replica.load for replica in placer._replicas.values()] == [0, 301]
    hint.close()
    hint.choose(NAMES)  # a router on another thread may be late
    assert [replica.load for replica in placer._replicas.values()] == [0, 0]


@pytest.mark.parametrize(
    ("requests", "tokens", "was_used", "wanted"),
    [(0, 0, 0, 0), (0, 0, 0.2, 1), (96, 10, 1, 3), (1, 2000, 1, 4)],
)
def test_the_policy_follows_the_larger_of_requests_and_tokens(requests, tokens, was_used, wanted):
    context = SimpleNamespace(
        current_num_replicas=2,
        total_num_requests=requests,
        config=SimpleNamespace(target_ongoing_requests=32),
        aggregated_metrics={
            "backlog_tokens": dict.fromkeys(NAMES, tokens),
            "was_used": {"a": was_used, "b": 0},
        },
    )
    assert BacklogPolicy(1000)(context)[0] == wanted


def test_prompts_are_split_and_placed_by_their_images():
    names = "abababab"
    placed = {name: (PlacedImage(Image(name * 64, {}), np.arange(1, 1100)),) for name in "ab"}
    prompts = [[7] * 1100 + random_ids(seed, 8) for seed in range(len(names))]
    job = replace(job_of(prompts), images=tuple(map(placed.get, names)))
    placer, parts = Placer(10**6), split(job, 2)
    assert [set(select(job, part.places).images) for part in parts] in (
        [{placed["a"]}, {placed["b"]}],
        [{placed["b"]}, {placed["a"]}],
    )
    chosen = []
    for at in range(len(names)):
        hint = placer.hint(Part([at], 1108, 0), prompts_of(job), "")
        chosen.append(hint.choose(NAMES))
        hint.close()
    assert chosen == list(names)
