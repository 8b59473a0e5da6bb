"""The request fields that say which calls a reply may make, and whether a model can keep them."""

from collections.abc import Iterator
from typing import Any

import orjson

from logprobe_workers.json_schema.checks import require_enforceable
from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.jobs import Grammar
from logprobe_workers.messages.replies import ReplyFormat
from serve_app.api.fields.body import check_limit
from serve_app.api.fields.grammar import unenforced
from serve_app.api.fields.messages import ToolFields
from serve_app.api.fields.tools import (
    NamedTool,
    Tool,
    ToolChoice,
    is_strict,
    name_of,
    parameters_of,
)
from serve_app.api.planning.service import ServedModel, Service

_NO_GRAMMAR = "no grammar is known for this model's calls"


class ToolChoiceFields(ToolFields):
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True

    def unknown_inside(self, data: dict[str, Any]) -> Iterator[str]:
        yield from super().unknown_inside(data)
        for tool in filter(self.binds, self.tools):
            yield from unenforced("tools.function.parameters", parameters_of(tool))

    @property
    def names_a_tool(self) -> bool:
        return isinstance(self.tool_choice, NamedTool)

    @property
    def forces_a_call(self) -> bool:
        return self.names_a_tool or self.tool_choice == "required"

    @property
    def takes_calls(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    def binds(self, tool: Tool) -> bool:
        """Whether a grammar keeps this tool's calls to its schema."""
        if isinstance(self.tool_choice, NamedTool):
            return name_of(tool) == self.tool_choice.function.name
        return self.forces_a_call or (self.takes_calls and is_strict(tool))

    def check_calls(self, grammar: Grammar | None, model: ServedModel, service: Service) -> None:
        """Refuses what cannot hold for this model's calls, or beside the request's grammar."""
        form, is_shown = model.tokenizer.reply_format, model.tokenizer.shows_tools
        if self.takes_calls and is_shown and not form.has_calls:
            raise RequestError(
                "The chat template shows `tools`, but how this model writes a call is not known. "
                "Start the server with --response-template.",
                "tools",
            )
        if self.forces_a_call and (reason := self._cannot_force(grammar, form, is_shown)):
            raise RequestError(f"`tool_choice` {reason}.", "tool_choice")
        if self.takes_calls and form.has_calls and not self.forces_a_call:
            self._check_free_calls(grammar, form, is_shown)
        bound = [(at, tool) for at, tool in enumerate(self.tools) if self.binds(tool)]
        size = sum(len(orjson.dumps(parameters_of(tool))) for _, tool in bound if form.has_calls)
        check_limit(size, service.settings.max_grammar_bytes, "tools", "bytes of schemas")
        for place, tool in bound:
            if is_strict(tool) and form.has_calls:
                require_enforceable(parameters_of(tool), f"tools[{place}]")

    def _cannot_force(self, grammar: Grammar | None, form: ReplyFormat, is_shown: bool) -> str:
        """The reason why no call can be forced; empty if one can."""
        if isinstance(self.tool_choice, NamedTool) and not any(map(self.binds, self.tools)):
            return f"names {self.tool_choice.function.name!r}, which is not among `tools`"
        if not self.tools:
            return "needs `tools`"
        if grammar is not None:
            return f"cannot force a call beside `{grammar.param}`"
        if not is_shown:
            return "cannot force a call, since this model's chat template leaves out `tools`"
        return "" if form.has_call_grammar else f"cannot force a call, since {_NO_GRAMMAR}"

    def _check_free_calls(self, grammar: Grammar | None, form: ReplyFormat, is_shown: bool) -> None:
        """Refuses a promise that a call which the model chooses to make could break."""
        has_format = grammar is not None and grammar.param == "response_format"
        # A call that does not parse would be content. With no fixed opening, none could be made.
        needs_grammar = (grammar is not None and grammar.is_strict) or not form.call_opening
        if has_format and is_shown and needs_grammar and not form.has_call_grammar:
            message = f"`response_format` cannot hold beside `tools`, since {_NO_GRAMMAR}."
            raise RequestError(message, "response_format")
        if not any(map(is_strict, self.tools)):
            return
        if grammar is not None and grammar.kind == "choice":
            return  # the caller has written each whole reply, with any call in it
        if grammar is not None and not has_format:
            raise RequestError(f"`tools` cannot be `strict` beside `{grammar.param}`.", "tools")
        # Calls that open in several ways can be caught only where no free text stands before them.
        is_caught = form.calls_open_alike or has_format or form.content_opening
        if not (form.has_call_grammar and is_caught):
            raise RequestError(f"`tools` cannot be `strict`, since {_NO_GRAMMAR}.", "tools")
