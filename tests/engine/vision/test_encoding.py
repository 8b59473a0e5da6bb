"""The tower within the steps: its budget, its cache of features, and its failures."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

from logprobe_workers.engine.vision import layers
from logprobe_workers.engine.vision.run import spend
from logprobe_workers.messages.jobs import IdLists, Views
from tests.engine.vision.support import (
    SeeingBench,
    ask,
    assert_echoes_match,
    choices,
    echo,
    is_text,
    loaded,
    numbers,
    with_inputs,
)
from tests.support.bench import job
from tests.support.oracle import assert_close
from tests.support.seeing import seeing_oracle
from tests.support.traffic import Faulty

SMOL, QWEN = "smolvlm", "qwen3_vl"


def pictures(name, count):
    return [ask(name, (seed,), "Is it a wren?") for seed in range(count)]


@pytest.mark.parametrize("name", [SMOL, QWEN])
def test_a_stream_gets_a_token_after_each_operation_of_the_tower(monkeypatch, name):
    def watched(multiplications):
        tokens_at_operation.append(bench.stats.generated_tokens)
        spend(multiplications)

    [seen], bench, tokens_at_operation = pictures(name, 1), SeeingBench(loaded(name), 512, 1), []
    monkeypatch.setattr(layers, "spend", watched)
    monkeypatch.setattr(layers, "_QUERIES_AT_ONCE", 7)
    monkeypatch.setattr(layers, "_ROWS_AT_ONCE", 7)
    bench.add(job([300], max_tokens=70))
    assert_echoes_match(bench.run(echo(name, seen)), name, seen)
    # Five tiles, each with 8 products and 16 patches; or an embedding, two blocks, three mergers
    # and 48 patches.
    operations = {SMOL: 5 * (8 + 3), QWEN: 1 + 2 * (4 + 7) + 3 * 2}[name]
    assert np.diff(tokens_at_operation).tolist() == [1] * (operations - 1)


def test_a_tiles_padding_is_hidden_from_its_patches(monkeypatch):
    monkeypatch.setattr(layers, "_QUERIES_AT_ONCE", 7)
    [seen] = pictures(SMOL, 1)
    mask = seen.images[0].image.inputs["pixel_attention_mask"].copy()
    mask[:, 1, 8:] = 0
    seen = with_inputs(seen, pixel_attention_mask=mask)
    seen = replace(seen, inputs=seen.inputs | {"pixel_attention_mask": torch.tensor(mask)})
    assert_echoes_match(SeeingBench(loaded(SMOL)).run(echo(SMOL, seen)), SMOL, seen)


def test_the_tower_takes_its_cost_from_the_steps_prefill():
    bench = SeeingBench(loaded(SMOL), step_tokens=8)
    bench.add(echo(SMOL, *pictures(SMOL, 1)))
    bench.add(job(range(300, 400), top_k=0))
    fed = []
    while not bench.stats.encoded_images:
        before = bench.stats.computed_tokens
        bench.step()
        fed.append(bench.stats.computed_tokens - before)
    assert fed[0] == 8
    assert min(fed) == 4


@pytest.mark.parametrize(("kept", "runs"), [(0, 6), (2, 5), (3, 3)])
def test_features_are_kept_within_their_bound_by_least_recent_use(kept, runs):
    first, second, third = pictures(QWEN, 3)
    bench = SeeingBench(loaded(QWEN), feature_tokens=kept * len(first.images[0].positions))
    for place, seen in enumerate([first, second, third, second, first, third]):
        # Another word in front leaves the prefix tree nothing to share.
        ids = np.append(300 + place, seen.ids[1:])
        bench.run(echo(QWEN, replace(seen, ids=ids), max_tokens=0))
    assert bench.stats.encoded_images == runs


def test_requests_that_come_together_run_the_tower_once_for_each_image():
    bench = SeeingBench(loaded(SMOL), feature_tokens=0)
    for text in ("Snow?", "A pear?", "Is it a wren?"):
        for seed in range(3):
            bench.add(choices(ask(SMOL, (seed,), text)))
    bench.finish()
    assert (bench.errors, bench.stats.encoded_images) == ({}, 3)


def test_another_salt_or_a_flush_shares_no_features():
    bench, asked = SeeingBench(loaded(SMOL)), echo(SMOL, *pictures(SMOL, 1))
    for each in (asked, asked, replace(asked, salt="other")):
        bench.run(each)
    assert bench.stats.encoded_images == 2
    bench.core.flush_cache()
    bench.run(asked)
    assert bench.stats.encoded_images == 3


@pytest.mark.parametrize(
    ("name", "pools"),
    [(QWEN, {}), ("qwen3_5", {"states": 10}), ("gemma3", {"sliding_slots": 36})],
)
@pytest.mark.parametrize("overlaps", [False, True])
def test_preemption_and_eviction_change_no_bit(name, pools, overlaps):
    model, prompts = loaded(name), pictures(name, 4)
    jobs = [echo(name, seen, max_tokens=20, samples=2) for seen in prompts]
    expected = [numbers(SeeingBench(model).run(each)) for each in jobs[::3]]
    slots, runner = 2 * len(prompts[0].ids) + 12, Faulty(model.runner, overlaps)
    bench = SeeingBench(model, slots, 7, runner, feature_tokens=0, **pools)
    tasks = list(map(bench.add, jobs))
    bench.finish()
    assert not bench.errors
    assert bench.stats.pauses > 0
    assert [numbers(bench.reports(task)) for task in tasks[::3]] == expected


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("fault", ["NaN", "shape", "memory"])
def test_a_bad_image_fails_only_its_requests(fault, overlaps):
    model, (good, other) = loaded(QWEN), pictures(QWEN, 2)
    pixels = other.images[0].image.inputs["pixel_values"]
    # This one has no memory of its own, so only its copy is too large.
    huge = np.broadcast_to(pixels[:1], (1 << 40, pixels.shape[1]))
    changed = {"NaN": pixels * np.nan, "shape": pixels[:-1], "memory": huge}[fault]
    bench = SeeingBench(model, runner=Faulty(model.runner, overlaps))
    bad = [bench.add(echo(QWEN, with_inputs(other, pixel_values=changed))) for _ in range(2)]
    assert_echoes_match(bench.run(echo(QWEN, good, other)), QWEN, good, other)
    status = 503 if fault == "memory" else 500
    assert {task: error.status for task, error in bench.errors.items()} == dict.fromkeys(
        bad, status
    )


@pytest.mark.parametrize("name", [QWEN, "gemma3"])
def test_a_step_that_runs_out_of_memory_is_repeated_without_the_tower(name):
    class Small(Faulty):
        def forward(self, feed):
            if len(feed.tokens) > 12:
                raise torch.OutOfMemoryError
            return super().forward(feed)

    model, prompts = loaded(name), pictures(name, 2)
    bench = SeeingBench(model, runner=Small(model.runner, True))
    assert_echoes_match(bench.run(echo(name, *prompts)), name, *prompts)
    assert bench.stats.encoded_images == 2


@pytest.mark.parametrize("steps", [3, 200])
def test_no_pixels_outlive_their_request(steps):
    [seen], bench = pictures(SMOL, 1), SeeingBench(loaded(SMOL), step_tokens=1)
    pixels = seen.images[0].image.inputs["pixel_values"].copy()
    task = bench.add(echo(SMOL, with_inputs(seen, pixel_values=pixels)))
    for _ in range(steps):
        bench.core.step()
    assert bench.stats.encoded_images == (steps == 200)
    bench.core.remove(task)
    assert_echoes_match(bench.run(echo(SMOL, seen)), SMOL, seen)
    left, pixels, task = weakref.ref(pixels), None, None
    gc.collect(1)
    assert left() is None


def test_views_and_extra_ids_have_a_row_for_every_position():
    [seen], start = pictures(SMOL, 1), 2
    counts = 1 + np.arange(len(seen.ids) - start) % 2
    lists = IdLists(counts, 300 + np.arange(counts.sum()), start)
    fields = {"prompt_views": Views(entropy=True), "starts": (start,), "extra_ids": (lists,)}
    [report] = SeeingBench(loaded(SMOL), step_tokens=7).run(echo(SMOL, seen, **fields))
    rows = seeing_oracle(SMOL).distributions(seen)[start - 1 : -1]
    text = is_text(seen)[start - 1 :]
    assert_close(report.scored["entropies"], -(np.exp(rows) * rows).sum(1) * text)
    places = np.arange(len(rows)).repeat(counts)
    assert_close(report.extra["logprobs"], rows[places, lists.ids] * text[places])
