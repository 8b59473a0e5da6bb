"""The request fields of a turn in a conversation, and the job that they describe."""

import asyncio
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, Literal

import orjson
from pydantic import Field

from serve_app.api.fields.body import check_limit
from serve_app.api.fields.generation import GenerationFields
from serve_app.api.fields.grammar import unenforced
from serve_app.api.fields.messages import Messages, ToolFields
from serve_app.api.fields.prompts import resolve_prompts
from serve_app.api.fields.tools import NamedTool, ToolChoice, chosen_tools, name_of, parameters_of
from serve_app.api.pipeline.entries import EntryWriter
from serve_app.api.pipeline.generation import Generation
from serve_app.api.pipeline.service import ServedModel, Service
from workers.messages.errors import RequestError
from workers.messages.jobs import GenerationJob, Grammar
from workers.messages.replies import Begun, Frame, ReplyFormat, Splitting
from workers.text.delimiters import compile_template
from workers.text.regions import Scanner
from workers.text.requests import Conversation

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_compiled: set[str] = set()  # response templates, of which only the first use is slow


class TurnFields(GenerationFields, ToolFields):
    messages: Messages
    max_completion_tokens: int | None = Field(None, ge=0)
    max_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)
    add_special_tokens: bool = False
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None

    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        name: neutral
        for name, neutral in GenerationFields.unsupported.items()
        if name not in ("tools", "tool_choice", "reasoning_effort")
    }

    def unknown_inside(self, data: dict[str, Any]) -> Iterator[str]:
        yield from super().unknown_inside(data)
        for tool in chosen_tools(self.tools, self.tool_choice) if self.forces_a_call else ():
            yield from unenforced("tools.function.parameters", parameters_of(tool))

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs or self.asks_for_views or self.names_tokens

    @property
    def names_a_tool(self) -> bool:
        return isinstance(self.tool_choice, NamedTool)

    @property
    def forces_a_call(self) -> bool:
        return self.names_a_tool or self.tool_choice == "required"

    @property
    def _takes_calls(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    async def plan_turn(
        self, model: ServedModel, service: Service, is_split: bool = False
    ) -> tuple[Generation, EntryWriter]:
        check_limit(self.top_logprobs, service.settings.max_top_logprobs, "top_logprobs")
        if self.top_logprobs and not self.wants_logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        newer, form = self.max_completion_tokens, model.tokenizer.reply_format
        max_tokens = self.max_tokens if newer is None else newer
        is_split |= form.is_always_used or self.reasoning_effort not in (None, "none")
        is_split |= bool(self.tools)
        job = await self.job_template(self.top_logprobs, self.n, False, model, service)
        self._check_tools(job, model, service)
        conversation = replace(self.conversation(self.messages), is_split=is_split)
        job = self._as_a_turn(job, conversation, model)
        prompts = await resolve_prompts(
            [conversation],
            model,
            service,
            "messages",
            special_tokens=self.add_special_tokens,
            truncation=self.truncation(model, max_tokens),
            as_text=self.takes_as_text(),
        )
        splitting = None
        if is_split:
            await _compile_off_loop(form.template)
            job, splitting = await self._split(
                job, prompts[0].begun or Begun(), conversation, model
            )
        generation, entries = self.plan(job, prompts, max_tokens, model, service, "messages")
        generation.splitting = splitting
        return generation, entries

    def _check_tools(self, job: GenerationJob, model: ServedModel, service: Service) -> None:
        form, is_shown = model.tokenizer.reply_format, model.tokenizer.shows_tools
        if self._takes_calls and is_shown and not form.has_calls:
            raise RequestError(
                "The chat template shows `tools`, but how this model writes a call is not known. "
                "Start the server with --response-template.",
                "tools",
            )
        if not self.forces_a_call:
            return
        tools = list(chosen_tools(self.tools, self.tool_choice))
        if isinstance(self.tool_choice, NamedTool) and not tools:
            reason = f"names {self.tool_choice.function.name!r}, which is not among `tools`"
        elif not tools:
            reason = "needs `tools`"
        elif job.grammar is not None:
            reason = f"cannot force a call beside `{job.grammar.param}`"
        elif not is_shown:
            reason = "cannot force a call, since this model's chat template leaves out `tools`"
        elif not form.call_closing:
            reason = "cannot force a call, since this model's are not JSON between fixed tags"
        else:
            size = sum(len(orjson.dumps(parameters_of(tool))) for tool in tools)
            check_limit(size, service.settings.max_grammar_bytes, "tools", "bytes of schemas")
            return
        raise RequestError(f"`tool_choice` {reason}.", "tool_choice")

    def _as_a_turn(
        self, job: GenerationJob, conversation: Conversation, model: ServedModel
    ) -> GenerationJob:
        """A reply begins and ends where the template has it do."""
        stops, grammar, info = job.stops, job.grammar, model.tokenizer
        if not self.ignore_eos:
            ends = {info.turn_end_id, *info.reply_format.end_ids}
            stops = replace(stops, token_ids=stops.token_ids | {t for t in ends if t is not None})
        if info.spaces_replies and conversation.awaits_reply:
            stops = replace(stops, drops_first_space=True)
            grammar = grammar and replace(grammar, after_space=True)
        return replace(job, stops=stops, grammar=grammar)

    async def _split(
        self, job: GenerationJob, begun: Begun, conversation: Conversation, model: ServedModel
    ) -> tuple[GenerationJob, Splitting]:
        form, grammar = model.tokenizer.reply_format, job.grammar
        binds_content = grammar is not None and grammar.param == "response_format"
        splitting = Splitting(
            form.template,
            begun,
            orjson.dumps(self.tools).decode(),
            takes_calls=self._takes_calls,
            ends_with_a_call=self._takes_calls and not self.parallel_tool_calls,
            spelled_tokens_count=grammar is not None and not binds_content,
            content_is_last=binds_content,
        )
        if self.forces_a_call:
            grammar = Grammar("json", "", "tools", job.stops.drops_first_space)
        if grammar is not None and (binds_content or self.forces_a_call):
            frame = await asyncio.to_thread(self._frame, form, splitting, conversation)
            grammar = replace(grammar, frame=None if frame == Frame(None, ()) else frame)
        stops = replace(job.stops, splitting=splitting if splitting.ends_with_a_call else None)
        return replace(job, grammar=grammar, stops=stops), splitting

    def _frame(self, form: ReplyFormat, splitting: Splitting, conversation: Conversation) -> Frame:
        scanner = Scanner(splitting)
        scanner.feed("\0", "\0")  # settles a delimiter at the prompt's end
        region = scanner.span and scanner.span.region
        thought = (
            form.thought if conversation.awaits_reply and not scanner.begun.has_thought else None
        )
        if region == "tool_call" or (region == "reasoning" and form.thought is None):
            param = "tool_choice" if self.forces_a_call else "response_format"
            what = "a call" if region == "tool_call" else "a thought that no fixed tag closes"
            raise RequestError(f"`{param}` cannot hold, since the prompt ends in {what}.", param)
        if region is not None:
            thought = ((), form.thought[1]) if region == "reasoning" and form.thought else None
        content = () if region == "content" else form.content_opening
        if not self._takes_calls or region == "content":
            return Frame(thought, content)
        schemas = [
            (name_of(tool), parameters_of(tool) if self.forces_a_call else {"type": "object"})
            for tool in chosen_tools(self.tools, self.tool_choice)
        ]
        return Frame(
            thought,
            None if self.forces_a_call else content,
            form.call_opening,
            form.call_closing,
            tuple((name, orjson.dumps(schema).decode()) for name, schema in schemas),
            has_one_call=self.names_a_tool or not self.parallel_tool_calls,
        )


async def _compile_off_loop(template: str) -> None:
    if template not in _compiled:
        await asyncio.to_thread(compile_template, template)
        _compiled.add(template)
