"""The record of what was run, which lies beside an output that has no metadata of its own."""

from contextlib import suppress

import orjson

from logprobe.aliases import Json
from logprobe.files.readers.locations import Location


def record_beside(output: Location) -> Location:
    """Its name begins with a dot, so that no glob and no reader of a folder takes it for data."""
    return output.parent / f".{output.base_name}.run.json"


def dump_record(record: Json) -> bytes:
    return orjson.dumps(record, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)


def is_unguarded(table: Location | None) -> bool:
    """Whether the record says that the table was written with its cells as they came."""
    if table is None:
        return False
    with suppress(OSError, ValueError, LookupError, TypeError):
        return bool(orjson.loads(record_beside(table).read())["options"]["--no-formula-guard"])
    return False
