"""Begins a corpus's run, or checks that it is the one that was interrupted."""

from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq

from logprobe.aliases import Json
from logprobe.corpus.outputs import Outputs
from logprobe.corpus.shards import Shard, Survey
from logprobe.files.items.results import ResultColumns
from logprobe.files.readers import parquet
from logprobe.files.readers.locations import Location
from logprobe.files.resuming.marker import Marker
from logprobe.files.writers.layouts import InputColumns, Layout, conform
from logprobe.files.writers.parquet import write_batches
from logprobe.files.writers.result_types import added_fields, output_schema
from logprobe.runs.row_scorer import Description

_INPUT, _UNREADABLE = "the input of ", "unreadable"


def recorded_names(resumed: Marker | None) -> set[str]:
    """Returns the names of an interrupted run's outputs."""
    keys = () if resumed is None else resumed.run
    return {key.removeprefix(_INPUT) for key in keys if key.startswith(_INPUT)}


def check_options(description: Description, resumed: Marker, outputs: Outputs) -> None:
    """Raises if the model or an option differs, which needs no input to be read."""
    options = {key: value for key, value in resumed.run.items() if not key.startswith(_INPUT)}
    marker = Marker(description.run, description.pinned)
    marker.check_resumes(replace(resumed, run=options), outputs.given.name)


def write_marker(
    description: Description,
    names: list[str],
    shards: list[Shard],
    resumed: Marker | None,
    outputs: Outputs,
) -> Marker:
    """Records the run. An input that could not be read may have been mended or left out since."""
    inputs = {_INPUT + name: _UNREADABLE for name in names}
    inputs |= {_INPUT + shard.name: shard.identity for shard in shards}
    if resumed is not None:
        then = resumed.run
        inputs |= {k: then[k] for k, now in inputs.items() if now == _UNREADABLE and k in then}
        mended = {key: inputs.get(key) for key, value in then.items() if value == _UNREADABLE}
        resumed = replace(resumed, run=then | mended)
    marker = Marker(description.run | inputs, description.pinned)
    if resumed is not None:
        marker.check_resumes(resumed, outputs.given.name)
    outputs.write(outputs.marker, marker.dump())
    return marker


def release_inputs(marker: Marker, names: list[str], outputs: Outputs) -> None:
    """Records that these inputs have failed without an output, and may be mended or left out."""
    failed = {_INPUT + name: _UNREADABLE for name in names}
    outputs.write(outputs.marker, replace(marker, run=marker.run | failed).dump())


def common_layout(
    surveys: list[Survey],
    written: list[Location],
    added: ResultColumns,
    run_record: Json,
    outputs: Outputs,
) -> Layout:
    """Returns the columns of all Parquet outputs. A mended input may bring new ones, which the
    outputs that are `written` already then get too."""
    schemas = list(map(_schema, written))
    results = {field.name for field in added_fields(added)}
    own = (pa.schema([field for field in s if field.name not in results]) for s in schemas)
    layout = Layout.of([*(survey.columns for survey in surveys), *map(InputColumns, own)])
    wanted = output_schema(layout.schema, added, run_record)
    for file, schema in zip(written, schemas, strict=True):
        if not schema.equals(wanted):
            with outputs.replacing(file) as new:
                write_batches((conform(batch, wanted) for batch in _batches(file)), wanted, new)
    return layout


def _schema(file: Location) -> pa.Schema:
    return pq.read_schema(file.path, filesystem=file.system)


def _batches(file: Location) -> Iterator[pa.RecordBatch]:
    with file.system.open_input_file(file.path) as data:
        yield from parquet.batches(data, file.name)
