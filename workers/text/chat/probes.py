"""What a chat template does, learnt by rendering small conversations and never from its source."""

import os
import re
from dataclasses import dataclass
from functools import cached_property, lru_cache

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.text.chat.conversation import THINKING_SWITCHES
from logprobe_workers.text.chat.template import ChatTemplate, Turn
from logprobe_workers.text.chat.turn_forms import INSTRUCTING_ROLES, with_arguments

# Digits survive a template that changes the case, or escapes.
_ASKED, _SAID = "7301948265", "5928471036"
PROBE_CALL = {"name": "f4086215937", "arguments": {"a": "b"}}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}}
_TOOL = {"name": PROBE_CALL["name"], "description": "Does.", "parameters": _PARAMETERS}
_TOOLS = ({"type": "function", "function": _TOOL},)
_CALL_ID = "c12345678"  # Mistral's templates insist on nine characters
_NO_ROLE = "zyxxy"
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
THOUGHT_TAG = re.compile(r"<[^<>\s]*(think|thought|reason|channel)[^<>\s]*>", re.IGNORECASE)
_OPEN_THOUGHT = re.compile(r"<[\w:]*(think|thought|reason)\w*>\s*$", re.IGNORECASE)


@dataclass(frozen=True)
class Form:
    """How a role's messages must be given for the template to show them."""

    role: str
    in_parts: bool = False

    def turn(self, content: str) -> Turn:
        parts = [{"type": "text", "text": content}]
        return {"role": self.role, "content": parts if self.in_parts else content}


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
        self.shows_instructions = lru_cache(64)(self._shows_instructions)
        self._shows_tool_in = lru_cache(4)(self._shows_tool)

    @cached_property
    def reasoning_key(self) -> str:
        reply = self.form("assistant").turn("!")
        for key in _REASONING_KEYS:
            if _SAID in self._render([self._question, reply | {key: _SAID}]):
                return key
        return _REASONING_KEYS[0]

    @cached_property
    def generation_prompt(self) -> str:
        return self._render([self._question], True)

    @cached_property
    def closing(self) -> str:
        """What follows the text of a reply."""
        return self._with_reply({}).partition(_SAID)[2]

    @cached_property
    def own_text(self) -> str:
        """A sample of all that the template writes around messages."""
        turns = [self._question, self.form("assistant").turn(_SAID), self._question]
        instructed = [self.form("system").turn(_SAID), self._question]
        return self._render(turns, True) + self._render(instructed, True)

    @cached_property
    def between_turns(self) -> str:
        """What the template writes from the end of a first message to the start of a third."""
        turns = [self._question, self.form("assistant").turn(_SAID), self._question]
        return self._render(turns).partition(_ASKED)[2].rpartition(_ASKED)[0]

    @cached_property
    def shows_tools(self) -> bool:
        return self.shows_tool(_TOOLS[0])

    def shows_tool(self, tool: Turn) -> bool:
        """Whether the template shows a tool in this one's form: stored ones may lack a wrapper."""
        return self._shows_tool_in(tool.get("type") is not None, tool.get("function") is not None)

    @cached_property
    def wants_arguments_as_text(self) -> bool:
        """DeepSeek's templates refuse an object, and some others print it as Python does."""
        written = self._written_call(as_text=False)
        is_unfit = not written or repr(PROBE_CALL["arguments"]) in written
        return is_unfit and bool(self._written_call(as_text=True))

    @cached_property
    def written_call(self) -> str:
        """The turn in which the assistant has made `PROBE_CALL`; empty if it would not show."""
        return self.written(PROBE_CALL)

    @cached_property
    def text_around_tools(self) -> str:
        result = self.form("tool").turn(_SAID) | {"tool_call_id": _CALL_ID}
        return self._render([self._question, self._call, result], True, tools=_TOOLS)

    def written(self, call: Turn) -> str:
        """The turn in which the assistant has made this call of `PROBE_CALL`'s function."""
        return self._written_call(self.wants_arguments_as_text, call)

    def prompt_adjustment(self, variables: Turn) -> PromptAdjustment:
        prompt = self._render([self._question], True, variables)
        before, found, _ = self._with_reply(variables).partition(_SAID)
        if _OPEN_THOUGHT.search(before):  # the template takes a last reply for one to be continued
            turns = [self._question, self.form("assistant").turn(_SAID), self._question]
            before, found, _ = self._render(turns, False, variables).partition(_SAID)
        if not (found and prompt):
            return PromptAdjustment()
        shared = len(os.path.commonprefix([prompt, before]))  # noqa: RUF071  # they are no paths
        place = PromptAdjustment(prompt[shared:], before[shared:])
        switches = {name: variables[name] for name in THINKING_SWITCHES if name in variables}
        if any(switches.values()):
            return place if place == PromptAdjustment(added=" ") else PromptAdjustment()
        if not place.cut:
            return place
        if not self._render([self._question], True, switches).endswith(place.cut):
            return PromptAdjustment()  # the caller's other variables have asked for it
        # The prompt has more than an earlier turn would. That is an open thought, unless a switch
        # has closed it, or the turns before are written otherwise too.
        thinking = variables | dict.fromkeys(THINKING_SWITCHES, True)
        has_switch = self._render([self._question], True, thinking) != prompt
        is_thought = place.cut.strip() and _ASKED not in place.cut + place.added and not has_switch
        return place if is_thought else PromptAdjustment()

    @property
    def _question(self) -> Turn:
        return self.form("user").turn(_ASKED)

    @property
    def _call(self) -> Turn:
        return self._calling(self.wants_arguments_as_text)

    def _calling(self, as_text: bool, function: Turn = PROBE_CALL) -> Turn:
        call = {"id": _CALL_ID, "type": "function", "function": function}
        return self.form("assistant").turn("") | {"tool_calls": [with_arguments(call, as_text)]}

    def _written_call(self, as_text: bool, function: Turn = PROBE_CALL) -> str:
        text = self._render([self._question, self._calling(as_text, function)], tools=_TOOLS)
        turn = text.rpartition(_ASKED)[2]
        return turn if str(PROBE_CALL["name"]) in turn else ""

    def _shows_tool(self, has_type: bool, has_wrapper: bool) -> bool:
        tool: Turn = {"type": "function"} if has_type else {}
        tool |= {"function": _TOOL} if has_wrapper else _TOOL
        return str(PROBE_CALL["name"]) in self._render([self._question], True, tools=(tool,))

    def _shows_instructions(self, roles: tuple[str, ...]) -> bool:
        """Whether each system and developer message shows in a conversation of these roles."""
        turns = [self.form(role).turn(f"{_SAID}{place}") for place, role in enumerate(roles)]
        text = self._render(turns)
        instructing = (place for place, role in enumerate(roles) if role in INSTRUCTING_ROLES)
        return all(f"{_SAID}{place}" in text for place in instructing)

    def _with_reply(self, variables: Turn) -> str:
        return self._render([self._question, self.form("assistant").turn(_SAID)], False, variables)

    def _form(self, role: str) -> Form:
        names = [role]
        if role in INSTRUCTING_ROLES:
            names = sorted(INSTRUCTING_ROLES, key=role.__ne__)
            names = names if self.knows("developer") else ["system"]
        forms = [Form(name, in_parts) for name in names for in_parts in (False, True)]
        return next((form for form in forms if _SAID in self._in_any_place(form)), forms[0])

    def _knows(self, role: str) -> bool:
        """Whether the template treats it otherwise than a role that is made up."""
        for in_parts in (False, True):
            own, other = (self._in_any_place(Form(name, in_parts)) for name in (role, _NO_ROLE))
            if _SAID in own:
                return own.lower() != other.lower().replace(_NO_ROLE, role.lower())
        return False

    def _in_any_place(self, form: Form) -> str:
        turn = form.turn(_SAID)
        places = [[turn]]
        if form.role != "user":
            places += [turn, self._question], [self._question, turn]
        if form.role == "tool":
            places = [[self._question, self._call, turn | {"tool_call_id": _CALL_ID}]]
        text = "".join(map(self._render, places))
        return "" if "'type': 'text'" in text else text  # it has printed the list of parts

    def _render(
        self,
        turns: list[Turn],
        prompts: bool = False,
        variables: Turn | None = None,
        tools: tuple[Turn, ...] = (),
    ) -> str:
        """Empty if the template refuses."""
        try:
            dated = {"date_string": "2000-01-01"} | (variables or {})
            return self._template.apply(turns, prompts, dated, tools)
        except RequestError:
            return ""
