"""Keeps a table of words or tokens from growing with the square of a text's length.

Each of its rows repeats the input's cells. A long cell stands only in the first of them.
"""

from typing import Any

from logprobe.files.readers.records import cell_text

MOST_REPEATED = 1000  # characters


def is_long(value: object) -> bool:
    return len(cell_text(value) or "") > MOST_REPEATED


def repeated(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields as the rows after the first have them."""
    return {name: None if is_long(value) else value for name, value in fields.items()}
