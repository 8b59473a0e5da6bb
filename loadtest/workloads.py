"""The benchmark's workloads: what each sends to one server, and the figures that it takes."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import Any

import httpx
import orjson

from loadtest import corpora, text, wire

CACHED_TOKENS, CACHED_REQUESTS = 200, 300
_BATCH, _CONCURRENT = 16, 4
_SHORT_TOKENS = 32
_ARC_QUESTIONS, _WIKITEXT_PASSAGES, _WIKITEXT_TOKENS = 32, 8, 1000

Prompts = list[list[int]]
Figures = dict[str, float]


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
    arc: list[corpora.ArcRow] | None = None
    wikitext: str | None = None
    # By prompt, what two servers must agree on: the logprobs of each request's last prompt, and
    # that of each chat's first token. Later tokens may follow different replies.
    sampled: dict[Hashable, list[float]] = field(default_factory=dict)

    async def fewshot(self) -> Figures:
        """One header of ten examples before every question."""
        return await self._score(self._questions(made_up=48, shots=10, one_header=True))

    async def long_header(self) -> Figures:
        """64 questions of four answers behind one header of 1,000 tokens."""
        length = min(self._scaled(1000), self.window // 2)
        header = self._ids(text.solved_examples(self.random, length // 8 + 1))[-length:]
        asked = [text.question(self.random) for _ in range(self._scaled(64))]
        endings = [context + answer for context, answers in asked for answer in answers]
        return await self._score([header + self._ids(ending) for ending in endings])

    async def choices(self) -> Figures:
        """Five examples of its own before each question: only its answers share them."""
        return await self._score(self._questions(made_up=24, shots=5, one_header=False))

    async def perplexity(self) -> Figures:
        if self.wikitext is None:
            passages = [text.sentences(self.random, 64) for _ in range(self._scaled(16))]
            return await self._score([self._encode(passage)[-512:] for passage in passages])
        length = min(_WIKITEXT_TOKENS, self.window - 1)
        total = length * self._scaled(_WIKITEXT_PASSAGES)
        ids = self._ids(corpora.excerpt(self.wikitext, self.random, total))
        if len(ids) < total:
            raise corpora.CorpusError(f"--wikitext is too short for {total} tokens.")
        return await self._score([ids[start : start + length] for start in range(0, total, length)])

    async def chat(self, streams: int, alternatives: int) -> Figures:
        async def converse(contents: list[str]) -> int:
            tokens = max(4, self._scaled(64))
            return sum([await self._chat(content, tokens, alternatives) for content in contents])

        # Drawn beforehand, so that what a stream sends does not depend on the server's pace.
        contents = self._messages(streams)
        await self._chat("Hello", 4, alternatives)  # a server's first chat costs more
        began = time.perf_counter()
        tokens = await asyncio.gather(*(converse(contents[at::streams]) for at in range(streams)))
        return _rate(sum(tokens), time.perf_counter() - began)

    async def cached(self) -> Figures:
        prompt = self._encode(text.sentences(self.random, 32))[-CACHED_TOKENS:]
        await self._score([prompt])
        return await cached_latency(self.http, self.model, prompt, self._scaled(CACHED_REQUESTS))

    async def growth_prompts(self) -> Figures:
        """Times requests of few and of many prompts. Both fill whole batches, to be fair."""
        count = self._scaled(32)
        return _growth(await self._probe(count, 3), await self._probe(10 * count, 1))

    async def growth_cache(self) -> Figures:
        """Times requests as the cache fills. The timed prompts count towards filling it."""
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

    def _ids(self, passage: str) -> list[int]:
        ids: list[int] = self.tokenizer.encode(passage, add_special_tokens=False, verbose=False)
        return ids

    def _encode(self, passage: str) -> list[int]:
        """Encodes a text, cut from the left to fit the window, as the harness does."""
        return self._ids(passage)[-(self.window - 1) :]

    def _questions(self, made_up: int, shots: int, one_header: bool) -> Prompts:
        if self.arc is None:
            asked = corpora.made_up_questions(self.random, self._scaled(made_up), shots, one_header)
        else:
            count = self._scaled(_ARC_QUESTIONS)
            asked = corpora.arc_questions(self.arc, self.random, count, shots, one_header)
        return [self._encode(context + answer) for context, answers in asked for answer in answers]

    def _messages(self, streams: int) -> list[str]:
        if self.arc is None:
            stories = (text.sentences(self.random, 2) for _ in range(streams * self._scaled(2)))
            return [f"Go on with this story. {story}" for story in stories]
        count = streams * self._scaled(4 if streams == 1 else 2)
        return [row.query for row in corpora.draw(self.arc, self.random, count)]

    def _unrelated(self, count: int) -> Prompts:
        """Prompts of random ids, since sentences would share more prefixes the more there are."""
        vocabulary = range(self.tokenizer.vocab_size)
        return [self.random.choices(vocabulary, k=_SHORT_TOKENS) for _ in range(count)]

    async def _probe(self, prompts: int, repeats: int) -> float:
        """The median milliseconds per token of requests with this many new prompts."""
        runs = [await self._score(self._unrelated(prompts), prompts) for _ in range(repeats)]
        return statistics.median(1000 / run["tokens_per_second"] for run in runs)

    async def _score(self, prompts: Prompts, batch_size: int = _BATCH) -> Figures:
        in_flight = asyncio.Semaphore(_CONCURRENT)

        async def send(batch: Prompts) -> bytes:
            async with in_flight:
                body = orjson.dumps(wire.scoring_request(self.model, batch))
                response = await self.http.post("/v1/completions", content=body)
            return response.raise_for_status().content

        batches = [prompts[at : at + batch_size] for at in range(0, len(prompts), batch_size)]
        began = time.perf_counter()
        replies = await asyncio.gather(*map(send, batches))
        seconds = time.perf_counter() - began
        for reply, batch in zip(replies, batches, strict=True):
            self.sampled[tuple(batch[-1])] = wire.check_scores(reply, batch)
        return _rate(sum(map(len, prompts)), seconds)

    async def _chat(self, content: str, tokens: int, alternatives: int) -> int:
        # Greedy, since servers differ in their default samplers.
        body = wire.chat_request(self.model, content, tokens, alternatives) | {"temperature": 0}
        stream, rest = wire.ChatStream(alternatives), b""
        path = "/v1/chat/completions"
        closing = {"connection": "close"}  # llama-server drops a stream's connection unannounced
        async with self.http.stream("POST", path, json=body, headers=closing) as response:
            if response.is_error:
                await response.aread()
            async for data in response.raise_for_status().aiter_bytes():
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    stream.read(line.removesuffix(b"\r"))
        self.sampled[content] = stream.logprobs[:1]
        return stream.close()


def _rate(tokens: int, seconds: float) -> Figures:
    return {"tokens": tokens, "seconds": seconds, "tokens_per_second": tokens / seconds}


def _growth(small: float, large: float) -> Figures:
    return {"ms_per_token": small, "ms_per_token_at_10x": large, "ratio": large / small}


WORKLOADS: dict[str, Callable[[Bench], Awaitable[Figures]]] = {
    "growth-cache": Bench.growth_cache,
    "growth-prompts": Bench.growth_prompts,
    "fewshot": Bench.fewshot,
    "long-header": Bench.long_header,
    "choices": Bench.choices,
    "perplexity": Bench.perplexity,
    "chat": partial(Bench.chat, streams=16, alternatives=20),
    "chat-plain": partial(Bench.chat, streams=16, alternatives=0),
    "chat-single": partial(Bench.chat, streams=1, alternatives=20),
    "cached": Bench.cached,
}
CHATS = frozenset(name for name in WORKLOADS if name.startswith("chat"))  # need no tokenizer
