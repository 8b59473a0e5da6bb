"""Replies that are written in pieces hold what whole ones would."""

import numpy as np
import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from logprobe_workers.text.tokens.vocabulary import Vocabulary
from serve_app.api.http import writes
from serve_app.api.replies import alternatives, lazy_json
from serve_app.api.replies.lazy_json import LazyList, encode, encode_items
from serve_app.api.replies.spelling import Spelling
from tests.support.http import assert_same

PIECES = (b"a", b"a", b'",', b"", b"\0", b"\xc3", "é".encode(), b"a", b"b", b"b")
VOCABULARY = Vocabulary(PIECES, frozenset(), frozenset(), False)
HELLO = [{"role": "user", "content": "The wren"}]
_JSON = st.recursive(
    st.none() | st.integers(0, 9) | st.text("a\0,\\"),
    lambda inner: st.lists(inner) | st.dictionaries(st.text("a\0"), inner),
)


@given(_JSON)
def test_lazy_lists_at_any_depth(content):
    def lazy(value):
        if isinstance(value, list):
            return LazyList([encode_items(value)] if len(value) == 2 else map(lazy, value))
        return {k: lazy(v) for k, v in value.items()} if isinstance(value, dict) else value

    assert b"".join(encode(lazy(content))) == orjson.dumps(content)


@given(st.integers(0, 999), st.integers(1, 4), st.integers(0, 10), st.booleans())
def test_fragments_give_what_objects_would(seed, rows, count, as_ids):
    random, spelling = np.random.default_rng(seed), Spelling(VOCABULARY, as_ids)
    ids = np.array([[random.integers(10), *random.permutation(10)[:count]] for _ in range(rows)])
    values = np.float32([-np.inf, 0, -1e-9, *-random.exponential(3, 7)])[ids]
    objects, lists = [], []
    for row, logprobs in zip(ids.tolist(), alternatives.finite(values).tolist(), strict=True):
        others = list(zip(row[1:], logprobs[1:], strict=True))
        objects.append(keyed := {spelling.keys[row[0]]: logprobs[0]})
        for token, value in others:
            if token != row[0]:
                key = spelling.keys[token]
                keyed[f"token_id:{token}" if key in keyed else key] = value
        lists.append(
            [{"token": spelling.names[t], "logprob": v, "bytes": [*PIECES[t]]} for t, v in others]
        )
    assert alternatives.keyed(ids, values, spelling) == encode_items(objects)
    assert encode_items(
        alternatives.as_entries(ids[:, 1:], values[:, 1:], spelling)
    ) == encode_items(lists)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/completions", {"prompt": ["The wren sings", "a"], "echo": True, "token_details": 1}),
        ("/v1/completions", {"prompt": "The wren", "prompt_logprobs": 3, "logprobs": 3}),
        ("/v1/chat/completions", {"messages": HELLO, "logprobs": True, "max_tokens": 9}),
        ("/v1/choices", {"prompt": "The", "choices": [" wren sings at dawn"], "token_details": 1}),
        ("/completion", {"prompt": "The", "n_predict": 9, "n_probs": 3}),
        ("/generate", {"inputs": "The", "parameters": {"details": True, "top_n_tokens": 3}}),
        ("/tokenize", {"prompt": "The wren sings at dawn", "return_offsets": True}),
    ],
)
def test_small_pieces_make_the_same_reply(local, monkeypatch, path, fields):
    def reply():
        response = local.send(path, seed=1, **fields)
        assert response.status_code == 200, response.text
        varying = ("id", "created", "usage", "timings")
        content = {name: value for name, value in response.json().items() if name not in varying}
        return content, "content-length" in response.headers

    whole, has_length = reply()
    monkeypatch.setattr(lazy_json, "_VALUES_PER_BLOCK", 7)
    monkeypatch.setattr(writes, "_WRITE_BYTES", 50)
    in_pieces, still_has_length = reply()
    assert_same(in_pieces, whole)
    assert (has_length, still_has_length) == (True, False)


def test_a_large_echo_is_never_held_whole(local, monkeypatch):
    sizes, coalesced = [], writes.coalesced

    def noting(pieces):
        for data in coalesced(pieces):
            sizes.append(len(data))
            yield data

    monkeypatch.setattr("serve_app.api.http.request_handler.coalesced", noting)
    fields = {"echo": True, "max_tokens": 0, "logprobs": 250, "token_details": True}
    response = local.send("/v1/completions", prompt=[list(range(3, 259))] * 4, **fields)
    assert len(response.content) == sum(sizes) > 20e6
    assert max(sizes) < 1e6
