"""The two requests that every dialect is translated into: to generate, and to score choices.

They are made from a body alone, and nothing in them has been checked against a model. Each `param`
is the path of the field that a value came from, so that an error can name it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from logprobe_workers.messages.images import Images
from logprobe_workers.messages.jobs import Grammar, IdLists, Ids, Sampling, StopRules, Views
from logprobe_workers.text.chat.conversation import Conversation
from logprobe_workers.text.requests import QuestionText
from logprobe_workers.text.tokens.truncating import Truncation
from serve_app.api.replies.lazy_json import Json
from serve_app.settings import LogprobsMode

Value = TypeVar("Value", covariant=True)


@dataclass(frozen=True)
class Input(Generic[Value]):
    value: Value
    param: str


@dataclass(frozen=True)
class Concatenation:
    """Texts and ids in a row. Each text is tokenised alone; only the first gets special tokens."""

    parts: list[str | Ids]


class ScoreFrom(NamedTuple):
    """The first position of a prompt to score. One beyond the end scores nothing."""

    position: int = 1
    least_tokens: int = 0  # a shorter prompt is refused, in the name of `param`
    param: str = ""


@dataclass(frozen=True)
class PromptInput:
    """A `QuestionText` is a prompt with its continuation, where scoring begins by default."""

    source: str | Ids | Conversation | Concatenation | QuestionText
    param: str
    score_from: ScoreFrom | None = None
    # A list for each token from the lists' `start`, or else for each token that is scored.
    extra_ids: Input[IdLists] | None = None
    seed: int | None = None  # in place of the sampler's
    images: Images = ()  # of ids that a conversation has become


@dataclass(frozen=True)
class TextOptions:
    """How text becomes ids."""

    special_tokens: bool | None = None  # by default, added to a text but not to a conversation
    as_text: bool | None = None  # spelled control tokens are plain text; by default in messages
    offsets: bool = False
    truncation: Truncation | None = None  # to -1 tokens: as many as leave room to generate


@dataclass(frozen=True)
class ViewsRequest:
    """`Views`, with the parts that need the vocabulary still apart."""

    views: Views = field(default_factory=Views)
    extra_ids: tuple[Input[Sequence[int | str]], ...] = ()  # a text must be one token
    groups: tuple[Input[Ids | None], ...] = ()  # None is the tokens that begin a word

    def changed(self, **views: Any) -> "ViewsRequest":
        return replace(self, views=replace(self.views, **views))


@dataclass(frozen=True)
class ToolChoice:
    """Which calls a reply may make."""

    tools: Sequence[Json] = ()
    mode: Literal["auto", "none", "required"] = "auto"
    name: str | None = None  # of the one tool that is required
    parallel: bool = True

    @property
    def takes_calls(self) -> bool:
        return bool(self.tools) and self.mode != "none"


class ReplySize(NamedTuple):
    values: int = 0  # in JSON
    binary_bytes: int = 0


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """Score prompts, continue them, or both."""

    model: str | None
    adapter: Input[str] | None = None  # where a dialect names it apart from the model
    salt: str | None  # None shares no cache with any request
    prompts: Sequence[PromptInput]
    param: str  # of all the prompts
    text: TextOptions = TextOptions()
    stream: bool = False

    max_tokens: int | None  # None runs as far as the window and the limit on a reply allow
    allows_full_window: bool = False  # a prompt that fills it gets one token, which is never fed
    samples: int = 1
    sampling: Sampling = field(default_factory=Sampling)
    stops: StopRules = field(default_factory=StopRules)  # without the model's end-of-text ids
    sampling_prefix: str = ""  # of the paths of the ids in `sampling` and `stops`
    text_biases: Sequence[tuple[str, float]] = ()  # each goes to every token of its text
    eos: Literal["stop", "ignore", "ban"] = "stop"
    grammar: Grammar | None = None
    tool_choice: ToolChoice = ToolChoice()
    may_split: bool = True  # a conversation's reply into reasoning, content and calls

    views: ViewsRequest = ViewsRequest()  # of generated tokens
    logprobs_mode: LogprobsMode | None = "raw_logprobs"  # in this and the next, None is the flag's
    sampling_mask: bool | None = False
    routes_from: Input[int] | None = None  # the first position to give routed experts for
    prompt_views: ViewsRequest | None = None  # None leaves the prompts unscored
    prompt_follows_sampler: bool = False  # whether `--temper-prompt-logprobs` applies to those
    extra_ids_are_alternatives: bool = False  # a prompt's lists stand in for the best tokens
    skips_unscored: bool = False  # a prompt with no token to score is not run at all
    repeats_prompt: bool = False  # the reply grows with the prompts, even if they are unscored
    # Overrides the estimate of the reply's size, given the prompt views and the scored tokens.
    scored_size: Callable[[Views, int], ReplySize] | None = None


@dataclass(frozen=True, kw_only=True)
class ChoicesRequest:
    """Score each question's choices."""

    model: str | None
    salt: str
    questions: tuple[QuestionText, ...]
    param: str  # of all the questions
    text: TextOptions = TextOptions()
    terminator: str = ""
    require_eos: bool = False
    start_id: Input[int] | None = None
    shared_prompt: PromptInput | None = None  # every question repeats it
    in_small_rounds: bool = False  # so that its repeated tokens leave room in the backlog
    keeps_contexts: bool = False  # for the reply, whose limit on values they then count against
    views: ViewsRequest = ViewsRequest()
    tolerance: float | None = None  # with one, a choice is summed over all its tokenizations
    max_nodes: int | None = None  # of that search
