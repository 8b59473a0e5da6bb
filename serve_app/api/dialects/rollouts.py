"""`POST /v1/rollouts`: samples of many prompts, with the model's and the sampler's logprobs."""

from typing import Annotated, Any, ClassVar, NotRequired

from pydantic import Field, field_validator
from typing_extensions import TypedDict

from logprobe_workers.messages.errors import invalid
from logprobe_workers.messages.reports import FinishReason
from serve_app.api.dialects.fields.base import ModelFields
from serve_app.api.dialects.fields.generation import GenerationFields, SampleCount
from serve_app.api.dialects.fields.messages import (
    Messages,
    ToolFields,
    note_unrendered,
    to_conversation,
)
from serve_app.api.dialects.fields.prompts import TextOrIds
from serve_app.api.dialects.fields.sampling import SamplerFields, to_sampling, to_stops
from serve_app.api.dialects.openai import Fingerprinted, fingerprinted
from serve_app.api.http.body import Fields, NeutralValues, length_at_most, refuse_inside
from serve_app.api.planning.generation import plan
from serve_app.api.planning.offload import off_loop_if_large
from serve_app.api.planning.requests import GenerationRequest, Input, PromptInput, TextOptions
from serve_app.api.planning.running import Output, VersionSpan
from serve_app.api.planning.service import Service
from serve_app.api.replies.columns import as_json, as_lists
from serve_app.api.replies.lazy_json import LazyList
from serve_app.api.replies.usage import Usage, usage


class RolloutPrompt(Fields):
    prompt: TextOrIds | None = None
    messages: Messages | None = None
    seed: int | None = None


class RolloutsBody(ModelFields, SamplerFields, ToolFields):
    prompts: Annotated[
        list[RolloutPrompt],
        Field(min_length=1, fail_fast=True),
        length_at_most("max_prompts", "prompts"),
    ]
    n: SampleCount = 1
    max_tokens: int | None = Field(None, ge=1)
    add_special_tokens: bool | None = None
    return_sampling_mask: bool = False

    unsupported: ClassVar[NeutralValues] = GenerationFields.unsupported | {
        **dict.fromkeys(("stream", "return_routed_experts"), (False,)),
        **dict.fromkeys(("response_format", "structured_outputs", "truncate_prompt_tokens"), ()),
        "logprobs_temperature": (1,),
    }

    @field_validator("prompts", mode="before")
    @classmethod
    def _refuse_options_inside(cls, prompts: Any) -> Any:
        return refuse_inside(prompts, {*cls.model_fields} - {"seed"})


class Rollout(TypedDict):
    """`logprobs` are the model's own, and `sampling_logprobs` those that the sampler drew with."""

    text: str
    ids: LazyList[int]
    logprobs: LazyList[float]
    sampling_logprobs: LazyList[float]
    sampling_mask: LazyList[list[int]] | None
    finish_reason: FinishReason | None
    weight_versions: NotRequired[list[VersionSpan]]


class Rollouts(Fingerprinted):
    """Prompt i has the samples from `i * n` on."""

    usage: Usage
    prompt_ids: LazyList[LazyList[int]]
    samples: LazyList[Rollout]


async def sample(body: RolloutsBody, service: Service) -> Rollouts:
    """Sample continuations of texts, ids or conversations, for a trainer."""
    messages = sum(len(given.messages or ()) for given in body.prompts)
    request = await off_loop_if_large(10 * messages, lambda: to_request(body))
    generation = await plan(request, service)
    for prompt in request.prompts:
        note_unrendered(prompt.source, generation.model.tokenizer, "prompts.messages")
    outputs, has_masks = await generation.collect(), generation.job.views.sampling_mask
    return Rollouts(
        **fingerprinted(generation.model),
        usage=usage(generation.counts),
        prompt_ids=LazyList(as_json(prompt.ids) for prompt in generation.prompts),
        samples=LazyList(_rollout(output, has_masks) for output in outputs),
    )


def to_request(body: RolloutsBody) -> GenerationRequest:
    if body.tools and body.prompts[0].messages is None:
        raise invalid("tools", "needs `messages`")
    return GenerationRequest(
        model=body.model,
        salt=body.salt,
        prompts=[_prompt(given, f"prompts[{at}]", body) for at, given in enumerate(body.prompts)],
        param="prompts",
        text=TextOptions(body.add_special_tokens, body.special_tokens_as_text),
        max_tokens=body.max_tokens,
        samples=body.n,
        sampling=to_sampling(body),
        stops=to_stops(body, Input(body.max_tokens, "max_tokens")),
        eos="ignore" if body.ignore_eos else "stop",
        may_split=False,
        logprobs_mode="processed_logprobs",
        sampling_mask=body.return_sampling_mask,
        repeats_prompt=True,
    )


def _prompt(given: RolloutPrompt, path: str, body: RolloutsBody) -> PromptInput:
    if (given.prompt is None) == (given.messages is None):
        raise invalid(path, "needs exactly one of `prompt` and `messages`")
    if (given.messages is None) != (body.prompts[0].messages is None):
        raise invalid(path, "mixes conversations with other prompts, whose replies end otherwise")
    if given.prompt is not None:
        return PromptInput(given.prompt, f"{path}.prompt", seed=given.seed)
    param = f"{path}.messages"
    return PromptInput(to_conversation(body, given.messages or [], param), param, seed=given.seed)


def _rollout(output: Output, has_masks: bool) -> Rollout:
    rollout = Rollout(
        text=output.text,
        ids=as_json(output.scores["ids"]),
        logprobs=as_json(output.scores.raw_logprobs),
        sampling_logprobs=as_json(output.scores["logprobs"]),
        sampling_mask=as_lists(output.sampling_masks) if has_masks else None,
        finish_reason=output.finish_reason,
    )
    if (versions := output.weight_versions) is not None:
        rollout["weight_versions"] = versions
    return rollout
