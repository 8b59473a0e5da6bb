"""Which tools a grammar keeps to their schemas, and whether a model's calls allow that."""

import orjson

from logprobe_workers.json_schema.checks import require_enforceable
from logprobe_workers.messages.errors import RequestError, invalid
from logprobe_workers.messages.jobs import Grammar
from logprobe_workers.text.chat.turn_forms import function_of
from logprobe_workers.text.requests import TokenizerInfo
from serve_app.api.planning.limits import check_limit
from serve_app.api.planning.requests import ToolChoice
from serve_app.api.replies.lazy_json import Json

_NO_GRAMMAR = "no grammar is known for this model's calls"
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


def name_of(tool: Json) -> str:
    return str(function_of(tool)["name"])


def parameters_of(tool: Json) -> Json:
    schema = function_of(tool).get("parameters")
    return _NO_PARAMETERS if schema is None else {"type": "object"} | schema


def is_strict(tool: Json) -> bool:
    return function_of(tool).get("strict") is True


def is_constrained(tool: Json, choice: ToolChoice) -> bool:
    """Whether a grammar keeps this tool's calls to its schema."""
    if choice.name is not None:
        return name_of(tool) == choice.name
    return choice.mode == "required" or (choice.mode == "auto" and is_strict(tool))


def check_calls(
    choice: ToolChoice, grammar: Grammar | None, info: TokenizerInfo, max_grammar_bytes: int
) -> None:
    """Refuses what cannot hold for this model's calls, or beside the request's grammar."""
    form = info.reply_format
    if choice.takes_calls and info.shows_tools and not form.has_calls:
        raise RequestError(
            "The chat template shows `tools`, but how this model writes a call is not known. "
            "Start the server with --response-template.",
            "tools",
        )
    if choice.mode == "required" and (reason := _cannot_force(choice, grammar, info)):
        raise invalid("tool_choice", reason)
    if not (choice.takes_calls and form.has_calls):
        return
    if choice.mode == "auto":
        _check_free_calls(choice, grammar, info)
    tools = {at: tool for at, tool in enumerate(choice.tools) if is_constrained(tool, choice)}
    size = sum(len(orjson.dumps(parameters_of(tool))) for tool in tools.values())
    check_limit(size, max_grammar_bytes, "tools", "bytes of schemas")
    for index, tool in tools.items():
        if is_strict(tool):
            require_enforceable(parameters_of(tool), f"tools[{index}]")


def _cannot_force(choice: ToolChoice, grammar: Grammar | None, info: TokenizerInfo) -> str:
    """The reason why no call can be forced; empty if one can."""
    if choice.name is not None and choice.name not in map(name_of, choice.tools):
        return f"names {choice.name!r}, which is not among `tools`"
    if not choice.tools:
        return "needs `tools`"
    if grammar is not None:
        return f"cannot force a call beside `{grammar.param}`"
    if not info.shows_tools:
        return "cannot force a call, since this model's chat template leaves out `tools`"
    return "" if info.reply_format.has_call_grammar else f"cannot force a call, since {_NO_GRAMMAR}"


def _check_free_calls(choice: ToolChoice, grammar: Grammar | None, info: TokenizerInfo) -> None:
    """Refuses a promise that a call which the model chooses to make could break."""
    form, has_format = info.reply_format, grammar is not None and grammar.is_for_content
    # A call that does not parse would be content. With no fixed opening, none could be made.
    needs_grammar = has_format and ((grammar and grammar.is_strict) or not form.call_opening)
    if grammar and needs_grammar and info.shows_tools and not form.has_call_grammar:
        raise invalid(grammar.param, f"cannot hold beside `tools`, since {_NO_GRAMMAR}")
    if not any(map(is_strict, choice.tools)):
        return
    if grammar is not None and grammar.kind == "choice":
        return  # the caller has written each whole reply, with any call in it
    if grammar is not None and not has_format:
        raise invalid("tools", f"cannot be `strict` beside `{grammar.param}`")
    # Calls that open in several ways can be caught only where no free text stands before them.
    is_caught = form.calls_open_alike or has_format or form.content_opening
    if not (form.has_call_grammar and is_caught):
        raise invalid("tools", f"cannot be `strict`, since {_NO_GRAMMAR}")
