"""Time an OpenAI-style server on made-up text.

    python -m loadtest.benchmark --url http://127.0.0.1:8000 [--only fewshot chat]

Scoring workloads send what lm-evaluation-harness sends. A seed is cold only once per server
start, so the default is a new one. `growth-cache` counts on a server that has just started and
whose cache holds 25,000 tokens; it therefore runs first.
"""

import argparse
import asyncio
import json
import secrets
import statistics
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import httpx
import orjson

from loadtest import text, wire

CACHED_TOKENS, CACHED_REQUESTS = 200, 300
_BATCH, _CONCURRENT = 16, 4
_SHORT_TOKENS = 32

Prompts = list[list[int]]
Figures = dict[str, float]


def connect(url: str) -> httpx.AsyncClient:
    base = url.rstrip("/").removesuffix("/v1")
    return httpx.AsyncClient(base_url=base, headers=wire.headers(), timeout=3600, trust_env=False)


async def cached_latency(
    http: httpx.AsyncClient, model: str, prompt: list[int], requests: int
) -> Figures:
    """One prompt over and over, on one connection. A fifth as many come first, untimed."""
    body, times = orjson.dumps(wire.scoring_request(model, [prompt])), []
    for _ in range(requests + requests // 5 + 1):
        began = time.perf_counter()
        response = await http.post("/v1/completions", content=body)
        times.append(1000 * (time.perf_counter() - began))
        response.raise_for_status()
    timed = sorted(times[-requests:])
    return {"median_ms": statistics.median(timed), "p90_ms": timed[len(timed) * 9 // 10]}


@dataclass(frozen=True)
class Bench:
    http: httpx.AsyncClient
    model: str
    window: int
    tokenizer: Any
    random: Random
    scale: float

    async def fewshot(self) -> Figures:
        """One header of ten examples before every question."""
        header = text.solved_examples(self.random, 10)
        return await self._score(self._questions([header] * self._scaled(48)))

    async def choices(self) -> Figures:
        """Five examples of its own before each question: only its four answers share them."""
        headers = [text.solved_examples(self.random, 5) for _ in range(self._scaled(24))]
        return await self._score(self._questions(headers))

    async def perplexity(self) -> Figures:
        passages = [text.sentences(self.random, 64) for _ in range(self._scaled(16))]
        return await self._score([self._encode(passage)[-512:] for passage in passages])

    async def chat(self, streams: int, alternatives: int) -> Figures:
        async def converse() -> int:
            return sum([await self._chat(alternatives) for _ in range(self._scaled(2))])

        began = time.perf_counter()
        tokens = await asyncio.gather(*(converse() for _ in range(streams)))
        return _rate(sum(tokens), time.perf_counter() - began)

    async def cached(self) -> Figures:
        prompt = self._encode(text.sentences(self.random, 32))[-CACHED_TOKENS:]
        await self._score([prompt])
        return await cached_latency(self.http, self.model, prompt, self._scaled(CACHED_REQUESTS))

    async def growth_prompts(self) -> Figures:
        """Both sizes fill whole batches of a server, or the larger would look better for it."""
        count = self._scaled(32)
        return _growth(await self._probe(count, 3), await self._probe(10 * count, 1))

    async def growth_cache(self) -> Figures:
        """The probes' own prompts count towards how full the cache is."""
        count, repeats = self._scaled(8), 5
        probed, full = count * repeats, 8 * count
        await self._score(self._unrelated(full - probed // 2))
        before = await self._probe(count, repeats)
        await self._score(self._unrelated(9 * full - probed))
        return _growth(before, await self._probe(count, repeats))

    async def warm_up(self) -> None:
        await self._score(self._unrelated(2))

    def _scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))

    def _encode(self, passage: str) -> list[int]:
        """Cut from the left to fit the window, as the harness does."""
        ids: list[int] = self.tokenizer.encode(passage, add_special_tokens=False, verbose=False)
        return ids[-(self.window - 1) :]

    def _questions(self, headers: list[str]) -> Prompts:
        asked = [(header, *text.question(self.random)) for header in headers]
        return [
            self._encode(header + context + answer)
            for header, context, answers in asked
            for answer in answers
        ]

    def _unrelated(self, count: int) -> Prompts:
        """Random ids: sentences would share more of their openings the more there are."""
        vocabulary = range(self.tokenizer.vocab_size)
        return [self.random.choices(vocabulary, k=_SHORT_TOKENS) for _ in range(count)]

    async def _probe(self, prompts: int, repeats: int) -> float:
        """The median milliseconds per token of requests with this many new prompts."""
        runs = [await self._score(self._unrelated(prompts), prompts) for _ in range(repeats)]
        return statistics.median(1000 / run["tokens_per_second"] for run in runs)

    async def _score(self, prompts: Prompts, batch_size: int = _BATCH) -> Figures:
        places = asyncio.Semaphore(_CONCURRENT)

        async def send(batch: Prompts) -> bytes:
            async with places:
                body = orjson.dumps(wire.scoring_request(self.model, batch))
                response = await self.http.post("/v1/completions", content=body)
            return response.raise_for_status().content

        batches = [prompts[at : at + batch_size] for at in range(0, len(prompts), batch_size)]
        began = time.perf_counter()
        replies = await asyncio.gather(*map(send, batches))
        seconds = time.perf_counter() - began
        for reply, batch in zip(replies, batches, strict=True):
            wire.check_scores(reply, batch)
        return _rate(sum(map(len, prompts)), seconds)

    async def _chat(self, alternatives: int) -> int:
        content = f"Go on with this story. {text.sentences(self.random, 2)}"
        body = wire.chat_request(self.model, content, max(4, self._scaled(64)), alternatives)
        stream, rest = wire.ChatStream(alternatives), b""
        async with self.http.stream("POST", "/v1/chat/completions", json=body) as response:
            if response.is_error:
                await response.aread()
            async for data in response.raise_for_status().aiter_bytes():
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    stream.read(line.removesuffix(b"\r"))
        return stream.close()


def _rate(tokens: int, seconds: float) -> Figures:
    return {"tokens": tokens, "seconds": seconds, "tokens_per_second": tokens / seconds}


def _growth(small: float, large: float) -> Figures:
    return {"ms_per_token": small, "ms_per_token_at_10x": large, "ratio": large / small}


WORKLOADS: dict[str, Callable[[Bench], Awaitable[Figures]]] = {
    "growth-cache": Bench.growth_cache,
    "growth-prompts": Bench.growth_prompts,
    "fewshot": Bench.fewshot,
    "choices": Bench.choices,
    "perplexity": Bench.perplexity,
    "chat": partial(Bench.chat, streams=16, alternatives=20),
    "chat-plain": partial(Bench.chat, streams=16, alternatives=0),
    "chat-single": partial(Bench.chat, streams=1, alternatives=20),
    "cached": Bench.cached,
}


def describe(name: str, figures: Figures) -> str:
    values = (f"{key} {round(value, 3)}" for key, value in figures.items())
    return f"{name:15}{', '.join(values)}"


async def _measure(options: argparse.Namespace) -> dict[str, Figures]:
    from transformers import AutoTokenizer  # slow to import, and `empty_serve` needs none

    results = {}
    async with connect(options.url) as http:
        cards = (await http.get("/v1/models")).raise_for_status().json()["data"]
        model = options.model or cards[0]["id"]
        window = next((c.get("max_model_len") for c in cards if c["id"] == model), None) or 2048
        tokenizer = AutoTokenizer.from_pretrained(options.tokenizer or model)
        print(f"{model}, seed {options.seed}, scale {options.scale:g}", flush=True)

        def bench(name: str) -> Bench:
            random = Random(f"{options.seed} {name}")  # a workload's text is its own
            return Bench(http, model, window, tokenizer, random, options.scale)

        await bench("warm-up").warm_up()
        for name in filter(options.only.__contains__, WORKLOADS):
            results[name] = await WORKLOADS[name](bench(name))
            print(describe(name, results[name]), flush=True)
    return results


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m loadtest.benchmark",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--url", default="http://127.0.0.1:8000", help="the server; key in $LOGPROBE_API_KEY")
    add("--model", help="default: the server's first")
    add("--tokenizer", help="Hugging Face id or folder (default: the model's name)")
    add("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    add("--seed", type=int, default=secrets.randbelow(10**6))
    add("--scale", type=float, default=1, help="multiplies the size of every workload (1)")
    add("--json", type=Path, help="also write the figures here")
    options = parser.parse_args(arguments)
    try:
        results = asyncio.run(_measure(options))
    except httpx.HTTPStatusError as error:
        sys.exit(f"The server answered {error.response.status_code}: {error.response.text[:300]}")
    except httpx.TransportError as error:
        sys.exit(f"No answer from {options.url}: {error!r}")
    if options.json:
        options.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
