"""Text Generation Inference's `POST /generate`, `/generate_stream` and `/`."""

import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, ClassVar, Literal

import orjson
from pydantic import Field

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.jobs import GenerationJob, Grammar, Sampling, StopRules, Views
from logprobe_workers.messages.reports import Scores
from logprobe_workers.text.tokens.truncating import Truncation
from serve_app.api.fields.body import Body, Fields, check_limit
from serve_app.api.fields.prompts import resolve_prompts
from serve_app.api.fields.sampling import StopStrings, checked_stop_strings
from serve_app.api.fields.views import ModelFields
from serve_app.api.http.endpoint import EventStream, Reply
from serve_app.api.planning.generation import Generation, Piece, plan_generation
from serve_app.api.planning.service import Service
from serve_app.api.replies.entries import Json, json_floats
from serve_app.api.replies.lazy_json import LazyList, score_runs

_ERROR_TYPES = {401: "unauthorized", 429: "overloaded"}


class GrammarField(Fields):
    type: Literal["json", "json_schema", "regex"]
    value: dict[str, Any] | str

    @property
    def _source(self) -> Any:
        if self.type == "json_schema" and isinstance(self.value, dict):
            return self.value.get("schema", self.value)  # beside its name, as at OpenAI
        return self.value

    def grammar(self, max_bytes: int) -> Grammar:
        value = self._source
        source = value if isinstance(value, str) else orjson.dumps(value).decode()
        check_limit(len(source.encode()), max_bytes, "grammar", "bytes")
        return Grammar("regex" if self.type == "regex" else "json", source, "grammar")


class Parameters(Body):
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: int = Field(0, ge=0)
    max_new_tokens: int = Field(100, ge=0)
    return_full_text: bool = False
    truncate: int | None = Field(None, ge=1)
    stop: StopStrings = Field(default_factory=list)
    do_sample: bool = False
    seed: int | None = Field(None, ge=0, lt=2**64)
    temperature: float = Field(1, ge=0, le=100)
    top_k: int = Field(0, ge=0)
    top_p: float = Field(1, gt=0, le=1)
    repetition_penalty: float = Field(1, ge=0.01, le=100)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    grammar: GrammarField | None = None

    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        "typical_p": (1,),
        "best_of": (1,),
        "watermark": (False,),
        "adapter_id": ("",),
    }

    def sampling(self) -> Sampling:
        """Greedy, unless `do_sample` or an active sampler asks for a draw."""
        asked = self.do_sample or (self.temperature, self.top_k, self.top_p) != (1, 0, 1)
        draws = asked and self.temperature > 0
        seed = secrets.randbits(53) if self.seed is None else self.seed  # exact in JavaScript too
        return Sampling(
            temperature=self.temperature if draws else 0,
            top_k=self.top_k,
            top_p=self.top_p,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            seed=seed if draws else None,
        )


class GenerateRequest(ModelFields):
    inputs: str
    parameters: Parameters = Parameters.model_validate({})
    add_special_tokens: bool = True
    stream: bool = False  # read by `POST /` only

    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {"logprobs_temperature": (1,)}

    @classmethod
    def unknown_fields(cls, data: dict[str, Any]) -> list[str]:
        parameters = data.get("parameters")
        inner = Parameters.unknown_fields(parameters) if isinstance(parameters, dict) else []
        return super().unknown_fields(data) + [f"parameters.{name}" for name in inner[:256]]


async def generate(body: GenerateRequest, service: Service) -> Json:
    """Continue a text, as Text Generation Inference does."""
    generation = await _plan(body, service, stream=False)
    [piece] = await generation.collect()
    return _Writer(body, generation).reply(piece)


async def generate_stream(body: GenerateRequest, service: Service) -> EventStream:
    """Continue a text, one event per token."""
    if body.parameters.decoder_input_details:
        raise RequestError("`decoder_input_details` cannot be streamed.", "decoder_input_details")
    if not body.parameters.max_new_tokens:
        raise RequestError("`max_new_tokens` must be at least 1 in a stream.", "max_new_tokens")
    generation = await _plan(body, service, stream=True)
    return EventStream(_Writer(body, generation).events(), ends_with_done=False)


async def generate_or_stream(body: GenerateRequest, service: Service) -> Reply:
    """Continue a text for `huggingface_hub.InferenceClient`."""
    return await generate_stream(body, service) if body.stream else [await generate(body, service)]


def format_error(error: RequestError) -> Json:
    usual = "generation" if error.status >= 500 else "validation"
    return {"error": error.message, "error_type": _ERROR_TYPES.get(error.status, usual)}


