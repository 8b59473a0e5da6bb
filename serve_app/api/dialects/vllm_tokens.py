"""vLLM's `POST /inference/v1/generate`: ids in, ids out. prime-rl and SkyRL ask a teacher here."""

import io
import secrets
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.jobs import GenerationJob, Views
from logprobe_workers.messages.reports import Column, Scores
from serve_app.api.dialects.replies import generation_usage
from serve_app.api.fields.body import check_limit
from serve_app.api.fields.generation import GenerationFields
from serve_app.api.fields.id_lists import IdRows, Rows
from serve_app.api.fields.prompts import TokenIds, resolve_prompts
from serve_app.api.fields.views import LogprobsTemperature, ModelFields
from serve_app.api.planning.generation import Generation, Piece
from serve_app.api.planning.offload import off_loop_if_large
from serve_app.api.planning.service import ServedModel, Service
from serve_app.api.replies.columns import as_base64, check_binary_size
from serve_app.api.replies.entries import Json, json_floats
from serve_app.api.replies.lazy_json import LazyList, score_runs

_LISTS = "sampling_params.prompt_logprob_token_ids"
# Of completions' fields, those that this route's reply has no place for, or takes at the top level.
_OUT_OF_PLACE = (
    *("stream", "token_details", "top_p_logprobs", "watch_tokens", "post_sampling_probs"),
    *("model", "cache_salt", "prompt_cache_key", "logprobs_temperature"),
)


class TokenSampling(GenerationFields):
    max_tokens: int | None = Field(None, ge=0)
    logprobs: int | None = Field(None, ge=0)
    prompt_logprob_start: int = Field(0, ge=0)
    prompt_logprob_token_ids: IdRows | None = None

    without_effect = GenerationFields.without_effect | {
        *("detokenize", "output_kind", "spaces_between_special_tokens"),
    }


class TokensRequest(ModelFields):
    token_ids: TokenIds
    sampling_params: TokenSampling = TokenSampling.model_validate({})
    request_id: str | None = Field(None, max_length=1024)
    return_token_ids: bool = False
    logprobs_temperature: LogprobsTemperature | None = None

    without_effect = ModelFields.without_effect | {"priority"}
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        "stream": (False,),
        "features": ({},),
        "content_parts": ([],),
        "output_mode": ("tokens",),
    }

    @classmethod
    def unknown_fields(cls, data: dict[str, Any]) -> list[str]:
        return super().unknown_fields(data) + TokenSampling.unknown_within(data, "sampling_params")


async def generate(body: TokensRequest, service: Service) -> Json:
    """Score and continue token ids, as vLLM does."""
    model = await service.resolve(body.model)
    if name := next((n for n in _OUT_OF_PLACE if getattr(body.sampling_params, n)), None):
        param = f"sampling_params.{name}"
        raise RequestError(f"`{param}` is not supported.", param, code="unsupported_parameter")
    if not len(body.token_ids):
        raise RequestError("`token_ids` must not be empty.", "token_ids")
    beside = {"logprobs_temperature": body.logprobs_temperature, "cache_salt": body.salt}
    fields = body.sampling_params.model_copy(update=beside)
    template = await _template(fields, model, service)
    truncation = fields.truncation(model, fields.max_tokens)
    prompts = await resolve_prompts(
        [body.token_ids], model, service, "token_ids", truncation=truncation
    )
    generation, entries = fields.plan(
        template, prompts, fields.max_tokens, model, service, "token_ids"
    )
    if fields.prompt_logprob_token_ids is not None:
        _list_ids(generation, fields.prompt_logprob_token_ids, fields, service)
    pieces = await generation.collect()
    reply: Json = {
        "request_id": body.request_id or secrets.token_hex(16),
        "model": model.name,
        "system_fingerprint": model.fingerprint,
        "usage": generation_usage(generation),
        "prompt_logprobs": None,
        "prompt_token_id_logprobs": None,
        "choices": LazyList(_choice(piece, fields.logprobs, template.views) for piece in pieces),
    }
    if fields.prompt_logprobs is not None and (scores := pieces[0].prompt_scores) is not None:
        reply["prompt_logprobs"] = entries.prompt_logprobs(scores, fields.prompt_logprobs)
    if (rows := fields.prompt_logprob_token_ids) is not None:
        write = partial(_as_npy, rows, pieces[0].listed)
        reply["prompt_token_id_logprobs"] = await off_loop_if_large(len(rows.ids), write)
    return reply | ({"prompt_token_ids": prompts[0].ids.tolist()} if body.return_token_ids else {})


