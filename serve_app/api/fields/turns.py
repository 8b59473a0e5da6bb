"""The request fields of a turn in a conversation, and the job that they describe."""

import asyncio
from dataclasses import replace
from typing import ClassVar, Literal

import orjson
from pydantic import Field

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.jobs import GenerationJob, Grammar
from logprobe_workers.messages.replies import ParserState, ReplyFormat, ReplyStructure, Splitting
from logprobe_workers.text.chat.conversation import Conversation
from logprobe_workers.text.replies.delimiters import compile_template
from logprobe_workers.text.replies.regions import Scanner
from serve_app.api.fields.body import check_limit
from serve_app.api.fields.generation import GenerationFields
from serve_app.api.fields.messages import Messages
from serve_app.api.fields.prompts import resolve_prompts
from serve_app.api.fields.tool_choice import ToolChoiceFields
from serve_app.api.fields.tools import name_of, parameters_of
from serve_app.api.planning.generation import Generation
from serve_app.api.planning.service import ServedModel, Service
from serve_app.api.replies.entries import EntryWriter

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_compiled: set[str] = set()  # response templates, of which only the first use is slow


class TurnFields(GenerationFields, ToolChoiceFields):
    messages: Messages
    max_completion_tokens: int | None = Field(None, ge=0)
    max_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)
    add_special_tokens: bool = False
    reasoning_effort: Effort | None = None

    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        name: neutral
        for name, neutral in GenerationFields.unsupported.items()
        if name not in ("tools", "tool_choice", "reasoning_effort")
    }

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs or self.asks_for_views or self.names_tokens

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
        self.check_calls(job.grammar, model, service)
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
                job, prompts[0].parser_state or ParserState(), conversation, model
            )
        generation, entries = self.plan(job, prompts, max_tokens, model, service, "messages")
        generation.splitting = splitting
        return generation, entries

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
        self, job: GenerationJob, begun: ParserState, conversation: Conversation, model: ServedModel
    ) -> tuple[GenerationJob, Splitting]:
        form, grammar = model.tokenizer.reply_format, job.grammar
        binds_content = grammar is not None and grammar.param == "response_format"
        splitting = Splitting(
            form.template,
            begun,
            orjson.dumps(self.tools).decode(),
            takes_calls=self.takes_calls,
            ends_with_a_call=self.takes_calls and not self.parallel_tool_calls,
            spelled_tokens_count=grammar is not None and not binds_content,
            content_is_last=binds_content,
        )
        if grammar is None and form.has_calls and any(map(self.binds, self.tools)):
            grammar = Grammar("json", "", "tools", job.stops.drops_first_space)
        if grammar is not None and grammar.param != "structured_outputs":
            frame = await asyncio.to_thread(self._frame, form, splitting, conversation, grammar)
            is_plain = frame == ReplyStructure(None, ()) and binds_content
            grammar = replace(grammar, frame=None if is_plain else frame)
        stops = replace(job.stops, splitting=splitting if splitting.ends_with_a_call else None)
        return replace(job, grammar=grammar, stops=stops), splitting

    def _frame(
        self, form: ReplyFormat, splitting: Splitting, conversation: Conversation, grammar: Grammar
    ) -> ReplyStructure:
        scanner = Scanner(splitting)
        scanner.feed("\0", "\0")  # settles a delimiter at the prompt's end
        region = scanner.span and scanner.span.region
        thought = (
            form.thought if conversation.awaits_reply and not scanner.state.has_thought else None
        )
        is_calling = region == "tool_call" or _begins_a_call(splitting.initial_state, form)
        if is_calling or (region == "reasoning" and form.thought is None):
            param = "tool_choice" if self.forces_a_call else grammar.param
            what = "a call" if is_calling else "a thought that no fixed tag closes"
            raise RequestError(f"`{param}` cannot hold, since the prompt ends in {what}.", param)
        if region is not None:
            thought = ((), form.thought[1]) if region == "reasoning" and form.thought else None
        content = () if region == "content" else form.content_opening
        if not self.takes_calls or region == "content":
            return ReplyStructure(thought, content)
        schemas = [
            (name_of(tool), parameters_of(tool) if self.binds(tool) else {"type": "object"})
            for tool in self.tools
            if self.binds(tool) or not self.names_a_tool
        ]
        return ReplyStructure(
            thought,
            None if self.forces_a_call else content,
            form.call_opening,
            form.call_closing,
            form.call_syntax,
            tuple((name, orjson.dumps(schema).decode()) for name, schema in schemas),
            has_one_call=self.names_a_tool or not self.parallel_tool_calls,
        )


def _begins_a_call(begun: ParserState, form: ReplyFormat) -> bool:
    """Whether the prompt ends in a part of a call's opening, which a grammar would not see."""
    opening, text = form.call_opening[:1], begun.text.strip()
    if begun.span is not None or not (text and opening and isinstance(opening[0], str)):
        return False
    return opening[0].startswith(text) or text.startswith(opening[0])


async def _compile_off_loop(template: str) -> None:
    if template not in _compiled:
        await asyncio.to_thread(compile_template, template)
        _compiled.add(template)
