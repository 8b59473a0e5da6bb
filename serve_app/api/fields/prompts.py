"""Prompts in requests: their forms, and their way to token ids."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, PlainValidator

from logprobe_workers.messages.errors import RequestError, naming_item, too_long
from logprobe_workers.messages.jobs import Ids
from logprobe_workers.text.chat.conversation import Conversation
from logprobe_workers.text.requests import EncodeRequest
from logprobe_workers.text.tokens.decoding import Prompt, decode_prompt
from logprobe_workers.text.tokens.truncating import Truncation
from serve_app.api.fields.body import check_limit
from serve_app.api.planning.offload import off_loop_if_large
from serve_app.api.planning.service import ServedModel, Service

Source = str | Conversation | Ids

_IDS_AT_ONCE = 1 << 15
_LONG_PROMPT = 256


def parse_ids(value: Any) -> Ids:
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


def parse_text_or_ids(value: Any) -> str | Ids:
    if isinstance(value, str):
        return value
    if not isinstance(value, list) or not value or type(value[0]) is not int:
        raise ValueError("must be text or a non-empty list of token ids")
    return parse_ids(value)


def _parse_prompts(value: Any) -> Any:
    """Short prompts stay raw until their number has been checked. Long ones are few, and are
    converted here, since a large body is validated off the event loop."""
    if not (isinstance(value, list) and value and isinstance(value[0], str | list)):
        return [parse_text_or_ids(value)]
    for place, prompt in enumerate(value):
        if type(prompt) is list and len(prompt) > _LONG_PROMPT:
            with suppress(ValueError):  # `prompt_sources` words the refusal
                value[place] = parse_ids(prompt)
    return value


def _check_kept(tokens: int) -> int:
    if tokens < 1 and tokens != -1:
        raise ValueError("must be -1 or at least 1")
    return tokens


KeptTokens = Annotated[int, AfterValidator(_check_kept)]
TokenIds = Annotated[Ids, PlainValidator(parse_ids, json_schema_input_type=list[int])]
TextOrIds = Annotated[
    str | Ids, PlainValidator(parse_text_or_ids, json_schema_input_type=str | list[int])
]
RawPrompts = Annotated[
    list[Any],
    PlainValidator(
        _parse_prompts, json_schema_input_type=str | list[str] | list[int] | list[list[int]]
    ),
]


def prompt_sources(raw: list[Any], service: Service, param: str = "prompt") -> list[Source]:
    check_limit(len(raw), service.settings.max_prompts, param, "prompts")
    try:
        return [p if isinstance(p, np.ndarray) else parse_text_or_ids(p) for p in raw]
    except ValueError as error:
        raise RequestError(f"`{param}`: each prompt {error}.", param) from error


def check_ids(ids: Ids | Sequence[int], model: ServedModel, param: str) -> None:
    if len(ids) and not 0 <= (low := np.min(ids)) <= (high := np.max(ids)) < len(model.vocabulary):
        raise RequestError(
            f"`{param}` has token id {low if low < 0 else high}; ids run from 0 to "
            f"{len(model.vocabulary) - 1}.",
            param,
        )


async def resolve_prompts(
    sources: Sequence[Source],
    model: ServedModel,
    service: Service,
    param: str,
    *,
    special_tokens: bool = True,
    offsets: bool = False,
    truncation: Truncation | None = None,
    as_text: bool = False,
) -> list[Prompt]:
    """Model inputs that fit the window. Ids are used as given and need no tokenizer call."""
    prompts: dict[int, Prompt] = {}
    texts: dict[int, str | Conversation] = {}
    for place, source in enumerate(sources):
        if not isinstance(source, np.ndarray):
            texts[place] = source
            continue
        ids = source if truncation is None else truncation.of(source)
        with naming_item(param, place if len(sources) > 1 else None):
            if len(ids) > model.window:
                raise too_long(len(ids), model.window, param)
            check_ids(ids, model, param)
        prompts[place] = Prompt(ids)
    if offsets and prompts:
        total = sum(len(prompt.ids) for prompt in prompts.values())
        prompts = await off_loop_if_large(
            total,
            lambda: {at: decode_prompt(p.ids, model.vocabulary) for at, p in prompts.items()},
        )
    if texts:
        request = EncodeRequest(
            tuple(texts.values()),
            param,
            service.settings.max_text_chars,
            special_tokens=special_tokens,
            offsets=offsets,
            truncation=truncation,
            as_text=as_text,
            window=model.window,
            places=tuple(texts) if len(sources) > 1 else (),
        )
        prompts |= zip(texts, await model.workers.encode(request), strict=True)
    return [prompts[place] for place in range(len(sources))]
