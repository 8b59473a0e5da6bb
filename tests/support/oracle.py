"""The oracle for numbers: untouched eager transformers in float32, normalised in float64."""

from functools import cache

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
def distributions(model, ids, temperature=1):
    """Row i is the log-distribution after ids[: i + 1]. `model` is a name or a model."""
    model = eager_model(model) if isinstance(model, str) else model
    logits = model(torch.tensor([[int(token) for token in ids]]), use_cache=False).logits[0]
    return (logits.double() / temperature).log_softmax(-1).numpy()


def token_logprobs(model, ids):
    """The logprob of every token but the first."""
    return distributions(model, ids)[np.arange(len(ids) - 1), list(ids[1:])]


def assert_close(actual, expected):
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE)


def assert_scores_match(scores, rows):
    """`rows` are the oracle's distributions at the positions that `scores` covers."""
    assert len(scores) == len(rows)
    if len(rows):
        assert_close(scores["logprobs"], rows[np.arange(len(rows)), scores["ids"]])
        top_ids, top_logprobs = scores["top_ids"], scores["top_logprobs"]
        assert_close(top_logprobs, np.take_along_axis(rows, top_ids.astype(int), 1))
        assert_close(top_logprobs, -np.sort(-rows)[:, : top_ids.shape[1]])
        twins = top_ids == scores["ids"][:, None]
        assert (top_logprobs[twins] == scores["logprobs"][twins.any(1)]).all()
