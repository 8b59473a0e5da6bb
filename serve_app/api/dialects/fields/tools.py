"""The fields that offer tools, and the calls in earlier turns."""

import json
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, PrivateAttr, model_validator

from logprobe_workers.json_schema.checks import find_schema_error
from logprobe_workers.messages.errors import RequestError
from logprobe_workers.text.chat.turn_forms import function_of
from serve_app.api.http.body import FieldError, Fields
from serve_app.api.http.json_body import parse_object
from serve_app.api.planning.requests import ToolChoice
from serve_app.api.replies.lazy_json import Json

_MOST_TOOLS, _LONGEST_NAME, _DEEPEST_ARGUMENTS = 1024, 256, 64


def _check_tools(tools: Any) -> list[Json]:
    """Returns the tools as they were sent, since the template prints them."""
    if not isinstance(tools, list) or len(tools) > _MOST_TOOLS:
        raise ValueError(f"must be a list of at most {_MOST_TOOLS} tools")
    names: set[str] = set()
    for index, tool in enumerate(tools):
        if not isinstance(tool, dict):
            raise FieldError("must be an object", f"[{index}]")
        if tool.get("type") not in ("function", None):
            raise FieldError('must be "function"; no other kind is supported', f"[{index}].type")
        if not isinstance(function := function_of(tool), dict):
            raise FieldError("must be an object with a `name`", f"[{index}].function")
        path = f"[{index}].function" if function is tool.get("function") else f"[{index}]"
        _check_function(function, path, names)
        names.add(function["name"])
    return tools


def _check_function(function: Json, path: str, taken: set[str]) -> None:
    if not isinstance(name := function.get("name"), str) or not 0 < len(name) <= _LONGEST_NAME:
        raise FieldError(f"must be a text of 1 to {_LONGEST_NAME} characters", f"{path}.name")
    if name in taken:
        raise FieldError(f"is {name!r}, as in an earlier tool", f"{path}.name")
    if not isinstance(function.get("description"), str | None):
        raise FieldError("must be text", f"{path}.description")
    if not isinstance(function.get("strict"), bool | None):
        raise FieldError("must be true or false", f"{path}.strict")
    if (schema := function.get("parameters")) is None:
        return
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise FieldError("must be the JSON Schema of an object", f"{path}.parameters")
    if (fault := find_schema_error(schema)) is not None:
        raise FieldError(f"is no JSON Schema: {fault}", f"{path}.parameters")


Tools = Annotated[list[Json], PlainValidator(_check_tools, json_schema_input_type=list[Json])]
Mode = Literal["auto", "none", "required"]


class NamedFunction(Fields):
    name: str = Field(min_length=1, max_length=_LONGEST_NAME)


class NamedTool(Fields):
    type: Literal["function"]
    function: NamedFunction


def parse_tool_choice(value: Any) -> Any:
    if isinstance(value, str) and value in ("auto", "none", "required"):
        return value
    try:
        return NamedTool.model_validate(value)
    except ValueError:
        raise ValueError('must be "auto", "none", "required", or name one function') from None


GivenToolChoice = Annotated[
    Mode | NamedTool, PlainValidator(parse_tool_choice, json_schema_input_type=Mode | NamedTool)
]


def to_tool_choice(tools: list[Json], choice: Mode | NamedTool, parallel: bool) -> ToolChoice:
    if isinstance(choice, NamedTool):
        return ToolChoice(tools, "required", choice.function.name, parallel)
    return ToolChoice(tools, choice, None, parallel)


def _parse_arguments(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        parse_object(text := value.strip().encode() or b"{}", _DEEPEST_ARGUMENTS)
        return json.loads(text)  # which does not round long integers
    except RequestError:
        raise ValueError("must be a JSON object") from None


Arguments = Annotated[Json, BeforeValidator(_parse_arguments, json_schema_input_type=str | Json)]


class CalledFunction(NamedFunction):
    arguments: Arguments = Field(default_factory=dict)

    without_effect = frozenset({"parsed_arguments"})  # the openai client's, in a reply sent back

    _text: str = PrivateAttr("")  # the arguments as they were sent, if that was as JSON text

    @model_validator(mode="wrap")
    @classmethod
    def _keep_text(cls, data: Any, validate: Callable[[Any], Self]) -> Self:
        function = validate(data)
        if isinstance(data, dict) and isinstance(text := data.get("arguments"), str):
            function._text = text.strip()
        return function

    def turn(self) -> Json:
        """The call for a template. One that takes arguments only as text gets them as sent."""
        function = {"function": {"name": self.name, "arguments": self.arguments}}
        return function | ({"arguments_text": self._text} if self._text else {})


class ToolCall(Fields):
    id: str | None = Field(None, max_length=1024)
    type: Literal["function"] = "function"
    function: CalledFunction

    without_effect = frozenset({"index", "name", "arguments"})

    @model_validator(mode="before")
    @classmethod
    def _wrap(cls, data: Any) -> Any:
        """Wraps a stored call that is the function alone, as every template expects."""
        if isinstance(data, dict) and data.get("function") is None and "name" in data:
            return data | {"function": {key: data.get(key) for key in ("name", "arguments")}}
        return data

    def turn(self) -> Json:
        named = {} if self.id is None else {"id": self.id}
        return named | {"type": self.type} | self.function.turn()
