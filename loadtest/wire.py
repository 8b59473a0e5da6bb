"""The requests that the tools send, and the checks that their replies must pass."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import orjson

Json = dict[str, Any]
KEY_VARIABLE = "LOGPROBE_API_KEY"
PEER_KEY_VARIABLE = "PEER_API_KEY"
KINDS = ("chat", "scoring", "choices")  # of users in a load test


class MalformedReplyError(Exception):
    pass


class CutStreamError(Exception):
    pass


class StreamedError(Exception):
    """The server ended a stream with an error event."""


class LostReplicaError(StreamedError):
    pass


def raise_if_error(chunk: Json) -> None:
    if error := chunk.get("error"):
        kind = LostReplicaError if error.get("code") == "replica_lost" else StreamedError
        raise kind(error["message"])


def headers(key_variable: str = KEY_VARIABLE) -> dict[str, str]:
    key = os.environ.get(key_variable)
    authorization = {"authorization": f"Bearer {key}"} if key else {}
    return {"content-type": "application/json"} | authorization


def scoring_request(model: str, prompts: list[list[int]]) -> Json:
    """What lm-evaluation-harness sends for log-likelihoods."""
    scoring = {"echo": True, "max_tokens": 1, "logprobs": 1, "temperature": 0, "seed": 1234}
    return {"model": model, "prompt": prompts} | scoring


def columns_request(model: str | None, sequences: list[list[int]], start: int, top_k: int) -> Json:
    scored = [{"ids": ids, "start": start} for ids in sequences]
    return {"model": model, "sequences": scored, "top_k": top_k, "format": "safetensors"}


def prompt_logprobs_request(model: str | None, sequences: list[list[int]], top_k: int) -> Json:
    """What TRL sends to a teacher."""
    return {"model": model, "prompt": sequences, "max_tokens": 1, "prompt_logprobs": top_k}


def chat_request(model: str, content: str, tokens: int, alternatives: int) -> Json:
    return {
        "model": model,
        "messages": [{"role": "user", "content": content}],
        "max_tokens": tokens,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    } | ({"logprobs": True, "top_logprobs": alternatives} if alternatives else {})


def check_scores(body: bytes, prompts: list[list[int]]) -> list[float]:
    """Checks the reply to a `scoring_request`, and returns the last prompt's logprobs."""
    with _reading():
        choices = sorted(orjson.loads(body)["choices"], key=lambda choice: choice["index"])
        for choice, prompt in zip(choices, prompts, strict=True):
            values = choice["logprobs"]["token_logprobs"]
            _require(len(values) == len(prompt) + 1, "a token has no entry")
            _require(all(value <= 0 for value in values[1:]), "a logprob is above 0")
    return list(values[1:-1])


def check_choices(body: bytes, choices: list[str]) -> None:
    with _reading():
        [result] = orjson.loads(body)["data"]
        _require([choice["text"] for choice in result["choices"]] == choices, "other choices")
        total = sum(choice["relative_prob"] for choice in result["choices"])
        _require(math.isclose(total, 1, abs_tol=1e-6), "the probabilities do not sum to 1")


class ChatStream:
    """Follows the lines of the reply to a `chat_request`."""

    def __init__(self, alternatives: int) -> None:
        self._alternatives = alternatives
        self.logprobs: list[float] = []
        self._tokens: int | None = None
        self._finished = self._done = False

    def read(self, line: bytes) -> int:
        """Checks a line, and returns how many tokens' entries it has."""
        if not line or line.startswith(b":"):
            return 0
        _require(line.startswith(b"data: "), "a line is no event")
        _require(not self._done, "an event came after [DONE]")
        if line == b"data: [DONE]":
            self._done = True
            return 0
        entries: list[Json] = []
        with _reading():
            chunk = orjson.loads(line.removeprefix(b"data: "))
            raise_if_error(chunk)
            if chunk.get("usage"):
                self._tokens = chunk["usage"]["completion_tokens"]
            for choice in chunk["choices"]:
                _require(not self._finished, "a chunk came after the finish reason")
                self._finished = choice.get("finish_reason") is not None
                entries += (choice.get("logprobs") or {}).get("content") or []
            for entry in entries:
                _require(entry["logprob"] <= 0, "a logprob is above 0")
                _require(len(entry["top_logprobs"]) == self._alternatives, "alternatives missing")
                self.logprobs.append(entry["logprob"])
        return len(entries)

    def close(self) -> int:
        """Checks that the stream was complete, and returns how many tokens were generated."""
        if not (self._done and self._finished):
            raise CutStreamError("the stream ended before its finish reason and [DONE]")
        if self._tokens is None:
            raise MalformedReplyError("the stream had no usage")
        # Hidden tokens have no entry, so there may be fewer entries than tokens.
        _require(len(self.logprobs) <= self._tokens, "there are more entries than tokens")
        _require(bool(self.logprobs) or not self._alternatives, "the stream had no entries")
        return self._tokens


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise MalformedReplyError(fault)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise MalformedReplyError(f"unreadable ({type(error).__name__})") from error
