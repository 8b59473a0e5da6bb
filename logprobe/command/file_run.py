"""Scores the rows of a file, and writes them to the output."""

import asyncio
import os
import sys
from argparse import Namespace
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import replace
from functools import partial

from logprobe.aliases import Json
from logprobe.command.migration import migrate
from logprobe.command.terminal import ProgressBar, log
from logprobe.errors import LogprobeError
from logprobe.files.items.results import ResultColumns
from logprobe.files.items.rows import Rows
from logprobe.files.readers.locations import Location
from logprobe.files.readers.source import Source, open_source
from logprobe.files.resuming.marker import Marker
from logprobe.files.resuming.output import TableWriter, open_output, output_format
from logprobe.files.writers.csv import write_csv
from logprobe.runs.rows import read_rows, score_rows
from logprobe.runs.scorers import (
    create_connection,
    create_scoring,
    describe_run,
    pin_values,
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
    with open_source(file, flags.encoding) as source:
        rows, notes = read_rows(source, flags)
        if not rows.count:
            raise LogprobeError(f"{source.name} has no rows.")
        for note in notes:
            log(note)
        table = _table_writer(source, rows, flags)
        totals = asyncio.run(_write_rows(source, rows, table, create_connection(flags), flags))
    for line in totals.lines():
        log(line)
    return totals


def _table_writer(source: Source, rows: Rows, flags: Namespace) -> TableWriter | None:
    added = ResultColumns.of(flags)
    if flags.output_format in ("csv", "tsv"):
        return partial(write_csv, rows.records, added, form=flags.output_format)
    if flags.output_format == "parquet":
        if not flags.output and sys.stdout.isatty():
            raise LogprobeError("Parquet is not for a terminal; name a file with --output.")
        from logprobe.files.writers.parquet import write_parquet  # pyarrow is slow to load

        return partial(write_parquet, source, rows.records, added)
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
            log(error_line(source.name, result))

    async with connecting as connection:
        pinned = pin_values(flags, connection)
        scoring = await create_scoring(flags, connection, pinned, flags.tokens)
        read_as = {"--format": rows.records.format, "--encoding": source.encoding}
        run = describe_run(flags, connection, scoring) | {"the input": source.digest} | read_as
        marker, added = Marker(run, pinned), ResultColumns.of(flags)
        with open_output(flags.output, added, marker, flags.overwrite, table) as out:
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
            with ProgressBar(rows.count, totals.rows, hidden=prints_rows) as bar:
                async with aclosing(score_rows(remaining, scoring, flags)) as batches:
                    async for batch in batches:
                        source.check_unchanged()
                        out.write(batch)
                        bar.advance(len(batch), sum(token_count(result) for _, result in batch))
                        for _, result in batch:
                            record(result)
        if "tools" in connection.ignored:
            log(f"Warning: {TOOLS_IGNORED}")
    return totals
