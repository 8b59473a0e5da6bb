"""`POST /v1/logprobs`: given sequences' scores as columns, with no object for a token."""

from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import orjson
from pydantic import BeforeValidator, Field, PlainValidator, StrictInt, field_validator

from logprobe_workers.messages.errors import RequestError, too_long
from logprobe_workers.messages.jobs import GenerationJob, IdLists, Ids, Views
from logprobe_workers.messages.reports import Column, Report
from logprobe_workers.text.requests import JoinRequest, QuestionText
from serve_app.api.dialects.replies import usage
from serve_app.api.fields.body import Fields, check_limit, refuse_inside
from serve_app.api.fields.id_lists import IdRows, Rows
from serve_app.api.fields.messages import Messages, ToolFields
from serve_app.api.fields.prompts import TextOrIds, TokenIds, check_ids, parse_ids
from serve_app.api.fields.views import LogprobsTemperature, ModelFields
from serve_app.api.http.endpoint import Document, Reply
from serve_app.api.http.request_log import current_request
from serve_app.api.planning.generation import check_reply_size
from serve_app.api.planning.offload import off_loop_if_large
from serve_app.api.planning.service import ServedModel, Service
from serve_app.api.replies.columns import as_json, as_safetensors, check_binary_size

_MOST_GROUPS = 64


def _parse_group(value: Any) -> Ids | None:
    if isinstance(value, str) and value != "word_start":
        raise ValueError('must be a list of token ids, or "word_start"')
    return None if isinstance(value, str) else parse_ids(value)


Group = Annotated[
    Ids | None,
    PlainValidator(_parse_group, json_schema_input_type=list[int] | Literal["word_start"]),
]


def _none_as_text(ids: Any) -> Any:
    return "" if ids == [] else ids


class SequenceFields(Fields):
    ids: TokenIds | None = None
    prompt: TextOrIds | None = None
    continuation: Annotated[TextOrIds, BeforeValidator(_none_as_text)] | None = None
    messages: Messages | None = None
    start: StrictInt | None = None
    watch_ids: IdRows | None = None

    @property
    def is_an_empty_rollout(self) -> bool:
        return self.continuation is not None and not len(self.continuation)


class LogprobsRequest(ModelFields, ToolFields):
    sequences: list[SequenceFields] = Field(min_length=1, max_length=1 << 17, fail_fast=True)
    top_k: int = Field(0, ge=0)
    entropy: bool = False
    variance: bool = False
    groups: list[Group] = Field(default_factory=list, max_length=_MOST_GROUPS, fail_fast=True)
    logprobs_temperature: LogprobsTemperature = 1
    temperature: float = 1
    format: Literal["json", "safetensors"] = "json"
    add_special_tokens: bool | None = None

    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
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
        """Ignoring one such as `logprobs_temperature` would give plausible, wrong numbers."""
        refuse_inside(sequences, "sequences", {*cls.model_fields})
        return sequences


@dataclass(frozen=True)
class _Sequence:
    ids: Ids
    start: int
    watched: Rows | None = None

    @property
    def rows(self) -> int:
        return len(self.ids) - self.start

    @property
    def lists(self) -> IdLists | None:
        return None if self.watched is None else self.watched.from_position(self.start)


