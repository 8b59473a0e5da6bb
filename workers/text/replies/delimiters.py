"""Compiles a response template into delimiters, and parses tool calls, both with transformers."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import Any, Literal, NamedTuple

from logprobe_workers.json_schema.traversal import branches, types_of
from logprobe_workers.text.chat.turn_forms import function_of

Region = Literal["content", "reasoning", "tool_call", "markup"]

REGIONS: dict[str, Region] = {
    "content": "content",
    **dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "reasoning"),
    "tool_calls": "tool_call",
}
SPACE = " \t\n\r\f\v"
_LOOKS_BACK = re.compile(r"\(\?<[=!]|\\[bB]")
_ARGUMENTS = re.compile(r'"(?:arguments|parameters)"\s*:\s*')


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


class Delimiter(NamedTuple):
    pattern: Any  # of the `regex` package, which can match partially
    may_grow: bool  # whether more text could lengthen a match
    opens: "Span | None" = None


class Span(NamedTuple):
    """A stretch of a reply that a delimiter opens."""

    region: Region
    closing: Delimiter | None
    is_json: bool


class PlainPieces(dict[bytes, bool]):
    """Caches whether a token's bytes are plain text, in which none of the patterns can begin."""

    def __init__(self, patterns: list[Any]) -> None:
        self._patterns = patterns

    def __missing__(self, data: bytes) -> bool:
        text = data.decode(errors="surrogateescape")
        is_whole = text == data.decode(errors="replace")

        def may_begin(pattern: Any) -> bool:
            if _LOOKS_BACK.search(pattern.pattern) or not (is_whole or pattern.pattern.isascii()):
                return True
            match = pattern.search(text, partial=True)
            return match is not None and match.start() < len(text)

        self[data] = text[-1:] not in SPACE and not any(map(may_begin, self._patterns))
        return self[data]


@dataclass(frozen=True)
class Delimiters:
    template: Any
    outside: tuple[Delimiter, ...]  # what may come while no span is open
    _for_calls: Any
    _plain: dict[Span | None, PlainPieces] = field(default_factory=dict)

    def expected(self, span: Span | None) -> tuple[Delimiter, ...]:
        return self.outside if span is None else (span.closing,) if span.closing else ()

    def plain_pieces(self, span: Span | None) -> PlainPieces:
        if span not in self._plain:
            self._plain[span] = PlainPieces([each.pattern for each in self.expected(span)])
        return self._plain[span]

    def calls(self, text: str, body: str, tools: list[Any]) -> list[Call]:
        """Parses `text`, which is `body` with its delimiters. Returns no calls if that fails."""
        from transformers.utils.chat_parsing import parse_response

        try:
            value = parse_response(text, self._for_calls, prefix="", tools=tools)["tool_calls"]
            while isinstance(value, list) and len(value) == 1:
                value = value[0]
            calls = [_call(item, body) for item in (value if isinstance(value, list) else [value])]
        except Exception:  # the parsers can raise any exception
            return []
        has_tags = self.template.fields["tool_calls"].content == "xml-inline"
        return [] if has_tags and any(_is_cut(c, tool) for c in calls for tool in tools) else calls


@lru_cache(16)
def compile_template(source: str) -> Delimiters:
    """Compiles a response template. The first call imports transformers, which takes a second."""
    from transformers.utils.chat_parsing.response_templates import load_response_template

    spec = json.loads(source)
    template, outside = load_response_template(spec), []
    for name, part in template.fields.items():
        may_grow = not part.close_literals or part.close_literal_can_extend
        closing = None if part.close_re is None else Delimiter(part.close_re, may_grow)
        if part.open_re is not None:
            span = Span(REGIONS[name], closing, part.content == "json" and not part.content_args)
            may_grow = not part.open_literals or part.open_literal_can_extend
            outside.append(Delimiter(part.open_re, may_grow, span))
        elif closing is not None:
            outside.append(closing)
    if "content" in template.fields and template.implicit is None:
        # Where even content is opened, each span is a message, and the anchor begins the next.
        outside.append(Delimiter(template.start_anchor_re, not template.start_anchor_literals))
    for_calls = None
    if calls := spec["fields"].get("tool_calls"):
        # The text is one call, and its last closing delimiter is the true one.
        closing_pattern = template.fields["tool_calls"].close_re
        alone = {key: calls[key] for key in calls if key not in ("close", "close_pattern")}
        if closing_pattern is not None:
            alone["close_pattern"] = rf"(?:{closing_pattern.pattern})\Z"
        # transformers gives arguments their types only in a call that has OpenAI's wrapper.
        if alone.get("content") != "json" and "name" in (alone.get("transform") or ()):
            alone["transform"] = {"function": alone["transform"]}
        only = {"start_anchor_pattern": "^", "fields": {"tool_calls": alone}}
        for_calls = load_response_template(only)
    return Delimiters(template, tuple(outside), for_calls)


def with_plain_types(tool: dict[str, Any]) -> dict[str, Any]:
    """Spells out the types of each of a tool's parameters, since transformers, which converts the
    texts of a call's arguments by them, follows no `$ref` or `allOf` and reads no `enum`."""
    function = function_of(tool)
    root = function.get("parameters") or {}
    listed = (branch["properties"] for branch in branches(root, root) if "properties" in branch)
    schemas = defaultdict(list)
    for key, schema in (pair for each in listed for pair in each.items()):
        schemas[key].append(schema)
    properties = {
        # The first type that fits is taken, and `1` would fit a boolean.
        key: {"type": sorted(types_of({"anyOf": forms}, root), key=lambda name: name == "boolean")}
        for key, forms in schemas.items()
    }
    parameters = {"properties": properties, "required": root.get("required", [])}
    return {"name": function["name"], "parameters": parameters, "strict": function.get("strict")}


def _is_cut(call: Call, tool: dict[str, Any]) -> bool:
    """Whether a closing tag has cut a strict call short, from within an argument that is JSON.
    That is the one place where its grammar cannot rule such a tag out."""
    if not (tool["strict"] and tool["name"] == call.name):
        return False
    arguments, schema = json.loads(call.arguments), tool["parameters"]
    return not arguments.keys() >= set(schema["required"]) or any(
        isinstance(value := arguments.get(key), str)
        and value.lstrip().startswith(("[", "{"))
        and {"object", "array"}.intersection(parameter["type"])
        for key, parameter in schema["properties"].items()
    )


def _call(value: Any, body: str) -> Call:
    function = value.get("function", value)
    name, arguments = function["name"], function.get("arguments", {})
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    is_whole = function.keys() <= {"name", "arguments", "id", "type"}
    if not (is_whole and isinstance(arguments, dict) and name.encode()):
        raise ValueError
    return Call(name, _as_written(arguments, body))


def _as_written(arguments: dict[str, Any], body: str) -> str:
    """Returns the arguments as the model wrote them if that is JSON, so no number is rounded."""
    starts = [match.end() for match in islice(_ARGUMENTS.finditer(body), 4)]
    for start in (*starts, len(body) - len(body.lstrip())):
        try:
            value, end = _STRICT_JSON.raw_decode(body, start)
        except ValueError:
            continue
        if value == arguments:
            return body[start:end]
    return json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode().decode()


_STRICT_JSON = json.JSONDecoder(parse_constant=int)  # which refuses NaN and Infinity
