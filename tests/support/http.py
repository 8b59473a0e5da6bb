"""A small client for servers under test."""

import json
import os
import secrets
import socket
import ssl
from contextlib import suppress

import httpx
import numpy as np

_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # unused; httpx's own takes 20 ms for each client


def free_port():
    """Between Ray's own ports and those that the system hands out, and apart from the other lanes',
    so that it stays free. It is not seeded, since two runs of the tests may share a machine."""
    lane = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    while True:
        port = 20_000 + 4 * secrets.randbelow(3_000) + lane % 4
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


class Api:
    """Calls one model of a server; keyword arguments are the request's fields."""

    def __init__(self, url, model=None):
        self.url = url
        self.model = model
        self.http = httpx.Client(base_url=url, timeout=300, trust_env=False, verify=_TLS)

    def send(self, path, **fields):
        return self.http.post(path, json={"model": self.model} | fields)

    def post(self, path, **fields):
        response = self.send(path, **fields)
        assert response.status_code == 200, response.text
        return strict_json(response.text)

    def refusal(self, path, status=400, **fields):
        response = self.send(path, **fields)
        assert response.status_code == status, response.text
        error = response.json()["error"]
        assert set(error) == {"message", "type", "param", "code"}
        return error

    def chunks(self, path, **fields):
        response = self.send(path, stream=True, **fields)
        assert response.status_code == 200, response.text
        assert response.headers["content-type"].startswith("text/event-stream")
        *events, done, rest = response.text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [strict_json(event.removeprefix("data: ")) for event in events]

    def complete(self, prompt, **fields):
        """The first choice of a completion."""
        return self.post("/v1/completions", prompt=prompt, **fields)["choices"][0]

    def chat(self, content, **fields):
        """The first choice of a reply to one user message."""
        messages = [{"role": "user", "content": content}]
        return self.post("/v1/chat/completions", messages=messages, **fields)["choices"][0]

    def complete_streamed(self, prompt, **fields):
        return join_chunks(self.chunks("/v1/completions", prompt=prompt, **fields))[0]


def _add_delta(message, delta):
    for name in ("content", "reasoning", "reasoning_content"):
        if delta.get(name) is not None:
            message[name] = (message.get(name) or "") + delta[name]
    for call in delta.get("tool_calls", ()):
        assert call["index"] == len(message.setdefault("tool_calls", []))
        message["tool_calls"].append({key: call[key] for key in call if key != "index"})


def join_chunks(chunks):
    """Streamed choices of either route, joined into the plain reply's shape."""
    joined = {}
    for chunk in chunks:
        for part in chunk["choices"]:
            whole = joined.setdefault(part["index"], {"index": part["index"], "logprobs": None})
            assert whole.get("finish_reason") is None, "a chunk came after the last"
            if "delta" in part:
                empty = {"role": "assistant", "content": None, "refusal": None}
                _add_delta(whole.setdefault("message", empty), part["delta"])
            else:
                whole["text"] = whole.get("text", "") + part["text"]
                if "stop_reason" in part:  # not with --strict-openai
                    whole["prompt_logprobs"] = whole.get("prompt_logprobs") or part.get(
                        "prompt_logprobs"
                    )
            for name, values in (part["logprobs"] or {}).items():
                logprobs = whole["logprobs"] = whole["logprobs"] or {}
                logprobs[name] = None if values is None else logprobs.get(name, []) + values
            if "token_ids" in part:
                whole["token_ids"] = whole.get("token_ids", []) + part["token_ids"]
            whole |= {key: part[key] for key in ("finish_reason", "stop_reason") if key in part}
    return [joined[index] for index in sorted(joined)]


def _are_close_floats(actual, expected, tolerance):
    """The fast path for long lists of numbers."""
    if {*map(type, actual), *map(type, expected)} != {float}:
        return False
    return bool((np.abs(np.subtract(actual, expected)) <= tolerance).all())


def assert_same(actual, expected, tolerance=2e-4, path="reply"):
    """Equal JSON, with floats equal to within noise."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_same(actual[key], expected[key], tolerance, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        if _are_close_floats(actual, expected, tolerance):
            return
        for place, (left, right) in enumerate(zip(actual, expected, strict=True)):
            assert_same(left, right, tolerance, f"{path}[{place}]")
    elif isinstance(expected, float):
        assert abs(actual - expected) <= tolerance, (path, actual, expected)
    else:
        assert actual == expected, (path, actual, expected)
