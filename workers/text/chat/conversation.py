"""A conversation as a request gives it, before any template has seen it."""

from dataclasses import dataclass, field, replace
from typing import Any

from logprobe_workers.messages.images import ImageFile

Json = dict[str, Any]  # a message, a tool, a call, or template variables

THINKING_SWITCHES = ("enable_thinking", "thinking")  # template variables
# Where an image stands in a message's content. No request can hold a lone surrogate.
IMAGE_MARK = "\udb7f"


def words_alone(content: str) -> str:
    return content.replace(IMAGE_MARK, " ")


def without_thinking(variables: Json) -> Json:
    return with_thinking(variables, False)


def with_thinking(variables: Json, is_on: bool) -> Json:
    """Turns thinking on or off in the template variables, unless the caller has set a switch."""
    if variables.keys() & THINKING_SWITCHES:
        return variables
    return variables | dict.fromkeys(THINKING_SWITCHES, is_on)


@dataclass(frozen=True)
class Conversation:
    # Each has role and content, and perhaps name, reasoning, tool_calls and tool_call_id.
    messages: tuple[Json, ...]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_arguments: Json = field(default_factory=dict)
    tools: tuple[Json, ...] = ()
    is_split: bool = False  # whether its reply will be split into reasoning, content and calls
    param: str = "messages"  # the request field that it came from
    message_params: tuple[str, ...] = ()  # each message's field, unless that is `param[index]`
    effort_param: str = "reasoning_effort"
    images: tuple[ImageFile, ...] = ()  # one for each `IMAGE_MARK`, in the messages' order

    def without_images(self) -> "Conversation":
        messages = (turn | {"content": words_alone(turn["content"])} for turn in self.messages)
        return replace(self, messages=tuple(messages), images=())

    def param_of(self, index: int, inner: str = "") -> str:
        """The path of a message's field. A message that was made from other fields has theirs."""
        if self.message_params:
            return self.message_params[index]
        return f"{self.param}[{index}].{inner}".removesuffix(".")

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any("tool_calls" in message for message in self.messages)

    @property
    def awaits_reply(self) -> bool:
        return self.add_generation_prompt and not self.continue_final_message

    def characters(self, most: int) -> int:
        """Counts all that the template is given, and stops once that is more than `most`. Each item
        of a list or an object counts as one character more."""
        size = len(self.messages)
        pending: list[Any] = [value for turn in self.messages for value in turn.values()]
        pending += [*self.tools, *self.template_arguments.values()]
        while pending and size <= most:
            if isinstance(value := pending.pop(), str):
                size += len(value)
            elif isinstance(value, dict | list):
                size += 1 + len(value)
                pending += [*value, *value.values()] if isinstance(value, dict) else value
        return size
