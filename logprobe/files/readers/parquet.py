"""Reads a Parquet file, a few rows at a time."""

from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from logprobe.errors import LogprobeError

BATCH_BYTES = 1 << 20
# A limit on rows too, since a row group's size hides very large rows and repeated values.
_MAX_ROWS = 32
# Every batch has a copy of a categorical column's categories, so there should be fewer batches.
_MAX_ROWS_WITH_CATEGORIES = 512
_NANOSECONDS_RANGE = (2**63 - 1) // 1000 - 1  # in microseconds from 1970


def batches(data: IO[bytes], name: str) -> Iterator[pa.RecordBatch]:
    return _batches(_open(data, _int96_unit(data, name)))


def _open(data: IO[bytes], int96_unit: str) -> pq.ParquetFile:
    # Without the first two it holds a whole row group, which may be the whole file.
    return pq.ParquetFile(
        data, buffer_size=1 << 16, pre_buffer=False, coerce_int96_timestamp_unit=int96_unit
    )


def _batches(file: pq.ParquetFile, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
    has_categories = any(map(pa.types.is_dictionary, file.schema_arrow.types))
    max_rows = _MAX_ROWS_WITH_CATEGORIES if has_categories else _MAX_ROWS
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        fitting = BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
        yield from file.iter_batches(min(max(fitting, 1), max_rows), [index], columns, False)


def _int96_unit(data: IO[bytes], name: str) -> str:
    """Returns the unit that holds all the file's INT96 times. They count nanoseconds in any year,
    while Arrow's nanoseconds wrap around outside 1677 to 2262, as at Spark's usual 9999-12-31."""
    coarse = _open(data, "us")
    columns = [column.path for column in coarse.schema if column.physical_type == "INT96"]
    if not columns:
        return "ns"
    is_far = is_fine = False
    fine = _open(data, "ns")
    for micro, nano in zip(_counts(coarse, columns), _counts(fine, columns), strict=True):
        is_far = is_far or bool((np.abs(micro) > _NANOSECONDS_RANGE).any())
        is_fine = is_fine or bool((micro * 1000 != nano).any())  # both sides wrap alike
    if is_far and is_fine:
        raise LogprobeError(
            f"{name} has INT96 times with nanoseconds, and some outside the years 1677 to 2262. "
            "No Arrow type holds both; save them as microseconds or as text."
        )
    return "us" if is_far else "ns"


def _counts(file: pq.ParquetFile, columns: list[str]) -> Iterator[Any]:
    """Yields the times in these columns, at any depth, as arrays of int64."""
    for batch in _batches(file, columns):
        arrays = list(batch.columns)
        while arrays:
            if pa.types.is_struct((array := arrays.pop()).type):
                arrays += array.flatten()
            elif pa.types.is_nested(array.type):
                arrays.append(array.values)
            elif pa.types.is_timestamp(array.type):
                yield np.array(array.drop_null().view(pa.int64()).to_pylist(), np.int64)
