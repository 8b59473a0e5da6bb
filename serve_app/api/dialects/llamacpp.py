"""llama.cpp's `POST /completion`."""

import math
from itertools import groupby
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, Field, PlainValidator, ValidationInfo

from logprobe_workers.messages.errors import invalid
from logprobe_workers.messages.jobs import GenerationJob, Grammar, Ids, Sampling, StopRules, Views
from serve_app.api.dialects.fields.base import ModelFields
from serve_app.api.dialects.fields.grammar import grammar_source
from serve_app.api.dialects.fields.prompts import parse_ids, to_prompts
from serve_app.api.dialects.fields.sampling import StopStrings, is_token_id
from serve_app.api.dialects.fields.views import TopLogprobs
from serve_app.api.dialects.llamacpp_output import LlamaCompletion, LlamaEvent, LlamaWriter
from serve_app.api.http.body import NeutralValues, check_setting
from serve_app.api.http.endpoint import EventStream
from serve_app.api.planning.generation import plan
from serve_app.api.planning.offload import off_loop_if_large
from serve_app.api.planning.requests import Concatenation, GenerationRequest, ViewsRequest
from serve_app.api.planning.service import Service
from serve_app.api.replies.lazy_json import Json, LazyList

_RANDOM_SEEDS = (-1, 2**32 - 1)
_LARGEST_BIAS = 1e9  # sums of them stay finite in float32
_TEMPERATURE_LAST = ("penalties", "top_k", "top_p", "min_p", "temperature")
_TEMPERATURE_FIRST = ("penalties", "temperature", "top_k", "top_p", "min_p")
Prompt = str | Concatenation


def _parse_prompts(value: Any, info: ValidationInfo) -> Prompt | list[Prompt]:
    """A list that holds a number is one prompt, of ids and texts."""
    is_batch = isinstance(value, list) and int not in map(type, value)
    check_setting(len(value) if is_batch else 1, "max_prompts", info, "prompts")
    prompts: list[Prompt] = []
    joins = 0
    for prompt in value if is_batch and value else [value]:
        if isinstance(prompt, str):
            prompts.append(prompt)
            continue
        if not isinstance(prompt, list) or not prompt:
            raise ValueError("each prompt must be text, or a list of token ids and texts")
        parts: list[str | Ids] = []
        for kind, run in groupby(prompt, type):
            items = list(run)
            parts += filter(None, items) if kind is str else [parse_ids(items)]
            check_setting(joins + len(parts) - 1, "max_prompts", info, "joins of text and ids")
        prompts.append(Concatenation(parts or [""]))
        joins += max(0, len(parts) - 1)
    return prompts if is_batch else prompts[0]


def _parse_biases(value: Any, info: ValidationInfo) -> dict[int | str, float]:
    """Adds up the biases of each token id or text."""
    if isinstance(value, dict):
        value = [[int(key) if is_token_id(key) else key, bias] for key, bias in value.items()]
    if not isinstance(value, list):
        raise ValueError("must be an object or a list of pairs")
    biases: dict[int | str, float] = {}
    for pair in value:
        if not isinstance(pair, list) or len(pair) != 2 or type(pair[0]) not in (int, str):
            raise ValueError("each pair must be a token id or text, and its bias")
        token, bias = pair
        if bias is not False and (type(bias) not in (int, float) or abs(bias) > _LARGEST_BIAS):
            raise ValueError(f"each bias must be false or a number within ±{_LARGEST_BIAS:g}")
        biases[token] = biases.get(token, 0.0) + (-math.inf if bias is False else bias)
    texts = sum(isinstance(token, str) and token != "" for token, _ in value)
    check_setting(texts, "max_prompts", info, "texts")
    biases.pop("", None)
    return biases


