"""Scores the rows of a file, and writes them to the output."""

import asyncio
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import replace
from pathlib import Path
from typing import IO

from logprobe.aliases import Json
from logprobe.command.migration import migrate
from logprobe.command.terminal import ProgressBar, log
from logprobe.command.upgrade import upgrade
from logprobe.errors import LogprobeError
from logprobe.files.items.results import ResultColumns
from logprobe.files.items.rows import Row, Rows
from logprobe.files.readers.locations import Location
from logprobe.files.readers.run_records import dump_record, record_beside
from logprobe.files.readers.source import Source, open_source
from logprobe.files.resuming.marker import Marker
from logprobe.files.resuming.output import open_output, output_format
from logprobe.files.writers.tables import write_table
from logprobe.runs.rows import read_rows, score_rows
from logprobe.runs.scorers import (
    create_connection,
    create_scoring,
    describe_run,
    pin_values,
    record_run,
)
from logprobe.runs.totals import Totals, error_line, token_count
from logprobe.scoring.conversations import TOOLS_IGNORED
from logprobe.transport.connection import Connection


def score_file(file: Location | None, flags: Namespace) -> Totals:
    if flags.output and flags.output.is_file() and not (file and file.remote):
        given = os.stat(file.path) if file else os.fstat(sys.stdin.fileno())
        if os.path.samestat(given, flags.output.stat()):
            raise LogprobeError("The output would overwrite the input.")
    flags.output_format = output_format(flags.output, flags.output_format, flags.overwrite)
    if flags.output_format == "parquet" and not flags.output and sys.stdout.isatty():
        raise LogprobeError("Parquet is not for a terminal; name a file with --output.")
    with open_source(file, flags.encoding) as source:
        rows, notes = read_rows(source, flags)
        if not rows.count:
            raise LogprobeError(f"{source.name} has no rows.")
        for note in notes:
            log(note)
        totals = asyncio.run(_write_rows(source, rows, create_connection(flags), flags))
    for line in totals.lines():
        log(line)
    return totals


async def _write_rows(
    source: Source,
    rows: Rows,
    connecting: AbstractAsyncContextManager[Connection],
    flags: Namespace,
) -> Totals:
    totals, added = Totals(), ResultColumns.of(flags)
    in_lines = added if flags.output_format == "jsonl" and not flags.rows else None

    def count(row: Row, result: Json) -> None:
        totals.add(result, row.group)
        if "error" in result:
            log(error_line(source.name, result))

    def finish(results: Callable[[], Iterator[Json]], file: IO[bytes]) -> None:
        totals.guarded = write_table(source, rows.records, flags, record, results, file)

    async with connecting as connection:
        pinned = pin_values(flags, connection)
        scoring = await create_scoring(flags, connection, pinned, flags.tokens)
        read_as = {"--format": rows.records.format, "--encoding": source.encoding}
        run = describe_run(flags, connection, scoring) | {"the input": source.digest} | read_as
        marker = Marker(run, pinned)
        with open_output(flags.output, in_lines, marker, flags.overwrite, finish) as out:
            if out.resumed is not None:
                pinned = out.resumed.pinned or await migrate(
                    out.stored_rows(iter(rows)), pinned, flags, connection
                )
                scoring = await create_scoring(flags, connection, pinned, flags.tokens)
            totals.start_token = scoring.start and scoring.start.name
            if out.resumed is not None:
                await upgrade(out, rows, totals.start_token, connection)
                replace(marker, pinned=pinned).write(flags.output)
            record = record_run(flags, connection, scoring, pinned)
            _write_beside(record, flags)
            remaining = iter(rows)
            for stored in out.stored_rows(remaining):
                count(*stored)
            if out.resumed is not None:
                log(f"Resuming after row {totals.rows} of {rows.count}.")
            # Rows that are written to the terminal show the progress themselves.
            prints_rows = bool(in_lines and not flags.output) and sys.stdout.isatty()
            with ProgressBar(rows.count, totals.rows, hidden=prints_rows) as bar:
                async with aclosing(score_rows(remaining, scoring, flags)) as batches:
                    async for batch in batches:
                        source.check_unchanged()
                        out.write(batch)
                        bar.advance(len(batch), sum(token_count(result) for _, result in batch))
                        for scored in batch:
                            count(*scored)
        if "tools" in connection.ignored:
            log(f"Warning: {TOOLS_IGNORED}")
    return totals


def _write_beside(record: Json, flags: Namespace) -> None:
    """Writes the record of what was run beside a file, unless that holds it itself."""
    # A link such as /dev/stdout may lead to a file, and the record belongs beside that.
    if flags.output and (output := flags.output.resolve()).is_file():
        path = Path(record_beside(Location.of(output)).path)
        if flags.output_format == "parquet":
            path.unlink(missing_ok=True)  # an earlier run's
        else:
            path.write_bytes(dump_record(record))
            log(f"The hidden file {path.name} beside the output records what was run.")
