"""SGLang's `POST /generate`, with which slime and its kin sample a policy and ask a teacher."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from typing import Annotated, Any, ClassVar, Literal, NotRequired, cast

import numpy as np
from pydantic import Field, field_validator
from typing_extensions import TypedDict

from logprobe_workers.messages.errors import RequestError, invalid
from logprobe_workers.messages.jobs import IdLists, Views
from logprobe_workers.messages.reports import Column, Scores
from serve_app.api.dialects.fields.base import ModelFields
from serve_app.api.dialects.fields.prompts import Prompts, TokenIdLists, TokenIds, to_prompts
from serve_app.api.dialects.fields.sampling import SamplerFields, to_sampling, to_stops
from serve_app.api.dialects.fields.views import LogprobsTemperature, TopK
from serve_app.api.http.body import NeutralValues, length_at_most
from serve_app.api.planning.generation import plan
from serve_app.api.planning.requests import (
    GenerationRequest,
    Input,
    ReplySize,
    ScoreFrom,
    ViewsRequest,
)
from serve_app.api.planning.running import Generation, Output, VersionSpan
from serve_app.api.planning.service import Service
from serve_app.api.replies.alternatives import json_floats
from serve_app.api.replies.columns import Base64, as_base64, as_json
from serve_app.api.replies.lazy_json import Json, LazyList, blocks, encode_items
from serve_app.settings import LogprobsMode

_SAMPLING = "sampling_params."
_ROWS = "token_ids_logprob_rows"


class SglangSampling(SamplerFields):
    max_new_tokens: int | None = Field(128, ge=0)
    min_tokens: int = Field(0, ge=0, alias="min_new_tokens")
    seed: int | None = Field(None, alias="sampling_seed")
    include_stop_str_in_output: bool = Field(False, alias="no_stop_trim")

    without_effect = frozenset({"spaces_between_special_tokens", "stream_interval"})
    unsupported: ClassVar[NeutralValues] = {
        **dict.fromkeys(("n", "beam_width"), (1,)),
        **dict.fromkeys(("json_schema", "regex", "ebnf", "structural_tag"), ("",)),
        "stop_regex": ("", []),
        "custom_params": ({},),
        "watermark": (False,),
        # These belong at the top level.
        **dict.fromkeys(("logprobs_temperature", "input_logprob_temperature"), ()),
        **dict.fromkeys(("logprobs_mode", "routed_experts_start_len"), ()),
        **dict.fromkeys(("return_routed_experts", "return_sampling_mask"), (False,)),
    }


class SglangBody(ModelFields):
    input_ids: Prompts | None = None
    text: Prompts | None = None
    sampling_params: SglangSampling = SglangSampling.model_validate({})
    return_logprob: bool = False
    logprob_start_len: int = Field(-1, ge=-1)
    top_logprobs_num: TopK = 0
    token_ids_logprob: Annotated[TokenIds, length_at_most("max_watch_tokens", "ids")] | None = None
    token_ids_logprob_rows: TokenIdLists | None = None
    return_text_in_logprobs: bool = False
    return_flat_raw_top_logprobs: bool = False
    return_flat_raw_top_logprobs_b64: bool = False
    lora_path: str | None = None
    logprobs_temperature: LogprobsTemperature | None = None
    input_logprob_temperature: LogprobsTemperature | None = None
    logprobs_mode: LogprobsMode | None = None
    return_routed_experts: bool = False
    routed_experts_start_len: int = Field(0, ge=0)
    rid: str | list[str] | None = None

    without_effect = ModelFields.without_effect | {"priority", "log_metrics", "no_logs"}
    unsupported: ClassVar[NeutralValues] = {
        **dict.fromkeys(("image_data", "video_data", "audio_data", "input_embeds"), ([],)),
        **dict.fromkeys(("custom_logit_processor", "session_params", "session_id"), ()),
        **dict.fromkeys(("stream", "return_hidden_states"), (False,)),
        **dict.fromkeys(("return_sampling_mask", "return_flat_raw_output_top_logprobs"), (False,)),
    }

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
    def scores_prompt(self) -> bool:
        return self.return_logprob and self.logprob_start_len >= 0


Triples = list[tuple[float | None, int, str | None]]


class SglangLength(TypedDict):
    type: Literal["length", "abort"]
    length: int


class SglangStop(TypedDict):
    type: Literal["stop"]
    matched: str | int | None


class _Logprobs(TypedDict, total=False):
    input_logprob_temperature: float
    input_token_logprobs: LazyList[tuple[float | None, int, str | None]]
    input_top_logprobs: LazyList[Triples | None]
    input_token_ids_logprobs: LazyList[Triples | None]
    output_token_logprobs: LazyList[tuple[float | None, int, str | None]]
    output_top_logprobs: LazyList[Triples]
    output_token_ids_logprobs: LazyList[Triples]
    input_top_logprobs_shape: tuple[int, int]
    input_top_logprobs_null_prefix: int
    input_top_logprobs_val_flat: LazyList[float]
    input_top_logprobs_idx_flat: LazyList[int]
    input_top_logprobs_val_flat_b64: Base64
    input_top_logprobs_idx_flat_b64: Base64
    input_top_logprobs_val_flat_b64_dtype: Literal["float32"]
    input_top_logprobs_idx_flat_b64_dtype: Literal["int32"]


class SglangMetaInfo(_Logprobs):
    """A token is a triple of its logprob, id and text. `routed_experts` are int32 in base64."""

    id: str
    finish_reason: SglangLength | SglangStop
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    routed_experts: NotRequired[Base64]
    weight_version: NotRequired[str]
    weight_versions: NotRequired[list[VersionSpan]]


class SglangGeneration(TypedDict):
    text: str
    output_ids: list[int]
    meta_info: SglangMetaInfo


def is_sglang_body(data: Json) -> bool:
    """Whether a body at `/generate` is SGLang's and not TGI's."""
    has_prompt = data.get("input_ids") is not None or data.get("text") is not None
    return has_prompt and data.get("inputs") is None


async def generate(
    body: SglangBody, service: Service
) -> SglangGeneration | LazyList[SglangGeneration]:
    """Score and continue prompts, as SGLang does."""
    generation = await plan(to_request(body), service)
    replies = map(_Writer(body, generation).reply, await generation.collect())
    is_batch = isinstance(body.input_ids, list) or isinstance(body.text, list)
    return LazyList(replies) if is_batch else next(replies)


def to_request(body: SglangBody) -> GenerationRequest:
    _check_combination(body)
    param, given = "text" if body.input_ids is None else "input_ids", body.sampling_params
    prompts, views = to_prompts(getattr(body, param), param), ViewsRequest()
    if body.return_logprob:
        ids = [] if body.token_ids_logprob is None else body.token_ids_logprob.tolist()
        views = ViewsRequest(Views(body.top_logprobs_num), (Input(ids, "token_ids_logprob"),))
    if body.scores_prompt:
        start = ScoreFrom(body.logprob_start_len + 1, body.logprob_start_len, "logprob_start_len")
        lists = Input(body.token_ids_logprob_rows, _ROWS) if body.token_ids_logprob_rows else None
        prompts = [replace(prompt, score_from=start, extra_ids=lists) for prompt in prompts]
    routes_from = Input(body.routed_experts_start_len, "routed_experts_start_len")
    temperature = body.input_logprob_temperature or body.logprobs_temperature
    return GenerationRequest(
        model=body.model,
        adapter=Input(body.lora_path, "lora_path") if body.lora_path else None,
        salt=body.salt,
        prompts=prompts,
        param=param,
        max_tokens=given.max_new_tokens,
        sampling=to_sampling(given, _SAMPLING),
        stops=to_stops(given, Input(given.max_new_tokens, "max_new_tokens"), _SAMPLING),
        sampling_prefix=_SAMPLING,
        eos="ignore" if given.ignore_eos else "stop",
        views=views.changed(temperature=(body.return_logprob and body.logprobs_temperature) or 1),
        logprobs_mode=body.logprobs_mode if body.return_logprob else "raw_logprobs",
        routes_from=routes_from if body.return_routed_experts else None,
        prompt_views=views.changed(temperature=temperature or 1) if body.scores_prompt else None,
        prompt_follows_sampler=temperature is None,
        scored_size=partial(_size, body),
    )


def _check_combination(body: SglangBody) -> None:
    if body.input_ids is not None and body.text is not None:
        raise RequestError("Give `input_ids` or `text`, but not both.", "text")
    if body.return_flat_raw_top_logprobs_b64 and not body.return_flat_raw_top_logprobs:
        raise invalid("return_flat_raw_top_logprobs_b64", "needs `return_flat_raw_top_logprobs`")
    is_alone = isinstance(body.input_ids, str | np.ndarray) and body.token_ids_logprob is None
    only_scores = body.scores_prompt and body.sampling_params.max_new_tokens == 0
    if body.token_ids_logprob_rows and not (is_alone and only_scores):
        raise invalid(
            _ROWS,
            "needs one `input_ids`, `return_logprob`, a `logprob_start_len` from 0, a "
            "`max_new_tokens` of 0, and no `token_ids_logprob`",
        )


def _size(body: SglangBody, views: Views, rows: int) -> ReplySize:
    in_binary = views.top_k * body.return_flat_raw_top_logprobs_b64
    in_lists = len(body.token_ids_logprob_rows.ids) if body.token_ids_logprob_rows else 0
    return ReplySize(rows * (views.values_per_token - in_binary) + in_lists, 8 * rows * in_binary)


@dataclass(frozen=True)
class _Writer:
    body: SglangBody
    generation: Generation

    def reply(self, output: Output) -> SglangGeneration:
        body, length = self.body, len(output.prompt.ids)
        ending: SglangLength | SglangStop = {"type": "length", "length": len(output.scores)}
        if output.finish_reason == "stop":
            ending = {"type": "stop", "matched": output.stopped_by}
        elif output.finish_reason == "abort":
            ending = {"type": "abort", "length": len(output.scores)}
        ids = [body.rid] if isinstance(body.rid, str) else body.rid or []
        # Their keys are made of a side, a kind and an encoding.
        lists = (
            self._inputs(output) | self._lists("output", output.scores, [])
            if body.return_logprob
            else {}
        )
        facts = SglangMetaInfo(
            id=ids[output.index]
            if len(ids) == len(self.generation.prompts)
            else secrets.token_hex(16),
            finish_reason=ending,
            prompt_tokens=length,
            completion_tokens=len(output.scores),
            cached_tokens=length - output.computed,
            **cast(_Logprobs, lists),
        )
        if body.input_logprob_temperature is not None:  # slime checks that it was not ignored
            facts["input_logprob_temperature"] = body.input_logprob_temperature
        if body.return_routed_experts:
            routed = output.routed_experts(body.routed_experts_start_len, "<i4")
            facts["routed_experts"] = as_base64(routed.tobytes())
        if (versions := output.weight_versions) is not None:
            last = versions[-1]["version"] if versions else self.generation.model.version.name
            facts["weight_version"], facts["weight_versions"] = last, versions
        return {
            "text": output.text,
            "output_ids": output.scores["ids"].tolist(),
            "meta_info": facts,
        }

    def _inputs(self, output: Output) -> Json:
        body, scores = self.body, output.prompt_scores or Scores.empty()
        first = output.prompt.ids[body.logprob_start_len :][: int(body.scores_prompt)].tolist()
        lists = self._lists("input", scores, first)
        if body.token_ids_logprob_rows is not None:
            rows = self._ragged(body.token_ids_logprob_rows, output.extra_logprobs)
            lists["input_token_ids_logprobs"] = LazyList(chain([None] * len(first), rows))
        if body.return_flat_raw_top_logprobs and lists.pop("input_top_logprobs", None):
            flat = self._flat(scores) | {"null_prefix": len(first)}
            lists |= {f"input_top_logprobs_{name}": value for name, value in flat.items()}
        return lists

    def _lists(self, side: str, scores: Scores, unscored: list[int]) -> Json:
        views, nulls = self.generation.job.views, [None] * len(unscored)
        opening = [[None, token, self._text(token)] for token in unscored]
        tokens = (
            encode_items(self._triples(scores["ids"][rows], scores["logprobs"][rows]))
            for rows in blocks(len(scores), 1)
        )
        lists: Json = {f"{side}_token_logprobs": LazyList(chain(opening, tokens))}
        if views.top_k:
            best = self._rows(scores["top_ids"], scores["top_logprobs"])
            lists[f"{side}_top_logprobs"] = LazyList(chain(nulls, best))
        if ids := views.extra_ids:
            values = scores["extra_logprobs"] if len(scores) else np.empty((0, len(ids)))
            extra = self._rows(np.broadcast_to(ids, values.shape), values)
            lists[f"{side}_token_ids_logprobs"] = LazyList(chain(nulls, extra))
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
        """Writes a list of triples for each of [rows, k]."""
        width = max(1, ids.shape[1])
        for rows in blocks(len(ids), width):
            triples = self._triples(ids[rows].ravel(), logprobs[rows].ravel())
            yield encode_items([triples[at : at + width] for at in range(0, len(triples), width)])

    def _ragged(self, lists: IdLists, logprobs: Column) -> Iterator[Triples | None]:
        for begin, end in pairwise(lists.offsets.tolist()):
            yield self._triples(lists.ids[begin:end], logprobs[begin:end]) or None

    def _triples(self, ids: Column, logprobs: Column) -> Triples:
        tokens = ids.tolist()
        return list(zip(json_floats(logprobs), tokens, map(self._text, tokens), strict=True))

    def _text(self, token: int) -> str | None:
        names = self.generation.model.spelling.names
        return names[token] if self.body.return_text_in_logprobs else None
