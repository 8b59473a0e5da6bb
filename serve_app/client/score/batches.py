"""Rows go to the server in batches, several at a time, and come back in their order."""

from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from typing import Protocol

from serve_app.client.score.client import Json, in_order
from serve_app.client.score.errors import BadRowError
from serve_app.client.score.rows import Row

_BATCH_CHARS = 32 * 1024

Scored = list[tuple[Row, Json]]


class Scorer(Protocol):
    @property
    def options(self) -> Json:
        """The flags that decide its results."""

    async def together(self, texts: list[str]) -> list[Json | None]:
        """Results from one request; None for a text that must be sent alone."""

    async def alone(self, text: str) -> Json:
        """May raise `BadRowError`."""


def score_rows(
    rows: Iterable[Row], scorer: Scorer, batch_size: int, concurrency: int
) -> AsyncGenerator[Scored, None]:
    work = (_score_batch(batch, scorer) for batch in _batches(rows, batch_size))
    # With as many waiting as running, a slow batch at the front does not leave the server idle.
    return in_order(work, 2 * concurrency)


def _batches(rows: Iterable[Row], size: int) -> Iterator[list[Row]]:
    batch: list[Row] = []
    characters = 0
    for row in rows:
        batch.append(row)
        characters += len(row.text)
        if len(batch) == size or characters >= _BATCH_CHARS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


async def _score_batch(rows: list[Row], scorer: Scorer) -> Scored:
    texts = [row.text for row in rows if not row.error]
    results = iter(await scorer.together(texts) if texts else [])

    async def finish(row: Row, result: Json | None) -> tuple[Row, Json]:
        try:
            if row.error:
                raise BadRowError(row.error)
            return row, result or await scorer.alone(row.text)
        except BadRowError as error:
            return row, {"error": str(error), "line": row.line}

    work = (finish(row, None if row.error else next(results)) for row in rows)
    async with aclosing(in_order(work, len(rows))) as finished:
        return [pair async for pair in finished]
