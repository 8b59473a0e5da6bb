"""vLLM's `POST /inference/v1/generate`: ids in, ids out. TRL, prime-rl and SkyRL call it."""

import secrets
from dataclasses import replace
from functools import partial
from typing import Annotated, ClassVar, NotRequired

import numpy as np
from pydantic import AfterValidator, Field, ValidationInfo
from typing_extensions import TypedDict

from logprobe_workers.messages.errors import invalid, unsupported
from logprobe_workers.messages.jobs import IdLists, Views
from logprobe_workers.messages.reports import Column, FinishReason, Scores
from serve_app.api.dialects import openai
from serve_app.api.dialects.fields.base import ModelFields
from serve_app.api.dialects.fields.generation import GenerationFields, generation_request
from serve_app.api.dialects.fields.prompts import TokenIdLists, TokenIds
from serve_app.api.dialects.fields.views import LogprobsTemperature, TopLogprobs
from serve_app.api.http.body import Fields, NeutralValues, check_setting
from serve_app.api.planning import requests
from serve_app.api.planning.generation import plan
from serve_app.api.planning.offload import off_loop_if_large
from serve_app.api.planning.running import Output, VersionSpan
from serve_app.api.planning.service import Service
from serve_app.api.replies.alternatives import json_floats
from serve_app.api.replies.columns import Base64, as_lists, as_npy
from serve_app.api.replies.entries import PromptLogprobs
from serve_app.api.replies.lazy_json import LazyList, lazy_rows
from serve_app.api.replies.usage import Usage, usage
from serve_app.settings import LogprobsMode

_SAMPLING = "sampling_params."
_LISTS = "sampling_params.prompt_logprob_token_ids"
# Of completions' fields, those that this route's reply has no place for, or takes at the top level.
_OUT_OF_PLACE = (
    *("stream", "token_details", "top_p_logprobs", "watch_tokens", "post_sampling_probs"),
    "allowed_logprobs",
    *("model", "cache_salt", "prompt_cache_key", "logprobs_temperature"),
)


def _check_table(lists: IdLists, info: ValidationInfo) -> IdLists:
    """Limits the reply's table, in which each list is padded to the longest."""
    check_setting(lists.longest, "max_watch_tokens", info, "ids in one list")
    check_setting(
        4 * len(lists.counts) * lists.longest, "max_binary_bytes", info, "bytes of values"
    )
    return lists


class _RolloutFields(Fields):
    """In vLLM these are the server's flags. Here they go at either level, and the top one wins."""

    logprobs_mode: LogprobsMode | None = None
    return_sampling_mask: bool | None = None
    return_routed_experts: bool | None = None


class TokenSampling(GenerationFields, _RolloutFields):
    max_tokens: int | None = Field(None, ge=0)
    logprobs: TopLogprobs | None = None
    prompt_logprob_start: int = Field(0, ge=0)
    prompt_logprob_token_ids: Annotated[TokenIdLists, AfterValidator(_check_table)] | None = None
    routed_experts_prompt_start: int = Field(0, ge=0)

    without_effect = GenerationFields.without_effect | {
        *("detokenize", "output_kind", "spaces_between_special_tokens"),
    }

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs is not None or self.implies_logprobs


class TokensBody(ModelFields, _RolloutFields):
    token_ids: TokenIds
    sampling_params: TokenSampling = TokenSampling.model_validate({})
    request_id: str | None = Field(None, max_length=1024)
    return_token_ids: bool = False
    logprobs_temperature: LogprobsTemperature | None = None

    without_effect = ModelFields.without_effect | {"priority"}
    unsupported: ClassVar[NeutralValues] = {
        "stream": (False,),
        "features": ({},),
        "content_parts": ([],),
        "output_mode": ("tokens",),
    }


class RankedId(TypedDict):
    token_id: int
    logprob: float
    rank: int


class IdEntry(RankedId):
    top_logprobs: list[RankedId]


class IdLogprobs(TypedDict):
    content: LazyList[IdEntry]


class IdChoice(TypedDict):
    """`routed_experts` is a NumPy `.npy` file in base64."""

    index: int
    token_ids: list[int]
    finish_reason: FinishReason | None
    logprobs: IdLogprobs | None
    sampling_mask: LazyList[list[int]] | None
    routed_experts: Base64 | None
    weight_versions: NotRequired[list[VersionSpan]]


class IdGeneration(openai.Fingerprinted):
    """`prompt_token_id_logprobs` is a NumPy `.npy` file in base64."""

    request_id: str
    choices: LazyList[IdChoice]
    usage: Usage
    prompt_logprobs: PromptLogprobs | None
    prompt_token_id_logprobs: Base64 | None
    prompt_token_ids: NotRequired[list[int]]


