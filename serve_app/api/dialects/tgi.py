"""Text Generation Inference's `POST /generate`, `/generate_stream` and `/`."""

import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import ClassVar, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from logprobe_workers.messages.errors import RequestError, invalid
from logprobe_workers.messages.jobs import Grammar, Sampling, StopRules, Views
from logprobe_workers.messages.reports import Scores
from logprobe_workers.text.tokens.truncating import Truncation
from serve_app.api.dialects.fields.base import ModelFields
from serve_app.api.dialects.fields.grammar import grammar_source
from serve_app.api.dialects.fields.sampling import StopStrings
from serve_app.api.dialects.fields.views import TopLogprobs
from serve_app.api.http.body import Body, Fields, NeutralValues
from serve_app.api.http.endpoint import EventStream
from serve_app.api.planning.generation import plan
from serve_app.api.planning.requests import (
    GenerationRequest,
    PromptInput,
    TextOptions,
    ViewsRequest,
)
from serve_app.api.planning.running import Generation, Output
from serve_app.api.planning.service import Service
from serve_app.api.replies.alternatives import json_floats
from serve_app.api.replies.lazy_json import Json, LazyList, lazy_rows

ErrorType = Literal["validation", "unauthorized", "overloaded", "generation"]
_ERROR_TYPES: dict[int, ErrorType] = {401: "unauthorized", 429: "overloaded"}


class GrammarField(Fields):
    type: Literal["json", "json_schema", "regex"]
    value: Json | str


class Parameters(Body):
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: TopLogprobs = 0
    max_new_tokens: int = Field(100, ge=0)
    return_full_text: bool = False
    truncate: int | None = Field(None, ge=1)
    stop: StopStrings = Field(default_factory=list)
    do_sample: bool = False
    # The reply gives a drawn seed, which must be exact in JavaScript too.
    seed: int = Field(default_factory=lambda: secrets.randbits(53), ge=0, lt=2**64)
    temperature: float = Field(1, ge=0, le=100)
    top_k: int = Field(0, ge=0)
    top_p: float = Field(1, gt=0, le=1)
    repetition_penalty: float = Field(1, ge=0.01, le=100)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    grammar: GrammarField | None = None

    unsupported: ClassVar[NeutralValues] = {
        "typical_p": (1,),
        "best_of": (1,),
        "watermark": (False,),
        "adapter_id": ("",),
    }


class TgiBody(ModelFields):
    inputs: str
    parameters: Parameters = Field(default_factory=lambda: Parameters.model_validate({}))
    add_special_tokens: bool = True
    stream: bool = False  # read by `POST /` only

    unsupported: ClassVar[NeutralValues] = {"logprobs_temperature": (1,)}


class TgiError(TypedDict):
    error: str
    error_type: ErrorType


class TgiPromptToken(TypedDict):
    id: int
    text: str
    logprob: float | None


class TgiToken(TypedDict):
    id: int
    text: str
    logprob: float
    special: bool


class _Ending(TypedDict):
    finish_reason: Literal["length", "eos_token", "stop_sequence"]
    generated_tokens: int
    seed: int | None


class TgiDetails(_Ending):
    prefill: list[TgiPromptToken]
    tokens: list[TgiToken]
    top_tokens: NotRequired[LazyList[list[TgiToken]]]


class TgiGeneration(TypedDict):
    generated_text: str
    details: NotRequired[TgiDetails]


class TgiStreamDetails(_Ending):
    input_length: int


class TgiEvent(TypedDict):
    index: int
    token: TgiToken
    top_tokens: NotRequired[list[TgiToken]]
    generated_text: str | None
    details: TgiStreamDetails | None


async def generate(body: TgiBody, service: Service) -> TgiGeneration:
    """Continue a text, as Text Generation Inference does."""
    generation = await plan(to_request(body, stream=False), service)
    [output] = await generation.collect()
    return _Writer(body, generation).reply(output)


async def generate_stream(body: TgiBody, service: Service) -> EventStream[TgiEvent | TgiError]:
    """Continue a text, one event per token."""
    generation = await plan(to_request(body, stream=True), service)
    return EventStream(_Writer(body, generation).events(), ends_with_done=False)


async def generate_or_stream(
    body: TgiBody, service: Service
) -> list[TgiGeneration] | EventStream[TgiEvent | TgiError]:
    """Continue a text for `huggingface_hub.InferenceClient`."""
    return await generate_stream(body, service) if body.stream else [await generate(body, service)]


def format_error(error: RequestError) -> TgiError:
    kind = "generation" if error.status >= 500 else _ERROR_TYPES.get(error.status, "validation")
    return {"error": error.message, "error_type": kind}


