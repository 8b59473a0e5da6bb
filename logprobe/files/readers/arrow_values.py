"""Converts Arrow's values to Python's. pyarrow's conversion widens short floats, needs pandas for
nanoseconds, refuses years past 9999 and gives a pandas Period as its ordinal."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from logprobe.files.readers.records import cell_text

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# numpy's unit for each of pandas' frequencies, under their present and their earlier names.
_PERIOD_UNITS = {
    **{"Y": "Y", "A": "Y", "M": "M", "D": "D", "h": "h", "H": "h", "min": "m", "T": "m"},
    **{"s": "s", "S": "s", "ms": "ms", "L": "ms", "us": "us", "U": "us", "ns": "ns", "N": "ns"},
}
_WEEKDAYS = ("MON", "TUE", "WED", "THU", "FRI", "SAT", "SUN")


@dataclass(frozen=True)
class Temporal:
    """A formatted date, time or duration. It is not a `str`, so that it is never scored as text."""

    text: str

    def __str__(self) -> str:
        return self.text


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_nested(kind) and hasattr(kind, "value_field")


def is_integer_list(kind: pa.DataType) -> bool:
    return is_list(kind) and pa.types.is_integer(kind.value_type)


def rows_of(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    names, columns = batch.schema.names, map(values_of, batch.columns, batch.schema)
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def values_of(array: pa.Array, field: pa.Field) -> list[Any]:
    kind = array.type
    if frequency := _period_frequency(field):
        return _temporals(array, partial(_format_period, frequency))
    if isinstance(kind, pa.BaseExtensionType):
        is_scalar = not pa.types.is_nested(kind.storage_type)
        return list(array.to_pylist() if is_scalar else values_of(array.storage, field))
    if pa.types.is_dictionary(kind):
        return values_of(array.dictionary_decode(), field)
    if pa.types.is_nested(kind):
        nested = zip(_nested(array), array.is_valid().to_pylist(), strict=True)
        return [value if is_valid else None for value, is_valid in nested]
    if pa.types.is_temporal(kind):
        return _temporals(array, partial(_format_temporal, kind))
    if pa.types.is_integer(kind) and not array.null_count:
        return list(np.from_dlpack(array).tolist())  # many times faster, for lists of ids
    values: list[Any] = array.to_pylist()
    if pa.types.is_float32(kind) or pa.types.is_float16(kind):
        # numpy prints the fewest digits that mean the same number at this width.
        short = np.float32 if pa.types.is_float32(kind) else np.float16
        return [None if value is None else float(str(short(value))) for value in values]
    return values


def _nested(array: pa.Array) -> list[Any]:
    """Returns the structs, maps or lists, with a placeholder for each that is null."""
    kind = array.type
    if pa.types.is_struct(kind):
        names, columns = [field.name for field in kind], map(values_of, array.flatten(), kind)
        return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
    if pa.types.is_map(kind):
        offsets = array.offsets.to_pylist()
        entries = array.values[offsets[0] : offsets[-1]].flatten()
        pairs = zip(*map(values_of, entries, (kind.key_field, kind.item_field)), strict=True)
        return [_mapping(list(islice(pairs, length))) for length in np.diff(offsets).tolist()]
    items = iter(values_of(array.flatten(), kind.value_field))
    lengths = pc.list_value_length(array).to_pylist()
    return [list(islice(items, length or 0)) for length in lengths]


def _mapping(pairs: list[tuple[Any, Any]]) -> object:
    """Returns a dict, or the pairs if a key repeats."""
    mapping = {cell_text(key) or str(key): value for key, value in pairs}
    return mapping if len(mapping) == len(pairs) else list(map(list, pairs))


def _temporals(array: pa.Array, to_text: Callable[[int], str]) -> list[Temporal | None]:
    array = getattr(array, "storage", array)
    counts = array.view(pa.int64() if array.type.bit_width == 64 else pa.int32()).to_pylist()
    return [None if count is None else Temporal(to_text(count)) for count in counts]


def _format_temporal(kind: pa.DataType, count: int) -> str:
    if pa.types.is_date(kind):
        return str(np.datetime64(count if kind.bit_width == 32 else count // 86_400_000, "D"))
    seconds, fraction = divmod(count, _PER_SECOND[kind.unit])
    nanoseconds = fraction * 10**9 // _PER_SECOND[kind.unit]
    digits = f".{nanoseconds:09}".removesuffix("000") if nanoseconds else ""
    if pa.types.is_duration(kind):
        days, seconds = divmod(seconds, 86_400)
        whole_days = f"{days} day{'' if abs(days) == 1 else 's'}, " if days else ""
        return f"{whole_days}{timedelta(seconds=seconds)}{digits}"
    if pa.types.is_time(kind):
        return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{digits}"
    try:
        local = pa.scalar(seconds, pa.timestamp("s", kind.tz)).as_py().isoformat()
    except OverflowError:  # Python's years end with 9999
        return f"{np.datetime64(seconds, 's')}{digits}{'+00:00' if kind.tz else ''}"
    return f"{local[:19]}{digits}{local[19:]}"


def _period_frequency(field: pa.Field) -> str | None:
    """Returns a pandas Period's frequency, which is only metadata until pandas is imported."""
    if getattr(field.type, "extension_name", None) == "pandas.period":
        return str(field.type.freq)
    metadata = field.metadata or {}
    if metadata.get(b"ARROW:extension:name") == b"pandas.period":
        return str(json.loads(metadata[b"ARROW:extension:metadata"])["freq"])
    return None


def _format_period(frequency: str, ordinal: int) -> str:
    """Formats a Period as pandas does. The ordinal counts periods from 1970."""
    base, _, anchor = frequency.lstrip("0123456789").partition("-")
    if base == "Q":
        return f"{1970 + ordinal // 4}Q{ordinal % 4 + 1}"
    if base == "W":
        # Week 1 ends on Sunday 1970-01-04, or on the first of its last weekday after that.
        last = np.datetime64(7 * ordinal - 4 + (_WEEKDAYS.index(anchor) + 1) % 7, "D")
        return f"{last - 6}/{last}"
    if base == "B":
        return str(np.busday_offset(np.datetime64("1970-01-01"), ordinal))
    unit = _PERIOD_UNITS[base]
    start = np.datetime64(ordinal, unit)  # type: ignore[call-overload]
    return str(start.astype("datetime64[m]") if unit == "h" else start).replace("T", " ")
