"""A text's likelihood. Every token is scored once, the first after the model's start token."""

import math
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from itertools import islice

from serve_app.client.score.client import Client, Json, in_order
from serve_app.client.score.errors import BadRowError, ScoreError

_REQUEST_TOKENS = 8192


def windows(count: int, window: int, stride: int) -> Iterator[tuple[int, int, int]]:
    """(first, start, end): tokens[start:end] are scored after the start token and
    tokens[first:start]. Each window is as full as the text allows."""
    start, end = 0, min(count, window - 1)
    while start < count:
        yield max(0, end - (window - 1)), start, end
        start, end = end, min(count, end + stride)


def measures(text: str, logprobs: list[float]) -> Json:
    total = math.fsum(logprobs)
    return {
        "log_likelihood": total,
        "token_count": len(logprobs),
        "perplexity": perplexity(total, len(logprobs)),
        "bits_per_byte": -total / math.log(2) / len(text.encode()),
    }


def perplexity(log_likelihood: float, tokens: int) -> float:
    try:
        return math.exp(-log_likelihood / tokens)
    except OverflowError:
        return math.inf


class Likelihood:
    def __init__(self, client: Client, window: int | None, stride: int | None) -> None:
        self._client = client
        self._window = window or client.model.window
        self._stride = stride or self._window // 2
        if not 2 <= self._window <= client.model.window:
            raise ScoreError(f"--window must be from 2 to the model's {client.model.window}.")
        if self._stride >= self._window:
            raise ScoreError(f"--stride must be less than the window, {self._window}.")

    @property
    def options(self) -> Json:
        return {"--window": self._window, "--stride": self._stride}

    async def together(self, texts: list[str]) -> list[Json | None]:
        # A token is nearly always a byte or more, so these fit a window and need no call to the
        # tokenizer. Where a normaliser makes one longer, the count of its tokens shows it.
        short = [text for text in dict.fromkeys(texts) if len(text.encode()) < self._window - 1]
        results: dict[str, Json] = {}
        with suppress(BadRowError):
            scored = await self._score([{"prompt": "", "choices": [text]} for text in short])
            for text, entries in zip(short, scored, strict=True):
                if len(entries) < self._window:
                    results[text] = measures(text, [entry["logprob"] for entry in entries])
        return [results.get(text) for text in texts]

    async def alone(self, text: str) -> Json:
        return measures(text, [entry["logprob"] async for entry in self.entries(text)])

    async def entries(self, text: str) -> AsyncGenerator[Json, None]:
        """The entry of each token of a text of any length."""
        client = self._client
        ids = (await client.post("/tokenize", prompt=text, add_special_tokens=False))["tokens"]
        if not ids:
            raise BadRowError("The text has no tokens.")
        items = (
            {"prompt": [client.model.start_id, *ids[first:start]], "choices": [ids[start:end]]}
            for first, start, end in windows(len(ids), self._window, self._stride)
        )
        size = max(1, min(32, _REQUEST_TOKENS // self._window))
        requests = map(self._score, iter(lambda: list(islice(items, size)), []))
        async with aclosing(in_order(requests, client.concurrency)) as replies:
            async for reply in replies:
                for entries in reply:
                    for entry in entries:
                        yield entry

    async def _score(self, items: list[Json]) -> list[list[Json]]:
        if not items:
            return []
        reply = await self._client.post("/v1/choices", items=items, add_special_tokens=False)
        return [answer["choices"][0]["tokens"] for answer in reply["data"]]
