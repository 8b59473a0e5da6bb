"""Reads messages and tools from the forms in which data sets store them.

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
from logprobe.scoring.images import read_content

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_CONTENT_KEYS = {"content", "tool_calls", "refusal"}
_LISTS = (list, tuple, np.ndarray)
_NULLABLE_KEYWORDS = ("default", "const")  # those of JSON Schema whose value may be null


def read_messages(given: object) -> list[Json]:
    """Returns messages in OpenAI's form, given that or ShareGPT's. Each may be JSON text, and
    may hold images."""
    if not isinstance(given, _LISTS):
        raise InputError("A conversation must be a list of messages.")
    is_padded, messages = has_padding(given), []
    for index, message in enumerate(_to_python(given)):
        if isinstance(message, str) and message.startswith("{"):
            message = _parse_json(message, f"messages[{index}]")
        fields = message if isinstance(message, dict) else {}
        if "role" not in fields and isinstance(speaker := fields.get("from"), str):
            fields = {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": fields.get("value")}
        if not (isinstance(fields.get("role"), str) and fields.keys() & _CONTENT_KEYS):
            raise InputError(f"Message {index} is not an object with a role and a content.")
        if is_padded:
            fields = {name: _unpadded(value) for name, value in fields.items()}
            _refuse_whole_floats(fields.get("tool_calls"))
        if "content" in fields:
            fields["content"] = read_content(fields["content"])
        messages.append(fields)
    return messages


def has_padding(messages: Any) -> bool:
    """Whether Arrow has padded the messages: only it gives a user's message `tool_calls: null`."""
    return any(
        isinstance(message, Mapping)
        and message.get("role") == "user"
        and message.get("tool_calls", ()) is None
        for message in messages
    )


def read_tools(given: object, is_padded: bool) -> list[Json]:
    """Returns the tools, given as objects or JSON text. `is_padded` describes the messages."""
    tools = _to_python(_parse_json(given, "tools"))
    if tools is None:
        return []
    if not isinstance(tools, list):
        raise InputError("`tools` must be a list of tools.")
    if isinstance(given, str):  # Arrow pads no text, unless that was made of a padded list
        is_padded = is_padded and _unpadded(tools, _NULLABLE_KEYWORDS) != tools
    is_padded |= isinstance(given, np.ndarray)  # as pandas reads Parquet
    tools = _unpadded(tools, () if is_padded else _NULLABLE_KEYWORDS)
    if is_padded:
        _refuse_whole_floats(tools)
    return [_parse_json(tool, "tools") if isinstance(tool, str) else tool for tool in tools]


def read_variables(given: object) -> Json:
    """Returns a chat template's variables, without those that are null."""
    variables = _parse_json(given, "chat_template_kwargs")
    if not isinstance(variables, Mapping | None):
        raise InputError("`chat_template_kwargs` must be an object.")
    return {name: value for name, value in (variables or {}).items() if value is not None}


def is_empty_cell(value: object) -> bool:
    """Whether it is None, or one of the two values that pandas has for None."""
    is_nan = isinstance(value, float) and math.isnan(value)
    return value is None or is_nan or type(value).__name__ == "NAType"


def _parse_json(given: object, name: str) -> Any:
    if is_empty_cell(given):
        return None
    try:
        return orjson.loads(given.strip() or "null") if isinstance(given, str) else given
    except ValueError as error:
        raise InputError(f"`{name}` is text that is not JSON.") from error


def _to_python(value: Any) -> Any:
    """Returns the value with Python's lists and numbers in place of numpy's."""
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind == "f" and value.dtype != np.float64:
            raise InputError(f"A number has lost digits as numpy's {value.dtype}; pass plain rows.")
        return _to_python(value.tolist())
    if isinstance(value, Mapping):
        return {name: _to_python(inner) for name, inner in value.items()}
    return list(map(_to_python, value)) if isinstance(value, list | tuple) else value


def _unpadded(value: Any, kept: tuple[str, ...] = ()) -> Any:
    """Returns the value without the nulls in its objects, except under the `kept` keys."""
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
