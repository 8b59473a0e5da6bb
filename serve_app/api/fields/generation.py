"""The request fields that completions and chat share, and the job that they describe."""

from dataclasses import replace
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.jobs import GenerationJob, Views
from logprobe_workers.text.tokens.decoding import Prompt
from logprobe_workers.text.tokens.truncating import Truncation
from serve_app.api.fields.body import Fields, check_limit
from serve_app.api.fields.grammar import ResponseFormat, StructuredOutputs, read_grammar
from serve_app.api.fields.named_ids import NamedIds, listed_ids, listing_views
from serve_app.api.fields.prompts import KeptTokens, check_ids
from serve_app.api.fields.sampling import SamplerFields
from serve_app.api.fields.views import LogprobsTemperature, ViewFields, prompt_temperature
from serve_app.api.planning.generation import Generation, plan_generation
from serve_app.api.planning.service import ServedModel, Service
from serve_app.api.replies.entries import EntryWriter


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False

    without_effect = frozenset({"include_obfuscation"})


class GenerationFields(ViewFields, SamplerFields):
    n: int = Field(1, ge=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    post_sampling_probs: bool = False
    truncate_prompt_tokens: KeptTokens | None = None
    truncation_side: Literal["left", "right"] = "left"
    prompt_logprobs: int | None = Field(None, ge=0)
    logprobs_temperature: LogprobsTemperature | None = None
    logprob_token_ids: NamedIds | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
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
        "modalities": (["text"],),
        "reasoning_effort": ("none",),
        "verbosity": ("medium",),
    }

    @property
    def asks_for_views(self) -> bool:
        return super().asks_for_views or self.post_sampling_probs

    @property
    def names_tokens(self) -> bool:
        return self.logprob_token_ids is not None and len(self.logprob_token_ids) > 0

    def prompt_temperature(self, service: Service) -> float:
        """Of `prompt_logprobs`."""
        return prompt_temperature(self.logprobs_temperature, self.temperature, service)

    def truncation(self, model: ServedModel, max_tokens: int | None) -> Truncation | None:
        """-1 asks for as many tokens as leave room."""
        tokens = self.truncate_prompt_tokens
        if tokens == -1:
            # A `max_tokens` as large as the window means "to its end", not "drop the prompt".
            is_open_ended = max_tokens is None or max_tokens >= model.window
            tokens = model.window - (1 if is_open_ended else max_tokens or 0)
        return None if tokens is None else Truncation(tokens, self.truncation_side == "left")

    async def job_template(
        self, top_k: int, samples: int, echo: bool, model: ServedModel, service: Service
    ) -> GenerationJob:
        """The job without its prompts: all that can be refused before they are tokenised."""
        settings = service.settings
        check_limit(self.n, settings.max_n, "n")
        views = await self.raw_views(top_k, self.top_p, model, service)
        views = replace(views, temperature=self.logprobs_temperature or 1)
        if isinstance(named := self.logprob_token_ids, np.ndarray) and len(named):
            check_limit(len(named), settings.max_watch_tokens, "logprob_token_ids", "ids")
            check_ids(named, model, "logprob_token_ids")
            views = replace(views, named=tuple(dict.fromkeys(named.tolist())))
        prompt_views = views if echo else None
        if self.prompt_logprobs is not None:
            check_limit(self.prompt_logprobs, settings.max_top_logprobs, "prompt_logprobs")
            if self.stream:
                raise RequestError("`prompt_logprobs` cannot be streamed.", "prompt_logprobs")
            base = prompt_views or Views(temperature=self.prompt_temperature(service))
            prompt_views = replace(base, top_k=max(base.top_k, self.prompt_logprobs), ranks=True)
        if isinstance(named, list):
            prompt_views = listing_views(named, prompt_views, model, service)
        return GenerationJob(
            prompts=(),
            max_tokens=(),
            samples=samples,
            prompt_views=prompt_views,
            views=replace(views, post_sampling=self.post_sampling_probs),
            sampling=self.sampling(model),
            stops=self.stop_rules(model, service),
            grammar=read_grammar(
                self.response_format, self.structured_outputs, settings.max_grammar_bytes
            ),
            stream=self.stream,
            salt=self.salt,
        )

    def plan(
        self,
        template: GenerationJob,
        prompts: list[Prompt],
        max_tokens: int | None,
        model: ServedModel,
        service: Service,
        param: str,
        repeats_prompt: bool = False,
    ) -> tuple[Generation, EntryWriter]:
        if max_tokens is not None and self.min_tokens > max_tokens:
            raise RequestError(
                f"`min_tokens` is {self.min_tokens}; the limit is `max_tokens`, {max_tokens}.",
                "min_tokens",
            )
        spelling = model.id_spelling if self.return_tokens_as_token_ids else model.spelling
        generation = plan_generation(
            template, prompts, max_tokens, model, service, param, repeats_prompt
        )
        if isinstance(self.logprob_token_ids, list):  # the reply's size has been checked by now
            listed = listed_ids(self.logprob_token_ids, prompts)
            generation.job = replace(generation.job, listed=listed)
        return generation, EntryWriter(spelling, template.views)

    def stop_reason(self, stopped_by: str | int | None) -> str | int | None:
        """The model's own end-of-text token is no reason to give, unless the request named it."""
        if isinstance(stopped_by, int):
            named = self.stop_token_ids is not None and stopped_by in self.stop_token_ids
            return stopped_by if named else None
        return stopped_by
