"""What a chat template does, learnt by rendering small conversations and never from its source."""

import os
import re
from dataclasses import dataclass
from functools import cached_property, lru_cache

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.text.chat.conversation import IMAGE_MARK, THINKING_SWITCHES, Json
from logprobe_workers.text.chat.template import ChatTemplate
from logprobe_workers.text.chat.turn_forms import SYSTEM_ROLES, with_arguments

# The texts of probe messages. Digits survive a template that changes the case, or escapes.
_QUESTION, _TEXT = "7301948265", "5928471036"
PROBE_CALL = {"name": "f4086215937", "arguments": {"a": "b"}}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}}
_TOOL = {"name": PROBE_CALL["name"], "description": "Does.", "parameters": _PARAMETERS}
_TOOLS = ({"type": "function", "function": _TOOL},)
_CALL_ID = "c12345678"  # Mistral's templates insist on nine characters
_MADE_UP_ROLE = "zyxxy"
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
THOUGHT_TAG = re.compile(r"<[^<>\s]*(think|thought|reason|channel)[^<>\s]*>", re.IGNORECASE)
_OPEN_THOUGHT = re.compile(r"<[\w:]*(think|thought|reason)\w*>\s*$", re.IGNORECASE)


@dataclass(frozen=True)
class MessageForm:
    """How a role's messages must be given for the template to show them."""

    role: str
    in_parts: bool = False

    def turn(self, content: str) -> Json:
        if IMAGE_MARK in content:
            return {"role": self.role, "content": _with_image_parts(content)}
        parts = [{"type": "text", "text": content}]
        return {"role": self.role, "content": parts if self.in_parts else content}


def _with_image_parts(content: str) -> list[Json]:
    pieces = filter(None, re.split(f"({IMAGE_MARK})", content))
    return [{"type": "image"} if x == IMAGE_MARK else {"type": "text", "text": x} for x in pieces]


@dataclass(frozen=True)
class PromptAdjustment:
    """How the generation prompt must end for a reply to stand where the template puts one."""

    cut: str = ""
    added: str = ""

    def after(self, prompt: str) -> str:
        return prompt.removesuffix(self.cut) + self.added if prompt.endswith(self.cut) else prompt