class LlamaBody(ModelFields):
    prompt: Annotated[Any, PlainValidator(_parse_prompts, json_schema_input_type=str | list[Any])]
    n_predict: int = Field(-1, ge=-2, validation_alias=AliasChoices("n_predict", "max_tokens"))
    n_probs: TopLogprobs = 0
    post_sampling_probs: bool = False
    return_tokens: bool = False
    cache_prompt: bool = True
    stream: bool = False
    stop: StopStrings = Field(default_factory=list)
    ignore_eos: bool = False
    seed: int = -1
    samplers: list[str] = Field(list(_TEMPERATURE_LAST), max_length=64)
    temperature: float = Field(0.8, le=100)
    top_k: int = 40
    top_p: float = Field(0.95, ge=0, le=1)
    min_p: float = Field(0.05, ge=0, le=1)
    repeat_penalty: float = Field(1, ge=0.01, le=100)
    repeat_last_n: int = Field(-1, ge=-1)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: Annotated[
        dict[int | str, float],
        PlainValidator(_parse_biases, json_schema_input_type=list[list[Any]] | Json),
    ] = Field(default_factory=dict)
    json_schema: Json | None = None

    unsupported: ClassVar[NeutralValues] = {
        **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"), (0,)),
        **dict.fromkeys(("typical_p", "tfs_z", "n_cmpl", "n", "logprobs_temperature"), (1,)),
        **dict.fromkeys(("top_n_sigma", "t_max_predict_ms", "adaptive_target"), (-1, 0)),
        **dict.fromkeys(("lora", "image_data", "response_fields", "grammar_triggers"), ([],)),
        "min_keep": (0, 1),
        "n_indent": (0,),
        "grammar": ("",),
    }
    # Also the settings of samplers that are off, which clients send with every request.
    without_effect = frozenset(
        {
            *("max_tokens", "id_slot", "n_keep", "n_discard", "n_cache_reuse", "grammar_lazy"),
            *("mirostat_tau", "mirostat_eta", "xtc_threshold", "dynatemp_exponent", "dry_base"),
            *("dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
            "adaptive_decay",
        }
    )


async def complete(
    body: LlamaBody, service: Service
) -> LlamaCompletion | LazyList[LlamaCompletion] | EventStream[LlamaEvent]:
    """Continue prompts, as llama.cpp's server does."""
    request = await off_loop_if_large(len(body.logit_bias), lambda: to_request(body))
    generation = await plan(request, service)
    _check_penalty_window(body, generation.job)
    writer = LlamaWriter(generation, body.return_tokens)
    if body.stream:
        return EventStream(writer.events(), ends_with_done=False)
    replies = map(writer.reply, await generation.collect())
    return LazyList(replies) if isinstance(body.prompt, list) else next(replies)


def to_request(body: LlamaBody) -> GenerationRequest:
    schema, drawn = body.json_schema, body.post_sampling_probs and body.n_probs > 0
    return GenerationRequest(
        model=body.model,
        salt=body.salt if body.cache_prompt else None,
        prompts=to_prompts(body.prompt, "prompt"),
        param="prompt",
        stream=body.stream,
        max_tokens=None if body.n_predict < 0 else body.n_predict,
        sampling=_sampling(body),
        stops=StopRules(tuple(body.stop)),
        text_biases=[(t, bias) for t, bias in body.logit_bias.items() if isinstance(t, str)],
        eos="ban" if body.ignore_eos else "stop",
        grammar=None if schema is None else Grammar("json", grammar_source(schema), "json_schema"),
        views=ViewsRequest(Views(body.n_probs, post_sampling=drawn)),
    )


def _sampling(body: LlamaBody) -> Sampling:
    """A sampler that `samplers` leaves out is off. Those that we lack are off by their values."""
    used = [name for name in body.samplers if name in _TEMPERATURE_LAST]
    last, first = (
        used == [name for name in order if name in used]
        for order in (_TEMPERATURE_LAST, _TEMPERATURE_FIRST)
    )
    if not (last or first):
        raise invalid(
            "samplers", f"must keep the order {_TEMPERATURE_LAST} or {_TEMPERATURE_FIRST}"
        )
    penalised = "penalties" in used and body.repeat_last_n != 0
    return Sampling(
        temperature=max(body.temperature, 0) if "temperature" in used else 1,
        top_k=max(body.top_k, 0) if "top_k" in used else 0,
        top_p=body.top_p if "top_p" in used else 1,
        min_p=body.min_p if "min_p" in used else 0,
        temperature_last=last,
        presence_penalty=body.presence_penalty if penalised else 0,
        frequency_penalty=body.frequency_penalty if penalised else 0,
        repetition_penalty=body.repeat_penalty if penalised else 1,
        logit_bias=tuple((t, bias) for t, bias in body.logit_bias.items() if isinstance(t, int)),
        seed=None if body.seed in _RANDOM_SEEDS else body.seed,
    )


def _check_penalty_window(body: LlamaBody, job: GenerationJob) -> None:
    sampling = job.sampling
    penalties = (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty)
    longest = max(len(ids) + more for ids, more in zip(job.prompts, job.max_tokens, strict=True))
    if penalties != (1, 0, 0) and 0 < body.repeat_last_n < longest - 1:
        problem = "is not supported where it would hide tokens from a penalty; send -1"
        raise invalid("repeat_last_n", problem)