async def _plan(body: GenerateRequest, service: Service, stream: bool) -> Generation:
    model, settings, parameters = (
        await service.resolve(body.model),
        service.settings,
        body.parameters,
    )
    check_limit(parameters.top_n_tokens, settings.max_top_logprobs, "top_n_tokens")
    stops, grammar = checked_stop_strings(parameters.stop, service), parameters.grammar
    template = GenerationJob(
        prompts=(),
        max_tokens=(),
        prompt_views=Views() if parameters.decoder_input_details else None,
        views=Views(parameters.top_n_tokens),
        sampling=parameters.sampling(),
        stops=StopRules(stops, model.vocabulary.eos_ids, include_in_output=True),
        grammar=None if grammar is None else grammar.grammar(settings.max_grammar_bytes),
        stream=stream,
        salt=body.salt,
    )
    prompts = await resolve_prompts(
        [body.inputs],
        model,
        service,
        "inputs",
        special_tokens=body.add_special_tokens,
        truncation=None if parameters.truncate is None else Truncation(parameters.truncate),
    )
    return plan_generation(template, prompts, parameters.max_new_tokens, model, service, "inputs")


class _Writer:
    def __init__(self, body: GenerateRequest, generation: Generation) -> None:
        self._parameters = parameters = body.parameters
        self._generation = generation
        self._names = generation.model.spelling.names
        self._special_ids = generation.model.vocabulary.special_ids
        self._texts = [body.inputs if parameters.return_full_text else ""]
        self._sent = 0

    def reply(self, piece: Piece) -> Json:
        reply: Json = {"generated_text": self._texts[0] + piece.text}
        if self._parameters.details or self._parameters.decoder_input_details:
            details = self._ending(piece)
            details |= {"prefill": self._prefill(piece), "tokens": self._tokens(piece)}
            if self._parameters.top_n_tokens:
                details["top_tokens"] = LazyList(score_runs(piece.scores, self._top_tokens))
            reply["details"] = details
        return reply

    async def events(self) -> AsyncGenerator[list[Json], None]:
        async with aclosing(self._generation.stream()) as stream:
            async for pieces in stream:
                for piece in pieces:
                    yield self._events(piece)

    def _events(self, piece: Piece) -> list[Json]:
        events: list[Json] = []
        self._texts.append(piece.text)
        for token, best in zip(self._tokens(piece), self._top_tokens(piece.scores), strict=True):
            self._sent += 1
            event = {"index": self._sent, "token": token, "generated_text": None, "details": None}
            events.append(event | {"top_tokens": best} if best else event)
        if piece.finish_reason is not None:  # it always comes with the last token
            events[-1]["generated_text"] = "".join(self._texts)
            if self._parameters.details:
                input_length = len(piece.prompt.ids)
                events[-1]["details"] = self._ending(piece) | {"input_length": input_length}
        return events

    def _ending(self, piece: Piece) -> Json:
        stop = "stop_sequence" if isinstance(piece.stopped_by, str) else "eos_token"
        return {
            "finish_reason": stop if piece.finish_reason == "stop" else "length",
            "generated_tokens": self._generation.completion_tokens,
            "seed": self._generation.job.sampling.seed,
        }

    def _prefill(self, piece: Piece) -> list[Json]:
        if not self._parameters.decoder_input_details:
            return []
        logprobs = [None, *json_floats((piece.prompt_scores or Scores.empty())["logprobs"])]
        return [
            {"id": token, "text": self._names[token], "logprob": logprob}
            for token, logprob in zip(piece.prompt.ids.tolist(), logprobs, strict=True)
        ]

    def _tokens(self, piece: Piece) -> list[Json]:
        """Clients join the texts, so each is the characters that its token completes."""
        ids, logprobs = piece.scores["ids"].tolist(), json_floats(piece.scores["logprobs"])
        tokens = list(map(self._token, ids, logprobs))
        for token, placed in zip(tokens, piece.placed, strict=True):
            token["text"] = placed.text + token["text"] if token["special"] else placed.text
        return tokens

    def _top_tokens(self, scores: Scores) -> list[list[Json]]:
        rows = zip(scores["top_ids"].tolist(), json_floats(scores["top_logprobs"]), strict=True)
        return [list(map(self._token, ids, logprobs)) for ids, logprobs in rows]

    def _token(self, token: int, logprob: float) -> Json:
        special = token in self._special_ids
        return {"id": token, "text": self._names[token], "logprob": logprob, "special": special}
