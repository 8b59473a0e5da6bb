"""Scores a Ray `Dataset`, as `logprobe score` does a file."""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import orjson
import pyarrow as pa
from more_itertools import always_iterable

from logprobe.arguments import as_list, check_counts
from logprobe.command.checks import add_implied_flags, check_flags
from logprobe.command.flags import add_score_flags
from logprobe.errors import LogprobeError
from logprobe.files.items.builder import ItemBuilder
from logprobe.files.items.labels import Labels
from logprobe.files.items.questions import CHOICE_FLAGS
from logprobe.files.items.results import VIEWS, ResultColumns
from logprobe.files.items.rows import Rows
from logprobe.files.readers.arrow_padding import Unpadding
from logprobe.files.readers.arrow_tables import scored_fields
from logprobe.files.readers.arrow_values import rows_of
from logprobe.files.readers.formats import CHAT_FIELDS, Records
from logprobe.files.readers.locations import Location
from logprobe.files.readers.records import Record, dump_json
from logprobe.files.resuming.marker import Pinned
from logprobe.files.writers.result_types import added_fields, output_schema, with_results
from logprobe.runs.options import ENGINE_FLAGS, engine_options
from logprobe.runs.row_scorer import RowScorer
from logprobe.scoring.choice_sets import ChoiceSet
from logprobe.scoring.conversations import current_time
from logprobe.transport.local import local_options

if TYPE_CHECKING:
    from ray.data import Dataset

__all__ = ["quiet_ray", "score"]

_FLAGS = (
    *("field", "ids_field", "template", "context", "start_token", "window", "stride"),
    *("messages_field", "pair_fields", "image_field", "result_field"),
    *("tokens", "words", "rows", "top_k", "min_k", *VIEWS),
    *("choices", "choices_field", "choices_fields", "choice_prefix", "label_field", "label_type"),
    *("chat", "system", "prefill", "terminator", "require_eos"),
    *("values", "calibrate", "length_normalization", "concurrency", *ENGINE_FLAGS),
)
_RETRIES = 8  # of a batch whose worker dies. Ray's default would repeat a fatal row without end.
_LISTS = ("choices", "choices_fields", "pair_fields", "values")
_ONE_OF = {"rows": ("words", "tokens"), "length_normalization": ("none", "token", "byte")}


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
        fn_constructor_args=(flags, Pinned(current_time(), None), Location.of("")),
        batch_size=batch_size,
        batch_format="pyarrow",
        compute=engine_pool(workers),
        udf_modifying_row_count=bool(flags.rows),
        max_task_retries=_RETRIES,
        **resources,
    )


def _flags(model: str, workers: int, options: dict[str, Any]) -> Namespace:
    add_score_flags(parser := ArgumentParser())
    flags = parser.parse_args([])
    flags.local = model
    vars(flags).update({name: options.pop(name) for name in _FLAGS if name in options})
    if isinstance(flags.start_token, int):
        flags.start_token = f"token_id:{flags.start_token}"
    _unpack_mappings(flags)
    for name in _LISTS:
        if (given := getattr(flags, name)) is not None:
            setattr(flags, name, as_list(given, name))
    for name, allowed in _ONE_OF.items():
        if getattr(flags, name) not in (None, *allowed):
            raise LogprobeError(f"`{name}` must be one of {', '.join(allowed)}.")
    if sum(bool(getattr(flags, name)) for name in CHOICE_FLAGS) > 1:
        raise LogprobeError("Give only one of `choices`, `choices_field` and `choices_fields`.")
    if "group_by" in options:
        raise LogprobeError("A data set has no summary, and so no `group_by`; see its `groupby`.")
    check_counts(1, top_k=flags.top_k, window=flags.window, stride=flags.stride)
    check_flags(flags)
    if flags.label_field and not flags.label_type:  # no worker sees all labels, to tell their kind
        raise LogprobeError("`label_field` needs `label_type`: index, position or text.")
    add_implied_flags(flags)
    flags.workers, flags.model_options = workers, options
    local_options(model, engine_options(flags))
    ItemBuilder(flags)
    return flags


def _unpack_mappings(flags: Namespace) -> None:
    """Puts a mapping of `values`, and one of `choices`, into the form of the command's flags."""
    if isinstance(flags.values, Mapping) and (labels := flags.choices or flags.choices_fields):
        choices = ChoiceSet.of(labels, flags.values)
        flags.values = list(map((choices.values or {}).get, choices.names))
    if isinstance(given := flags.choices, Mapping):
        flags.wordings = [[label, *always_iterable(texts)] for label, texts in given.items()]
        flags.choices = None


class _AnyPath:
    """No worker sees all rows, so any key of floats may have a fraction in one of them."""

    def __contains__(self, path: object) -> bool:
        return True


class _BatchScorer:
    def __init__(self, flags: Namespace, pinned: Pinned, folder: Location) -> None:
        self._flags, self._added = flags, ResultColumns.of(flags)
        self._builder, self._scorer = ItemBuilder(flags, folder), RowScorer(flags, pinned)

    def __call__(self, table: pa.Table) -> Iterator[pa.Table]:
        added, builder = self._added, self._builder
        if taken := [own.name for own in added_fields(added) if own.name in table.column_names]:
            raise LogprobeError(f"The rows already have a field {taken[0]!r}; see `result_field`.")
        schema = output_schema(table.schema, added, self._scorer.description.record)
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
            yield pa.Table.from_batches([with_results(batch, placeless, added, schema)])
