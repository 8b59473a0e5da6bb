"""A model that scores rows for callers without an event loop, such as Ray's workers."""

from argparse import Namespace
from collections.abc import Iterable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

from logprobe.aliases import Json
from logprobe.files.items.rows import Row
from logprobe.files.resuming.marker import Pinned
from logprobe.runs.rows import score_rows
from logprobe.runs.scorers import (
    create_connection,
    create_scoring,
    describe_run,
    pin_values,
    record_run,
)
from logprobe.transport.background import Background


@dataclass(frozen=True)
class Description:
    run: Json  # the model and the options, as a marker records them
    record: Json  # the same, as an output records them
    pinned: Pinned
    start_token: str | None


class RowScorer:
    def __init__(self, flags: Namespace, pinned: Pinned | None) -> None:
        """Loads the model, or connects to it. A run that has begun gives its `pinned` values."""
        self._flags, self._background = flags, Background(create_connection(flags))
        try:
            connection = self._background.connection
            pinned = pinned or pin_values(flags, connection)
            create = partial(create_scoring, flags, connection, pinned, flags.tokens)
            self._scoring = scoring = self._background.run(create)
        except BaseException:
            self.close()
            raise
        run = describe_run(flags, connection, scoring)
        record = record_run(flags, connection, scoring, pinned)
        self.description = Description(run, record, pinned, scoring.start and scoring.start.name)

    @property
    def ignores_tools(self) -> bool:
        return "tools" in self._background.connection.ignored

    def score(self, rows: Iterable[Row]) -> list[Json]:
        """Returns each row's result. Several threads may call it at once."""

        async def collect() -> list[Json]:
            async with aclosing(score_rows(rows, self._scoring, self._flags)) as batches:
                return [result async for batch in batches for _, result in batch]

        return self._background.run(collect)

    def close(self) -> None:
        self._background.close()
