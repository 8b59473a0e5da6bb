"""Constrained output on a random model, which left alone would follow no grammar."""

import json
import re
import threading

import pytest

from tests.support.oracle import assert_close, token_logprobs
from workers.engine.grammar.schema import close_objects

OPEN = {
    "type": "object",
    "properties": {"bird": {"enum": ["wren", "owl"]}, "sings": {"type": "boolean"}},
    "required": ["bird", "sings"],
}
SCHEMA = OPEN | {"additionalProperties": False}
CHAIN = {
    "$ref": "#/$defs/0",
    "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(4000)}
    | {"4000": {"type": "null"}},
}
AS_FORMAT = {"type": "json_schema", "json_schema": {"name": "bird", "schema": SCHEMA}}


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": AS_FORMAT},
        {"structured_outputs": {"json": SCHEMA}},
        {"structured_outputs": {"json": json.dumps(SCHEMA)}},
        {"structured_outputs": {"json": OPEN}},
        {
            "structured_outputs": {
                "json": {"$defs": {"a": OPEN}, "$ref": "#/$defs/a", "examples": []}
            }
        },
    ],
)
def test_json_schema(local, fields):
    choice = local.chat("yes", seed=0, **fields)
    answer = json.loads(choice["message"]["content"])
    assert choice["finish_reason"] == "stop"
    assert answer in [{"bird": b, "sings": s} for b in ("wren", "owl") for s in (True, False)]


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        OPEN | {"additionalProperties": True},
        OPEN | {"required": ["unlisted"]},
        OPEN | {"minProperties": 3},
        {"allOf": [OPEN, {"properties": {"age": {}}, "required": ["age"]}]},
        {"$defs": {"a": OPEN}, "$ref": "#/$defs/a", "required": ["age"]},
        {"const": OPEN},
        {"properties": {"a": {}}, "const": {"a": 1, "b": 2}},
        {"properties": {"p": OPEN}, "patternProperties": {"^p": {"required": ["age"]}}},
        {"$defs": {"a": OPEN}, "$ref": "#/other/a"},
    ],
)
def test_objects_stay_open_where_closing_would_change_the_meaning(schema):
    assert json.loads(close_objects(json.dumps(schema))) == schema


def test_json_object(local):
    fields = {"response_format": {"type": "json_object"}, "logit_bias": {3 + ord("}"): 100}}
    assert json.loads(local.complete("yes", temperature=0, **fields)["text"]) == {}


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"[0-9]{2}-(é|🦉)"}, r"[0-9]{2}-(é|🦉)"),
        ({"choice": ["a.b", 'say "x"\n', "pea", "pear"]}, r'a\.b|say "x"\n|pea|pear'),
    ],
)
def test_every_sample_follows_its_own_copy_of_the_grammar(local, constraint, pattern):
    reply = local.post(
        "/v1/completions", prompt="a", n=16, seed=0, temperature=9, structured_outputs=constraint
    )
    texts = {choice["text"] for choice in reply["choices"]}
    assert len(texts) > 1
    assert all(re.fullmatch(pattern, text) for text in texts)


def test_logprob_stays_raw_and_prob_shows_the_mask(local, tiny_folder):
    fields = {"post_sampling_probs": True, "token_details": True, "logprobs": 20}
    choice = local.complete([1, 300], structured_outputs={"regex": "[78]{3}"}, **fields)
    entries = choice["logprobs"]["content"]
    expected = token_logprobs(tiny_folder, [1, 300, *(entry["id"] for entry in entries)])[1:]
    assert_close([entry["logprob"] for entry in entries], expected)
    for entry in entries:
        assert {other["token"] for other in entry["top_probs"]} == {"7", "8"}
        assert sum(other["prob"] for other in entry["top_probs"]) == pytest.approx(1)


@pytest.mark.parametrize(
    "constraint",
    [
        {"regex": "("},
        {"json": {"type": "wat"}},
        {"json": "{"},
        {"json": {"$ref": "#/nowhere"}},
        {"json": {"type": "string", "minLength": 3, "maxLength": 1}},
        {"json": {"enum": ["x" * 200_000]}},
        {"json": '{"const": 18446744073709551617}'},  # would give 18446744073709552000
        {"json": {"enum": [2**53 + 1]}},
        {"json": "[" * 1020 + "]" * 1020},
        {"choice": []},
        {"regex": "a?b?" * 30_000},  # would compile for minutes
        {"json": CHAIN},  # would overflow the stack
        {"regex": "a", "choice": ["a"]},
        {"grammar": "root ::= x"},
    ],
    ids=lambda constraint: str(constraint)[:30],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_constraint_is_a_400(local, constraint, stream):
    error = local.refusal(
        "/v1/completions", prompt="a", structured_outputs=constraint, stream=stream
    )
    assert error["param"].startswith("structured_outputs")


def test_other_requests_run_while_a_grammar_compiles(local, monkeypatch):
    compiler = local.workers.engine._grammars
    real, compiling, may_finish = compiler.compile, threading.Event(), threading.Event()

    def slow(grammar):
        compiling.set()
        assert may_finish.wait(120)
        return real(grammar)

    monkeypatch.setattr(compiler, "compile", slow)
    texts = []
    waiting = threading.Thread(
        target=lambda: texts.append(
            local.complete("a", structured_outputs={"choice": ["7"]})["text"]
        )
    )
    waiting.start()
    assert compiling.wait(120)
    assert local.complete("a", max_tokens=3, ignore_eos=True)["finish_reason"] == "length"
    assert not texts
    may_finish.set()
    waiting.join()
    assert texts == ["7"]
