"""`POST /v1/logprobs`: given sequences' scores as columns, with no object for a token."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, NotRequired, cast

import numpy as np
import orjson
from pydantic import BeforeValidator, Field, PlainValidator, StrictInt, field_validator

from logprobe_workers.messages.errors import invalid
from logprobe_workers.messages.images import outside_spans
from logprobe_workers.messages.jobs import Ids, Views
from logprobe_workers.messages.reports import Column
from logprobe_workers.text.chat.conversation import Conversation
from logprobe_workers.text.requests import QuestionText
from serve_app.api.dialects.fields.base import ModelFields
from serve_app.api.dialects.fields.messages import (
    Messages,
    ToolFields,
    note_unrendered,
    to_conversation,
)
from serve_app.api.dialects.fields.prompts import TextOrIds, TokenIdLists, TokenIds, parse_ids
from serve_app.api.dialects.fields.views import LogprobsTemperature, TopK
from serve_app.api.dialects.openai import Fingerprinted, fingerprinted
from serve_app.api.http.body import Fields, NeutralValues, length_at_most, refuse_inside
from serve_app.api.http.endpoint import Document
from serve_app.api.planning import requests
from serve_app.api.planning.generation import plan
from serve_app.api.planning.offload import off_loop_if_large
from serve_app.api.planning.requests import Input, PromptInput, ReplySize, ScoreFrom
from serve_app.api.planning.running import Generation, Output
from serve_app.api.planning.service import Service
from serve_app.api.replies.columns import as_json, as_safetensors
from serve_app.api.replies.lazy_json import LazyList
from serve_app.api.replies.usage import Usage, usage

_MOST_GROUPS = 64


def _parse_group(value: Any) -> Ids | None:
    if isinstance(value, str) and value != "word_start":
        raise ValueError('must be a list of token ids, or "word_start"')
    return None if isinstance(value, str) else parse_ids(value)


Group = Annotated[
    Ids | None,
    PlainValidator(_parse_group, json_schema_input_type=list[int] | Literal["word_start"]),
]


class SequenceFields(Fields):
    ids: TokenIds | None = None
    prompt: TextOrIds | None = None
    continuation: Annotated[TextOrIds, BeforeValidator(lambda v: "" if v == [] else v)] | None = (
        None
    )
    messages: Messages | None = None
    start: StrictInt | None = Field(None, ge=1)
    watch_ids: TokenIdLists | None = None


class LogprobsBody(ModelFields, ToolFields):
    sequences: Annotated[
        list[SequenceFields],
        Field(min_length=1, fail_fast=True),
        length_at_most("max_prompts", "sequences"),
    ]
    top_k: TopK = 0
    entropy: bool = False
    variance: bool = False
    rank: bool = False
    hidden_states: bool = False
    groups: list[Group] = Field(default_factory=list, max_length=_MOST_GROUPS, fail_fast=True)
    logprobs_temperature: LogprobsTemperature = 1
    temperature: float = 1
    format: Literal["json", "safetensors"] = "json"
    add_special_tokens: bool | None = None

    unsupported: ClassVar[NeutralValues] = {
        "stream": (False,),
        **dict.fromkeys(("truncate_prompt_tokens", "chat_template", "lora_path"), ()),
        **dict.fromkeys(("documents", "functions"), ([],)),
        "input_logprob_temperature": (1,),
        **dict.fromkeys(("start", "watch_ids"), ()),  # they belong to a sequence
    }

    @field_validator("temperature")
    @classmethod
    def _nothing_is_sampled(cls, temperature: float) -> float:
        if temperature != 1:
            raise ValueError("nothing is sampled here; `logprobs_temperature` tempers the values")
        return temperature

    @field_validator("add_generation_prompt", "continue_final_message")
    @classmethod
    def _turns_are_whole(cls, is_set: bool) -> bool:
        if is_set:
            raise ValueError("is not supported, since the last turn is scored whole")
        return is_set

    @field_validator("sequences", mode="before")
    @classmethod
    def _refuse_options_inside(cls, sequences: Any) -> Any:
        return refuse_inside(sequences, {*cls.model_fields})


class Columns(Fingerprinted):
    """A row for each scored token. Sequence i has the rows from `offsets[i]` to `offsets[i+1]`.
    An image has no rows, so with one in the request `positions` gives each row's place."""

    usage: Usage
    offsets: LazyList[int]
    starts: LazyList[int]
    ids: LazyList[int]
    logprobs: LazyList[float]
    positions: NotRequired[LazyList[int]]
    top_ids: NotRequired[LazyList[list[int]]]
    top_logprobs: NotRequired[LazyList[list[float]]]
    entropy: NotRequired[LazyList[float]]
    variance: NotRequired[LazyList[float]]
    rank: NotRequired[LazyList[int]]
    hidden_states: NotRequired[LazyList[list[float]]]
    group_logprobs: NotRequired[LazyList[list[float]]]
    watched_offsets: NotRequired[LazyList[int]]
    watched_logprobs: NotRequired[LazyList[float]]


class Safetensors(Document):
    """With `format: "safetensors"`: a safetensors file with a tensor for each column of the JSON
    reply. Its other keys are in the metadata, `usage` as JSON text."""

    media_type = "application/octet-stream"