async def _template(fields: TokenSampling, model: ServedModel, service: Service) -> GenerationJob:
    check_limit(fields.logprobs or 0, service.settings.max_top_logprobs, "sampling_params.logprobs")
    try:
        job = await fields.job_template(fields.logprobs or 0, fields.n, False, model, service)
    except RequestError as error:
        raise error.within("sampling_params") from None
    ranks = fields.logprobs is not None or bool(job.views.named)
    return replace(job, views=replace(job.views, ranks=ranks, named=(), watched=job.views.named))


def _list_ids(generation: Generation, rows: Rows, fields: TokenSampling, service: Service) -> None:
    job, model, start = generation.job, generation.model, fields.prompt_logprob_start + 1
    if job.listed is not None:
        raise RequestError(f"Give `{_LISTS}` or lists in `logprob_token_ids`, not both.", _LISTS)
    length = len(job.prompts[0])
    check_limit(start - 1, length - 1, "sampling_params.prompt_logprob_start")
    replace(rows, ids=np.where(rows.ids == -1, 0, rows.ids)).check(
        length - start, _LISTS, model, service
    )
    check_binary_size(4 * len(rows.counts) * rows.widest, service, _LISTS)
    is_id = rows.ids >= 0
    owners = np.arange(len(rows.counts)).repeat(rows.counts)[is_id]
    real = Rows(np.bincount(owners, minlength=len(rows.counts)), rows.ids[is_id])
    views = job.prompt_views or Views(temperature=fields.prompt_temperature(service))
    generation.job = replace(
        job,
        prompt_views=replace(views, listed=max(1, real.widest), ranks_listed=False),
        starts=(start if job.prompt_views is None else 1,),
        lists=(real.from_position(start),),
    )


def _as_npy(rows: Rows, logprobs: Column | None) -> object:
    values = np.full(len(rows.ids), -np.inf, np.float32)
    values[rows.ids >= 0] = () if logprobs is None else logprobs
    table, file = np.full((len(rows.counts), rows.widest), -np.inf, np.float32), io.BytesIO()
    table[np.arange(rows.widest) < rows.counts[:, None]] = values
    np.save(file, table)
    return as_base64(file.getvalue())


def _choice(piece: Piece, count: int | None, views: Views) -> Json:
    content = LazyList(score_runs(piece.scores, partial(_entries, max(count or 0, 1), views)))
    return {
        "index": piece.index,
        "token_ids": piece.scores["ids"].tolist(),
        "finish_reason": piece.finish_reason,
        "logprobs": {"content": content} if views.ranks else None,
    }


def _entries(count: int, views: Views, scores: Scores) -> list[Json]:
    """Each list has the token and then the best, `count` in all; or the token and those named."""
    entries = []
    for row, token in enumerate(scores["ids"].tolist()):
        own = _ranked(token, json_floats(scores["logprobs"][row]), int(scores["ranks"][row]))
        ids, values = scores["top_ids"][row].tolist(), scores["top_logprobs"][row]
        ranks: Any = range(1, len(ids) + 1)
        if views.watched:
            ids, values, count = (
                views.watched,
                scores["watched_logprobs"][row],
                len(views.watched) + 1,
            )
            ranks = scores["watched_ranks"][row].tolist()
        others = (
            o for o in map(_ranked, ids, json_floats(values), ranks) if o["token_id"] != token
        )
        entries.append(own | {"top_logprobs": [own, *others][:count]})
    return entries


def _ranked(token: int, logprob: float, rank: int) -> Json:
    return {"token_id": token, "logprob": logprob, "rank": rank}
