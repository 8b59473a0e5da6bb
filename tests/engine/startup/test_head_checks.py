"""Start-up's checks of the kernels after the logits catch what they are there for."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from logprobe_workers.engine.kernels.reference.draw import draw
from logprobe_workers.engine.kernels.reference.summary import exponentiate, summarise
from logprobe_workers.engine.runners.runner import UnsupportedModelError
from logprobe_workers.engine.startup.hardware import cpu
from logprobe_workers.engine.startup.head_checks import check_draw, check_summary

REFERENCE, RUNNER = cpu(native=False).backend, SimpleNamespace(vocab_size=515)


@pytest.mark.parametrize(
    ("error", "words"), [(1e-3, "entropies or variances differ"), (1e-6, "with its company")]
)
def test_moments_that_follow_the_number_of_rows(error, words):
    def wrong(logits, count):
        rows, *best = summarise(logits, count)
        return replace(rows, exponentiate=lambda x: exponentiate(x) + error * len(x)), *best

    with pytest.raises(UnsupportedModelError, match=words):
        check_summary(replace(REFERENCE, summarise=wrong), RUNNER)


def test_probabilities_that_follow_the_number_of_rows():
    def wrong(logits, settings, upload, probs):
        tokens = draw(logits, settings, upload, probs)
        probs *= 1 + 1e-6 * len(logits)
        return tokens

    with pytest.raises(UnsupportedModelError, match="with its company"):
        check_draw(replace(REFERENCE, draw=wrong), RUNNER)
