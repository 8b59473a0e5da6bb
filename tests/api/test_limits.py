"""Each limit admits its own value, and refuses one more before the engine has done anything."""

import json

import pytest

from logprobe_workers.text import preprocessor
from tests.support.local import local_server
from tests.support.tokenising import tokenised_characters

LIMITS = {
    "max_body_bytes": 4000,
    "max_json_depth": 6,
    "max_text_chars": 50,
    "max_prompts": 3,
    "max_n": 3,
    "max_stop_strings": 3,
    "max_stop_chars": 5,
    "max_top_logprobs": 4,
    "max_choices": 3,
    "max_search_nodes": 8,
    "max_watch_tokens": 3,
    "max_grammar_bytes": 20,
    "max_reported_values": 100,
}
COMPLETIONS, CHAT, CHOICES = "/v1/completions", "/v1/chat/completions", "/v1/choices"
USUAL = {
    COMPLETIONS: {"prompt": [5], "max_tokens": 1},
    CHAT: {"messages": [{"role": "user", "content": "yes"}], "max_tokens": 1, "logprobs": True},
    CHOICES: {"prompt": "The", "choices": [" wren"]},
}


def nested(depth):
    return json.loads('{"a":' * depth + "0" + "}" * depth)


CASES = [
    ("max_json_depth", COMPLETIONS, lambda n: {"metadata": nested(n - 1)}),
    ("max_text_chars", COMPLETIONS, lambda n: {"prompt": "a" * n}),
    ("max_text_chars", CHOICES, lambda n: {"prompt": "a" * n}),
    ("max_prompts", COMPLETIONS, lambda n: {"prompt": [[5]] * n}),
    ("max_prompts", CHOICES, lambda n: {"prompt": None, "items": [{"prompt": "The"}] * n}),
    ("max_n", COMPLETIONS, lambda n: {"n": n}),
    ("max_n", COMPLETIONS, lambda n: {"best_of": n}),
    ("max_n", CHAT, lambda n: {"n": n}),
    ("max_stop_strings", COMPLETIONS, lambda n: {"stop": list("abcdef"[:n])}),
    ("max_stop_chars", CHAT, lambda n: {"stop": "a" * n}),
    ("max_top_logprobs", COMPLETIONS, lambda n: {"logprobs": n}),
    ("max_top_logprobs", COMPLETIONS, lambda n: {"prompt_logprobs": n}),
    ("max_top_logprobs", CHAT, lambda n: {"top_logprobs": n}),
    ("max_top_logprobs", CHOICES, lambda n: {"top_logprobs": n}),
    ("max_choices", CHOICES, lambda n: {"choices": [[5 + at] for at in range(n)]}),
    ("max_search_nodes", CHOICES, lambda n: {"tokenizations": "all", "max_nodes": n}),
    ("max_watch_tokens", COMPLETIONS, lambda n: {"watch_tokens": list(range(n))}),
    ("max_grammar_bytes", COMPLETIONS, lambda n: {"structured_outputs": {"regex": "a" * n}}),
    ("max_reported_values", COMPLETIONS, lambda n: {"max_tokens": n, "logprobs": 0}),
]


@pytest.fixture(scope="module")
def limited(tiny_folder):
    with local_server(tiny_folder, **LIMITS) as api:
        yield api


@pytest.mark.parametrize(("limit", "path", "fields"), CASES)
def test_a_limit_admits_its_value_and_no_more(limited, limit, path, fields):
    value = LIMITS[limit]
    steps = limited.workers.engine.stats.steps
    assert str(value) in limited.refusal(path, **USUAL[path] | fields(value + 1))["message"]
    assert limited.workers.engine.stats.steps == steps
    limited.post(path, **USUAL[path] | fields(value))


@pytest.mark.parametrize("declared", [True, False])
def test_the_body_limit_holds_with_or_without_a_declared_length(limited, declared):
    def status(size):
        body = json.dumps(USUAL[COMPLETIONS]).encode().ljust(size)
        return limited.http.post(COMPLETIONS, content=body if declared else [body]).status_code

    assert [status(LIMITS["max_body_bytes"] + extra) for extra in (0, 1)] == [200, 413]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (COMPLETIONS, lambda text: {"prompt": text}),
        (COMPLETIONS, lambda text: {"prompt": text, "truncate_prompt_tokens": 8}),
        (CHAT, lambda text: {"messages": [{"role": "user", "content": text}]}),
        (CHOICES, lambda text: {"prompt": text, "choices": ["a"]}),
        (CHOICES, lambda text: {"prompt": "a", "choices": [text]}),
        ("/tokenize", lambda text: {"prompt": text}),
    ],
)
def test_megabytes_of_text_are_refused_untokenised(local, path, fields):
    with tokenised_characters() as seen:
        local.post(path, **fields("wren "))
        assert seen
        assert local.send(path, **fields("wren " * 500_000)).status_code == 400
    assert max(seen) < 1000


def talk_with(**last):
    return {"messages": [{"role": "user", "content": "a"}, {"content": "b"} | last]}


def tool_with(**function):
    tools = [{"type": "function", "function": {"name": "f"} | function}]
    return talk_with(role="user") | {"tools": tools}


@pytest.mark.parametrize(
    "fields",
    [
        lambda text: talk_with(role="tool", content=text),
        lambda text: talk_with(role="user", name=text),
        lambda text: talk_with(role="assistant", reasoning_content=text),
        lambda text: talk_with(
            role="assistant", tool_calls=[{"name": "f", "arguments": {text: 1}}]
        ),
        lambda text: talk_with(role="user") | {"chat_template_kwargs": {"notes": [text]}},
        lambda text: tool_with(description=text),
    ],
)
def test_no_part_of_a_conversation_that_is_too_large_is_escaped(local, monkeypatch, fields):
    monkeypatch.setattr(preprocessor, "render_escaped", None)
    body = fields("<s> " * 600_000)
    assert local.refusal(CHAT, **body)["code"] == "context_length_exceeded"
    assert "2000000" in local.refusal("/tokenize", **body)["message"]
    if "tools" not in body:
        assert "messages" in local.refusal(CHOICES, choices=["a"], **body)["message"]
