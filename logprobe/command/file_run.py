"""Scores the rows of a file, and writes them to the output."""

import asyncio
import os
import sys
from argparse import Namespace
from collections.abc import AsyncGenerator, Iterator
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import replace
from functools import partial
from itertools import islice, tee
from pathlib import Path

from tqdm import tqdm

from logprobe.aliases import Json
from logprobe.command.migration import migrate
from logprobe.command.scorers import Scoring, create_connection, create_scoring, pin_values
from logprobe.command.terminal import log
from logprobe.command.totals import Totals
from logprobe.errors import InputError, LogprobeError
from logprobe.files.items.builder import ItemBuilder
from logprobe.files.items.labels import Labels
from logprobe.files.items.rows import Row, Rows, name_clash
from logprobe.files.readers.formats import open_records
from logprobe.files.readers.source import Source, open_source
from logprobe.files.readers.tables import Dialect
from logprobe.files.resuming.marker import MODEL, Marker
from logprobe.files.resuming.output import TableWriter, open_output, output_format
from logprobe.files.writers.csv import write_csv
from logprobe.results.lists import Result
from logprobe.results.scores import Answer
from logprobe.scoring.batches import score_in_batches
from logprobe.scoring.conversations import TOOLS_IGNORED
from logprobe.transport.connection import Connection

# The flags that affect results. An unset one is null in the marker, as a stored marker may lack it.
_RESULT_FLAGS = (
    *("delimiter", "field", "template", "result_field", "context", "tokens", "words"),
    *("messages_field", "choices_field", "label_field", "label_type"),
)


def score_file(path: Path | None, builder: ItemBuilder, flags: Namespace) -> Totals:
    if flags.output and flags.output.is_file():
        given = path.stat() if path else os.fstat(sys.stdin.fileno())
        if os.path.samestat(given, flags.output.stat()):
            raise LogprobeError("The output would overwrite the input.")
    flags.output_format = output_format(flags.output, flags.output_format, flags.overwrite)
    with open_source(path, flags.encoding) as source:
        rows = _read_rows(source, builder, flags)
        table = _table_writer(source, rows, flags)
        totals = asyncio.run(_write_rows(source, rows, table, create_connection(flags), flags))
    for line in totals.lines():
        log(line)
    return totals


def _read_rows(source: Source, builder: ItemBuilder, flags: Namespace) -> Rows:
    dialect = Dialect(flags.delimiter, flags.quotes)
    records = open_records(
        source, flags.format, builder.names, dialect, bool(flags.template), bool(flags.field)
    )
    rows = Rows(records, builder, Labels(flags.label_type), flags.result_field)
    if not rows.count:
        raise LogprobeError(f"{source.name} has no rows.")
    for note in rows.records.notes:
        log(note)
    if rows.lacks_spaces and not flags.chat:
        log("Warning: options follow their prompt with no space. A --template can end in one.")
    return rows


def _table_writer(source: Source, rows: Rows, flags: Namespace) -> TableWriter | None:
    if flags.output_format in ("csv", "tsv"):
        if rows.dotted_name is not None:
            raise name_clash(source.name, rows.dotted_name)
        delimiter = "," if flags.output_format == "csv" else "\t"
        return partial(write_csv, rows.records, flags.result_field, delimiter=delimiter)
    if flags.output_format == "parquet":
        if not flags.output and sys.stdout.isatty():
            raise LogprobeError("Parquet is not for a terminal; name a file with --output.")
        from logprobe.files.writers.parquet import write_parquet  # pyarrow is slow to load

        return partial(write_parquet, source, rows.records, flags.result_field)
    return None


async def _write_rows(
    source: Source,
    rows: Rows,
    table: TableWriter | None,
    connecting: AbstractAsyncContextManager[Connection],
    flags: Namespace,
) -> Totals:
    totals = Totals()

    def record(result: Json) -> None:
        totals.add(result)
        if "error" in result:
            log(f"{source.name}, line {result['line']}: {result['error']}")

    async with connecting as connection:
        pinned = pin_values(flags, connection)
        scoring = await create_scoring(flags, connection, pinned, flags.tokens)
        marker = Marker(scoring.resolved | _describe_run(source, rows, connection, flags), pinned)
        with open_output(flags.output, flags.result_field, marker, flags.overwrite, table) as out:
            if out.resumed is not None:
                if out.resumed.pinned is None:
                    pinned = await migrate(out.stored_rows(iter(rows)), pinned, flags, connection)
                    replace(marker, pinned=pinned).write(flags.output)
                else:
                    pinned = out.resumed.pinned
                scoring = await create_scoring(flags, connection, pinned, flags.tokens)
            totals.start_token = out.start_token = scoring.start and scoring.start.name
            remaining = iter(rows)
            for _, result in out.stored_rows(remaining):
                record(result)
            if out.resumed is not None:
                log(f"Resuming after row {totals.rows} of {rows.count}.")
            # Rows that are written to the terminal show the progress themselves.
            prints_rows = not (flags.output or table) and sys.stdout.isatty()
            hides_bar = prints_rows or not sys.stderr.isatty()
            with tqdm(total=rows.count, initial=totals.rows, unit="row", disable=hides_bar) as bar:
                async with aclosing(_score_rows(remaining, scoring, flags)) as batches:
                    async for batch in batches:
                        source.check_unchanged()
                        out.write(batch)
                        bar.update(len(batch))
                        for _, result in batch:
                            record(result)
        if "tools" in connection.ignored:
            log(f"Warning: {TOOLS_IGNORED}")
    return totals


async def _score_rows(
    rows: Iterator[Row], scoring: Scoring, flags: Namespace
) -> AsyncGenerator[list[tuple[Row, Json]], None]:
    """Yields batches of rows with their results, in the input's order."""
    to_score, to_write = tee(rows)
    items = (row.item for row in to_score)
    batches = score_in_batches(items, scoring.score, flags.batch_size, flags.concurrency)
    async with aclosing(batches):
        async for results in batches:
            pairs = zip(islice(to_write, len(results)), results, strict=True)
            yield [(row, _result_json(row, result, flags.label_field)) for row, result in pairs]


def _describe_run(source: Source, rows: Rows, connection: Connection, flags: Namespace) -> Json:
    values = {f"--{name.replace('_', '-')}": getattr(flags, name) for name in _RESULT_FLAGS}
    return {
        "the input": source.digest,
        MODEL: connection.model.fingerprint,
        "--format": rows.records.format,
        "--encoding": source.encoding,
        "--start-token": None if flags.start_token == "auto" else flags.start_token,
        "--quotes": "none" if flags.quotes == "none" else None,
        "--output-format": None if flags.output_format == "jsonl" else flags.output_format,
    } | {flag: None if value is False else value for flag, value in values.items()}


def _result_json(row: Row, result: Result | InputError, label_field: str | None) -> Json:
    if isinstance(result, InputError):
        return {"error": str(result), "line": row.line}
    if isinstance(result, Answer) and label_field:
        correct = None if row.right_option is None else result.best_text == row.right_option
        return result.to_dict() | {"correct": correct}
    return result.to_dict()
