"""Constrained output on a random model, which left alone would follow no grammar."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Literal

import pytest
from pydantic import UUID4, BaseModel, Field

from logprobe_workers.engine.grammar.schema import prepared
from tests.support.oracle import assert_close, token_logprobs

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
    assert prepared(json.dumps(schema)) == schema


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
def test_a_bad_constraint_is_a_400(local, constraint):
    ask = partial(local.refusal, "/v1/completions", prompt="a", structured_outputs=constraint)
    with ThreadPoolExecutor() as pool:  # sent at once, the two share one compilation
        for error in pool.map(lambda stream: ask(stream=stream), [False, True]):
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


def test_a_schema_beside_json_object_holds(local):
    legs = {"type": "integer", "minimum": 0, "maximum": 8}
    schema = {"type": "object", "properties": {"legs": legs}, "required": ["legs"]}
    choice = local.chat("yes", seed=0, response_format={"type": "json_object", "schema": schema})
    assert json.loads(choice["message"]["content"])["legs"] in range(9)


def test_a_stop_token_waits_until_the_grammar_may_end(local):
    [seven] = local.workers.text.info.vocabulary.ids_by_piece[b"7"]
    fields = {"stop_token_ids": [seven], "logit_bias": {seven: 100}, "seed": 0}
    choice = local.complete("yes", structured_outputs={"regex": "[0-9]{3}[0-9]?"}, **fields)
    assert re.fullmatch("[0-689]{3}", choice["text"])
    assert choice["stop_reason"] == seven


def test_a_grammar_may_end_with_a_stop_token_and_allows_no_other(local):
    ids = local.workers.text.info.vocabulary.ids_by_piece
    fields = {"stop_token_ids": list(ids[b"7"]), "logit_bias": {ids[b"7"][0]: 100}, "seed": 0}
    choice = local.complete("yes", structured_outputs={"regex": "[0-6]{2}7"}, **fields)
    assert (len(choice["text"]), choice["stop_reason"]) == (2, ids[b"7"][0])
    choice = local.complete("yes", structured_outputs={"regex": "[0-6]+"}, **fields)
    assert choice["stop_reason"] is None


def test_pydantic_s_schemas_are_served_and_what_is_not_enforced_is_named(local):
    class Ring(BaseModel):
        id: UUID4
        colours: set[Literal["red", "blue"]] = Field(max_length=2)
        photo: Path = Field(json_schema_extra={"maxLength": 3})
        link: str = Field(max_length=3, json_schema_extra={"format": "iri"})

    schema = {"type": "json_schema", "json_schema": {"schema": Ring.model_json_schema()}}
    response = local.send(
        "/v1/completions", prompt="", seed=0, max_tokens=250, response_format=schema
    )
    assert Ring.model_validate_json(response.json()["choices"][0]["text"]).id.version == 4
    ignored = response.headers["x-ignored-fields"].split(", ")
    assert [name.rpartition(".")[2] for name in ignored] == ["format", "uniqueItems"]