async def generate(body: TokensBody, service: Service) -> IdGeneration:
    """Score and continue token ids, as vLLM does."""
    generation, given = await plan(to_request(body), service), body.sampling_params
    outputs = await generation.collect()
    reply = IdGeneration(
        request_id=body.request_id or secrets.token_hex(16),
        **openai.fingerprinted(generation.model),
        usage=usage(generation.counts),
        prompt_logprobs=None,
        prompt_token_id_logprobs=None,
        choices=LazyList(_choice(output, generation.job.views, given) for output in outputs),
    )
    if given.prompt_logprobs is not None and (scores := outputs[0].prompt_scores) is not None:
        entries = openai.entry_writer(given, generation)
        reply["prompt_logprobs"] = entries.prompt_logprobs(scores, given.prompt_logprobs)
    if (lists := given.prompt_logprob_token_ids) is not None:
        write = partial(_as_npy, lists, outputs[0].extra_logprobs)
        reply["prompt_token_id_logprobs"] = await off_loop_if_large(len(lists.ids), write)
    if body.return_token_ids:
        reply["prompt_token_ids"] = outputs[0].prompt.ids.tolist()
    return reply


def to_request(body: TokensBody) -> requests.GenerationRequest:
    given = body.sampling_params
    if name := next((name for name in _OUT_OF_PLACE if getattr(given, name)), None):
        raise unsupported(_SAMPLING + name)
    if not len(body.token_ids):
        raise invalid("token_ids", "must not be empty")
    shared = {"logprobs_temperature", *_RolloutFields.model_fields}
    given = given.model_copy(update=body.model_dump(include=shared, exclude_none=True))
    request = generation_request(
        given,
        [_prompt(body)],
        "token_ids",
        requests.TextOptions(),
        given.max_tokens,
        given.logprobs or 0,
        prefix=_SAMPLING,
    )
    has_ids = isinstance(given.logprob_token_ids, list) and bool(given.logprob_token_ids)
    views = request.views.changed(ranks=given.logprobs is not None or has_ids, extra_ranks=has_ids)
    prompt_views = request.prompt_views
    if given.prompt_logprob_token_ids and not prompt_views:
        prompt_views = requests.ViewsRequest(Views(temperature=body.logprobs_temperature or 1))
    start = requests.Input(
        given.routed_experts_prompt_start, f"{_SAMPLING}routed_experts_prompt_start"
    )
    return replace(
        request,
        model=body.model,
        salt=body.salt,
        views=views,
        sampling_mask=given.return_sampling_mask,
        routes_from=start if given.return_routed_experts else None,
        prompt_views=prompt_views,
    )


def _prompt(body: TokensBody) -> requests.PromptInput:
    """The prompt with any lists of ids for its tokens, from which the padding, -1, is taken."""
    given, prompt = body.sampling_params, requests.PromptInput(body.token_ids, "token_ids")
    if (lists := given.prompt_logprob_token_ids) is None:
        return prompt
    if isinstance(given.logprob_token_ids, IdLists):
        raise invalid(_LISTS, "cannot go with lists in `logprob_token_ids`")
    start, is_id = given.prompt_logprob_start + 1, lists.ids != -1
    owners = np.arange(len(lists.counts)).repeat(lists.counts)[is_id]
    unpadded = IdLists(np.bincount(owners, minlength=len(lists.counts)), lists.ids[is_id], start)
    first = start if given.prompt_logprobs is None else 1
    score_from = requests.ScoreFrom(first, start, f"{_SAMPLING}prompt_logprob_start")
    return replace(prompt, score_from=score_from, extra_ids=requests.Input(unpadded, _LISTS))


def _as_npy(lists: IdLists, logprobs: Column) -> Base64:
    values = np.full(len(lists.ids), -np.inf, np.float32)
    values[lists.ids >= 0] = logprobs
    table = np.full((len(lists.counts), lists.longest), -np.inf, np.float32)
    table[np.arange(lists.longest) < lists.counts[:, None]] = values
    return as_npy(table)


def _choice(output: Output, views: Views, given: TokenSampling) -> IdChoice:
    content = lazy_rows(output.scores, partial(_entries, views))
    start = given.routed_experts_prompt_start
    choice = IdChoice(
        index=output.index,
        token_ids=output.scores["ids"].tolist(),
        finish_reason=output.finish_reason,
        logprobs={"content": content} if views.ranks else None,
        sampling_mask=as_lists(output.sampling_masks) if views.sampling_mask else None,
        routed_experts=as_npy(output.routed_experts(start, "<u2"))
        if views.routed_experts
        else None,
    )
    if (versions := output.weight_versions) is not None:
        choice["weight_versions"] = versions
    return choice


def _entries(views: Views, scores: Scores) -> list[IdEntry]:
    """Each list has the token and then the best, k in all; or the token and the extra ids."""
    entries, count = [], 1 + len(views.extra_ids) if views.extra_ids else max(views.top_k, 1)
    for row, token in enumerate(scores["ids"].tolist()):
        drawn = _ranked(token, json_floats(scores["logprobs"][row]), int(scores["ranks"][row]))
        ids, values = scores["top_ids"][row].tolist(), scores["top_logprobs"][row]
        ranks = list(range(1, len(ids) + 1))
        if views.extra_ids:
            ids, values = views.extra_ids, scores["extra_logprobs"][row]
            ranks = scores["extra_ranks"][row].tolist()
        others = [
            o for o in map(_ranked, ids, json_floats(values), ranks) if o["token_id"] != token
        ]
        entries.append(IdEntry(**drawn, top_logprobs=[drawn, *others][:count]))
    return entries


def _ranked(token: int, logprob: float, rank: int) -> RankedId:
    return {"token_id": token, "logprob": logprob, "rank": rank}
