"""Messages and tools, from the forms in which data sets store them.

A table in Arrow, as behind `datasets` and `pandas.read_parquet`, gives every object the keys of all
the others, with null where it had none, and makes floats of a key's integers if one row has a
fraction there. A chat template prints calls and tools as they are, so both would be scored.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson

from logprobe.aliases import Json
from logprobe.errors import InputError

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_WHAT_IS_SAID = {"content", "tool_calls", "refusal"}
_LISTS = (list, tuple, np.ndarray)
_TAKE_NULL = ("default", "const")  # no other keyword of JSON Schema does


def read_messages(given: object) -> list[Json]:
    """OpenAI's form, from that or from ShareGPT's. Each message may be JSON text."""
    if not isinstance(given, _LISTS):
        raise InputError("A conversation must be a list of messages.")
    is_padded, messages = has_padding(given), []
    for place, message in enumerate(_plain(given)):
        if isinstance(message, str) and message.startswith("{"):
            message = _parsed(message, f"messages[{place}]")
        fields = message if isinstance(message, dict) else {}
        if "role" not in fields and isinstance(speaker := fields.get("from"), str):
            fields = {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": fields.get("value")}
        if not (isinstance(fields.get("role"), str) and fields.keys() & _WHAT_IS_SAID):
            raise InputError(f"Message {place} is not an object with a role and a content.")
        if is_padded:
            fields = {name: _unpadded(value) for name, value in fields.items()}
            _refuse_whole_floats(fields.get("tool_calls"))
        messages.append(fields)
    return messages


def has_padding(messages: Any) -> bool:
    """Whether Arrow has padded them: only it gives a user's message `tool_calls`, as null."""
    return any(
        isinstance(message, Mapping)
        and message.get("role") == "user"
        and message.get("tool_calls", ()) is None
        for message in messages
    )


def read_tools(given: object, is_padded: bool) -> list[Json]:
    """The list may be JSON text, and so may each tool in it. `is_padded` is of the messages."""
    tools = _plain(_parsed(given, "tools"))
    if tools is None:
        return []
    if not isinstance(tools, list):
        raise InputError("`tools` must be a list of tools.")
    if isinstance(given, str):  # Arrow pads no text, unless that was made of a padded list
        is_padded = is_padded and _unpadded(tools, _TAKE_NULL) != tools
    is_padded |= isinstance(given, np.ndarray)  # as pandas reads Parquet
    tools = _unpadded(tools, () if is_padded else _TAKE_NULL)
    if is_padded:
        _refuse_whole_floats(tools)
    return [_parsed(tool, "tools") if isinstance(tool, str) else tool for tool in tools]


def read_variables(given: object) -> Json:
    """A chat template's variables. One that is null is not set."""
    variables = _parsed(given, "chat_template_kwargs")
    if not isinstance(variables, Mapping | None):
        raise InputError("`chat_template_kwargs` must be an object.")
    return {name: value for name, value in (variables or {}).items() if value is not None}


def is_empty_cell(value: object) -> bool:
    """Whether it is None, or one of the two values that pandas has for None."""
    is_nan = isinstance(value, float) and math.isnan(value)
    return value is None or is_nan or type(value).__name__ == "NAType"


def _parsed(given: object, name: str) -> Any:
    if is_empty_cell(given):
        return None
    try:
        return orjson.loads(given.strip() or "null") if isinstance(given, str) else given
    except ValueError as error:
        raise InputError(f"`{name}` is text that is not JSON.") from error


def _plain(value: Any) -> Any:
    """With Python's lists and numbers for numpy's."""
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind == "f" and value.dtype != np.float64:
            raise InputError(f"A number has lost digits as numpy's {value.dtype}; pass plain rows.")
        return _plain(value.tolist())
    if isinstance(value, Mapping):
        return {name: _plain(inner) for name, inner in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _unpadded(value: Any, kept: tuple[str, ...] = ()) -> Any:
    """Without the nulls in its objects, except under the `kept` keys."""
    if isinstance(value, dict):
        return {
            name: inner if name in kept else _unpadded(inner, kept)
            for name, inner in value.items()
            if inner is not None or name in kept
        }
    return [_unpadded(item, kept) for item in value] if isinstance(value, list) else value


def _refuse_whole_floats(value: Any) -> None:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            _refuse_whole_floats(inner)
    elif isinstance(value, float) and value.is_integer():
        raise InputError(
            f"The row comes from an Arrow table, which may have made {value} of {int(value)}. "
            "Store tools and arguments as JSON text, or score the rows that the table was made of."
        )
