"""What a chat turn adds to a generation: where its reply ends, and how it is split."""

import asyncio
from dataclasses import replace

import orjson

from logprobe_workers.messages.errors import invalid
from logprobe_workers.messages.jobs import Grammar, StopRules
from logprobe_workers.messages.replies import ParserState, ReplyFormat, ReplyStructure, Splitting
from logprobe_workers.text.chat.conversation import Conversation
from logprobe_workers.text.replies.delimiters import compile_template
from logprobe_workers.text.replies.regions import Scanner
from logprobe_workers.text.tokens.decoding import Prompt
from serve_app.api.planning.requests import GenerationRequest, ToolChoice
from serve_app.api.planning.service import ServedModel
from serve_app.api.planning.tool_calls import check_calls, is_constrained, name_of, parameters_of
from serve_app.settings import Settings


def as_chat_turn(
    request: GenerationRequest, model: ServedModel, settings: Settings
) -> GenerationRequest:
    """Makes the reply to a conversation begin and end where the chat template has it do."""
    if not isinstance(conversation := request.prompts[0].source, Conversation):
        return request
    stops, grammar, info = request.stops, request.grammar, model.tokenizer
    check_calls(request.tool_choice, grammar, info, settings.max_grammar_bytes)
    if request.eos != "ignore":
        stops = replace(stops, token_ids=stops.token_ids | info.reply_end_ids)
    if info.adds_leading_space and conversation.awaits_reply:
        stops = replace(stops, drops_first_space=True)
        grammar = grammar and replace(grammar, after_space=True)
    if request.may_split and info.reply_format.is_always_used:
        prompt = replace(request.prompts[0], source=replace(conversation, is_split=True))
        request = replace(request, prompts=[prompt])
    return replace(request, stops=stops, grammar=grammar)


async def plan_splitting(
    request: GenerationRequest, prompt: Prompt, model: ServedModel
) -> tuple[StopRules, Grammar | None, Splitting | None]:
    """Says how a reply is split into reasoning, content and calls, if it is. Its stop rules and
    grammar then depend on where the prompt leaves it."""
    stops, grammar, choice = request.stops, request.grammar, request.tool_choice
    conversation, form = request.prompts[0].source, model.tokenizer.reply_format
    if not (isinstance(conversation, Conversation) and conversation.is_split):
        return stops, grammar, None
    if form.template not in model.compiled_templates:  # the first use takes a second
        await asyncio.to_thread(compile_template, form.template)
        model.compiled_templates.add(form.template)
    is_for_content = grammar is not None and grammar.is_for_content
    is_for_all = grammar is not None and not is_for_content
    splitting = Splitting(
        form.template,
        prompt.parser_state or ParserState(),
        orjson.dumps(conversation.tools).decode(),
        takes_calls=choice.takes_calls,
        ends_with_a_call=choice.takes_calls and not choice.parallel,
        spelled_tokens_count=is_for_all,
        content_is_last=is_for_content,
    )
    if grammar is None and form.has_calls and any(is_constrained(t, choice) for t in choice.tools):
        grammar = Grammar("json", "", "tools", stops.drops_first_space)
    if grammar is not None and not is_for_all:
        param = "tool_choice" if choice.mode == "required" else grammar.param
        structure = await asyncio.to_thread(
            _structure, form, splitting, conversation, choice, param
        )
        is_plain = structure == ReplyStructure(None, ()) and is_for_content
        grammar = replace(grammar, structure=None if is_plain else structure)
    stops = replace(stops, splitting=splitting if splitting.ends_with_a_call else None)
    return stops, grammar, splitting


def _structure(
    form: ReplyFormat,
    splitting: Splitting,
    conversation: Conversation,
    choice: ToolChoice,
    param: str,
) -> ReplyStructure:
    """What a grammar must allow around the content: a thought before it, or calls in its place."""
    scanner = Scanner(splitting)
    scanner.feed("\0", "\0")  # settles a delimiter at the prompt's end
    region = scanner.span and scanner.span.region
    thought = form.thought if conversation.awaits_reply and not scanner.state.has_thought else None
    if region == "tool_call" or _begins_a_call(splitting.initial_state, form):
        raise invalid(param, "cannot hold, since the prompt ends in a call")
    if region == "reasoning" and form.thought is None:
        raise invalid(
            param, "cannot hold, since the prompt ends in a thought that no fixed tag closes"
        )
    if region is not None:
        thought = ((), form.thought[1]) if region == "reasoning" and form.thought else None
    content = () if region == "content" else form.content_opening
    if not choice.takes_calls or region == "content":
        return ReplyStructure(thought, content)
    schemas = [
        (name_of(tool), parameters_of(tool) if is_constrained(tool, choice) else {"type": "object"})
        for tool in choice.tools
        if choice.name in (None, name_of(tool))
    ]
    return ReplyStructure(
        thought,
        None if choice.mode == "required" else content,
        form.call_opening,
        form.call_closing,
        form.call_syntax,
        tuple((name, orjson.dumps(schema).decode()) for name, schema in schemas),
        has_one_call=choice.name is not None or not choice.parallel,
    )


def _begins_a_call(state: ParserState, form: ReplyFormat) -> bool:
    """Whether the prompt ends in a part of a call's opening, which a grammar would not see."""
    opening, text = form.call_opening[:1], state.text.strip()
    if state.span is not None or not (text and opening and isinstance(opening[0], str)):
        return False
    return opening[0].startswith(text) or text.startswith(opening[0])
