"""What the ingress asks of the tokenizer service, and its answers."""

from dataclasses import dataclass, field, replace

from logprobe_workers.messages.images import NO_VISION_TOWER, USUAL_MAX_PIXELS, ImageFile
from logprobe_workers.messages.jobs import Ids, Question
from logprobe_workers.messages.replies import ReplyFormat
from logprobe_workers.text.chat.conversation import Conversation
from logprobe_workers.text.tokens.truncating import Truncation
from logprobe_workers.text.tokens.vocabulary import Vocabulary

# The tokenizer has a queue for requests up to each of these sizes, and one for larger ones.
LANE_SIZES = (16 << 10, 256 << 10)


@dataclass(frozen=True)
class EncodeRequest:
    sources: tuple[str | Conversation, ...]
    params: tuple[str, ...]  # the request field of each, for errors
    max_chars: int
    special_tokens: bool = True
    offsets: bool = False
    # A prompt for the model must fit the window, and starts from BOS when it is empty.
    must_fit: bool = True
    truncation: Truncation | None = None
    as_text: bool = False  # escape the control tokens that the user's text spells
    window: int | None = None  # the engine's, which may be shorter than the model's own
    max_image_pixels: int = USUAL_MAX_PIXELS

    @property
    def images(self) -> list[ImageFile]:
        return [file for source in self.sources for file in images_of(source)]

    @property
    def size(self) -> int:
        return sum(map(_size, self.sources))


@dataclass(frozen=True)
class Pair:
    """What a reranker judges, and the most tokens that each part may keep."""

    query: str
    document: str
    instruction: str | None = None
    query_tokens: int | None = None
    document_tokens: int | None = None
    prompt_tokens: int | None = None  # only the document is cut for it; -1 is the window
    query_param: str = "query"
    images: tuple[ImageFile, ...] = ()  # of the document, which has an `IMAGE_MARK` for each


@dataclass(frozen=True)
class QuestionText:
    """A prompt and its choices, not yet tokenised. With no choices, what is scored is a text from
    its second token, a conversation's last turn, or no and yes for a pair."""

    prompt: str | Conversation | Ids | Pair
    choices: tuple[str | Ids, ...]
    param: str = "prompt"  # the request fields of those two, for errors
    choices_param: str = "choices"
    # Goes on from the text or the last message, so that many questions can hold one `prompt`.
    ending: str = ""

    def whole_prompt(self) -> str | Conversation | Ids:
        assert not isinstance(self.prompt, Pair)
        if isinstance(self.prompt, str):
            return self.prompt + self.ending
        if isinstance(self.prompt, Conversation) and self.ending:
            *earlier, last = self.prompt.messages
            last = last | {"content": last["content"] + self.ending}
            return replace(self.prompt, messages=(*earlier, last))
        return self.prompt


@dataclass(frozen=True)
class EncodeChoicesRequest:
    questions: tuple[QuestionText, ...]
    max_chars: int
    special_tokens: bool | None = None  # by default, added to text but not to a conversation
    terminator: str = ""
    require_eos: bool = False
    most_ids: int | None = None  # the answer ends with the question that brings it to this many
    shared_prompt_tokens: int = 0  # in all contexts together, known beforehand
    as_text: bool | None = False  # as in `EncodeRequest`; None escapes conversations only
    window: int | None = None
    start_id: int | None = None  # begins each prompt, in place of what the tokenizer would add
    max_image_pixels: int = USUAL_MAX_PIXELS

    @property
    def images(self) -> list[ImageFile]:
        return [file for question in self.questions for file in images_of(question.prompt)]

    @property
    def size(self) -> int:
        size = 0
        for question in self.questions:
            size += _size(question.prompt) + len(question.ending) + 64 * len(question.choices)
            if (size := size + sum(map(len, question.choices))) > LANE_SIZES[-1]:
                break
        return size


def images_of(source: object) -> tuple[ImageFile, ...]:
    return source.images if isinstance(source, (Conversation, Pair)) else ()


def _size(source: str | Conversation | Ids | Pair) -> int:
    """Roughly the work of tokenising it, in characters."""
    if isinstance(source, Conversation):
        return source.characters(LANE_SIZES[-1]) + 64 * len(source.messages)
    if isinstance(source, Pair):
        return len(source.query) + len(source.document) + len(source.instruction or "")
    return len(source)


@dataclass(frozen=True)
class JoinedQuestion:
    question: Question
    prompt_tail: str  # prompt text that is scored as part of every choice


@dataclass(frozen=True)
class TokenizerInfo:
    vocabulary: Vocabulary
    window: int
    commit: str | None
    identity: str
    start_id: int | None
    start_token: str | None
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    chat_template: str | None
    turn_end_id: int | None = None  # the special token with which the template closes a reply
    adds_leading_space: bool = False  # whether a reply's first space belongs to the template
    shows_tools: bool = False
    shows_calls: bool = False  # those of earlier turns
    reply_format: ReplyFormat = field(default_factory=ReplyFormat)
    cannot_see_because: str | None = NO_VISION_TOWER

    @property
    def reply_end_ids(self) -> frozenset[int]:
        """The tokens that end a reply, besides the end-of-text ids."""
        ends = self.reply_format.end_ids
        return ends if self.turn_end_id is None else ends | {self.turn_end_id}
