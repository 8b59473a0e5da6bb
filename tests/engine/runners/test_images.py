"""Images in the packed runner, on PyTorch's layers and on the x86 kernels."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from logprobe_workers.engine.kernels.program import Inject
from logprobe_workers.engine.runners.packed import PackedRunner
from logprobe_workers.engine.startup.hardware import cpu
from tests.support.adapters import save_trained, stored_adapter
from tests.support.attention import assert_images_attend_both_ways
from tests.support.families import WINDOW, family_model
from tests.support.image_feeds import (
    error_of,
    feed_of,
    language_model,
    logits_after,
    tokens_of,
    unchecked_runner,
)
from tests.support.oracle import TOLERANCE
from tests.support.seeing import SEEING, picture, seeing_oracle

QWENS = ["qwen2_5_vl", "qwen3_vl", "qwen3_5"]
BACKENDS = pytest.mark.parametrize("native", [False, True], ids=["PyTorch", "x86"])


@cache
def runner_for(name, native):
    return unchecked_runner(name, cpu(native))


@cache
def two_images(name, following=(5, 6, 7), first_slot=0):
    seen = seeing_oracle(name).ask("A", picture(0), "and", picture(1, 16, 32), "Is it?")
    return tokens_of(name, seen, following, first_slot)


@cache
def text(name):
    return tokens_of(name, seeing_oracle(name).ask("Snow is white"), first_slot=110)


def at_once(runner, tokens):
    return logits_after(runner, [[(tokens, 0, len(tokens.ids))]], tokens)[0]


@BACKENDS
@pytest.mark.parametrize("name", SEEING)
def test_images_give_the_oracles_numbers_however_they_are_cut(name, native):
    runner, trunk, words = runner_for(name, native), two_images(name), text(name)
    end, inside = len(trunk.ids), np.flatnonzero(trunk.is_image)[2]
    branch = two_images(name, (8, 9, 10), first_slot=20).sharing(trunk, end - 3)
    cut = trunk.last_visible[inside] + 1  # inside the first image, unless that must be whole
    steps = [
        [(words, 0, 5), (trunk, 0, cut)],
        # The rest of that image is computed again, as after an eviction.
        [(trunk, inside, end - 3), (branch, end - 3, end - 1), (words, 5, len(words.ids))],
        [(trunk, end - 3, end - 2), (branch, end - 1, end)],
        *([(trunk, at, at + 1)] for at in (end - 2, end - 1)),
    ]
    sequences = trunk, branch, words
    results = logits_after(runner, steps, *sequences)
    for tokens, logits in zip(sequences, results, strict=True):
        alone = at_once(runner, tokens)
        assert max(error_of(logits, tokens), error_of(alone, tokens)) <= TOLERANCE
        assert logits.equal(alone) or runner.backend.executor is None


@pytest.mark.parametrize("window", [None, 7, 150])
def test_an_image_attends_both_ways_in_pytorch(window):
    assert_images_attend_both_ways(cpu(native=False).backend, window, 2e-5, has_same_bits=False)


def without_level(level):
    return lambda x: replace(x, features=x.features.index_fill(1, torch.tensor(level), 0))


def with_axes(*axes):
    return lambda x: replace(x, rope_positions=x.rope_positions[:, axes])


def unshifted(tokens):
    """Text goes on from its place in the context."""
    places = np.arange(len(tokens.ids))[:, None]
    positions = np.where(tokens.is_image[:, None], tokens.rope_positions, places)
    return replace(tokens, rope_positions=positions)


FAULTS = {
    "no features": (SEEING, lambda x: replace(x, is_image=x.is_image & False)),
    "features a place late": (SEEING, lambda x: replace(x, features=x.features.roll(1, 0))),
    "no features after layer 0": (["qwen3_vl"], without_level(1)),
    "no features after layer 1": (["qwen3_vl"], without_level(2)),
    "height for time": (QWENS, with_axes(1, 1, 2)),
    "time for height": (QWENS, with_axes(0, 0, 2)),
    "time for width": (QWENS, with_axes(0, 1, 0)),
    "unshifted text": (QWENS, unshifted),
    "a causal mask": (["gemma3"], lambda x: replace(x, last_visible=np.arange(len(x.ids)))),
}


@pytest.mark.parametrize(
    ("fault", "name"), [(fault, name) for fault, (names, _) in FAULTS.items() for name in names]
)
def test_a_fault_would_show_in_the_text_after_the_images(fault, name):
    tokens = two_images(name)
    logits = at_once(runner_for(name, False), FAULTS[fault][1](tokens))
    error = error_of(logits[-6:], replace(tokens, expected=tokens.expected[-6:]))
    assert error > 100 * TOLERANCE


@BACKENDS
def test_an_adapters_embedding_leaves_the_features_alone(native, tmp_path):
    runner, seen = runner_for("gemma3", native), two_images("gemma3")
    targets = {"target_modules": ["embed_tokens"], "save_embedding_layers": False}
    save_trained(language_model("gemma3"), tmp_path, **targets)
    # A sequence that is all image, but for its last token.
    tokens = replace(seen, is_image=np.arange(4) < 3, features=seen.features[seen.is_image])
    feed, hidden = feed_of(runner, (tokens, 0, 4)), []
    with torch.inference_mode():
        runner.survey([feed_of(runner, (seen, 0, 4))])
        runner.adapters.load(1, stored_adapter(tmp_path))
        for adapter in (0, 1):
            runner.forward(replace(feed, adapters=np.array([adapter])))
            hidden.append(runner.hidden_states(torch.arange(4)))
    assert (hidden[0] == hidden[1]).all(1).tolist() == [True, True, True, False]


def test_a_model_of_text_has_no_stage_for_images():
    runner = PackedRunner(family_model("gemma3"), WINDOW, cpu(native=False).backend)
    backbone, _ = runner.trace()
    assert not any(isinstance(stage, Inject) for stage in backbone.stages)
    assert [buffer.size for buffer in backbone.inputs] == [1, 1]
    assert runner.cannot_see_because == "it has no vision tower"
    assert runner_for("qwen3_5", False).cannot_see_because is None
