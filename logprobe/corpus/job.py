"""What a worker does with a part: it stores the results, and after an input's last writes it."""

import os
import uuid
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat

import orjson

from logprobe.aliases import Json
from logprobe.corpus.crashes import score_after_crash
from logprobe.corpus.outputs import Outputs
from logprobe.corpus.shards import Failure, Part, Shard, failure
from logprobe.errors import LogprobeError
from logprobe.files.items.builder import ItemBuilder
from logprobe.files.readers.locations import Location
from logprobe.files.readers.records import dump_json
from logprobe.files.readers.run_records import dump_record, record_beside
from logprobe.files.writers.layouts import Layout
from logprobe.files.writers.tables import write_table
from logprobe.runs.row_scorer import Description, RowScorer
from logprobe.runs.totals import Totals, error_line, token_count
from logprobe.scoring.conversations import TOOLS_IGNORED


@dataclass(frozen=True)
class Progress:
    rows: int
    tokens: int = 0
    bad_rows: list[str] = field(default_factory=list)
    warning: str | None = None


@dataclass(frozen=True)
class Job:
    flags: Namespace
    description: Description
    outputs: Outputs
    layout: Layout
    # For each input, the part whose thread writes it. The last parts often end in the same step.
    _writers: dict[str, range] = field(default_factory=dict, init=False)
    # An interruption is no row's fault, so a run that resumes has another.
    _id: str = field(default_factory=lambda: uuid.uuid4().hex, init=False)

    def score(
        self, scorer: RowScorer, part: Part | Failure, has_crashed: bool = False
    ) -> Progress | Failure:
        if isinstance(part, Failure):
            return part
        shard = part.shard
        if self.is_written(shard):  # by a worker that died before it could say so
            return Progress(len(part.rows))
        if scorer.description != self.description:
            raise LogprobeError(
                "A worker's model differs from the run's in its files, its precision or the window "
                "that fits its memory."
            )
        if not self.outputs.marker.is_file():
            raise LogprobeError(
                f"A worker on {os.uname().nodename} does not see {self.outputs.state.name}. The "
                "output must be in one place that all nodes share."
            )
        if has_crashed:
            trail = self.outputs.parts(shard) / f"{part.span.start}.{self._id}.tried"
            results = score_after_crash(scorer.score, part.rows, trail, self.outputs)
        else:
            results = scorer.score(part.rows)
        self.outputs.write(self._part(shard, part.span), dump_json(results))
        is_whole = all(self._part(shard, span).is_file() for span in shard.spans(-1))
        if is_whole and self._writers.setdefault(shard.name, part.span) == part.span:
            self.finish(shard)  # if it fails, the driver tries again and says why
        bad_rows = [error_line(shard.input.name, result) for result in results if "error" in result]
        warning = f"Warning: {TOOLS_IGNORED}" if scorer.ignores_tools else None
        return Progress(len(results), sum(map(token_count, results)), bad_rows, warning)

    def is_written(self, shard: Shard) -> bool:
        return self.outputs.output(shard.name).is_file()

    def missing(self, shard: Shard) -> list[range]:
        """Returns the parts that are yet to be scored."""
        if self.is_written(shard):
            return []
        stored = set(self.outputs.parts(shard).files())
        return [span for span in shard.spans() if self._part(shard, span).base_name not in stored]

    def finish(self, shard: Shard) -> Failure | None:
        """Writes a shard's output from its parts, and then removes those."""
        try:
            if not self.is_written(shard):
                self._write(shard)
            parts = self.outputs.parts(shard)
            parts.system.delete_dir_contents(parts.path, missing_dir_ok=True)
        except (LogprobeError, OSError) as error:
            if not self.is_written(shard):  # or two had begun, and the other has taken the parts
                return failure(shard.name, shard.input, error)
        return None

    def totals(self, shard: Shard) -> Totals:
        return Totals.parse(self.outputs.totals(shard).read())

    def _write(self, shard: Shard) -> None:
        """Writes the output last, since it vouches for its totals and its record."""
        flags, record, output = self.flags, self.description.record, self.outputs.output(shard.name)
        totals, results = Totals(), partial(self._results, shard)
        with shard.open(flags) as (source, records), self.outputs.replacing(output) as file:
            named = map(ItemBuilder(flags).group, (row.scored for row in records))
            groups = named if flags.group_by else repeat(None)  # which saves a pass over the input
            for result, group in zip(results(), groups, strict=False):
                totals.add(result, group)
            shared = self.layout, shard.columns
            totals.guarded = write_table(source, records, flags, record, results, file, shared)
            self.outputs.write(self.outputs.totals(shard), totals.dump())
            if flags.output_format != "parquet":
                self.outputs.write(record_beside(output), dump_record(record))

    def _results(self, shard: Shard) -> Iterator[Json]:
        for span in shard.spans():
            yield from orjson.loads(self._part(shard, span).read())

    def _part(self, shard: Shard, span: range) -> Location:
        return self.outputs.parts(shard) / f"{span.start}-{span.stop}.json"
