"""`POST /v1/responses`: a chat turn in the form of OpenAI's Responses API, which keeps no state."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator

from logprobe_workers.messages.errors import invalid
from logprobe_workers.messages.jobs import Views
from logprobe_workers.text.chat.conversation import Conversation
from logprobe_workers.text.chat.turn_forms import wrapped
from serve_app.api.dialects.fields import messages as chat_fields
from serve_app.api.dialects.fields.base import ModelFields
from serve_app.api.dialects.fields.generation import GenerationFields
from serve_app.api.dialects.fields.grammar import (
    StructuredOutputs,
    content_grammar,
    to_grammar,
    unenforced,
)
from serve_app.api.dialects.fields.sampling import SamplerFields, to_sampling, to_stops
from serve_app.api.dialects.fields.tools import Tools, parse_tool_choice, to_tool_choice
from serve_app.api.dialects.fields.views import TopLogprobs
from serve_app.api.dialects.response_input import InputItems
from serve_app.api.dialects.response_output import ResponseWriter
from serve_app.api.dialects.response_types import Echoed, Event, Response
from serve_app.api.http.body import Fields, NeutralValues
from serve_app.api.http.endpoint import EventStream
from serve_app.api.planning.generation import plan
from serve_app.api.planning.requests import (
    GenerationRequest,
    Input,
    PromptInput,
    TextOptions,
    ToolChoice,
    ViewsRequest,
)
from serve_app.api.planning.service import Service
from serve_app.api.replies.lazy_json import Json


class Reasoning(Fields):
    effort: chat_fields.Effort | None = None

    without_effect = frozenset({"summary", "generate_summary"})


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    definition: Json | None = Field(None, alias="schema")
    strict: bool = False

    without_effect = frozenset({"name", "description"})

    def ignored_inside(self, data: Json) -> Iterator[str]:
        return unenforced("schema", self.definition)


class Text(Fields):
    format: TextFormat = TextFormat.model_validate({"type": "text"})

    without_effect = frozenset({"verbosity"})


class ResponsesBody(ModelFields, SamplerFields):
    input: InputItems
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    include: list[str] = Field(default_factory=list, fail_fast=True)
    top_logprobs: TopLogprobs = 0
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    tools: Tools = Field(default_factory=list)
    tool_choice: Any = "auto"  # kept as it was sent, since the response repeats it
    parallel_tool_calls: bool = True
    stream: bool = False
    metadata: Json = Field(default_factory=dict)
    structured_outputs: StructuredOutputs | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)
    special_tokens_as_text: bool | None = None

    without_effect = ModelFields.without_effect | {"stream_options", "max_tool_calls"}
    unsupported: ClassVar[NeutralValues] = GenerationFields.unsupported | {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt"), ()),
        **dict.fromkeys(("background", "token_details", "post_sampling_probs"), (False,)),
        **dict.fromkeys(("top_p_logprobs", "return_token_ids"), (False,)),
        **dict.fromkeys(("watch_tokens", "logprob_token_ids", "context_management"), ([],)),
        **dict.fromkeys(("n", "logprobs_temperature"), (1,)),
        **dict.fromkeys(("prompt_logprobs", "truncate_prompt_tokens", "response_format"), ()),
        "truncation": ("disabled",),
    }

    @field_validator("tool_choice")
    @classmethod
    def _check_tool_choice(cls, choice: Any) -> Any:
        _parsed_choice(choice)
        return choice

    @property
    def wants_logprobs(self) -> bool:
        return "message.output_text.logprobs" in self.include

    @classmethod
    def unknown_fields(cls, data: Json) -> Iterator[str]:
        return (n for n in super().unknown_fields(data) if not n.startswith("prompt_cache_"))

    def ignored_inside(self, data: Json) -> Iterator[str]:
        yield from super().ignored_inside(data)
        yield from chat_fields.unenforced_in_tools(_tool_choice(self), "tools.parameters")


async def respond(body: ResponsesBody, service: Service) -> Response | EventStream[Event]:
    """Continue a conversation, with the reply as a list of items."""
    generation = await plan(request := to_request(body), service)
    chat_fields.note_unrendered(request.prompts[0].source, generation.model.tokenizer, "input")
    echoed = {name: getattr(body, name) for name in Echoed.__annotations__}
    writer = ResponseWriter(generation, body.wants_logprobs, echoed)
    if body.stream:
        return EventStream(writer.stream(), False, writer.failure, names_events=True)
    return await writer.collect()


def to_request(body: ResponsesBody) -> GenerationRequest:
    form = body.text.format
    if form.type == "json_schema" and form.definition is None:
        raise invalid("text.format.schema", "is required")
    is_strict = form.strict or form.type == "json_object"
    of_format = content_grammar(form.type, form.definition, is_strict, "text.format")
    return GenerationRequest(
        model=body.model,
        salt=body.salt,
        prompts=[PromptInput(_conversation(body), "input")],
        param="input",
        text=TextOptions(as_text=body.special_tokens_as_text),
        stream=body.stream,
        max_tokens=body.max_output_tokens,
        sampling=to_sampling(body),
        stops=to_stops(body, Input(body.max_output_tokens, "max_output_tokens")),
        eos="ignore" if body.ignore_eos else "stop",
        grammar=to_grammar(of_format, body.structured_outputs),
        tool_choice=_tool_choice(body),
        views=ViewsRequest(Views(body.top_logprobs if body.wants_logprobs else 0)),
    )


def _conversation(body: ResponsesBody) -> Conversation:
    opening = {"instructions": {"role": "system", "content": body.instructions}}
    given, images = body.input
    if not (turns := (opening if body.instructions else {}) | given):
        raise invalid("input", "must not be empty")
    variables = chat_fields.template_variables(body.chat_template_kwargs, body.reasoning.effort)
    conversation = Conversation(
        tuple(turns.values()),
        template_arguments=variables,
        tools=tuple(map(wrapped, body.tools)),
        is_split=True,
        param="input",
        message_params=tuple(turns),
        effort_param="reasoning.effort",
        images=images,
    )
    return chat_fields.check_results(conversation)


def _parsed_choice(choice: Any) -> Any:
    """Reads `tool_choice`, in which a function's name stands directly beside its type."""
    return parse_tool_choice(choice | {"function": choice} if isinstance(choice, dict) else choice)


def _tool_choice(body: ResponsesBody) -> ToolChoice:
    return to_tool_choice(body.tools, _parsed_choice(body.tool_choice), body.parallel_tool_calls)
