"""The rules for every route."""

import codecs
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serve_app.api.dialects.chat import ChatBody
from serve_app.api.dialects.choices import ChoicesBody
from serve_app.api.dialects.completions import CompletionBody
from serve_app.api.dialects.decisions import DecisionBody
from serve_app.api.dialects.tokenizer import DetokenizeBody, TokenizeBody
from tests.support.local import local_server

HELLO = [{"role": "user", "content": "yes"}]
PREDICATE = {"type": "predicate", "instructions": "Is it?"}
VALID = {
    "/v1/completions": (CompletionBody, {"prompt": "yes", "max_tokens": 2}),
    "/v1/chat/completions": (ChatBody, {"messages": HELLO, "max_tokens": 2}),
    "/v1/choices": (ChoicesBody, {"prompt": "yes", "choices": [" a", " the"]}),
    "/v1/decisions": (DecisionBody, {"input": "yes", "questions": [PREDICATE]}),
    "/tokenize": (TokenizeBody, {"prompt": "yes"}),
    "/detokenize": (DetokenizeBody, {"tokens": [300]}),
}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


@pytest.mark.parametrize(
    ("path", "field", "value", "words"),
    [
        *[
            ("/v1/completions", *case)
            for case in [
                ("prompt", None, "required"),
                *[("prompt", bad, "prompt") for bad in ([], [[]], [1, "a"], [True], [1.5], {}, 7)],
                *[("prompt", [bad], "511") for bad in (-1, 512)],
                ("prompt", [2**63], "token id"),
                ("prompt", [5] * 257, "257 tokens. This model's maximum context length is 256"),
                ("prompt", [5] * 256, "no room"),
                ("prompt", ["a"] * 2049, "2048"),
                ("max_tokens", -1, "0"),
                ("logprobs", 257, "256"),
                ("n", 129, "128"),
                ("best_of", 129, "128"),
                ("temperature", -1, "0"),
                ("temperature", "nan", "finite"),
                ("top_p", 1.5, "1"),
                ("stop", ["a"] * 65, "64"),
                ("stop", "a" * 1025, "1024"),
                ("stop_token_ids", [512], "511"),
                ("logit_bias", {"512": 1}, "511"),
                ("logit_bias", {"x": 1}, "token id"),
                ("logit_bias", {"1": 101}, "100"),
                ("min_tokens", 3, "2"),
                ("watch_tokens", [5] * 1025, "1024"),
                ("watch_tokens", ["the owl"], "' owl'"),
                ("suffix", "x", "not supported"),
                ("typical_p", 0.5, "not supported"),
                ("guided_regex", "a", "not supported"),
                ("use_beam_search", True, "not supported"),
            ]
        ],
        ("/v1/chat/completions", "messages", [], "at least 1"),
        ("/v1/chat/completions", "messages", [{"role": "user", "content": [IMAGE]}], "image_url"),
        ("/v1/chat/completions", "messages", [{"role": "function", "content": ""}], "role"),
        ("/v1/chat/completions", "top_logprobs", 2, "`logprobs`"),
        ("/v1/chat/completions", "tools", [{"type": "function"}], "tools[0].name"),
        ("/v1/chat/completions", "chat_template_kwargs", {"chat_template": "x"}, "may not"),
        ("/v1/choices", "choices", [], "at least 1"),
        ("/v1/choices", "choices", ["a", ""], "empty"),
        ("/v1/choices", "choices", ["a", "a"], "duplicates"),
        ("/v1/choices", "choices", [str(n) for n in range(1025)], "1024"),
        ("/v1/choices", "choices", [[5] * 255], "256"),
        ("/v1/choices", "terminator", "1" * 1025, "1024"),
        ("/v1/choices", "items", [{"prompt": "a", "terminator": "."}], "terminator"),
        ("/v1/choices", "suffix", "x", "not supported"),
        ("/v1/choices", "max_nodes", 8193, "8192"),
        (
            "/v1/decisions",
            "input",
            [{"role": "user", "content": [{"type": "input_image"}]}],
            "image",
        ),
        ("/detokenize", "tokens", [512], "511"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_refusal_names_the_field_and_the_limit(local, path, field, value, words):
    error = local.refusal(path, **VALID[path][1] | {field: value})
    assert error["param"].startswith(field)
    assert field in error["message"]
    assert words in error["message"]


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"{", b"\xff", b'{"prompt": "\\ud800"}', b'{"prompt": NaN}', b"[" * 100_000],
    ids=lambda body: str(body[:20]),
)
def test_a_body_that_is_no_json_object(local, body):
    response = local.http.post("/v1/completions", content=body)
    assert (response.status_code, response.json()["error"]["type"]) == (
        400,
        "invalid_request_error",
    )


def test_depth_counts_brackets_outside_strings_only(local):
    def nested(depth):
        return json.loads("[" * depth + "]" * depth)

    fields = {"prompt": [1], "max_tokens": 0, "user": '\\"' + "[" * 200}
    local.post("/v1/completions", metadata=nested(63), **fields)
    assert "64" in local.refusal("/v1/completions", metadata=nested(64), **fields)["message"]


def test_millions_of_empty_arrays_are_refused_unparsed(local):
    response = local.http.post("/v1/completions", content=b'{"user": [' + b"[]," * 2_500_000)
    assert "more arrays and objects" in response.json()["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_body_is_json_whatever_its_type(local, encoding):
    body = codecs.encode('{"prompt": "é", "echo": true, "max_tokens": 0}', encoding)
    response = local.http.post(
        "/v1/completions", content=body, headers={"content-type": "text/csv"}
    )
    assert response.json()["choices"][0]["text"] == "é"


@pytest.mark.parametrize("path", VALID)
def test_every_optional_field_may_be_null(local, path):
    schema, fields = VALID[path]
    response = local.send(
        path, **dict.fromkeys([*schema.model_fields, *schema.unsupported]) | fields
    )
    assert response.status_code == 200
    assert "x-ignored-fields" not in response.headers


def test_neutral_and_unknown_fields(local):
    fields = {
        "max_tokens": 2,
        "tools": [],
        "tool_choice": "none",
        "user": "u",
        "store": True,
        "wat": 1,
        "a\r\nb: é": 2,
    }
    for stream in (False, True):
        response = local.send("/v1/chat/completions", messages=HELLO, n=1, stream=stream, **fields)
        assert response.status_code == 200
        assert response.headers["x-ignored-fields"] == "wat, a%0D%0Ab%3A%20%C3%A9"


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        ("/v1/chat/completions", {"messages": [HELLO[0] | {"hue": 1}] * 2}, "messages.hue"),
        ("/v1/chat/completions", {"messages": [HELLO[0] | {"refusal": None}]}, None),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "text", "text": "a", "hue": 1}]}]},
            "messages.content.hue",
        ),
        ("/v1/completions", {"prompt": "a", "stream_options": {"hue": 1}}, "stream_options.hue"),
        (
            "/v1/choices",
            {"choices": ["a"], "items": [{"messages": [HELLO[0] | {"hue": 1}], "id": 7}]},
            "items.id, items.messages.hue",
        ),
    ],
)
def test_unknown_fields_are_named_at_any_depth(local, path, fields, named):
    short = {"max_tokens": 1} if "completions" in path else {}
    response = local.send(path, **short, **fields)
    assert (response.status_code, response.headers.get("x-ignored-fields")) == (200, named)


