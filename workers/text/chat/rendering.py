"""Renders conversations so that the model sees every message, or says which one it would not."""

import os
import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import takewhile

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.text.chat.conversation import IMAGE_MARK, Conversation, Json
from logprobe_workers.text.chat.probes import Probes
from logprobe_workers.text.chat.template import ChatTemplate
from logprobe_workers.text.chat.turn_forms import (
    SYSTEM_ROLES,
    with_arguments,
    with_call_ids,
    with_defaults,
    with_one_system_message,
    with_one_text,
    wrapped,
)

# Rerankers' roles are among them. Any other must be one that the template knows.
_USUAL_ROLES = frozenset({"system", "developer", "user", "assistant", "tool", "query", "document"})
_MOST_ROLES = 16
_THOUGHT_SENTINEL = "0000002"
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
        """Renders only what follows the last complete message: the start of the reply."""
        messages, sentinel = list(self._arranged(conversation, conversation.messages)), _sentinel()
        is_prefill = conversation.continue_final_message and messages[-1]["role"] == "assistant"
        if (index := len(messages) - 1 - is_prefill) < 0:
            return self._text(conversation)
        messages[index] = messages[index] | {"content": messages[index]["content"] + sentinel}
        text = self._text(replace(conversation, messages=tuple(messages)))
        return text.rpartition(sentinel)[2] if sentinel in text else ""

    def _text(self, conversation: Conversation) -> str:
        if conversation.continue_final_message:
            return self._continued(conversation)
        return self._apply(conversation, conversation.messages)

    def _check_roles(self, conversation: Conversation) -> None:
        messages = conversation.messages
        unusual = dict.fromkeys(m["role"] for m in messages if m["role"] not in _USUAL_ROLES)
        for count, role in enumerate(unusual):
            if count >= _MOST_ROLES or not self.probes.knows(role):
                index = next(at for at, message in enumerate(messages) if message["role"] == role)
                param = conversation.param_of(index, "role")
                raise RequestError(f"`{param}`: the chat template has no role {role!r}.", param)

    def _check_shown(self, conversation: Conversation) -> None:
        """Refuses a message that the template would drop, by rendering it between two sentinels.
        A template may drop the reasoning with which an assistant's turn begins, and some take all
        the text beside a tool call for reasoning."""
        sentinel = _sentinel()
        marked = [
            message | {"content": f"{sentinel}{index:06}0{message['content']}{sentinel}{index:06}1"}
            if message["content"].strip()
            else message
            for index, message in enumerate(conversation.messages)
        ]
        continues_thought = conversation.continue_final_message and "reasoning" in marked[-1]
        if continues_thought:
            marked[-1] = marked[-1] | {"reasoning": f"{sentinel}{_THOUGHT_SENTINEL}"}
        in_order = re.findall(sentinel + r"(\d{7})", self._apply(conversation, marked))
        found = set(in_order)
        if conversation.images:
            _check_order(conversation, [int(mark[:6]) for mark in in_order])
        if continues_thought and _THOUGHT_SENTINEL not in found:
            param = conversation.param_of(len(marked) - 1, "reasoning_content")
            raise RequestError(
                f"The model's chat template would drop `{param}`; put the thought in `content`.",
                param,
            )
        for index, message in enumerate(conversation.messages):
            has_start = f"{index:06}0" in found or (
                message["role"] == "assistant" and "<" in message["content"]
            )
            must_show = message["content"].strip() and not (
                "tool_calls" in message and self.probes.written_call
            )
            if must_show and not (has_start and f"{index:06}1" in found):
                param = conversation.param_of(index)
                raise RequestError(
                    f"The model's chat template would drop all or part of `{param}` "
                    f"(role {message['role']!r}), so the model would not see it.",
                    param,
                )

    def _check_calls_shown(self, conversation: Conversation) -> None:
        """Refuses a call that the template would drop: some write only the first of a turn."""
        sentinel, marked = _sentinel(), list(conversation.messages)
        params: dict[str, str] = {}  # by the sentinel that replaces the call's name
        for index, message in enumerate(marked):
            calls = []
            for number, call in enumerate(message.get("tool_calls", ())):
                name = f"f{sentinel}{len(params):07}"
                params[name] = conversation.param_of(index, f"tool_calls[{number}]")
                calls.append(call | {"function": call["function"] | {"name": name}})
            marked[index] = message | {"tool_calls": calls} if calls else message
        text = self._apply(conversation, marked) if params else ""
        shown = set(re.findall(rf"f{sentinel}\d{{7}}", text))
        for name, param in params.items():
            if name not in shown:
                raise RequestError(f"The model's chat template would drop `{param}`.", param)

    def _continued(self, conversation: Conversation) -> str:
        content = conversation.messages[-1]["content"]
        text, opening = self._up_to(conversation, content), self._up_to(conversation, "")
        # A template may write a thought in its own way, but must lose neither its words nor its
        # tags. Those it may write even for an empty turn.
        words = _WORD.findall(_TAG.sub(" ", content))
        is_whole = _has_in_order(_after_common_prefix(opening, text), words)
        if is_whole and (tags := _TAG.findall(content)):
            is_whole = _has_in_order(_after_common_prefix(self._earlier(conversation), text), tags)
        return text if is_whole else opening + content

    def _earlier(self, conversation: Conversation) -> str:
        try:
            return self._apply(conversation, conversation.messages[:-1])
        except RequestError:
            return ""

    def _up_to(self, conversation: Conversation, content: str) -> str:
        """Renders up to the end of the last message, with this content. The sentinel after it also
        shields trailing white space from templates that trim."""
        (*earlier, final), sentinel = conversation.messages, _sentinel()
        text = self._apply(conversation, [*earlier, final | {"content": content + sentinel}])
        before, found, _ = text.partition(sentinel)
        if not found:
            raise RequestError(
                "The chat template leaves out the final message, so it cannot be continued.",
                "continue_final_message",
            )
        return before

    def _apply(self, conversation: Conversation, messages: Sequence[Json]) -> str:
        def render(messages: Iterable[Json], tools: Iterable[Json]) -> str:
            prompts, variables = conversation.add_generation_prompt, conversation.template_arguments
            params = conversation.param, conversation.effort_param
            turns = list(map(self._turn, messages))
            return self._template.apply(turns, prompts, variables, list(tools), *params)

        messages = self._arranged(conversation, messages)
        tools = [t if self.probes.shows_tool(t) else wrapped(t) for t in conversation.tools]
        try:
            return render(messages, tools)
        except RequestError:
            if not conversation.uses_tools:
                raise
        return render(map(with_one_text, with_call_ids(messages)), map(with_defaults, tools))

    def _arranged(self, conversation: Conversation, messages: Sequence[Json]) -> Sequence[Json]:
        """Joins the system messages for a template that has room for only one, at the start."""
        end = len(messages) - conversation.continue_final_message  # a prefill stays the last
        roles = [message["role"] for message in messages[:end]]
        leading = tuple(takewhile(SYSTEM_ROLES.__contains__, roles))
        later = sorted(set(roles[len(leading) :]).intersection(SYSTEM_ROLES))
        first, shows = (*leading[:1], "user"), self.probes.shows_system_messages
        if later and not (shows((*first, *later)) and shows((*first, "assistant", *later, "user"))):
            return with_one_system_message(messages, end)
        if len(leading) > 1 and not shows((*leading[:3], "user")):
            return with_one_system_message(messages, len(leading))
        return messages

    def _turn(self, message: Json) -> Json:
        turn: Json = message | self.probes.form(message["role"]).turn(message["content"])
        if "reasoning" in message:
            turn["reasoning_content"] = turn[self.probes.reasoning_key] = turn["reasoning"]
        if "tool_calls" in message:
            as_text = self.probes.wants_arguments_as_text
            turn["tool_calls"] = [with_arguments(call, as_text) for call in turn["tool_calls"]]
        return turn


def _check_order(conversation: Conversation, shown: list[int]) -> None:
    """Refuses images that the template would move past each other, as it may with tools' results.
    `shown` are the indices of messages in the order in which it writes them."""
    messages = enumerate(conversation.messages)
    with_images = {index for index, message in messages if IMAGE_MARK in message["content"]}
    if (order := [index for index in shown if index in with_images]) != sorted(order):
        param = conversation.param
        raise RequestError(f"The model's chat template would reorder `{param}`'s images.", param)


def _after_common_prefix(start: str, text: str) -> str:
    return text[len(os.path.commonprefix([start, text])) :]  # noqa: RUF071  # not paths


def _has_in_order(text: str, parts: list[str]) -> bool:
    at = 0
    for part in parts:
        if (at := text.find(part, at)) < 0:
            return False
        at += len(part)
    return True


def _sentinel() -> str:
    return str(10**23 + secrets.randbelow(10**23))
