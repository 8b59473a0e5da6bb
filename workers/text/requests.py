"""What the ingress asks of the tokenizer service, and its answers."""

from dataclasses import dataclass, field
from typing import Any

from workers.messages.jobs import Ids, Question
from workers.text.vocabulary import Vocabulary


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


@dataclass(frozen=True)
class QuestionText:
    prompt: str | Conversation | Ids
    choices: tuple[str | Ids, ...]


@dataclass(frozen=True)
class JoinRequest:
    questions: tuple[QuestionText, ...]
    max_chars: int
    special_tokens: bool | None = None  # by default, added to text but not to a conversation
    terminator: str = ""
    require_eos: bool = False


@dataclass(frozen=True)
class JoinedQuestion:
    question: Question
    prompt_tail: str  # prompt text that is scored as part of every choice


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
