"""Reads an input's rows as the flags say, and scores them."""

from argparse import Namespace
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from itertools import islice, tee
from typing import Any

from logprobe.aliases import Json
from logprobe.errors import InputError
from logprobe.files.items.builder import Item, ItemBuilder
from logprobe.files.items.images import WithImages
from logprobe.files.items.labels import Labels
from logprobe.files.items.long_cells import MOST_REPEATED
from logprobe.files.items.results import ResultColumns
from logprobe.files.items.rows import Row, Rows, name_clash
from logprobe.files.readers.formats import Records, open_records
from logprobe.files.readers.source import Source
from logprobe.files.readers.tables import Dialect
from logprobe.results.answers import Answer
from logprobe.results.scores import ChatScore, Score
from logprobe.runs.scorers import Scoring, is_chat
from logprobe.scoring.batches import score_in_batches
from logprobe.scoring.pairs import PairScore


def builder_for(source: Source, flags: Namespace) -> ItemBuilder:
    return ItemBuilder(flags, source.location and source.location.parent)


def read_records(source: Source, flags: Namespace) -> Records:
    dialect, builder = Dialect(flags.delimiter, flags.quotes, flags.sheet), ItemBuilder(flags)
    hints = bool(flags.template), bool(flags.field)
    return open_records(
        source, flags.format, builder.names, dialect, *hints, builder.optional_names
    )


def read_rows(source: Source, flags: Namespace) -> tuple[Rows, list[str]]:
    """Returns the rows, and notes on how they are read. Raises on a fault of the whole input."""
    rows = Rows(read_records(source, flags), builder_for(source, flags), Labels(flags.label_type))
    rows.check(ResultColumns.of(flags))
    is_flat = flags.output_format in ("csv", "tsv") or (
        flags.rows and flags.output_format == "parquet"
    )
    if is_flat and rows.dotted_name is not None:
        raise name_clash(source.name, rows.dotted_name)
    notes = list(rows.records.notes)
    if rows.lacks_spaces and not is_chat(flags):
        notes.append(
            "Warning: options follow their prompt with no space. A --template can end in one."
        )
    if rows.long_name is not None:
        notes.append(
            f"A cell of over {MOST_REPEATED:,} characters, as in {rows.long_name!r}, stands only "
            f"in the first of its rows. Group them by {flags.result_field}.line."
        )
    return rows, notes


async def score_rows(
    rows: Iterable[Row], scoring: Scoring, flags: Namespace
) -> AsyncGenerator[list[tuple[Row, Json]], None]:
    """Yields batches of rows with their results, in the input's order."""
    to_score, to_write = tee(rows)
    items = (_loaded(row.item) for row in to_score)
    batches = score_in_batches(items, scoring.score, flags.batch_size, flags.concurrency)
    async with aclosing(batches):
        async for results in batches:
            pairs = zip(islice(to_write, len(results)), results, strict=True)
            yield [(row, _result_json(row, result, flags)) for row, result in pairs]


def _loaded(item: Item | InputError) -> Any:
    try:
        return item.load() if isinstance(item, WithImages) else item
    except InputError as error:
        return error


def _result_json(
    row: Row, result: Score | ChatScore | Answer | PairScore | InputError, flags: Namespace
) -> Json:
    if isinstance(result, InputError):
        return {"error": str(result), "line": row.line}
    if isinstance(result, Answer) and (flags.label_field or row.right_option is not None):
        correct = None if row.right_option is None else result.best_text == row.right_option
        return result.to_dict() | {"correct": correct}
    if flags.rows:
        return result.to_dict() | {"line": row.line}
    if isinstance(result, Score | ChatScore) and flags.top_k:
        return result.to_dict() | result._arrays()
    return result.to_dict()
