"""The request fields that offer tools, and the calls in earlier turns."""

import json
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, PrivateAttr, model_validator

from logprobe_workers.json_schema.checks import find_schema_error
from logprobe_workers.messages.errors import RequestError
from logprobe_workers.text.chat.turn_forms import function_of
from serve_app.api.fields.body import Fields, parse_object

Tool = dict[str, Any]

_MOST_TOOLS, _LONGEST_NAME, _DEEPEST_ARGUMENTS = 1024, 256, 64
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}

Name = Annotated[str, Field(min_length=1, max_length=_LONGEST_NAME)]


def check_tools(tools: Any) -> list[Tool]:
    """Returns the tools as they were sent, since the template prints them."""
    if not isinstance(tools, list) or len(tools) > _MOST_TOOLS:
        raise ValueError(f"must be a list of at most {_MOST_TOOLS} tools")
    names: set[str] = set()
    for place, tool in enumerate(tools):
        if (fault := _fault(tool, names)) is not None:
            param = f"tools[{place}]{fault[0]}"
            raise RequestError(f"`{param}` {fault[1]}.", param)
        names.add(name_of(tool))
    return tools


def _fault(tool: Any, taken: set[str]) -> tuple[str, str] | None:
    if not isinstance(tool, dict):
        return "", "must be an object"
    if tool.get("type") not in ("function", None):
        return ".type", 'must be "function"; no other kind of tool is supported'
    if not isinstance(function := function_of(tool), dict):
        return ".function", "must be an object with a `name`"
    fault = _function_fault(function, taken)
    return fault and (
        (".function" if function is tool.get("function") else "") + fault[0],
        fault[1],
    )


def _function_fault(function: dict[str, Any], taken: set[str]) -> tuple[str, str] | None:
    if not isinstance(name := function.get("name"), str) or not 0 < len(name) <= _LONGEST_NAME:
        return ".name", f"must be a text of 1 to {_LONGEST_NAME} characters"
    if name in taken:
        return ".name", f"is {name!r}, as in an earlier tool"
    if not isinstance(function.get("description"), str | None):
        return ".description", "must be text"
    if not isinstance(function.get("strict"), bool | None):
        return ".strict", "must be true or false"
    if (schema := function.get("parameters")) is None:
        return None
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        return ".parameters", "must be the JSON Schema of an object"
    fault = find_schema_error(schema)
    return None if fault is None else (".parameters", f"is no JSON Schema: {fault}")


Tools = Annotated[list[Tool], PlainValidator(check_tools, json_schema_input_type=list[Tool])]


def name_of(tool: Tool) -> str:
    return str(function_of(tool)["name"])


def parameters_of(tool: Tool) -> dict[str, Any]:
    schema = function_of(tool).get("parameters")
    return _NO_PARAMETERS if schema is None else {"type": "object"} | schema


def is_strict(tool: Tool) -> bool:
    return function_of(tool).get("strict") is True


class NamedFunction(Fields):
    name: Name


class NamedTool(Fields):
    type: Literal["function"]
    function: NamedFunction


def parse_tool_choice(value: Any) -> str | NamedTool:
    if isinstance(value, str) and value in ("auto", "none", "required"):
        return value
    try:
        return NamedTool.model_validate(value)
    except ValueError:
        raise ValueError('must be "auto", "none", "required", or name one function') from None


ToolChoice = Annotated[
    str | NamedTool,
    PlainValidator(
        parse_tool_choice, json_schema_input_type=Literal["auto", "none", "required"] | NamedTool
    ),
]


def _parse_arguments(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        parse_object(text := value.strip().encode() or b"{}", _DEEPEST_ARGUMENTS)
        return json.loads(text)  # which does not round long integers
    except RequestError:
        raise ValueError("must be a JSON object") from None


Arguments = Annotated[
    dict[str, Any], BeforeValidator(_parse_arguments, json_schema_input_type=str | dict[str, Any])
]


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

    def turn(self) -> dict[str, Any]:
        """Some templates take the arguments only as text, and then the model's own must stay."""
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
        """A stored call may be the function alone. Every template reads it in its wrapper."""
        if isinstance(data, dict) and data.get("function") is None and "name" in data:
            return data | {"function": {key: data.get(key) for key in ("name", "arguments")}}
        return data

    def turn(self) -> dict[str, Any]:
        named = {} if self.id is None else {"id": self.id}
        return named | {"type": self.type} | self.function.turn()
