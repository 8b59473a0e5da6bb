"""`POST /v1/responses`: a chat turn in the form of OpenAI's Responses API, which keeps no state."""

import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PrivateAttr, model_validator

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.text.chat.turn_forms import wrapped
from serve_app.api.dialects.response_items import ResponseWriter
from serve_app.api.fields.body import Fields
from serve_app.api.fields.generation import GenerationFields
from serve_app.api.fields.grammar import ResponseFormat, StructuredOutputs, unenforced
from serve_app.api.fields.items import as_messages
from serve_app.api.fields.messages import Message
from serve_app.api.fields.sampling import SamplerFields
from serve_app.api.fields.tools import NamedTool, check_tools, parse_tool_choice
from serve_app.api.fields.turns import Effort, TurnFields
from serve_app.api.fields.views import ModelFields
from serve_app.api.http.endpoint import EventStream, Reply
from serve_app.api.http.errors import openai_error
from serve_app.api.http.request_log import current_request
from serve_app.api.planning.generation import Generation
from serve_app.api.planning.service import Service
from serve_app.api.replies.entries import Json

_LOGPROBS = "message.output_text.logprobs"
_OWN_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
}


class Reasoning(Fields):
    effort: Effort | None = None

    without_effect = frozenset({"summary", "generate_summary"})


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    definition: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool = False

    without_effect = frozenset({"name", "description"})

    def unknown_inside(self, data: dict[str, Any]) -> Iterator[str]:
        return unenforced("schema", self.definition)


class Text(Fields):
    format: TextFormat | None = None

    without_effect = frozenset({"verbosity"})


