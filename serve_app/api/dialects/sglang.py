"""SGLang's `POST /generate`, with which slime and its kin ask a teacher."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any, ClassVar

import numpy as np
from pydantic import Field, field_validator, model_validator

from logprobe_workers.messages.errors import RequestError, naming_item
from logprobe_workers.messages.jobs import GenerationJob, Ids, Views
from logprobe_workers.messages.reports import Column, Scores
from logprobe_workers.text.tokens.decoding import Prompt
from serve_app.api.fields.body import check_limit
from serve_app.api.fields.id_lists import IdRows
from serve_app.api.fields.prompts import (
    RawPrompts,
    TokenIds,
    check_ids,
    prompt_sources,
    resolve_prompts,
)
from serve_app.api.fields.sampling import SamplerFields
from serve_app.api.fields.views import LogprobsTemperature, ModelFields, prompt_temperature
from serve_app.api.http.endpoint import Reply
from serve_app.api.planning.generation import Generation, Piece, plan_generation
from serve_app.api.planning.service import ServedModel, Service
from serve_app.api.replies.columns import as_base64, as_json, check_binary_size
from serve_app.api.replies.entries import Json, json_floats
from serve_app.api.replies.lazy_json import LazyList, as_run, blocks

_ROWS = "token_ids_logprob_rows"


class SglangSampling(SamplerFields):
    max_new_tokens: int | None = Field(128, ge=0)
    min_tokens: int = Field(0, ge=0, alias="min_new_tokens")
    seed: int | None = Field(None, alias="sampling_seed")
    include_stop_str_in_output: bool = Field(False, alias="no_stop_trim")

    without_effect = frozenset({"spaces_between_special_tokens", "stream_interval"})
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        **dict.fromkeys(("n", "beam_width"), (1,)),
        **dict.fromkeys(("json_schema", "regex", "ebnf", "structural_tag"), ("",)),
        "stop_regex": ("", []),
        "custom_params": ({},),
        "watermark": (False,),
        # These belong at the top level.
        **dict.fromkeys(("logprobs_temperature", "input_logprob_temperature"), ()),
    }


class SglangRequest(ModelFields):
    input_ids: RawPrompts | None = None
    text: RawPrompts | None = None
    sampling_params: SglangSampling = SglangSampling.model_validate({})
    return_logprob: bool = False
    logprob_start_len: int = Field(-1, ge=-1)
    top_logprobs_num: int = Field(0, ge=0)
    token_ids_logprob: TokenIds | None = None
    token_ids_logprob_rows: IdRows | None = None
    return_text_in_logprobs: bool = False
    return_flat_raw_top_logprobs: bool = False
    return_flat_raw_top_logprobs_b64: bool = False
    lora_path: str | None = None
    logprobs_temperature: LogprobsTemperature | None = None
    input_logprob_temperature: LogprobsTemperature | None = None
    rid: str | list[str] | None = None
    _is_batch: bool = False

    without_effect = ModelFields.without_effect | {"priority", "log_metrics", "no_logs"}
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        **dict.fromkeys(("image_data", "video_data", "audio_data", "input_embeds"), ([],)),
        **dict.fromkeys(("custom_logit_processor", "session_params", "session_id"), ()),
        **dict.fromkeys(("stream", "return_hidden_states", "return_routed_experts"), (False,)),
        **dict.fromkeys(("return_sampling_mask", "return_flat_raw_output_top_logprobs"), (False,)),
    }

    @classmethod
    def unknown_fields(cls, data: dict[str, Any]) -> list[str]:
        inner = SglangSampling.unknown_within(data, "sampling_params")
        return super().unknown_fields(data) + inner

    @model_validator(mode="wrap")
    @classmethod
    def _note_batch(cls, data: Any, validate: Any) -> Any:
        source = data.get("input_ids") or data.get("text")
        is_batch = isinstance(source, list) and bool(source) and type(source[0]) is not int
        body = validate(data)
        body._is_batch = is_batch
        return body

    @field_validator(
        *("sampling_params", "return_logprob", "logprob_start_len", "top_logprobs_num"),
        *("lora_path", "input_logprob_temperature"),
        mode="before",
    )
    @classmethod
    def _one_for_all(cls, value: Any) -> Any:
        if isinstance(value, list):
            raise ValueError("a value for each sequence is not supported")
        return value

    @property
    def param(self) -> str:
        return "text" if self.input_ids is None else "input_ids"

    @property
    def scores_prompt(self) -> bool:
        return self.return_logprob and self.logprob_start_len >= 0


def is_sglangs(data: Json) -> bool:
    return data.get("inputs") is None and any(
        data.get(n) is not None for n in ("input_ids", "text")
    )


async def generate(body: SglangRequest, service: Service) -> Reply:
    """Score and continue prompts, as SGLang does."""
    model = await _model(body, service)
    if body.input_ids is not None and body.text is not None:
        raise RequestError("Give `input_ids` or `text`, but not both.", "text")
    template = _template(body, model, service)
    sources = prompt_sources(body.input_ids or body.text or [], service, body.param)
    prompts = await resolve_prompts(sources, model, service, body.param)
    generation = _plan(template, prompts, body, model, service)
    writer = _Writer(body, generation)
    replies = map(writer.reply, await generation.collect())
    return LazyList(replies) if body._is_batch else next(replies)


async def _model(body: SglangRequest, service: Service) -> ServedModel:
    if not body.lora_path:
        return await service.resolve(body.model)
    if (adapted := await service.find_adapter(body.lora_path)) is None:
        message = f"No adapter is named {body.lora_path[:200]!r}."
        raise RequestError(message, "lora_path", 404, "model_not_found")
    if body.model not in (None, adapted.name) and service.model(body.model) is not adapted.base:
        raise RequestError(f"{adapted.name!r} is an adapter of another model.", "lora_path")
    return adapted


async def model_info(parameters: dict[str, str], service: Service) -> Json:
    """Name the model, as SGLang does."""
    model = await service.resolve(parameters.get("model"))
    return {"model_path": model.name, "is_generation": True}


def _template(body: SglangRequest, model: ServedModel, service: Service) -> GenerationJob:
    settings, parameters, named = service.settings, body.sampling_params, body.token_ids_logprob
    check_limit(body.top_logprobs_num, settings.max_top_k, "top_logprobs_num")
    if body.return_flat_raw_top_logprobs_b64 and not body.return_flat_raw_top_logprobs:
        name = "return_flat_raw_top_logprobs"
        raise RequestError(f"`{name}_b64` needs `{name}`.", f"{name}_b64")
    if parameters.max_new_tokens is not None:
        check_limit(parameters.min_tokens, parameters.max_new_tokens, "min_new_tokens")
    views = Views()
    if body.return_logprob:
        top_k = min(body.top_logprobs_num, len(model.vocabulary))
        views = Views(top_k, temperature=body.logprobs_temperature or 1)
        if named is not None:
            check_limit(len(named), settings.max_watch_tokens, "token_ids_logprob", "ids")
            check_ids(named, model, "token_ids_logprob")
            views = replace(views, named=tuple(named.tolist()))
    asked = body.input_logprob_temperature or body.logprobs_temperature
    temperature = prompt_temperature(asked, parameters.temperature, service)
    return GenerationJob(
        prompts=(),
        max_tokens=(),
        prompt_views=replace(views, temperature=temperature) if body.scores_prompt else None,
        views=views,
        sampling=parameters.sampling(model),
        stops=parameters.stop_rules(model, service),
        salt=body.salt,
    )


def _plan(
    job: GenerationJob,
    prompts: list[Prompt],
    body: SglangRequest,
    model: ServedModel,
    service: Service,
) -> Generation:
    start, lengths, values = body.logprob_start_len + 1, [len(p.ids) for p in prompts], 0
    lists, max_tokens = body.token_ids_logprob_rows, body.sampling_params.max_new_tokens
    is_alone = body.input_ids is not None and not body._is_batch and body.token_ids_logprob is None
    if lists is not None and not (is_alone and body.scores_prompt and max_tokens == 0):
        raise RequestError(
            f"`{_ROWS}` needs one `input_ids`, `return_logprob`, a `logprob_start_len` from 0, a "
            "`max_new_tokens` of 0, and no `token_ids_logprob`.",
            _ROWS,
        )
    if (views := job.prompt_views) is not None:
        for place, length in enumerate(lengths):
            with naming_item(body.param, place if body._is_batch else None):
                check_limit(body.logprob_start_len, length, "logprob_start_len")
        job = replace(job, starts=tuple(min(start, length) for length in lengths))
        rows = sum(lengths) - sum(job.starts)
        in_binary = views.top_k * body.return_flat_raw_top_logprobs_b64
        check_binary_size(8 * rows * in_binary, service, body.param)
        values = rows * (views.values_per_token - in_binary)
        if lists is not None:
            lists.check(rows, _ROWS, model, service)
            values += len(lists.ids)
            views = replace(views, listed=max(1, lists.widest))
            job = replace(job, prompt_views=views, lists=(lists.from_position(job.starts[0]),))
    return plan_generation(job, prompts, max_tokens, model, service, body.param, scored=values)


@dataclass(frozen=True)
class _Writer:
    body: SglangRequest
    generation: Generation

    def reply(self, piece: Piece) -> Json:
        body = self.body
        ending: Json = {"type": "length", "length": len(piece.scores)}
        if piece.finish_reason == "stop":
            ending = {"type": "stop", "matched": piece.stopped_by}
        ids = [body.rid] if isinstance(body.rid, str) else body.rid or []
        facts = {
            "id": ids[piece.index] if len(ids) == len(self.generation.prompts) else _new_id(),
            "finish_reason": ending,
            "prompt_tokens": len(piece.prompt.ids),
            "completion_tokens": len(piece.scores),
            "cached_tokens": self.generation.cached_tokens_of(piece.index),
        }
        if body.input_logprob_temperature is not None:  # slime checks that it was not ignored
            facts["input_logprob_temperature"] = body.input_logprob_temperature
        if body.return_logprob:
            facts |= self._inputs(piece) | self._lists("output", piece.scores, [])
        return {"text": piece.text, "output_ids": piece.scores["ids"].tolist(), "meta_info": facts}

    def _inputs(self, piece: Piece) -> Json:
        body, scores = self.body, piece.prompt_scores or Scores.empty()
        first = piece.prompt.ids[body.logprob_start_len :][: int(body.scores_prompt)].tolist()
        lists = self._lists("input", scores, first)
        if body.token_ids_logprob_rows is not None:
            values = np.empty(0) if piece.listed is None else piece.listed
            rows = self._ragged(body.token_ids_logprob_rows.counts, values)
            lists["input_token_ids_logprobs"] = LazyList(chain([None] * len(first), rows))
        if body.return_flat_raw_top_logprobs and lists.pop("input_top_logprobs", None):
            flat = self._flat(scores) | {"null_prefix": len(first)}
            lists |= {f"input_top_logprobs_{name}": value for name, value in flat.items()}
        return lists

    def _lists(self, side: str, scores: Scores, unscored: list[int]) -> Json:
        views, nulls = self.generation.job.views, [None] * len(unscored)
        opening = [[None, token, self._text(token)] for token in unscored]
        own = map(as_run, self._in_blocks(scores["ids"], scores["logprobs"]))
        lists = {f"{side}_token_logprobs": LazyList(chain(opening, own))}
        if views.top_k:
            best = self._rows(scores["top_ids"], scores["top_logprobs"])
            lists[f"{side}_top_logprobs"] = LazyList(chain(nulls, best))
        if views.named:
            values = scores["named_logprobs"] if len(scores) else np.empty((0, len(views.named)))
            named = self._rows(np.broadcast_to(views.named, values.shape), values)
            lists[f"{side}_token_ids_logprobs"] = LazyList(chain(nulls, named))
        return lists

    def _flat(self, scores: Scores) -> Json:
        flat: Json = {"shape": [len(scores), self.generation.job.views.top_k]}
        for name, column, dtype in (("val", "top_logprobs", "<f4"), ("idx", "top_ids", "<i4")):
            values = scores[column].astype(dtype, copy=False).ravel()
            if self.body.return_flat_raw_top_logprobs_b64:
                flat[f"{name}_flat_b64"] = as_base64(values.tobytes())
                flat[f"{name}_flat_b64_dtype"] = values.dtype.name
            else:
                flat[f"{name}_flat"] = as_json(values)
        return flat

    def _rows(self, ids: Column, logprobs: Column) -> Iterator[bytes]:
        """A list of triples for each of [rows, k]."""
        width = max(1, ids.shape[1])
        for rows in blocks(len(ids), width):
            triples = self._triples(ids[rows].ravel(), logprobs[rows].ravel())
            yield as_run([triples[at : at + width] for at in range(0, len(triples), width)])

    def _ragged(self, counts: Ids, logprobs: Column) -> Iterator[Any]:
        assert self.body.token_ids_logprob_rows is not None
        ids = self.body.token_ids_logprob_rows.ids
        for begin, end in pairwise([0, *counts.cumsum().tolist()]):
            yield self._triples(ids[begin:end], logprobs[begin:end]) or None

    def _in_blocks(self, ids: Column, logprobs: Column) -> Iterator[list[Any]]:
        return (self._triples(ids[rows], logprobs[rows]) for rows in blocks(len(ids), 1))

    def _triples(self, ids: Column, logprobs: Column) -> list[Any]:
        tokens = ids.tolist()
        return list(zip(json_floats(logprobs), tokens, map(self._text, tokens), strict=True))

    def _text(self, token: int) -> str | None:
        names = self.generation.model.spelling.names
        return names[token] if self.body.return_text_in_logprobs else None


def _new_id() -> str:
    return secrets.token_hex(16)
