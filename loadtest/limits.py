"""Try each of the server's limits at its value and far above it, and print a Markdown table.

    python -m loadtest.limits [--only max_prompts max_n] [-- MODEL and flags of `logprobe serve`]

The limits on waiting are tried on a second server with low values: at their defaults that would
take hours. Those on images need a model that takes them. The exit status is 1 if any status is not
the expected one.

A 400 at a limit's own value comes from a later limit, such as the window. Memory is the rise of the
peak over all of the server's processes.
"""

import argparse
import asyncio
import base64
import io
import math
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random

import httpx
import orjson
from PIL import Image

from loadtest import flags, text, wire
from loadtest.processes import memory_samples, started_server
from loadtest.timing import slowest_until
from logprobe.cli import create_parser, read_arguments
from serve_app.settings import Settings

_TLS = httpx.create_ssl_context()  # unused, but each client would take long to make its own
_FAR = 10
_CHUNK = 1 << 20
_PROMPT_TOKENS = 100
WAITING = {"request_timeout": 10, "max_backlog_requests": 64, "max_backlog_tokens": 600}
OF_IMAGES = {"max_images", "max_image_pixels"}
HEADING = (
    "| limit | request | size | status | seconds | peak MiB | rise MiB | slowest /health, s |\n"
    "|---|---|--:|---|--:|--:|--:|--:|"
)


@dataclass(frozen=True)
class Trial:
    body: wire.Json | bytes
    path: str = "/v1/completions"
    copies: int = 1  # sent at the same time
    pause: float = 0  # seconds between the body's first byte and the rest
    declares_length: bool = True


@dataclass(frozen=True)
class Case:
    limit: str
    request: str
    build: Callable[[int], Trial]
    within: int = 200  # the status at the limit: another limit may refuse the request
    beyond: int = 400


def _small(**fields: object) -> wire.Json:
    return {"prompt": [300], "max_tokens": 1} | fields


