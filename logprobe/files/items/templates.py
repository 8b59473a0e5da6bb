"""A row's fields, and texts that are built from them."""

import math
import re
from decimal import Decimal
from typing import Any

from logprobe.errors import InputError
from logprobe.files.readers.records import Number
from logprobe.files.readers.tables import plain_name

_ESCAPES = {"{{": "{", "}}": "}", r"\n": "\n", r"\t": "\t", "\\\\": "\\"}
_TEMPLATE_PART = re.compile(r"\{\{|\}\}|\\[nt\\]|\{([^{}]+)\}")


def unescape(text: str) -> str:
    """Line breaks and tabs are hard to type in a shell."""
    return re.sub(r"\\[nt\\]", lambda found: _ESCAPES[found[0]], text)


def names_in(pattern: str) -> list[str]:
    return [name for name in _TEMPLATE_PART.findall(pattern) if name]


def fill(pattern: str, values: dict[str, str]) -> str:
    return _TEMPLATE_PART.sub(
        lambda found: values[found[1]] if found[1] else _ESCAPES[found[0]], pattern
    )


def value_of(fields: dict[str, Any], name: str, flag: str) -> Any:
    keys = [name] if name in fields else [k for k in fields if plain_name(k) == plain_name(name)]
    if len(keys) != 1:
        present = ", ".join(map(repr, fields))[:200] or "none"
        raise InputError(f"Has no field {name!r} (its fields: {present}); see {flag}.")
    if isinstance(value := fields[keys[0]], InputError):  # the file does not tell what it was
        raise value
    return value


def texts_of(fields: dict[str, Any], names: list[str], flag: str) -> dict[str, str]:
    texts = {}
    for name in names:
        if (text := as_text(value := value_of(fields, name, flag))) is None:
            raise InputError(f"The field {name!r} is {'missing' if value is None else 'not text'}.")
        texts[name] = text
    return texts


def as_text(value: object) -> str | None:
    """A number counts as its digits."""
    if isinstance(value, Number):
        return value.spelling
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value) if math.isfinite(value) else None
    return value if isinstance(value, str) else None
