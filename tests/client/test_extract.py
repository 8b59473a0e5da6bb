"""The fields of a JSON reply, against a greedy decoding with eager transformers."""

import json
import math
import re
from itertools import accumulate
from typing import Literal

import numpy as np
import pandas as pd
import pydantic
import pytest
from scipy.special import logsumexp

import logprobe
from logprobe.scoring.extracting import fields_of
from logprobe_workers.engine.grammar.compiler import GrammarCompiler
from logprobe_workers.messages.jobs import Grammar
from tests.client.support import CHAT
from tests.support.oracle import assert_close, distributions, hf_tokenizer


class Bird(pydantic.BaseModel):
    name: Literal["wren", "pea", "pear", "é林"]
    sings: bool
    count: Literal[1, 12, 3]


def greedy(local, messages):
    """Writes a bird. Returns each token's bytes, logprob, and logprob among those allowed."""
    folder, vocabulary = local.model, local.workers.text.info.vocabulary
    tokenizer, steps = hf_tokenizer(folder), []
    grammar = Grammar("json", json.dumps(Bird.model_json_schema()), "schema", after_space=True)
    matcher = GrammarCompiler(tokenizer, vocabulary).compile(grammar)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    while not matcher.is_accepting():
        allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
        row = distributions(folder, ids)[-1]
        ids.append(best := int(allowed[row[allowed].argmax()]))
        assert matcher.consume_token(best)
        steps.append((vocabulary.pieces[best], row[best], row[best] - logsumexp(row[allowed])))
    return steps


def test_each_field_has_its_probability_and_share(served, local):
    prompts = pd.Series([CHAT[3]["content"], CHAT[1:2]], [5, 2])
    results = served.extract(prompts, Bird, system=CHAT[0]["content"])
    result = results[0]
    pieces, *logprobs = zip(*greedy(local, [CHAT[0], CHAT[3]]), strict=True)
    data = b"".join(pieces)
    assert result.value == json.loads(data)
    owners = np.repeat(range(len(pieces)), list(map(len, pieces)))
    spans = re.search(rb'(?s):\s*?( ?".*?").*:\s*?( ?\w+).*:\s*?( ?\d+.)', data).regs[1:]
    for field, (start, end) in zip(result.fields.values(), spans, strict=True):
        expected = np.array(logprobs)[:, np.unique(owners[start:end])].sum(1)
        assert_close(np.log([field.prob, field.share]), expected)
        assert field.value == result.value[field.path]
    wide, long = results.to_frame(), results.to_frame("fields")
    assert list(wide)[:4] == ["name", "name.prob", "name.share", "sings"]
    assert wide["count.share"][2] == results[1].fields["count"].share
    assert long.path[2].tolist() == ["name", "sings", "count"]


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        ('{"|a|": "|x|", "|b|": |true|}', {"a": ("x", 2, 4), "b": (True, 6, 7)}),
        ('{"a":| |3|,|\n| "b":| null|}', {"a": (3, 1, 3), "b": (None, 6, 6)}),
        ('["|x|","|y|"]', {"[0]": ("x", 0, 2), "[1]": ("y", 2, 4)}),
        ("[[|1|2|, |3]|, [|]|, -1.|5e3|]", {
            "[0][0]": (12, 1, 3), "[0][1]": (3, 3, 4), "[1]": ([], 5, 6), "[2]": (-1500.0, 7, 9),
        }),
        (r'{"a\"]": |"\|"|,}\\|"|, "b.c": |{}|}', {
            r'["a\"]"]': ('",}\\', 0, 4), '["b.c"]': ({}, 5, 6),
        }),
        (r'{"林": {"é": |"🦜|\ud83e\udd9c"|, "n":| null|}}', {
            "林.é": ("🦜🦜", 0, 2), "林.n": (None, 4, 4),
        }),
        ('{"a": {"b": 1}, |"a": |false|}', {"a": (False, 1, 2)}),
        # A thought, the template's space and the end token have no bytes in the content.
        ("||98765432109876543|210|", {"value": (98765432109876543210, 2, 4)}),
        ('||"a"|', {"value": ("a", 2, 2)}),
    ],
)  # fmt: skip
def test_which_tokens_decide_a_field(pieces, expected):
    pieces = pieces.split("|")
    offsets = accumulate((len(piece.encode()) for piece in pieces[:-1]), initial=0)
    entries = [
        {"byte_offset": offset, "logprob": -(2**at), "allowed_logprob": -(2**at) / 1024}
        for at, offset in enumerate(offsets)
    ]
    fields = fields_of("".join(pieces), entries)
    assert list(fields) == list(expected)
    for field, (value, first, last) in zip(fields.values(), expected.values(), strict=True):
        total = -sum(2**at for at in range(first, last + 1))
        assert (field.value, field.logprob, field.share) == (value, total, math.exp(total / 1024))


@pytest.mark.parametrize(
    ("schema", "options", "cause"),
    [
        (Bird, {"max_tokens": 3}, "cut off after 3 tokens"),
        ("object", {}, "`schema` must be a JSON schema"),
        ({"type": "array", "uniqueItems": True}, {}, "uniqueItems"),
    ],
)
def test_what_cannot_be_extracted_is_named(served, schema, options, cause):
    with pytest.raises(logprobe.InputError, match=re.escape(cause)):
        served.extract("a", schema, **options)


def test_the_share_is_before_temperature_and_truncation(local, tiny_folder):
    allowed, sampling = [300, 310, 320, 330], {"temperature": 0.5, "top_k": 2, "seed": 0}
    fields = {"allowed_token_ids": allowed, "allowed_logprobs": True, "token_details": True}
    reply = local.post("/v1/completions", prompt=[1, 340], max_tokens=3, **fields | sampling)
    entries = reply["choices"][0]["logprobs"]["content"]
    ids = [entry["id"] for entry in entries]
    rows = distributions(tiny_folder, [1, 340, *ids])[1:-1]
    expected = rows[range(3), ids] - logsumexp(rows[:, allowed], axis=1)
    assert_close([entry["allowed_logprob"] for entry in entries], expected)
