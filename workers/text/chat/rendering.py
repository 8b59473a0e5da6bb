"""Renders conversations so that the model sees every message, or says which one it would not."""

import os
import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.text.chat.conversation import Conversation
from logprobe_workers.text.chat.probes import Probes
from logprobe_workers.text.chat.template import ChatTemplate, Turn
from logprobe_workers.text.chat.turn_forms import (
    INSTRUCTING_ROLES,
    completed,
    with_arguments,
    with_call_ids,
    with_one_instruction,
    with_one_text,
    wrapped,
)

Message = dict[str, Any]

# Rerankers' roles are among them. Any other must be one that the template knows.
_USUAL_ROLES = frozenset({"system", "developer", "user", "assistant", "tool", "query", "document"})
_MOST_ROLES = 16
_THOUGHT_MARK = "0000002"
_TAG = re.compile(r"</?[\w:]+>")
_WORD = re.compile(r"\w+")


class Renderer:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self.probes = Probes(template)

    def render(self, conversation: Conversation) -> str:
        self._check_roles(conversation)
        text = self._text(conversation)
        self._check_shown(conversation)
        if conversation.uses_tools and self.probes.written_call:
            self._check_calls_shown(conversation)
        return text

    def reply_prefix(self, conversation: Conversation) -> str:
        """What follows the last message that is no prefill, and so holds nothing from others."""
        messages, mark = list(self._arranged(conversation, conversation.messages)), _mark()
        goes_on = conversation.continue_final_message and messages[-1]["role"] == "assistant"
        if (place := len(messages) - 1 - goes_on) < 0:
            return self._text(conversation)
        messages[place] = messages[place] | {"content": messages[place]["content"] + mark}
        _, found, text = self._text(replace(conversation, messages=tuple(messages))).rpartition(
            mark
        )
        return text if found else ""

    def _text(self, conversation: Conversation) -> str:
        if conversation.continue_final_message:
            return self._continued(conversation)
        return self._apply(conversation, conversation.messages)

    def _check_roles(self, conversation: Conversation) -> None:
        messages = conversation.messages
        unusual = dict.fromkeys(m["role"] for m in messages if m["role"] not in _USUAL_ROLES)
        for count, role in enumerate(unusual):
            if count >= _MOST_ROLES or not self.probes.knows(role):
                place = next(at for at, message in enumerate(messages) if message["role"] == role)
                param = conversation.param_of(place, "role")
                raise RequestError(f"`{param}`: the chat template has no role {role!r}.", param)

    def _check_shown(self, conversation: Conversation) -> None:
        """Marks at both ends of each text must come through. Between them a template may tidy,
        and of the assistant's turns it may leave out the thoughts, with which they begin. Some
        take all the text beside a call for a thought."""
        mark = _mark()
        marked = [
            message | {"content": f"{mark}{place:06}0{message['content']}{mark}{place:06}1"}
            if message["content"].strip()
            else message
            for place, message in enumerate(conversation.messages)
        ]
        goes_on_from_thought = conversation.continue_final_message and "reasoning" in marked[-1]
        if goes_on_from_thought:
            marked[-1] = marked[-1] | {"reasoning": f"{mark}{_THOUGHT_MARK}"}
        found = set(re.findall(mark + r"(\d{7})", self._apply(conversation, marked)))
        if goes_on_from_thought and _THOUGHT_MARK not in found:
            param = conversation.param_of(len(marked) - 1, "reasoning_content")
            raise RequestError(
                f"The model's chat template would drop `{param}`; put the thought in `content`.",
                param,
            )
        for place, message in enumerate(conversation.messages):
            has_start = f"{place:06}0" in found or (
                message["role"] == "assistant" and "<" in message["content"]
            )
            is_owed = message["content"].strip() and not (
                "tool_calls" in message and self.probes.written_call
            )
            if is_owed and not (has_start and f"{place:06}1" in found):
                param = conversation.param_of(place)
                raise RequestError(
                    f"The model's chat template would drop all or part of `{param}` "
                    f"(role {message['role']!r}), so the model would not see it.",
                    param,
                )

    def _check_calls_shown(self, conversation: Conversation) -> None:
        """Some templates write only the first call of a turn."""
        mark, marked = _mark(), list(conversation.messages)
        params: dict[str, str] = {}  # by the name that stands in
        for place, message in enumerate(marked):
            calls = []
            for number, call in enumerate(message.get("tool_calls", ())):
                name = f"f{mark}{len(params):07}"
                params[name] = conversation.param_of(place, f"tool_calls[{number}]")
                calls.append(call | {"function": call["function"] | {"name": name}})
            marked[place] = message | {"tool_calls": calls} if calls else message
        shown = set(
            re.findall(rf"f{mark}\d{{7}}", self._apply(conversation, marked) if params else "")
        )
        for name, param in params.items():
            if name not in shown:
                raise RequestError(f"The model's chat template would drop `{param}`.", param)

    def _continued(self, conversation: Conversation) -> str:
        content = conversation.messages[-1]["content"]
        text, opening = (self._up_to(conversation, own) for own in (content, ""))
        # A template may write a thought in its own way, but must lose neither its words nor its
        # tags. Those it may write even for an empty turn.
        words = _WORD.findall(_TAG.sub(" ", content))
        is_whole = _has_in_order(_beyond(opening, text), words)
        if is_whole and (tags := _TAG.findall(content)):
            is_whole = _has_in_order(_beyond(self._earlier(conversation), text), tags)
        return text if is_whole else opening + content

    def _earlier(self, conversation: Conversation) -> str:
        try:
            return self._apply(conversation, conversation.messages[:-1])
        except RequestError:
            return ""

    def _up_to(self, conversation: Conversation, content: str) -> str:
        """The rendering up to the end of this content of the last message. The mark after it also
        shields trailing white space from templates that trim."""
        (*earlier, final), mark = conversation.messages, _mark()
        text = self._apply(conversation, [*earlier, final | {"content": content + mark}])
        before, found, _ = text.partition(mark)
        if not found:
            raise RequestError(
                "The chat template leaves out the final message, so it cannot be continued.",
                "continue_final_message",
            )
        return before

    def _apply(self, conversation: Conversation, messages: Sequence[Message]) -> str:
        def render(own: Iterable[Message], tools: Iterable[Turn]) -> str:
            prompts, variables = conversation.add_generation_prompt, conversation.template_arguments
            turns, params = (
                list(map(self._turn, own)),
                (conversation.param, conversation.effort_param),
            )
            return self._template.apply(turns, prompts, variables, list(tools), *params)

        messages = self._arranged(conversation, messages)
        tools = [own if self.probes.shows_tool(own) else wrapped(own) for own in conversation.tools]
        try:
            return render(messages, tools)
        except RequestError:
            if not conversation.uses_tools:
                raise
        return render(map(with_one_text, with_call_ids(messages)), map(completed, tools))

    def _arranged(
        self, conversation: Conversation, messages: Sequence[Message]
    ) -> Sequence[Message]:
        """Joins the instructions for a template that has room for only one, at the start."""
        end = len(messages) - conversation.continue_final_message  # a prefill stays the last
        roles = [message["role"] for message in messages[:end]]
        leading = tuple(takewhile(INSTRUCTING_ROLES.__contains__, roles))
        later = sorted(set(roles[len(leading) :]).intersection(INSTRUCTING_ROLES))
        first, shows = (*leading[:1], "user"), self.probes.shows_instructions
        if later and not (shows((*first, *later)) and shows((*first, "assistant", *later, "user"))):
            return with_one_instruction(messages, end)
        if len(leading) > 1 and not shows((*leading[:3], "user")):
            return with_one_instruction(messages, len(leading))
        return messages

    def _turn(self, message: Message) -> Turn:
        turn: Turn = message | self.probes.form(message["role"]).turn(message["content"])
        if "reasoning" in message:
            turn |= dict.fromkeys(
                ("reasoning_content", self.probes.reasoning_key), turn["reasoning"]
            )
        if "tool_calls" in message:
            as_text = self.probes.wants_arguments_as_text
            turn["tool_calls"] = [with_arguments(call, as_text) for call in turn["tool_calls"]]
        return turn


def _beyond(start: str, text: str) -> str:
    return text[len(os.path.commonprefix([start, text])) :]  # noqa: RUF071  # they are no paths


def _has_in_order(text: str, parts: list[str]) -> bool:
    at = 0
    for part in parts:
        if (at := text.find(part, at)) < 0:
            return False
        at += len(part)
    return True


def _mark() -> str:
    return str(10**23 + secrets.randbelow(10**23))