def test_an_option_inside_an_item_is_refused(local):
    items = [{"prompt": "a"}, {"prompt": "b", "terminator": "."}]
    error = local.refusal("/v1/choices", 400, choices=["a"], items=items)
    assert error["param"] == "items[1].terminator"


def test_unknown_models_and_routes(local):
    error = local.refusal("/v1/completions", 404, model="gpt-4", prompt="a")
    assert error["code"] == "model_not_found"
    local.refusal("/v1/embeddings", 404)
    local.refusal("/v1/models", 405)


def test_a_reply_too_large_is_refused_before_the_engine_sees_it(local):
    steps = local.workers.engine.stats.steps
    error = local.refusal("/v1/completions", prompt=[[5] * 200] * 320, echo=True, logprobs=256)
    assert "16000000" in error["message"]
    for repeats in ("echo", "return_token_ids"):
        fields = {"prompt": [[5] * 200] * 640, "n": 128, "max_tokens": 0, repeats: True}
        assert "16000000" in local.refusal("/v1/completions", **fields)["message"]
    assert local.workers.engine.stats.steps == steps


_LEAVES = st.sampled_from([None, True, 0, -1, 1, 3, 2**63, -(2**70), 0.5, 1e300, "", "a", "all"])
_KEYS = st.sampled_from(
    ["type", "role", "content", "text", "json", "regex", "choice", "1", "prompt"]
)
_JSON = st.recursive(
    _LEAVES, lambda inner: st.lists(inner) | st.dictionaries(_KEYS, inner), max_leaves=5
)


@pytest.mark.parametrize("path", VALID)
@settings(max_examples=150)
@given(st.data())
def test_no_value_of_any_field_is_a_server_error(local, path, data):
    schema, fields = VALID[path]
    changes = data.draw(
        st.dictionaries(st.sampled_from(list(schema.model_fields)), _JSON, max_size=2)
    )
    response = local.send(path, **fields | changes)
    assert response.status_code in (200, 400, 404), response.text
    assert "server_error" not in response.text


def test_strict_openai(tiny_folder):
    with local_server(tiny_folder, strict_openai=True) as strict:
        assert strict.refusal("/v1/completions", prompt="a", wat=1)["param"] == "wat"
        choice = strict.complete("a", max_tokens=1, top_k=3)
        assert set(choice) == {"index", "text", "logprobs", "finish_reason"}
        chunks = strict.chunks("/v1/chat/completions", messages=HELLO, max_tokens=1)
        assert not any("stop_reason" in chunk["choices"][0] for chunk in chunks)
        assert (
            "rank" in strict.chat("a", max_tokens=1, token_details=True)["logprobs"]["content"][0]
        )
