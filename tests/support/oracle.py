"""The oracle for numbers: untouched eager transformers in float32, normalised in float64."""

from functools import cache, lru_cache

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TOLERANCE = 2e-4


@cache
def eager_model(name):
    return AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    ).eval()


@cache
def float64_model(name):
    return AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float64, attn_implementation="eager"
    ).eval()


@cache
def hf_tokenizer(name):
    return AutoTokenizer.from_pretrained(name)


@torch.inference_mode()
def _logits(model, ids):
    model = eager_model(model) if isinstance(model, str) else model
    return model(torch.tensor([ids]), use_cache=False).logits[0]


_recent_logits = lru_cache(maxsize=32)(_logits)


def distributions(model, ids, temperature=1):
    """Row i is the log-distribution after ids[: i + 1]. `model` is a name or a model."""
    ids = tuple(map(int, ids))
    # A test may change a model that it holds, and the logits of a long text are too large to keep.
    is_kept = isinstance(model, str) and len(ids) <= 64
    logits = (_recent_logits if is_kept else _logits)(model, ids)
    return (logits.double() / temperature).log_softmax(-1).numpy()


def token_logprobs(model, ids):
    """The logprob of every token but the first."""
    return distributions(model, ids)[np.arange(len(ids) - 1), list(ids[1:])]


def assert_close(actual, expected):
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert actual.shape == expected.shape
    with np.errstate(invalid="ignore"):
        is_close = (abs(actual - expected) <= TOLERANCE).all()
    if not is_close:  # numpy's assertion is slow, but allows for infinities and explains itself
        np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE)


def assert_scores_match(scores, rows):
    """`rows` are the oracle's distributions at the positions that `scores` covers."""
    assert len(scores) == len(rows)
    if len(rows):
        assert_close(scores["logprobs"], rows[np.arange(len(rows)), scores["ids"]])
        top_ids, top_logprobs = scores["top_ids"], scores["top_logprobs"]
        assert_close(top_logprobs, np.take_along_axis(rows, top_ids.astype(int), 1))
        assert_close(top_logprobs, torch.from_numpy(rows).topk(top_ids.shape[1]).values)
        twins = top_ids == scores["ids"][:, None]
        assert (top_logprobs[twins] == scores["logprobs"][twins.any(1)]).all()
