"""Writes a whole output in the format that the flags name."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING

from logprobe.aliases import Json
from logprobe.files.items.results import ResultColumns
from logprobe.files.readers.formats import Records
from logprobe.files.readers.source import Source
from logprobe.files.writers.csv import write_csv
from logprobe.files.writers.json_lines import write_json_lines

if TYPE_CHECKING:
    from logprobe.files.writers.parquet import SharedLayout


def write_table(
    source: Source,
    records: Records,
    flags: Namespace,
    run_record: Json,
    results: Callable[[], Iterator[Json]],
    file: IO[bytes],
    shared: "SharedLayout | None" = None,
) -> int:
    """Returns how many cells were guarded. Only Parquet holds the `run_record` itself."""
    added, form = ResultColumns.of(flags), flags.output_format
    if form in ("csv", "tsv"):
        return write_csv(records, added, results, file, form, not flags.no_formula_guard)
    if form == "parquet":
        from logprobe.files.writers.parquet import write_parquet  # pyarrow is slow to load

        write_parquet(source, records, added, run_record, results, file, shared)
    else:
        write_json_lines(records, added, results, file)
    return 0