def _prose(characters: int) -> str:
    passage = text.sentences(Random(0), 1000) + " "
    return (passage * (characters // len(passage) + 1))[:characters]


def _filled(opening: bytes, unit: bytes, closing: bytes, size: int) -> bytes:
    return opening + unit * ((size - len(opening) - len(closing)) // len(unit)) + closing


def _pictures(count: int, side: int) -> Trial:
    """Asks for the tokens of a message with one black square, `count` times."""
    Image.new("1", (side, side)).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}] * count
    return Trial({"messages": [{"role": "user", "content": content}]}, "/tokenize")


def cases(settings: Settings) -> list[Case]:
    def text_body(size: int) -> bytes:
        return _filled(b'{"prompt":"', b"tea ", b'"}', size)

    def ids_body(size: int) -> Trial:
        return Trial(_filled(b'{"prompt":[', b"300,", b"300]}", size))

    def lists_body(size: int) -> Trial:
        return Trial(_filled(b'{"prompt":[', b"[],", b"[]]}", size))

    def nested(depth: int) -> Trial:
        return Trial(b'{"prompt":[300],"metadata":%b%b}' % (b"[" * (depth - 1), b"]" * (depth - 1)))

    def tokenize(characters: int) -> Trial:
        return Trial({"prompt": _prose(characters)}, "/tokenize")

    def prompts(count: int) -> Trial:
        return Trial(
            _small(prompt=[[300, 301 + i % 100, 301 + i // 100 % 100] for i in range(count)])
        )

    def choices(count: int) -> Trial:
        return Trial({"prompt": "Pick:", "choices": [f" {i}" for i in range(count)]}, "/v1/choices")

    def search(nodes: int) -> Trial:
        fields = {"tokenizations": "all", "tolerance": 0, "max_nodes": nodes}
        return Trial({"prompt": "Say:", "choices": [" " + _prose(60)]} | fields, "/v1/choices")

    def grammar(size: int) -> Trial:
        words = "|".join(f"{i * 7919 % 10**7:07}" for i in range((size + 1) // 8))
        return Trial(_small(structured_outputs={"regex": words}))

    def values(count: int) -> Trial:
        best = settings.max_top_logprobs
        copies = max(1, count // (_PROMPT_TOKENS * (1 + best)))
        prompt = list(range(300, 300 + _PROMPT_TOKENS))
        return Trial(_small(prompt=[prompt] * copies, echo=True, logprobs=best, max_tokens=0))

    def columns(top_k: int, copies: int = 1) -> Trial:
        sequences = [{"ids": list(range(300, 301 + _PROMPT_TOKENS))}] * copies
        body = {"sequences": sequences, "top_k": top_k, "format": "safetensors"}
        return Trial(body, "/v1/logprobs")

    def binary(size: int) -> Trial:
        return columns(settings.max_top_k, size // (_PROMPT_TOKENS * 8 * (1 + settings.max_top_k)))

    def group(count: int) -> Trial:
        return Trial(
            {"sequences": [{"ids": [300, 301]}], "groups": [[300] * count]}, "/v1/logprobs"
        )

    def slow_uploads(count: int) -> Trial:
        return Trial(_small(), copies=count, pause=settings.request_timeout / 3)

    def queued(tokens: int) -> Trial:
        body = _small(prompt=[300] * _PROMPT_TOKENS, max_tokens=32, ignore_eos=True)
        return Trial(body, copies=tokens // _PROMPT_TOKENS)

    def late(seconds: int) -> Trial:
        return Trial(_small(), pause=0.7 * seconds)

    def field(name: str, value: Callable[[int], object]) -> Callable[[int], Trial]:
        return lambda size: Trial(_small(**{name: value(size)}))

    return [
        Case("max_json_depth", "nested lists", nested),
        Case("max_prompts", "prompts of 3 ids", prompts),
        Case("max_n", "samples", field("n", int)),
        Case("max_stop_strings", "strings", field("stop", lambda n: list(map(str, range(n))))),
        Case("max_stop_chars", "one string", field("stop", _prose)),
        Case("max_top_logprobs", "alternatives", field("logprobs", int)),
        Case("max_top_k", "alternatives of 100 ids", columns),
        Case("max_watch_tokens", "ids", field("watch_tokens", lambda n: [300] * n)),
        Case("max_group_ids", "one group", group),
        Case("max_choices", "numbers", choices),
        Case("max_search_nodes", "a choice of 60 characters", search),
        Case("max_grammar_bytes", "a regex of alternatives", grammar),
        Case("max_images", "small ones to /tokenize", lambda count: _pictures(count, 64)),
        Case("max_image_pixels", "one to /tokenize", lambda size: _pictures(1, math.isqrt(size))),
        Case("max_text_chars", "prose to /tokenize", tokenize),
        Case("max_text_chars", "prose as a prompt", field("prompt", _prose), 400),
        Case("max_body_bytes", "one text", lambda size: Trial(text_body(size)), 400, 413),
        Case(
            "max_body_bytes",
            "one text, length not declared",
            lambda size: Trial(text_body(size), declares_length=False),
            400,
            413,
        ),
        Case("max_body_bytes", "ids", ids_body, 400, 413),
        Case("max_body_bytes", "empty lists", lists_body, 400, 413),
        Case("max_reported_values", "echoed prompts of 100 ids", values),
        Case("max_binary_bytes", "sequences of 100 ids", binary),
        Case("max_backlog_requests", "slow uploads at once", slow_uploads, beyond=429),
        Case("max_backlog_tokens", "requests of 100 ids at once", queued, beyond=429),
        Case("request_timeout", "an upload that takes 0.7 of this", late, beyond=503),
    ]


async def try_case(url: str, pid: int, case: Case, settings: Settings) -> bool:
    """Prints the case's two rows, and tells whether their statuses are the expected ones."""
    limit, as_expected = int(getattr(settings, case.limit)), True
    far = 2 if case.limit == "request_timeout" else _FAR
    for size, expected in ((limit, case.within), (far * limit, case.beyond)):
        trial = case.build(size)
        body = trial.body if isinstance(trial.body, bytes) else orjson.dumps(trial.body)
        async with _client(url) as bystander:
            finished = asyncio.get_running_loop().create_future()
            check = slowest_until(finished, partial(bystander.get, "/health"), 0.1)
            watcher = asyncio.create_task(check)
            with memory_samples(pid, 0.02) as samples:
                began = time.perf_counter()
                sends = (_send(url, trial, body) for _ in range(trial.copies))
                statuses = Counter(await asyncio.gather(*sends))
                seconds = time.perf_counter() - began
                finished.set_result(None)
                stall = await watcher
        allowed = {str(expected), "200"} if trial.copies > 1 else {str(expected)}
        is_right = str(expected) in statuses and statuses.keys() <= allowed
        as_expected &= is_right
        status = ", ".join(
            f"{count} × {name}" if trial.copies > 1 else name
            for name, count in sorted(statuses.items())
        )
        peak = max(size for _, size in samples)
        print(
            f"| `{case.limit}` | {case.request} | {size:,} "
            f"| {status}{'' if is_right else f' (expected {expected})'} | {seconds:.2f} "
            f"| {peak:.0f} | {peak - samples[0][1]:.0f} | {stall:.2f} |",
            flush=True,
        )
    return as_expected


def _client(url: str) -> httpx.AsyncClient:
    return httpx.AsyncClient(
        base_url=url, headers=wire.headers(), verify=_TLS, timeout=660, trust_env=False
    )


async def _send(url: str, trial: Trial, body: bytes) -> str:
    async def upload() -> AsyncIterator[bytes]:
        yield body[:1]
        await asyncio.sleep(trial.pause)
        for start in range(1, len(body), _CHUNK):
            yield body[start : start + _CHUNK]

    headers = {"content-length": str(len(body))} if trial.declares_length else {}
    try:
        # A client each: one pool of hundreds of connections is slower than the server.
        async with _client(url) as http:
            response = await http.post(trial.path, content=upload(), headers=headers)
    except httpx.TransportError as error:
        return type(error).__name__
    return str(response.status_code)


async def _takes_images(url: str) -> bool:
    async with _client(url) as http:
        return bool((await http.get("/v1/models")).json()["data"][0].get("vision"))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = flags.create_parser("limits", __doc__)
    names = list(dict.fromkeys(case.limit for case in cases(Settings.model_validate({}))))
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="LIMIT")
    parser.add_argument("serve", nargs="*", help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    low = [f"--{name.replace('_', '-')}={value}" for name, value in WAITING.items()]
    groups = [
        (options.serve, set(options.only) - set(WAITING)),
        (options.serve + low, set(options.only) & set(WAITING)),
    ]
    print(HEADING, flush=True)
    as_expected = True
    for serve_flags, limits in groups:
        if not limits:
            continue
        settings, _, _ = read_arguments(create_parser().parse_args(["serve", *serve_flags]))
        with started_server(serve_flags) as (url, pid):
            if (left_out := limits & OF_IMAGES) and not asyncio.run(_takes_images(url)):
                print(f"Not tried on this model: {', '.join(sorted(left_out))}", file=sys.stderr)
                limits -= left_out
            for case in cases(settings):
                if case.limit in limits:
                    as_expected &= asyncio.run(try_case(url, pid, case, settings))
    return 0 if as_expected else 1


if __name__ == "__main__":
    sys.exit(main())
