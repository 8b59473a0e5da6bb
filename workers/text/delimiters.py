"""A response template, compiled by transformers, whose parser also reads the calls."""

import json
import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any, Literal, NamedTuple

Region = Literal["content", "reasoning", "tool_call", "markup"]

REGIONS: dict[str, Region] = {
    "content": "content",
    **dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "reasoning"),
    "tool_calls": "tool_call",
}
_ARGUMENTS = re.compile(r'"(?:arguments|parameters)"\s*:\s*')


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


class Delimiter(NamedTuple):
    pattern: Any  # of the `regex` package, which can match a beginning
    may_grow: bool  # whether more text could lengthen a match
    opens: "Span | None" = None


class Span(NamedTuple):
    """A stretch of a reply that a delimiter opens."""

    region: Region
    closing: Delimiter | None
    is_json: bool


@dataclass(frozen=True)
class Delimiters:
    template: Any
    outside: tuple[Delimiter, ...]  # what may come while no span is open
    _for_calls: Any

    def calls(self, text: str, body: str, tools: list[Any]) -> list[Call]:
        """Those in `text`, which is `body` between its delimiters; none if it does not parse."""
        from transformers.utils.chat_parsing import parse_response

        try:
            value = parse_response(text, self._for_calls, prefix="", tools=tools)["tool_calls"]
            while isinstance(value, list) and len(value) == 1:
                value = value[0]
            return [_call(own, body) for own in (value if isinstance(value, list) else [value])]
        except Exception:  # the parsers raise what they like
            return []


@lru_cache(16)
def compile_template(source: str) -> Delimiters:
    """The first call imports transformers, which takes a second."""
    from transformers.utils.chat_parsing.response_templates import load_response_template

    spec = json.loads(source)
    template, outside = load_response_template(spec), []
    for name, field in template.fields.items():
        closing = None
        if field.close_re is not None:
            closing = Delimiter(
                field.close_re, not field.close_literals or field.close_literal_can_extend
            )
        if field.open_re is not None:
            span = Span(REGIONS[name], closing, field.content == "json" and not field.content_args)
            may_grow = not field.open_literals or field.open_literal_can_extend
            outside.append(Delimiter(field.open_re, may_grow, span))
        elif closing is not None:
            outside.append(closing)
    if "content" in template.fields and template.implicit is None:
        # Where even content is opened, each span is a message, and the anchor begins the next.
        outside.append(Delimiter(template.start_anchor_re, not template.start_anchor_literals))
    for_calls = None
    if calls := spec["fields"].get("tool_calls"):
        # The text is one call, and its last closing delimiter is the true one.
        closing_pattern = template.fields["tool_calls"].close_re
        own = {key: value for key, value in calls.items() if key not in ("close", "close_pattern")}
        if closing_pattern is not None:
            own["close_pattern"] = rf"(?:{closing_pattern.pattern})\Z"
        only = {"start_anchor_pattern": "^", "fields": {"tool_calls": own}}
        for_calls = load_response_template(only)
    return Delimiters(template, tuple(outside), for_calls)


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
    """The model's own text where that is JSON, so that no number is rounded."""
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
