"""Streaming chat, lm-eval-style scoring and choices users. `python -m loadtest.run` drives it.

A user waits for each reply before it asks again, which finds the rate that a server sustains.
With `--rates` it asks at that rate whatever the server does, which can overload it.
"""

import time
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from random import Random

import gevent.pool  # type: ignore[import-untyped]
import orjson
import requests
from locust import User, events, task
from locust.env import Environment
from requests.adapters import HTTPAdapter

from loadtest import text, wire

_CHAT_TOKENS, _ALTERNATIVES = 32, 5
_HEADER_TOKENS, _QUESTION_TOKENS, _ANSWER_TOKENS = 160, 24, 3
_HEADERS = 4
_SLOW_TOKENS, _LONGEST_STALL = 2000, 30
_MOST_KEPT = {"scoring": 500, "slow": 20}
_TIMEOUT = 660  # above the server's default deadline

_counts: dict[str, Counter[str]] = {
    name: Counter() for name in ("sent", "answered", "statuses", "failures")
}
_answers: dict[str, list[tuple[list[int], list[float]]]] = {}


@events.init_command_line_parser.add_listener  # type: ignore[untyped-decorator]
def _add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--model", default="", help="model to ask (default: the server's first)")
    parser.add_argument(
        "--rates", default="", help="requests a second per user: CHAT,SCORING,CHOICES"
    )
    parser.add_argument("--requests", type=int, default=0, help="end after this many of each kind")
    parser.add_argument("--slow-readers", type=int, default=0, help="among the users")
    parser.add_argument("--counts-file", default="", help="where to write the counts, as JSON")


@events.init.add_listener  # type: ignore[untyped-decorator]
def _count_slow_readers(environment: Environment, **_: object) -> None:
    assert environment.parsed_options is not None
    SlowReader.fixed_count = environment.parsed_options.slow_readers
    if not SlowReader.fixed_count:
        environment.user_classes.remove(SlowReader)


@events.quitting.add_listener  # type: ignore[untyped-decorator]
def _write_counts(environment: Environment, **_: object) -> None:
    assert environment.parsed_options is not None
    if path := environment.parsed_options.counts_file:
        total = environment.stats.total
        seconds = (total.last_request_timestamp or time.time()) - total.start_time
        Path(path).write_bytes(
            orjson.dumps({"counts": _counts, "seconds": seconds, "answers": _answers})
        )


def _keep_some(kind: str, ids: list[int], logprobs: list[float]) -> None:
    """Keeps a uniform sample of the whole run's answers."""
    kept = _answers.setdefault(kind, [])
    if len(kept) < _MOST_KEPT[kind]:
        kept.append((ids, logprobs))
    elif (place := Random().randrange(_counts["answered"][kind] + 1)) < len(kept):
        kept[place] = ids, logprobs


class _Client(User):
    abstract = True
    host = "http://127.0.0.1:8000"
    kind: str

    def on_start(self) -> None:
        options = self.environment.parsed_options
        self._paced = bool(options.rates) and self.kind in wire.KINDS
        self._rate = float(
            options.rates.split(",")[wire.KINDS.index(self.kind)] if self._paced else 0
        )
        self._due = time.monotonic()
        self._in_flight = gevent.pool.Group()
        self.random = Random()
        self.http = requests.Session()
        self.http.trust_env = False
        self.http.headers.update(wire.headers())
        self.http.mount(self.host, HTTPAdapter(pool_maxsize=4096))
        self.model: str = options.model or self._first_model()

    def on_stop(self) -> None:
        self._in_flight.join()

    @task
    def act(self) -> None:
        """Sends a request in a greenlet of its own: locust stops a waiting user with a kill that
        may arrive only after the next task has begun."""
        if self._rate or not self._paced:
            self._in_flight.spawn(self.ask)
        if not self._paced:
            self._in_flight.join()

    def wait_time(self) -> float:
        """The time to the next arrival, on a random schedule that a slow client cannot delay."""
        if self._paced:
            self._due += self.random.expovariate(self._rate) if self._rate else 1
        return max(0, self._due - time.monotonic())

    def ask(self) -> None:
        raise NotImplementedError

    def send(
        self, path: str, body: wire.Json, check: Callable[[requests.Response, float], None]
    ) -> None:
        began, name, status = time.perf_counter(), self.kind, "no reply"
        failure: Exception | None = None
        self._count_sent()
        try:
            with self.http.post(
                self.host + path, orjson.dumps(body), stream=True, timeout=_TIMEOUT
            ) as response:
                status = str(response.status_code)
                if status == "200":
                    check(response, began)
                    _counts["answered"][self.kind] += 1
                elif status == "429" and response.content and "retry-after" in response.headers:
                    name = f"{self.kind}: refused with 429"
                    self._back_off(float(response.headers["retry-after"]))
                else:
                    raise requests.HTTPError(f"{status}: {response.text[:200]}")
        except Exception as error:
            failure = error
            _counts["failures"][type(error).__name__] += 1
        _counts["statuses"][status] += 1
        self.environment.events.request.fire(
            request_type="POST",
            name=name,
            response_time=1000 * (time.perf_counter() - began),
            response_length=0,
            exception=failure,
        )

    def _count_sent(self) -> None:
        sent, enough = _counts["sent"], self.environment.parsed_options.requests
        sent[self.kind] += 1
        if sent[self.kind] == enough == min(sent[kind] for kind in wire.KINDS):
            gevent.spawn(self.environment.runner.quit)

    def _back_off(self, seconds: float) -> None:
        if not self._paced:
            self._due = time.monotonic() + seconds

    def _first_model(self) -> str:
        response = self.http.get(f"{self.host}/v1/models", timeout=_TIMEOUT)
        response.raise_for_status()
        return str(response.json()["data"][0]["id"])


class ChatUser(_Client):
    kind = "chat"

    def ask(self) -> None:
        content = f"Go on with this story. {text.sentences(self.random, 2)}"
        body = wire.chat_request(self.model, content, _CHAT_TOKENS, _ALTERNATIVES)
        self.send("/v1/chat/completions", body, self._follow)

    def _follow(self, response: requests.Response, began: float) -> None:
        stream, previous = wire.ChatStream(_ALTERNATIVES), None
        try:
            for line in response.iter_lines(chunk_size=1 << 16):
                if not (tokens := stream.read(line)):
                    continue
                now = time.perf_counter()
                if previous is None:
                    self._record("time to first token", now - began)
                else:  # tokens that arrive together share their wait
                    self._record("time between tokens", (now - previous) / tokens, tokens)
                previous = now
        except requests.RequestException as error:
            raise wire.CutStreamError(type(error).__name__) from error
        stream.close()

    def _record(self, name: str, seconds: float, count: int = 1) -> None:
        """Logs a time in a row of its own, outside the totals of requests."""
        for _ in range(count):
            self.environment.stats.get(f"chat: {name}", "SSE").log(1000 * seconds, 0)


class ScoringUser(_Client):
    """One of a few long headers, a new question, and four answers to it, all as ids."""

    kind = "scoring"

    def on_start(self) -> None:
        super().on_start()
        body = {"model": self.model, "prompt": text.solved_examples(Random(0), 100)}
        response = self.http.post(f"{self.host}/tokenize", json=body, timeout=_TIMEOUT)
        response.raise_for_status()
        self._ids: list[int] = response.json()["tokens"]

    def ask(self) -> None:
        start = _HEADER_TOKENS * self.random.randrange(_HEADERS)
        context = self._ids[start : start + _HEADER_TOKENS]
        context += self.random.choices(self._ids, k=_QUESTION_TOKENS)
        prompts = [context + self.random.choices(self._ids, k=_ANSWER_TOKENS) for _ in range(4)]
        self.send(
            "/v1/completions",
            wire.scoring_request(self.model, prompts),
            lambda response, _: _keep_some(
                self.kind, prompts[-1], wire.check_scores(response.content, prompts)
            ),
        )


class ChoicesUser(_Client):
    kind = "choices"

    def ask(self) -> None:
        prompt, choices = text.question(self.random)
        self.send(
            "/v1/choices",
            {"model": self.model, "prompt": prompt, "choices": choices},
            lambda response, _: wire.check_choices(response.content, choices),
        )


class SlowReader(_Client):
    """Asks for a large stream, and reads nothing of it for a while."""

    kind = "slow"

    def ask(self) -> None:
        prompt = self.random.choices(range(3, 256), k=8)
        body = {"model": self.model, "prompt": prompt, "max_tokens": _SLOW_TOKENS, "logprobs": 250}
        body |= {"n": 2, "ignore_eos": True, "return_token_ids": True, "stream": True}
        self.send("/v1/completions", body, lambda response, _: self._follow(response, prompt))

    def _follow(self, response: requests.Response, prompt: list[int]) -> None:
        time.sleep(
            self.random.uniform(
                0, min(_LONGEST_STALL, self.environment.parsed_options.run_time / 4)
            )
        )
        ids, logprobs, endings = prompt.copy(), [], 0
        for line in response.iter_lines(chunk_size=1 << 20):
            if line.startswith(b"data: {"):
                wire.raise_if_error(chunk := orjson.loads(line.removeprefix(b"data: ")))
                [choice] = chunk["choices"]
                endings += choice["finish_reason"] is not None
                if choice["index"] == 0:
                    ids += choice["token_ids"]
                    logprobs += choice["logprobs"]["token_logprobs"]
        if endings != 2:
            raise wire.CutStreamError("a sample has no finish reason")
        _keep_some(self.kind, ids, logprobs)
