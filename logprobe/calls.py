"""Runs a call of the Python client: one item alone, or a list in batches with a progress bar."""

from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from logprobe.arguments import is_shared, read_each, zip_arguments
from logprobe.errors import InputError
from logprobe.results.lists import AnyResult, Results
from logprobe.scoring.batches import Item, Scorer, Value, score_in_batches
from logprobe.transport.background import Background

PROGRESS_AFTER_SECONDS = 1.0


@dataclass(frozen=True)
class Calls:
    background: Background
    batch_size: int

    def score(
        self,
        read: Callable[..., Item],
        scorer: Scorer[Item, AnyResult],
        index: Any,
        progress: bool,
        **columns: Any,
    ) -> AnyResult | Results[AnyResult]:
        """Returns a list of results if any of the arguments for `read` is a list, or else one."""
        rows = zip_arguments(**columns)
        if lists := [name for name, column in columns.items() if not is_shared(column)]:
            return self.score_many(rows, read, scorer, lists[0], index, progress)
        item = read(*rows[0])

        async def score() -> AnyResult:
            await self.background.connection.begin_run()
            return (await scorer([item]))[0]

        return self.background.run(score)

    def score_many(
        self,
        rows: list[Any],
        read: Callable[..., Item],
        scorer: Scorer[Item, AnyResult],
        name: str,
        index: Any,
        progress: bool,
    ) -> Results[AnyResult]:
        name = name if index is None else f"{name}.iloc"  # errors give a position, not a label
        items = read_each(rows, name, read)
        return Results(self.run_batches(items, scorer, name, progress))._with_index(index)

    def run_batches(
        self, items: list[Item], scorer: Scorer[Item, Value], name: str, progress: bool
    ) -> list[Value]:
        connection = self.background.connection
        results: list[Value] = []

        async def collect() -> None:
            await connection.begin_run()
            batches = score_in_batches(items, scorer, self.batch_size, connection.concurrency)
            async with aclosing(batches):
                async for batch in batches:
                    for result in batch:
                        if isinstance(result, InputError):
                            raise InputError(f"`{name}[{len(results)}]`: {result}")
                        results.append(result)

        with tqdm(total=len(items), delay=PROGRESS_AFTER_SECONDS, disable=not progress) as bar:
            self.background.run(collect, lambda: bar.update(len(results) - bar.n))
        return results