def to_request(body: TgiBody, stream: bool) -> GenerationRequest:
    given = body.parameters
    if stream and given.decoder_input_details:
        raise invalid("parameters.decoder_input_details", "cannot be streamed")
    if stream and not given.max_new_tokens:
        raise invalid("parameters.max_new_tokens", "must be at least 1 in a stream")
    truncation = None if given.truncate is None else Truncation(given.truncate)
    return GenerationRequest(
        model=body.model,
        salt=body.salt,
        prompts=[PromptInput(body.inputs, "inputs")],
        param="inputs",
        text=TextOptions(body.add_special_tokens, truncation=truncation),
        stream=stream,
        max_tokens=given.max_new_tokens,
        sampling=_sampling(given),
        stops=StopRules(tuple(given.stop), include_in_output=True),
        grammar=_grammar(given.grammar) if given.grammar else None,
        views=ViewsRequest(Views(given.top_n_tokens)),
        prompt_views=ViewsRequest() if given.decoder_input_details else None,
    )


def _sampling(given: Parameters) -> Sampling:
    """Greedy, unless `do_sample` or an active sampler asks for a draw."""
    asked = given.do_sample or (given.temperature, given.top_k, given.top_p) != (1, 0, 1)
    draws = asked and given.temperature > 0
    return Sampling(
        temperature=given.temperature if draws else 0,
        top_k=given.top_k,
        top_p=given.top_p,
        frequency_penalty=given.frequency_penalty,
        repetition_penalty=given.repetition_penalty,
        seed=given.seed if draws else None,
    )


def _grammar(given: GrammarField) -> Grammar:
    source = given.value
    if given.type == "json_schema" and isinstance(source, dict):
        source = source.get("schema", source)  # beside its name, as at OpenAI
    kind = "regex" if given.type == "regex" else "json"
    return Grammar(kind, grammar_source(source), "parameters.grammar")


class _Writer:
    def __init__(self, body: TgiBody, generation: Generation) -> None:
        self._parameters = parameters = body.parameters
        self._generation = generation
        self._names = generation.model.spelling.names
        self._special_ids = generation.model.vocabulary.special_ids
        self._texts = [body.inputs if parameters.return_full_text else ""]
        self._sent = 0

    def reply(self, output: Output) -> TgiGeneration:
        reply = TgiGeneration(generated_text=self._texts[0] + output.text)
        if self._parameters.details or self._parameters.decoder_input_details:
            prefill, tokens = self._prefill(output), self._tokens(output)
            reply["details"] = TgiDetails(**self._ending(output), prefill=prefill, tokens=tokens)
            if self._parameters.top_n_tokens:
                reply["details"]["top_tokens"] = lazy_rows(output.scores, self._top_tokens)
        return reply

    async def events(self) -> AsyncGenerator[list[TgiEvent], None]:
        async with aclosing(self._generation.stream()) as stream:
            async for outputs in stream:
                for output in outputs:
                    yield self._events(output)

    def _events(self, output: Output) -> list[TgiEvent]:
        events: list[TgiEvent] = []
        self._texts.append(output.text)
        for token, best in zip(self._tokens(output), self._top_tokens(output.scores), strict=True):
            self._sent += 1
            events.append(
                TgiEvent(index=self._sent, token=token, generated_text=None, details=None)
            )
            if best:
                events[-1]["top_tokens"] = best
        if output.finish_reason is not None:  # it always comes with the last token
            events[-1]["generated_text"] = "".join(self._texts)
            if self._parameters.details:
                length = len(output.prompt.ids)
                events[-1]["details"] = TgiStreamDetails(
                    **self._ending(output), input_length=length
                )
        return events

    def _ending(self, output: Output) -> _Ending:
        tokens, seed = self._generation.counts.completion, self._generation.job.sampling.seed
        ending = _Ending(finish_reason="length", generated_tokens=tokens, seed=seed)
        if output.finish_reason == "stop":
            is_string = isinstance(output.stopped_by, str)
            ending["finish_reason"] = "stop_sequence" if is_string else "eos_token"
        return ending

    def _prefill(self, output: Output) -> list[TgiPromptToken]:
        if not self._parameters.decoder_input_details:
            return []
        logprobs = [None, *json_floats((output.prompt_scores or Scores.empty())["logprobs"])]
        return [
            {"id": token, "text": self._names[token], "logprob": logprob}
            for token, logprob in zip(output.prompt.ids.tolist(), logprobs, strict=True)
        ]

    def _tokens(self, output: Output) -> list[TgiToken]:
        """Clients join the texts, so each is the characters that its token completes."""
        ids, logprobs = output.scores["ids"].tolist(), json_floats(output.scores["logprobs"])
        tokens = list(map(self._token, ids, logprobs))
        for token, placed in zip(tokens, output.placed, strict=True):
            token["text"] = placed.text + token["text"] if token["special"] else placed.text
        return tokens

    def _top_tokens(self, scores: Scores) -> list[list[TgiToken]]:
        rows = zip(scores["top_ids"].tolist(), json_floats(scores["top_logprobs"]), strict=True)
        return [list(map(self._token, ids, logprobs)) for ids, logprobs in rows]

    def _token(self, token: int, logprob: float) -> TgiToken:
        special = token in self._special_ids
        return {"id": token, "text": self._names[token], "logprob": logprob, "special": special}
