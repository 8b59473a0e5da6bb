"""Scores a Ray `Dataset`, as `logprobe score` does a file."""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import orjson
import pyarrow as pa

from logprobe.arguments import check_counts
from logprobe.command.checks import check_flags
from logprobe.command.flags import add_score_flags
from logprobe.errors import LogprobeError
from logprobe.files.items.builder import ItemBuilder
from logprobe.files.items.labels import Labels
from logprobe.files.items.results import ResultColumns
from logprobe.files.items.rows import Rows
from logprobe.files.readers.arrow_padding import Unpadding
from logprobe.files.readers.arrow_tables import scored_fields
from logprobe.files.readers.arrow_values import rows_of
from logprobe.files.readers.formats import CHAT_FIELDS, Records
from logprobe.files.readers.records import Record, dump_json
from logprobe.files.resuming.marker import Pinned
from logprobe.files.writers.result_types import with_results
from logprobe.runs.row_scorer import RowScorer
from logprobe.scoring.conversations import current_time
from logprobe.transport.local import local_options

if TYPE_CHECKING:
    from ray.data import Dataset

__all__ = ["quiet_ray", "score"]

_FLAGS = (
    *("field", "ids_field", "template", "context", "start_token", "window", "stride"),
    *("messages_field", "pair_fields", "result_field", "tokens", "words", "top_k"),
    *("choices", "choices_field", "label_field", "label_type", "chat", "terminator", "require_eos"),
    *("tokenizer", "dtype", "device", "concurrency"),
)


def quiet_ray() -> AbstractContextManager[None]:
    """Runs a Ray that stays on this machine, as `logprobe serve` does. Enter it before anything
    imports Ray."""
    if "ray" in sys.modules:
        raise LogprobeError("Enter quiet_ray() before anything imports Ray, and so only once.")
    from serve_app.cluster.batch_ray import own_ray

    return own_ray()


def score(
    dataset: "Dataset",
    model: str | os.PathLike[str],
    *,
    workers: int = 1,
    batch_size: int = 256,
    **options: Any,
) -> "Dataset":
    """Returns the rows with their results, lazily. `options` are the flags of `logprobe score` that
    say what is scored, such as `field` and `top_k`, and those of `logprobe.load`. A worker takes
    `batch_size` rows at a time."""
    from logprobe.corpus.ray_workers import engine_pool, place_engines

    check_counts(1, workers=workers or 0, batch_size=batch_size or 0)
    flags, resources = place_engines(_flags(os.fspath(model), workers, options))
    return dataset.map_batches(
        _BatchScorer,
        fn_constructor_args=(flags, Pinned(current_time(), None)),
        batch_size=batch_size,
        batch_format="pyarrow",
        compute=engine_pool(workers),
        udf_modifying_row_count=False,
        **resources,
    )


def _flags(model: str, workers: int, options: dict[str, Any]) -> Namespace:
    add_score_flags(parser := ArgumentParser())
    flags = parser.parse_args([])
    flags.local = model
    vars(flags).update({name: options.pop(name) for name in _FLAGS if name in options})
    if isinstance(flags.start_token, int):
        flags.start_token = f"token_id:{flags.start_token}"
    for name in ("choices", "pair_fields"):
        if isinstance(getattr(flags, name), str):
            raise LogprobeError(f"`{name}` must be a list.")
    check_counts(1, top_k=flags.top_k, window=flags.window, stride=flags.stride)
    check_flags(flags)
    if flags.label_field and not flags.label_type:  # no worker sees all labels, to tell their kind
        raise LogprobeError("`label_field` needs `label_type`: index, position or text.")
    local_options(model, options)
    ItemBuilder(flags)
    flags.workers, flags.model_options = workers, options
    return flags


class _AnyPath:
    """No worker sees all rows, so any key of floats may have a fraction in one of them."""

    def __contains__(self, path: object) -> bool:
        return True


class _BatchScorer:
    def __init__(self, flags: Namespace, pinned: Pinned) -> None:
        self._flags, self._added = flags, ResultColumns.of(flags)
        self._scorer = RowScorer(flags, pinned)

    def __call__(self, table: pa.Table) -> Iterator[pa.Table]:
        if taken := [name for name in self._added.names if name in table.column_names]:
            raise LogprobeError(f"The rows already have a field {taken[0]!r}; see `result_field`.")
        builder = ItemBuilder(self._flags)
        scored = [*builder.names, *CHAT_FIELDS, *builder.optional_names]
        fields = scored_fields(table.schema, scored)
        unpadded = Unpadding(fields, _AnyPath())
        rows = Rows(
            Records("arrow", lambda: iter(()), scored), builder, Labels(self._flags.label_type)
        )
        for batch in table.combine_chunks().to_batches():
            # The other columns pass through unread. Without any, the error names all of them.
            wanted = batch.select([field.name for field in fields]) if fields else batch
            records = (Record(0, row, restored=unpadded(row)) for row in rows_of(wanted))
            # As in a stored part, so that both give the same lists and nulls.
            results = orjson.loads(dump_json(self._scorer.score(map(rows.row, records))))
            placeless = [result | {"line": None} for result in results]
            yield pa.Table.from_batches([with_results(batch, placeless, self._added)])
