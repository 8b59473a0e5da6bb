"""Messages and tools, from the forms in which data sets store them.

A table in Arrow, as behind `datasets` and `pandas.read_parquet`, gives every object the keys of all
the others, with null where it had none. A chat template prints calls and tools as they are, so that
padding would be scored.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson

from serve_app.client.connection import Json
from serve_app.client.errors import InputError

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_WHAT_IS_SAID = {"content", "tool_calls", "refusal"}
_LISTS = (list, tuple, np.ndarray)
_TAKE_NULL = ("default", "const")  # no other keyword of JSON Schema does


def read_messages(given: object) -> list[Json]:
    """OpenAI's form, from that or from ShareGPT's."""
    if not isinstance(given, _LISTS):
        raise InputError("A conversation must be a list of messages.")
    is_padded, messages = has_padding(given), []
    for place, message in enumerate(given):
        fields = dict(message) if isinstance(message, Mapping) else {}
        if "role" not in fields and isinstance(speaker := fields.get("from"), str):
            fields = {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": fields.get("value")}
        if not (isinstance(fields.get("role"), str) and fields.keys() & _WHAT_IS_SAID):
            raise InputError(f"Message {place} is not an object with a role and a content.")
        if is_padded:
            fields = {name: _unpadded(value) for name, value in fields.items()}
        messages.append(fields)
    return messages


def has_padding(messages: Any) -> bool:
    """Whether Arrow has padded them: only it gives a user's message `tool_calls`, as null."""
    return isinstance(messages, np.ndarray) or any(
        isinstance(message, Mapping)
        and message.get("role") == "user"
        and message.get("tool_calls", ()) is None
        for message in messages
    )


def read_tools(given: object, is_padded: bool) -> list[Json]:
    """The list may be JSON text, and so may each tool in it. `is_padded` is of the messages."""
    tools = _parsed(given, "tools")
    if tools is None:
        return []
    if not isinstance(tools, _LISTS):
        raise InputError("`tools` must be a list of tools.")
    if isinstance(given, str):  # Arrow pads no text, unless that was made of a padded list
        is_padded = is_padded and _unpadded(tools, _TAKE_NULL) != tools
    kept = () if is_padded or isinstance(tools, np.ndarray) else _TAKE_NULL
    return [
        _parsed(tool, "tools") if isinstance(tool, str) else _unpadded(tool, kept) for tool in tools
    ]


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


def _unpadded(value: Any, kept: tuple[str, ...] = (), is_pandas: bool = False) -> Any:
    """Without the nulls in its objects, except under the `kept` keys."""
    if isinstance(value, Mapping):
        return {
            name: inner if name in kept else _unpadded(inner, kept, is_pandas)
            for name, inner in value.items()
            if inner is not None or name in kept
        }
    if isinstance(value, _LISTS):
        is_array = isinstance(value, np.ndarray)
        items = value.tolist() if isinstance(value, np.ndarray) else value
        return [_unpadded(item, kept, is_pandas or is_array) for item in items]
    if is_pandas and isinstance(value, float) and value.is_integer():
        raise InputError(
            f"pandas may have made {value} of {int(value)}. Read the file with "
            'dtype_backend="pyarrow", or score it with `logprobe score`.'
        )
    return value