class ResponsesRequest(ModelFields, SamplerFields):
    input: Annotated[
        list[Any],
        BeforeValidator(
            lambda value: [{"role": "user", "content": value}] if isinstance(value, str) else value,
            json_schema_input_type=str | list[dict[str, Any]],
        ),
    ]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    include: list[str] = Field(default_factory=list, fail_fast=True)
    top_logprobs: int = Field(0, ge=0)
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    tools: list[dict[str, Any]] = Field(default_factory=list, fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    stream: bool = False
    metadata: dict[str, Any] = Field(default_factory=dict)
    structured_outputs: StructuredOutputs | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    special_tokens_as_text: bool | None = None

    _turn: TurnFields = PrivateAttr()
    _places: list[str] = PrivateAttr()  # the field that each message has come from

    without_effect = ModelFields.without_effect | {"stream_options", "max_tool_calls"}
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = GenerationFields.unsupported | {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt"), ()),
        **dict.fromkeys(("background", "token_details", "post_sampling_probs"), (False,)),
        **dict.fromkeys(("top_p_logprobs", "return_token_ids"), (False,)),
        **dict.fromkeys(("watch_tokens", "logprob_token_ids", "context_management"), ([],)),
        **dict.fromkeys(("n", "logprobs_temperature"), (1,)),
        **dict.fromkeys(("prompt_logprobs", "truncate_prompt_tokens", "response_format"), ()),
        "truncation": ("disabled",),
    }

    @classmethod
    def unknown_fields(cls, data: dict[str, Any]) -> list[str]:
        return [n for n in super().unknown_fields(data) if not n.startswith("prompt_cache_")]

    def unknown_inside(self, data: dict[str, Any]) -> Iterator[str]:
        yield from super().unknown_inside(data)
        yield from (own.replace(".function", "") for own in self._turn.unknown_inside({}))

    @model_validator(mode="after")
    def _as_a_chat_turn(self) -> "ResponsesRequest":
        """Here, since a large body is validated off the event loop."""
        messages = [(f"input[{place}]", own) for place, own in as_messages(self.input)]
        if self.instructions:
            messages.insert(0, ("instructions", Message(role="system", content=self.instructions)))
        if not messages:
            raise RequestError("`input` must not be empty.", "input")
        self._places = [place for place, _ in messages]
        shared = type(self).model_fields.keys() & TurnFields.model_fields.keys()
        wants_logprobs = _LOGPROBS in self.include
        given: Json = {name: getattr(self, name) for name in shared}
        given |= {"tools": self._chat_tools(), "tool_choice": self._chat_tool_choice()}
        given["top_logprobs"] = self.top_logprobs if wants_logprobs else 0
        self._turn = TurnFields.model_construct(
            **given,
            messages=[message for _, message in messages],
            max_tokens=self.max_output_tokens,
            logprobs=wants_logprobs,
            reasoning_effort=self.reasoning.effort,
            response_format=self._chat_format(),
        )
        return self

    def _chat_tools(self) -> list[Json]:
        try:
            return list(map(wrapped, check_tools(self.tools)))
        except RequestError as error:
            raise RequestError(error.message, "tools") from None
        except ValueError as error:
            raise RequestError(f"`tools` {error}.", "tools") from None

    def _chat_tool_choice(self) -> str | NamedTool:
        choice = self.tool_choice
        try:
            is_named = isinstance(choice, dict)
            return parse_tool_choice(choice | {"function": choice} if is_named else choice)
        except ValueError as error:
            raise RequestError(f"`tool_choice` {error}.", "tool_choice") from None

    def _chat_format(self) -> ResponseFormat | None:
        if (own := self.text.format) is None:
            return None
        if own.type == "json_schema" and own.definition is None:
            raise RequestError("`text.format.schema` is required.", "text.format.schema")
        named = {"schema": own.definition, "strict": own.strict}
        given = {"json_schema": named} if own.type == "json_schema" else named
        return ResponseFormat.model_validate({"type": own.type} | given)

    def echoed(self) -> Json:
        """What a response repeats of its request."""
        names = ["instructions", "max_output_tokens", "temperature", "top_p", "top_logprobs"]
        names += ["tools", "tool_choice", "parallel_tool_calls", "metadata"]
        return {name: getattr(self, name) for name in names}

    def blame(self, error: RequestError) -> RequestError:
        """The same, with each message named by its item."""
        message = re.sub(
            r"`messages\[(\d+)\][^`]*`",
            lambda own: f"`{self._places[min(int(own[1]), len(self._places) - 1)]}`",
            error.message,
            count=1,
        )
        return RequestError(message, error.param, error.status, error.code)

    @property
    def turn(self) -> TurnFields:
        return self._turn


async def respond(body: ResponsesRequest, service: Service) -> Reply:
    """Continue a conversation, with the reply as a list of items."""
    model, turn = await service.resolve(body.model), body.turn
    try:
        generation, entries = await turn.plan_turn(model, service, is_split=True)
    except RequestError as error:
        raise body.blame(error) from None
    left_out = turn.left_out(turn.messages, model)
    current_request().ignored += [name.replace("messages.", "input.") for name in left_out]
    writer = ResponseWriter(generation, entries if turn.logprobs else None, body.echoed())
    if body.stream:
        return EventStream(_events(generation, writer), False, writer.failure, names_events=True)
    [piece] = await generation.collect()
    return writer.whole(piece)


async def _events(
    generation: Generation, writer: ResponseWriter
) -> AsyncGenerator[list[Json], None]:
    """The opening events wait for the engine's first answer, so that a refusal has its status."""
    unsent = writer.opening()
    async with aclosing(generation.stream()) as stream:
        async for pieces in stream:
            yield unsent + [event for piece in pieces for event in writer.events(piece)]
            unsent = []


def format_error(error: RequestError) -> Json:
    """With this API's names for the fields of chat."""
    message, param = error.message, error.param
    for name, own in _OWN_NAMES.items() if error.code != "unsupported_parameter" else ():
        message = message.replace(f"`{name}`", f"`{own}`")
        param = own if param and re.match(rf"{name}\b", param) else param
    return openai_error(RequestError(message, param, error.status, error.code))
