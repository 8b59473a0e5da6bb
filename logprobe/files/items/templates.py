"""Looks up a row's fields, and fills templates with them."""

import math
import re
from decimal import Decimal
from typing import Any

from logprobe.errors import InputError
from logprobe.files.readers.records import Number, is_integers
from logprobe.files.readers.tables import name_key

_ESCAPES = {"{{": "{", "}}": "}", r"\n": "\n", r"\t": "\t", "\\\\": "\\"}
_TEMPLATE_PART = re.compile(r"\{\{|\}\}|\\[nt\\]|\{([^{}]+)\}")


def unescape(text: str) -> str:
    """Replaces the escapes of line breaks and tabs, which are hard to type in a shell."""
    return re.sub(r"\\[nt\\]", lambda found: _ESCAPES[found[0]], text)


def names_in(pattern: str) -> list[str]:
    return [name for name in _TEMPLATE_PART.findall(pattern) if name]


def fill(pattern: str, values: dict[str, str]) -> str:
    return _TEMPLATE_PART.sub(
        lambda found: values[found[1]] if found[1] else _ESCAPES[found[0]], pattern
    )


def value_of(fields: dict[str, Any], name: str, flag: str) -> Any:
    keys = [name] if name in fields else [k for k in fields if name_key(k) == name_key(name)]
    if len(keys) != 1:
        present = ", ".join(map(repr, fields))[:200] or "none"
        raise InputError(f"Has no field {name!r} (its fields: {present}); see {flag}.")
    if isinstance(value := fields[keys[0]], InputError):  # the reader could not restore it
        raise value
    return value


def texts_of(fields: dict[str, Any], names: list[str], flag: str) -> dict[str, str]:
    texts = {}
    for name in names:
        if (text := as_text(value := value_of(fields, name, flag))) is None:
            hint = "; see --ids-field" if is_integers(value) else ""
            problem = "missing" if value is None else f"not text{hint}"
            raise InputError(f"The field {name!r} is {problem}.")
        texts[name] = text
    return texts


def as_text(value: object) -> str | None:
    """Returns a string as it is and a number's digits, or else None."""
    if isinstance(value, Number):
        return value.literal
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value) if math.isfinite(value) else None
    return value if isinstance(value, str) else None
