"""An engine with a vision tower on the tiny families, and its comparison with their oracles."""

from dataclasses import replace
from functools import cache

import numpy as np

from logprobe_workers.checkpoints.checkpoint import open_checkpoint
from logprobe_workers.engine.core import EngineCore
from logprobe_workers.engine.startup.hardware import cpu
from logprobe_workers.engine.startup.loading import load_whole
from logprobe_workers.messages.jobs import ChoicesJob, Question, Sampling, Views
from logprobe_workers.messages.options import ModelOptions
from tests.support.bench import Bench, job
from tests.support.oracle import assert_scores_match
from tests.support.seeing import picture, seeing_folder, seeing_oracle

LABELS = ([300], [301, 302], [301, 303, 304])


def load(folder, hardware=None, **settings):
    options = ModelOptions(model=str(folder), device="cpu", **settings)
    return load_whole(open_checkpoint(options, weights=True), options, hardware or cpu())


@cache
def loaded(name):
    model = load(seeing_folder(name))
    assert model.cannot_see_because is None
    return model


class SeeingBench(Bench):
    def __init__(self, model, slots=512, step_tokens=512, runner=None, **pools):
        runner = runner or model.runner
        super().__init__(runner, slots, step_tokens, **{"feature_tokens": 1000} | pools)
        self.core = EngineCore(runner, step_tokens, 256, model.tower)


@cache
def ask(name, *parts):
    """The prompt for texts, and for pictures as the arguments of `picture`."""
    return seeing_oracle(name).ask(*(x if isinstance(x, str) else picture(*x) for x in parts))


def echo(name, *prompts, max_tokens=3, **fields):
    """Scores and continues the prompts. The oracle cannot take a generated placeholder."""
    ban = ((seeing_oracle(name).model.config.image_token_id, -100),)
    fields = {"sampling": Sampling(seed=0, logit_bias=ban), "top_k": 2} | fields
    ids, images = [x.ids for x in prompts], tuple(x.images for x in prompts)
    return job(*ids, max_tokens=max_tokens, images=images, **fields)


def choices(*prompts):
    labels = tuple(map(np.array, LABELS))
    return ChoicesJob(tuple(Question(x.ids, labels, images=x.images) for x in prompts), Views(2))


def is_text(seen):
    """For each position but the first, whether it lies outside all images."""
    positions = np.arange(1, len(seen.ids))
    inside = [(placed.start <= positions) & (positions < placed.stop) for placed in seen.images]
    return ~np.any([0 * positions, *inside], axis=0)


def assert_echoes_match(reports, name, *prompts, oracle=None):
    for report, seen in zip(reports, prompts, strict=True):
        rows = (oracle or seeing_oracle(name)).distributions(seen, report.generated["ids"])
        given, text = len(seen.ids) - 1, is_text(seen)
        assert report.scored["ids"].tolist() == seen.ids[1:].tolist()
        assert_scores_match(report.scored.rows(text), rows[:given][text])
        assert_scores_match(report.generated, rows[given:-1])


def assert_choices_match(reports, name, *prompts):
    pairs = [(seen, label) for seen in prompts for label in LABELS]
    for report, (seen, label) in zip(reports, pairs, strict=True):
        rows = seeing_oracle(name).distributions(seen, label)
        assert_scores_match(report.scored, rows[len(seen.ids) - 1 : -1])


def numbers(reports):
    """All logprobs of the reports, for a comparison of their bits."""
    parts = (part for x in reports for part in (x.scored, x.generated) if part is not None)
    return np.concatenate([part["logprobs"] for part in parts]).tolist()


def with_inputs(seen, **inputs):
    """The prompt with other inputs for its only image."""
    [placed] = seen.images
    image = replace(placed.image, digest="changed", inputs={**placed.image.inputs, **inputs})
    return replace(seen, images=(replace(placed, image=image),))
