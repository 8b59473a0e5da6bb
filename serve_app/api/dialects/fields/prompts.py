"""The forms of prompts and token ids in a body."""

from itertools import chain
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, PlainValidator, ValidationInfo

from logprobe_workers.messages.jobs import IdLists, Ids
from serve_app.api.http.body import FieldError, check_setting
from serve_app.api.planning.requests import PromptInput

_IDS_AT_ONCE = 1 << 15


def parse_ids(value: Any) -> Ids:
    if isinstance(value, np.ndarray) and value.dtype == np.int64:  # from a caller in this process
        return value
    if not isinstance(value, list):
        raise ValueError("must be a list of token ids")
    ids = np.empty(len(value), np.int64)
    # In slices, since no other thread runs while one is converted.
    for start in range(0, len(value), _IDS_AT_ONCE):
        some = value[start : start + _IDS_AT_ONCE]
        if set(map(type, some)) != {int}:
            raise ValueError("must be a list of token ids")
        try:
            ids[start : start + len(some)] = np.fromiter(some, np.int64, len(some))
        except OverflowError:
            raise ValueError("holds a number that is no token id") from None
    return ids


def parse_id_lists(value: Any) -> IdLists:
    if not isinstance(value, list) or not set(map(type, value)) <= {list}:
        raise ValueError("must be a list of lists of token ids")
    counts = np.fromiter(map(len, value), np.int64, len(value))
    return IdLists(counts, parse_ids(list(chain.from_iterable(value))))


def _parse_text_or_ids(value: Any) -> str | Ids:
    if isinstance(value, str):
        return value
    if not isinstance(value, list) or not value or type(value[0]) is not int:
        raise ValueError("must be text or a non-empty list of token ids")
    return parse_ids(value)


def _parse_prompts(value: Any, info: ValidationInfo) -> str | Ids | list[str | Ids]:
    if not (isinstance(value, list) and value) or isinstance(value[0], int | float):
        return _parse_text_or_ids(value)
    check_setting(len(value), "max_prompts", info, "prompts")
    prompts: list[str | Ids] = []
    try:
        for prompt in value:
            prompts.append(_parse_text_or_ids(prompt))
    except ValueError as error:
        raise FieldError(str(error), f"[{len(prompts)}]") from None
    return prompts


def _check_kept(tokens: int) -> int:
    if tokens < 1 and tokens != -1:
        raise ValueError("must be -1 or at least 1")
    return tokens


KeptTokens = Annotated[int, AfterValidator(_check_kept)]
TokenIds = Annotated[Ids, PlainValidator(parse_ids, json_schema_input_type=list[int])]
TokenIdLists = Annotated[
    IdLists, PlainValidator(parse_id_lists, json_schema_input_type=list[list[int]])
]
TextOrIds = Annotated[
    str | Ids, PlainValidator(_parse_text_or_ids, json_schema_input_type=str | list[int])
]
Prompts = Annotated[
    str | Ids | list[str | Ids],
    PlainValidator(
        _parse_prompts, json_schema_input_type=str | list[str] | list[int] | list[list[int]]
    ),
]


def to_prompts(prompts: Any, param: str) -> list[PromptInput]:
    """Gives one prompt, or each of a list, its path."""
    if not isinstance(prompts, list):
        return [PromptInput(prompts, param)]
    return [PromptInput(prompt, f"{param}[{index}]") for index, prompt in enumerate(prompts)]
