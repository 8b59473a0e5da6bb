"""The fields that completions, chat and vLLM's token route share, and the request they make."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PlainValidator, ValidationInfo

from logprobe_workers.messages.errors import invalid
from logprobe_workers.messages.jobs import IdLists, Views
from logprobe_workers.text.tokens.truncating import Truncation
from serve_app.api.dialects.fields.grammar import (
    ResponseFormat,
    StructuredOutputs,
    format_grammar,
    to_grammar,
)
from serve_app.api.dialects.fields.prompts import KeptTokens, parse_id_lists, parse_ids
from serve_app.api.dialects.fields.sampling import SamplerFields, to_sampling, to_stops
from serve_app.api.dialects.fields.views import (
    LogprobsTemperature,
    TopLogprobs,
    ViewFields,
    to_views,
)
from serve_app.api.http.body import Fields, NeutralValues, at_most, check_setting
from serve_app.api.planning.requests import (
    GenerationRequest,
    Input,
    PromptInput,
    TextOptions,
    ViewsRequest,
)
from serve_app.settings import LogprobsMode

SampleCount = Annotated[int, Field(ge=1), at_most("max_n")]


def _parse_requested_ids(value: Any, info: ValidationInfo) -> list[int] | IdLists:
    """Takes one list of ids for all positions, or a list for each of a prompt's tokens."""
    if isinstance(value, list) and value and isinstance(value[0], list):
        parse_id_lists(value)  # checks the types, before the ids are hashed
        return replace(parse_id_lists([list(dict.fromkeys(ids)) for ids in value]), start=0)
    check_setting(len(ids := parse_ids(value)), "max_watch_tokens", info, "ids")
    return list(dict.fromkeys(ids.tolist()))


RequestedIds = Annotated[
    list[int] | IdLists,
    PlainValidator(_parse_requested_ids, json_schema_input_type=list[int] | list[list[int]]),
]


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False

    without_effect = frozenset({"include_obfuscation"})


class GenerationFields(ViewFields, SamplerFields):
    n: SampleCount = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    post_sampling_probs: bool = False
    allowed_logprobs: bool = False
    truncate_prompt_tokens: KeptTokens | None = None
    truncation_side: Literal["left", "right"] = "left"
    prompt_logprobs: TopLogprobs | None = None
    logprobs_temperature: LogprobsTemperature | None = None
    logprobs_mode: LogprobsMode | None = None
    logprob_token_ids: RequestedIds | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    unsupported: ClassVar[NeutralValues] = {
        **dict.fromkeys(("tools", "functions", "bad_words", "documents", "lora"), ([],)),
        **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
        **dict.fromkeys(("guided_whitespace_pattern", "guided_decoding_backend"), ()),
        **dict.fromkeys(("audio", "web_search_options", "prompt_embeds", "chat_template"), ()),
        **dict.fromkeys(("json_schema", "structural_tag", "logits_processors"), ()),
        **dict.fromkeys(("suffix", "grammar"), ("",)),
        **dict.fromkeys(("typical_p", "length_penalty", "repeat_penalty", "tfs_z"), (1,)),
        **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "top_a"), (0,)),
        **dict.fromkeys(("use_beam_search", "echo"), (False,)),
        "best_of": (1,),
        "logprobs_mode": ("raw_logprobs",),
        "modalities": (["text"],),
        "reasoning_effort": ("none",),
        "verbosity": ("medium",),
    }

    @property
    def asks_for_views(self) -> bool:
        return super().asks_for_views or self.post_sampling_probs or self.allowed_logprobs

    @property
    def implies_logprobs(self) -> bool:
        return self.asks_for_views or bool(self.logprob_token_ids)

    @property
    def wants_logprobs(self) -> bool:
        return self.implies_logprobs

    @property
    def truncation(self) -> Truncation | None:
        tokens = self.truncate_prompt_tokens
        return None if tokens is None else Truncation(tokens, self.truncation_side == "left")


def generation_request(
    body: GenerationFields,
    prompts: Sequence[PromptInput],
    param: str,
    text: TextOptions,
    max_tokens: int | None,
    top_k: int,
    *,
    echo: bool = False,
    prefix: str = "",
) -> GenerationRequest:
    """Translates the shared fields, whose paths begin with `prefix`. With `echo`, the prompts are
    scored with the same views as the generated tokens."""
    alternatives, ids_param = body.logprob_token_ids, f"{prefix}logprob_token_ids"
    views = to_views(body, top_k, body.logprobs_temperature or 1.0)
    if isinstance(alternatives, list):
        views = replace(views, extra_ids=(*views.extra_ids, Input(alternatives, ids_param)))
    prompt_views = _with_prompt_logprobs(body, prefix, views if echo else None)
    if has_lists := isinstance(alternatives, IdLists):
        if prompt_views is None:
            raise invalid(
                ids_param, "with a list for each position needs `echo` or `prompt_logprobs`"
            )
        prompts = [replace(prompt, extra_ids=Input(alternatives, ids_param)) for prompt in prompts]
    of_format = format_grammar(body.response_format, f"{prefix}response_format")
    return GenerationRequest(
        model=body.model,
        salt=body.salt,
        prompts=prompts,
        param=param,
        text=replace(text, truncation=body.truncation),
        stream=body.stream,
        max_tokens=max_tokens,
        samples=body.n,
        sampling=to_sampling(body, prefix),
        stops=to_stops(body, Input(max_tokens, "max_tokens"), prefix),
        sampling_prefix=prefix,
        eos="ignore" if body.ignore_eos else "stop",
        grammar=to_grammar(of_format, body.structured_outputs, prefix),
        views=views.changed(post_sampling=body.post_sampling_probs, allowed=body.allowed_logprobs),
        logprobs_mode=body.logprobs_mode if body.wants_logprobs else "raw_logprobs",
        prompt_views=prompt_views,
        prompt_follows_sampler=not echo and body.logprobs_temperature is None,
        extra_ids_are_alternatives=has_lists,
    )


def _with_prompt_logprobs(
    body: GenerationFields, prefix: str, echo: ViewsRequest | None
) -> ViewsRequest | None:
    if body.prompt_logprobs is None:
        return echo
    if body.stream:
        raise invalid(f"{prefix}prompt_logprobs", "cannot be streamed")
    base = echo or ViewsRequest(Views(temperature=body.logprobs_temperature or 1.0))
    extra_ranks = base.views.extra_ranks or isinstance(body.logprob_token_ids, IdLists)
    top_k = max(base.views.top_k, body.prompt_logprobs)
    return base.changed(top_k=top_k, ranks=True, extra_ranks=extra_ranks)