class Probes:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self.form = lru_cache(64)(self._form)
        self.knows = lru_cache(64)(self._knows)
        self.shows_system_messages = lru_cache(64)(self._shows_system_messages)
        self._shows_tool_in = lru_cache(4)(self._shows_tool)

    @cached_property
    def reasoning_key(self) -> str:
        reply = self.form("assistant").turn("!")
        for key in _REASONING_KEYS:
            if _TEXT in self._render([self._question, reply | {key: _TEXT}]):
                return key
        return _REASONING_KEYS[0]

    @cached_property
    def generation_prompt(self) -> str:
        return self._render([self._question], True)

    @cached_property
    def prompt_with_an_image(self) -> str:
        return self._render([self.form("user").turn(IMAGE_MARK + _QUESTION)], True)

    @cached_property
    def closing(self) -> str:
        """What follows the text of a reply."""
        return self._with_reply({}).partition(_TEXT)[2]

    @cached_property
    def markup_sample(self) -> str:
        """A sample of all that the template writes around messages."""
        instructed = [self.form("system").turn(_TEXT), self._question]
        return self._render(self._three_turns, True) + self._render(instructed, True)

    @cached_property
    def between_turns(self) -> str:
        """What the template writes from the end of a first message to the start of a third."""
        return self._render(self._three_turns).partition(_QUESTION)[2].rpartition(_QUESTION)[0]

    @cached_property
    def shows_tools(self) -> bool:
        return self.shows_tool(_TOOLS[0])

    def shows_tool(self, tool: Json) -> bool:
        """Whether the template shows a tool in this one's form: stored ones may lack a wrapper."""
        return self._shows_tool_in(tool.get("type") is not None, tool.get("function") is not None)

    @cached_property
    def wants_arguments_as_text(self) -> bool:
        """Whether arguments must be JSON text: some templates refuse an object, or `repr` it."""
        written = self._written_call(as_text=False)
        is_unfit = not written or repr(PROBE_CALL["arguments"]) in written
        return is_unfit and bool(self._written_call(as_text=True))

    @cached_property
    def written_call(self) -> str:
        """The rendered turn in which the assistant makes `PROBE_CALL`; empty if it is dropped."""
        return self.written(PROBE_CALL)

    @cached_property
    def text_around_tools(self) -> str:
        result = self.form("tool").turn(_TEXT) | {"tool_call_id": _CALL_ID}
        return self._render([*self._tool_turns, result], True, tools=_TOOLS)

    def written(self, call: Json) -> str:
        """Renders the turn in which the assistant makes this call of `PROBE_CALL`'s function."""
        return self._written_call(self.wants_arguments_as_text, call)

    def prompt_adjustment(self, variables: Json) -> PromptAdjustment:
        prompt = self._render([self._question], True, variables)
        before, found, _ = self._with_reply(variables).partition(_TEXT)
        if _OPEN_THOUGHT.search(before):  # the template takes a last reply for one to be continued
            before, found, _ = self._render(self._three_turns, False, variables).partition(_TEXT)
        if not (found and prompt):
            return PromptAdjustment()
        shared = len(os.path.commonprefix([prompt, before]))  # noqa: RUF071  # not paths
        change = PromptAdjustment(prompt[shared:], before[shared:])
        switches = {name: variables[name] for name in THINKING_SWITCHES if name in variables}
        if any(switches.values()):
            return change if change == PromptAdjustment(added=" ") else PromptAdjustment()
        if not change.cut:
            return change
        if not self._render([self._question], True, switches).endswith(change.cut):
            return PromptAdjustment()  # the caller's other variables have asked for it
        # The prompt has more than an earlier turn would. That is an open thought, unless a switch
        # has closed it, or the turns before are written otherwise too.
        thinking = variables | dict.fromkeys(THINKING_SWITCHES, True)
        has_switch = self._render([self._question], True, thinking) != prompt
        is_thought = change.cut.strip() and _QUESTION not in change.cut + change.added
        return change if is_thought and not has_switch else PromptAdjustment()

    @property
    def _question(self) -> Json:
        return self.form("user").turn(_QUESTION)

    @property
    def _three_turns(self) -> list[Json]:
        return [self._question, self.form("assistant").turn(_TEXT), self._question]

    @property
    def _tool_turns(self) -> list[Json]:
        """A question, and the call that the assistant makes."""
        return [self._question, self._calling(self.wants_arguments_as_text, PROBE_CALL)]

    def _calling(self, as_text: bool, function: Json) -> Json:
        call = {"id": _CALL_ID, "type": "function", "function": function}
        return self.form("assistant").turn("") | {"tool_calls": [with_arguments(call, as_text)]}

    def _written_call(self, as_text: bool, function: Json = PROBE_CALL) -> str:
        text = self._render([self._question, self._calling(as_text, function)], tools=_TOOLS)
        turn = text.rpartition(_QUESTION)[2]
        return turn if str(PROBE_CALL["name"]) in turn else ""

    def _shows_tool(self, has_type: bool, has_wrapper: bool) -> bool:
        tool: Json = {"type": "function"} if has_type else {}
        tool |= {"function": _TOOL} if has_wrapper else _TOOL
        return str(PROBE_CALL["name"]) in self._render([self._question], True, tools=(tool,))

    def _shows_system_messages(self, roles: tuple[str, ...]) -> bool:
        """Whether each system and developer message shows in a conversation of these roles."""
        turns = [self.form(role).turn(f"{_TEXT}{index}") for index, role in enumerate(roles)]
        text = self._render(turns)
        system = (index for index, role in enumerate(roles) if role in SYSTEM_ROLES)
        return all(f"{_TEXT}{index}" in text for index in system)

    def _with_reply(self, variables: Json) -> str:
        return self._render(self._three_turns[:2], False, variables)

    def _form(self, role: str) -> MessageForm:
        names = [role]
        if role in SYSTEM_ROLES:
            names = sorted(SYSTEM_ROLES, key=role.__ne__)
            names = names if self.knows("developer") else ["system"]
        forms = [MessageForm(name, in_parts) for name in names for in_parts in (False, True)]
        return next((form for form in forms if _TEXT in self._in_any_position(form)), forms[0])

    def _knows(self, role: str) -> bool:
        """Whether the template treats it otherwise than a role that is made up."""
        for in_parts in (False, True):
            real = self._in_any_position(MessageForm(role, in_parts))
            made_up = self._in_any_position(MessageForm(_MADE_UP_ROLE, in_parts))
            if _TEXT in real:
                return real.lower() != made_up.lower().replace(_MADE_UP_ROLE, role.lower())
        return False

    def _in_any_position(self, form: MessageForm) -> str:
        turn = form.turn(_TEXT)
        conversations = [[turn]]
        if form.role != "user":
            conversations += [turn, self._question], [self._question, turn]
        if form.role == "tool":
            conversations = [[*self._tool_turns, turn | {"tool_call_id": _CALL_ID}]]
        text = "".join(map(self._render, conversations))
        return "" if "'type': 'text'" in text else text  # it has printed the list of parts

    def _render(
        self,
        turns: list[Json],
        prompts: bool = False,
        variables: Json | None = None,
        tools: tuple[Json, ...] = (),
    ) -> str:
        """Renders the turns, or returns an empty text if the template refuses them."""
        try:
            dated = {"date_string": "2000-01-01"} | (variables or {})
            return self._template.apply(turns, prompts, dated, tools)
        except RequestError:
            return ""