async def logprobs(body: LogprobsRequest, service: Service) -> Reply:
    """Score sequences, and give the values as columns."""
    model, settings = await service.resolve(body.model), service.settings
    check_limit(len(body.sequences), settings.max_prompts, "sequences", "sequences")
    check_limit(body.top_k, settings.max_top_k, "top_k")
    size = sum(len(group) for group in body.groups if group is not None)
    check_limit(size, settings.max_group_ids, "groups", "ids")
    groups = await off_loop_if_large(size, lambda: _groups(body.groups, model))
    encoded = await _encode(body, model, service)
    messages = [message for own in body.sequences for message in own.messages or ()]
    current_request().ignored += body.left_out(messages, model)
    sequences = [
        _checked(own, given, f"sequences[{place}]", model, service)
        for place, (own, given) in enumerate(zip(encoded, body.sequences, strict=True))
    ]
    watched = [own.watched for own in sequences if own.watched is not None]
    views = Views(
        top_k=min(body.top_k, len(model.vocabulary)),
        entropy=body.entropy,
        listed=max([own.widest for own in watched], default=0),
        temperature=body.logprobs_temperature,
        variance=body.variance,
        groups=groups,
    )
    values = _check_size(sequences, views, body, service)
    reports = await _score([own for own in sequences if own.rows], views, body.salt, model)
    tokens, computed = sum(len(own.ids) for own in sequences), sum(r.computed for r in reports)
    counted = usage(tokens, 0, max(0, tokens - computed))
    columns = await off_loop_if_large(values // 10, lambda: _columns(sequences, reports, views))
    if body.format == "json":
        head = {"model": model.name, "system_fingerprint": model.fingerprint, "usage": counted}
        return head | {name: as_json(column) for name, column in columns.items()}
    facts = {"model": model.name, "system_fingerprint": model.fingerprint}
    facts["usage"] = orjson.dumps(counted).decode()
    return Document(as_safetensors(columns, facts), "application/octet-stream")


def _groups(groups: list[Ids | None], model: ServedModel) -> tuple[bytes, ...]:
    spelled = []
    for place, ids in enumerate(groups):
        ids = model.vocabulary.word_starts if ids is None else ids
        check_ids(ids, model, f"groups[{place}]")
        spelled.append(np.flatnonzero(np.bincount(ids)).astype(np.int32).tobytes())
    return tuple(spelled)


async def _encode(body: LogprobsRequest, model: ServedModel, service: Service) -> list[_Sequence]:
    """With their default starts."""
    forms = [_form(own, f"sequences[{at}]", body, model) for at, own in enumerate(body.sequences)]
    joined = []
    if questions := tuple(form for form in forms if isinstance(form, QuestionText)):
        request = JoinRequest(
            questions,
            service.settings.max_text_chars,
            body.add_special_tokens,
            as_text=body.takes_as_text(has_messages=False),
            window=model.window,
            messages_as_text=body.takes_as_text(),
            choices_param="continuation",
        )
        joined = [answer.question for answer in await model.workers.join(request)]
    texts = (_Sequence(np.concatenate([q.context, *q.choices]), len(q.context)) for q in joined)
    return [form if isinstance(form, _Sequence) else next(texts) for form in forms]


def _form(
    given: SequenceFields, name: str, body: LogprobsRequest, model: ServedModel
) -> _Sequence | QuestionText:
    count = sum(form is not None for form in (given.ids, given.prompt, given.messages))
    if count != 1 or (given.continuation is not None and given.prompt is None):
        message = f"`{name}` needs exactly one of `ids`, `prompt` (with any `continuation`) and "
        raise RequestError(message + "`messages`.", name)
    for field in ("ids", "prompt", "continuation"):
        if isinstance(ids := getattr(given, field), np.ndarray):
            if not len(ids):
                raise RequestError(f"`{name}.{field}` must not be empty.", f"{name}.{field}")
            if len(ids) > model.window:
                raise too_long(len(ids), model.window, f"{name}.{field}")
            check_ids(ids, model, f"{name}.{field}")
    if given.ids is not None:
        return _Sequence(given.ids, 1)
    if given.messages is None:
        assert given.prompt is not None
        ending = (
            () if given.continuation is None or given.is_an_empty_rollout else (given.continuation,)
        )
        return QuestionText(given.prompt, ending, name=name)
    if len(given.messages) < 2 or given.messages[-1].role != "assistant":
        param = f"{name}.messages"
        raise RequestError(f"`{param}` must end with the assistant's reply to a message.", param)
    return QuestionText(body.conversation(given.messages), (), name=name)


def _checked(
    sequence: _Sequence, given: SequenceFields, name: str, model: ServedModel, service: Service
) -> _Sequence:
    if given.start is not None:
        if not 1 <= given.start <= len(sequence.ids):
            raise RequestError(
                f"`{name}.start` is {given.start}; it must be from 1 to the sequence's length, "
                f"{len(sequence.ids)}.",
                f"{name}.start",
            )
        sequence = replace(sequence, start=given.start)
    elif given.is_an_empty_rollout:
        sequence = replace(sequence, start=len(sequence.ids))
    if given.watch_ids is not None:
        given.watch_ids.check(sequence.rows, f"{name}.watch_ids", model, service)
    return replace(sequence, watched=given.watch_ids)


def _check_size(
    sequences: list[_Sequence], views: Views, body: LogprobsRequest, service: Service
) -> int:
    rows = sum(own.rows for own in sequences)
    watched = [len(own.watched.ids) for own in sequences if own.watched is not None]
    per_row = 1 + views.top_k + views.entropy + views.variance + len(views.groups)
    values = rows * per_row + sum(watched)
    if body.format == "json":
        check_reply_size(values, service, "sequences")
    else:
        ids, offsets = rows * (1 + views.top_k), rows if watched else 0
        check_binary_size(4 * (values + ids) + 8 * offsets, service, "sequences")
    return values


async def _score(
    sequences: list[_Sequence], views: Views, salt: str, model: ServedModel
) -> list[Report]:
    if not sequences:
        return []
    job = GenerationJob(
        prompts=tuple(own.ids for own in sequences),
        max_tokens=(0,) * len(sequences),
        prompt_views=views,
        salt=salt,
        starts=tuple(own.start for own in sequences),
        lists=tuple(own.lists for own in sequences) if views.listed else (),
    )
    async with aclosing(model.run(job)) as batches:
        reports = [report async for batch in batches for report in batch]
    return sorted(reports, key=lambda report: report.index)


def _columns(sequences: list[_Sequence], reports: list[Report], views: Views) -> dict[str, Column]:
    def joined(name: str, dtype: type, *shape: int) -> Column:
        parts = [report.scored[name] for report in reports if report.scored is not None]
        return np.concatenate([np.empty((0, *shape), dtype), *parts], dtype=dtype)

    columns: dict[str, Column] = {
        "offsets": np.cumsum([0, *(own.rows for own in sequences)], dtype=np.int64),
        "starts": np.array([own.start for own in sequences], np.int32),
        "ids": joined("ids", np.int32),
        "logprobs": joined("logprobs", np.float32),
    }
    if views.top_k:
        columns["top_ids"] = joined("top_ids", np.int32, views.top_k)
        columns["top_logprobs"] = joined("top_logprobs", np.float32, views.top_k)
    if views.entropy:
        columns["entropy"] = joined("entropies", np.float32)
    if views.variance:
        columns["variance"] = joined("variances", np.float32)
    if views.groups:
        columns["group_logprobs"] = joined("group_logprobs", np.float32, len(views.groups))
    if any(own.watched is not None for own in sequences):
        counts = [
            own.watched.counts if own.watched else np.zeros(own.rows, int) for own in sequences
        ]
        columns["watched_offsets"] = np.concatenate([[0], *counts]).cumsum(dtype=np.int64)
        listed = [report.listed for report in reports if report.listed is not None]
        columns["watched_logprobs"] = np.concatenate([np.empty(0, np.float32), *listed])
    return columns