async def logprobs(body: LogprobsBody, service: Service) -> Columns | Safetensors:
    """Score sequences, and give the values as columns."""
    messages = sum(len(given.messages or ()) for given in body.sequences)
    request = await off_loop_if_large(10 * messages, lambda: to_request(body))
    generation = await plan(request, service)
    # Only tools can be left out here: calls that the template would drop are refused.
    note_unrendered(Conversation((), tools=tuple(body.tools)), generation.model.tokenizer)
    outputs, views = await generation.collect(), generation.job.prompt_views or Views()
    values = generation.counts.prompt * views.values_per_token
    write = partial(_columns, body.sequences, generation, outputs, views)
    columns = await off_loop_if_large(values // 10, write)
    head, counted = fingerprinted(generation.model), usage(generation.counts)
    if body.format == "safetensors":
        return Safetensors(
            as_safetensors(columns, {**head, "usage": orjson.dumps(counted).decode()})
        )
    return cast(Columns, {**head, "usage": counted} | {n: as_json(c) for n, c in columns.items()})


def to_request(body: LogprobsBody) -> requests.GenerationRequest:
    views = Views(
        body.top_k,
        ranks=body.rank,
        entropy=body.entropy,
        variance=body.variance,
        hidden_states=body.hidden_states,
        temperature=body.logprobs_temperature,
    )
    groups = tuple(Input(ids, f"groups[{index}]") for index, ids in enumerate(body.groups))
    return requests.GenerationRequest(
        model=body.model,
        salt=body.salt,
        prompts=[
            _prompt(given, f"sequences[{at}]", body) for at, given in enumerate(body.sequences)
        ],
        param="sequences",
        text=requests.TextOptions(body.add_special_tokens, body.special_tokens_as_text),
        max_tokens=0,
        prompt_views=requests.ViewsRequest(views, groups=groups),
        skips_unscored=True,
        scored_size=partial(_size, body),
    )


def _prompt(given: SequenceFields, path: str, body: LogprobsBody) -> PromptInput:
    count = sum(form is not None for form in (given.ids, given.prompt, given.messages))
    if count != 1 or (given.continuation is not None and given.prompt is None):
        forms = "`ids`, `prompt` (with any `continuation`) and `messages`"
        raise invalid(path, f"needs exactly one of {forms}")
    score_from = None
    if given.start is not None:
        score_from = ScoreFrom(given.start, given.start, f"{path}.start")
    elif given.continuation is not None and not len(given.continuation):
        score_from = ScoreFrom(sys.maxsize)  # an empty rollout has no token to score
    extra_ids = Input(given.watch_ids, f"{path}.watch_ids") if given.watch_ids else None
    source = _source(given, path, body)
    param = source.param if isinstance(source, QuestionText) else f"{path}.ids"
    return PromptInput(source, param, score_from, extra_ids)


def _source(given: SequenceFields, path: str, body: LogprobsBody) -> Ids | QuestionText:
    if given.prompt is not None:
        ending = given.continuation
        choices = () if ending is None or not len(ending) else (ending,)
        return QuestionText(given.prompt, choices, f"{path}.prompt", f"{path}.continuation")
    if given.messages is not None:
        param = f"{path}.messages"
        if len(given.messages) < 2 or given.messages[-1].role != "assistant":
            raise invalid(param, "must end with the assistant's reply to a message")
        return QuestionText(to_conversation(body, given.messages, param), (), param)
    if given.ids is None or not len(given.ids):
        raise invalid(f"{path}.ids", "must not be empty")
    return given.ids


def _size(body: LogprobsBody, views: Views, rows: int) -> ReplySize:
    watched = [len(given.watch_ids.ids) for given in body.sequences if given.watch_ids]
    per_row = views.values_per_token + views.entropy + views.variance + views.ranks
    values = rows * per_row + sum(watched)
    if body.format == "json":
        return ReplySize(values)
    ids, offsets = rows * (1 + views.top_k), rows if watched else 0
    return ReplySize(binary_bytes=4 * (values + ids) + 8 * offsets)


def _columns(
    given: Sequence[SequenceFields], generation: Generation, outputs: list[Output], views: Views
) -> dict[str, Column]:
    def joined(name: str, dtype: type, *shape: int) -> Column:
        parts = [output.prompt_scores[name] for output in outputs if output.prompt_scores]
        return np.concatenate([np.empty((0, *shape), dtype), *parts], dtype=dtype)[kept]

    rows = list(map(len, generation.scored))
    kept: slice | Column = slice(None)
    if has_images := any(generation.images):
        masks = list(map(outside_spans, generation.images, generation.scored))
        rows, kept = [int(mask.sum()) for mask in masks], np.concatenate(masks)
    columns: dict[str, Column] = {
        "offsets": np.cumsum([0, *rows], dtype=np.int64),
        "starts": np.array([positions.start for positions in generation.scored], np.int32),
        "ids": joined("ids", np.int32),
        "logprobs": joined("logprobs", np.float32),
    }
    if has_images:
        positions = [np.arange(own.start, own.stop, dtype=np.int32) for own in generation.scored]
        columns["positions"] = np.concatenate(positions)[kept]
    if views.top_k:
        columns["top_ids"] = joined("top_ids", np.int32, views.top_k)
        columns["top_logprobs"] = joined("top_logprobs", np.float32, views.top_k)
    if views.entropy:
        columns["entropy"] = joined("entropies", np.float32)
    if views.variance:
        columns["variance"] = joined("variances", np.float32)
    if views.ranks:
        columns["rank"] = joined("ranks", np.int32)
    if views.hidden_states:
        columns["hidden_states"] = joined("hidden_states", np.float32, views.hidden_width)
    if views.groups:
        columns["group_logprobs"] = joined("group_logprobs", np.float32, len(views.groups))
    if any(sequence.watch_ids for sequence in given):
        counts = [
            sequence.watch_ids.counts if sequence.watch_ids else np.zeros(count, int)
            for sequence, count in zip(given, rows, strict=True)
        ]
        columns["watched_offsets"] = np.concatenate([[0], *counts]).cumsum(dtype=np.int64)
        watched = [output.extra_logprobs for output in outputs]
        columns["watched_logprobs"] = np.concatenate([np.empty(0, np.float32), *watched])
    return columns
