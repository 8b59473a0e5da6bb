"""What the ingress asks of the tokenizer service, and its answers."""

from dataclasses import dataclass, field, replace
from typing import Any

from workers.messages.jobs import Ids, Question
from workers.text.vocabulary import Vocabulary

# Requests wait only behind those of about their own `size`: up to each of these, and beyond.
LANE_SIZES = (16 << 10, 256 << 10)


@dataclass(frozen=True)
class Conversation:
    messages: tuple[dict[str, str], ...]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class EncodeRequest:
    sources: tuple[str | Conversation, ...]
    param: str  # the request field to blame
    max_chars: int
    special_tokens: bool = True
    offsets: bool = False
    # A model input must fit the window, and starts from BOS when it is empty.
    model_input: bool = True
    keep_last: int | None = None

    @property
    def size(self) -> int:
        return sum(map(_size, self.sources))


@dataclass(frozen=True)
class QuestionText:
    prompt: str | Conversation | Ids
    choices: tuple[str | Ids, ...]
    # Goes on from the text or the last message, so that many questions can hold one `prompt`.
    ending: str = ""

    def whole_prompt(self) -> str | Conversation | Ids:
        if isinstance(self.prompt, str):
            return self.prompt + self.ending
        if isinstance(self.prompt, Conversation) and self.ending:
            *earlier, last = self.prompt.messages
            last = last | {"content": last["content"] + self.ending}
            return replace(self.prompt, messages=(*earlier, last))
        return self.prompt


@dataclass(frozen=True)
class JoinRequest:
    questions: tuple[QuestionText, ...]
    max_chars: int
    special_tokens: bool | None = None  # by default, added to text but not to a conversation
    terminator: str = ""
    require_eos: bool = False
    most_ids: int | None = None  # the answer ends with the question that brings it to this many
    repeated_tokens: int = 0  # known beforehand to be in the contexts, which repeat one text

    @property
    def size(self) -> int:
        size = 0
        for question in self.questions:
            size += _size(question.prompt) + len(question.ending) + 64 * len(question.choices)
            if (size := size + sum(map(len, question.choices))) > LANE_SIZES[-1]:
                break
        return size


def _size(source: str | Conversation | Ids) -> int:
    """Roughly the work of tokenising it, in characters."""
    if isinstance(source, Conversation):
        return sum([len(message["content"]) + 64 for message in source.messages[:4096]])
    return len(source)


@dataclass(frozen=True)
class JoinedQuestion:
    question: Question
    prompt_tail: str  # prompt text that is scored as part of every choice

    @property
    def tokens(self) -> int:
        return len(self.question.context) + sum(map(len, self.question.choices))


@dataclass(frozen=True)
class TokenizerInfo:
    vocabulary: Vocabulary
    window: int
    commit: str | None
    version: str
    start_id: int | None
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    chat_template: str | None
