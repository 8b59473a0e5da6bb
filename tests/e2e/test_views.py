"""The four views against a float64 computation from eager transformers."""

import numpy as np
import pytest
from scipy.special import softmax

from tests.support.http import assert_same, join_chunks
from tests.support.models import GPT2, SMOL
from tests.support.oracle import assert_close, distributions, hf_tokenizer

VIEWS = {
    "token_details": True,
    "post_sampling_probs": True,
    "top_p_logprobs": True,
    "nucleus_p": 0.9,
    "watch_tokens": [" the", 30000],
}
SAMPLER = {"temperature": 0.7, "top_k": 4, "seed": 1, "max_tokens": 3}


def assert_rank(rank, row, token):
    """Exact, but for neighbours closer than float32 can order."""
    assert (row > row[token] + 1e-4).sum() < rank <= (row >= row[token] - 1e-4).sum()


def check_entry(entry, row, watched, drawn):
    order, token = np.argsort(-row, kind="stable"), entry["id"]
    assert_close(entry["logprob"], row[token])
    assert_close(entry["entropy"], -(np.exp(row) * row).sum())
    assert_rank(entry["rank"], row, token)

    cumulative, nucleus = np.cumsum(np.exp(row[order])), entry["nucleus"]
    size, listed = nucleus["size"], entry["top_p_logprobs"]
    assert (
        np.searchsorted(cumulative, 0.9 - 1e-5)
        < size
        <= np.searchsorted(cumulative, 0.9 + 1e-5) + 1
    )
    assert_close(nucleus["mass"], cumulative[size - 1])
    assert (len(listed), nucleus["truncated"]) == (min(size, 256), size > 256)
    values = row[[other["id"] for other in listed]]
    assert_close(values, row[order[: len(listed)]])
    assert_close([other["logprob"] for other in listed], values)
    assert_close([other["nucleus_prob"] for other in listed], np.exp(values) / cumulative[size - 1])
    assert entry["in_top_p"] == (token in order[:size])

    kept = dict(zip(order[:4].tolist(), softmax(row[order[:4]] / 0.7), strict=True))
    assert [other["id"] for other in entry["watched"]] == watched
    for other in entry["watched"]:
        assert_close(other["logprob"], row[other["id"]])
        assert_rank(other["rank"], row, other["id"])
        assert other["in_top_p"] == (other["id"] in order[:size])
        assert other["prob"] == (
            pytest.approx(kept.get(other["id"], 0), abs=2e-4) if drawn else None
        )
    if drawn:
        assert_close(entry["prob"], kept[token])
        assert [other["id"] for other in entry["top_probs"]] == list(kept)[:3]
        assert_close([other["prob"] for other in entry["top_probs"]], list(kept.values())[:3])
    else:
        assert (entry["prob"], entry["top_probs"]) == (None, None)


@pytest.mark.parametrize("stream", [False, True])
def test_completions_at_echoed_and_generated_positions(gpt2, stream):
    prompt, ask = "The owl of Thé", gpt2.complete_streamed if stream else gpt2.complete
    choice = ask(prompt, echo=True, logprobs=3, **VIEWS, **SAMPLER)
    first, *entries = content = choice["logprobs"]["content"]
    assert first.keys() == entries[0].keys()
    known = {name for name, value in first.items() if value is not None}
    assert known == {"id", "token", "bytes", "text_offset", "byte_offset"}
    assert [entry["logprob"] for entry in content] == choice["logprobs"]["token_logprobs"]
    assert [entry["text_offset"] for entry in content] == choice["logprobs"]["text_offset"]
    for entry in content:
        assert choice["text"].encode().startswith(bytes(entry["bytes"]), entry["byte_offset"])
    rows = distributions(GPT2, [entry["id"] for entry in content])
    for place, entry in enumerate(entries):
        check_entry(entry, rows[place], [262, 30000], drawn=place >= len(entries) - 3)
    assert max(entry["nucleus"]["size"] for entry in entries) > 1000


def test_chat_streamed_and_not(smol):
    tokenizer, messages = hf_tokenizer(SMOL), [{"role": "user", "content": "Name a bird."}]
    fields = {"messages": messages, "top_logprobs": 3} | VIEWS | SAMPLER
    [plain] = smol.post("/v1/chat/completions", **fields)["choices"]
    [streamed] = join_chunks(smol.chunks("/v1/chat/completions", **fields))
    assert streamed["message"] == plain["message"]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    for choice in (plain, streamed):
        entries = choice["logprobs"]["content"]
        rows = distributions(SMOL, ids + [entry["id"] for entry in entries])[len(ids) - 1 : -1]
        for entry, row in zip(entries, rows, strict=True):
            check_entry(entry, row, [*tokenizer.encode(" the"), 30000], drawn=True)
            assert choice["message"]["content"].startswith(entry["token"], entry["text_offset"])


def test_the_nucleus_defaults_to_top_p(gpt2):
    def nucleus(**fields):
        choice = gpt2.complete("The cat", top_p_logprobs=True, max_tokens=1, **fields)
        return choice["logprobs"]["content"][0]["nucleus"]

    assert_same(nucleus(top_p=0.3), nucleus(nucleus_p=0.3))
    assert nucleus() == {"size": 50257, "mass": 1, "truncated": True}
