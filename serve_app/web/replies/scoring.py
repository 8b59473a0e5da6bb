"""The routes that only score: choices, decisions, columns of logprobs, and rerank."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from serve_app.web.replies.entries import Entry, Fingerprinted, InputOutputUsage, Usage


class Bounds(TypedDict):
    lower: float
    upper: float
    converged: bool


class ScoredChoice(TypedDict):
    index: int
    text: str
    logprob: float
    absolute_prob: float
    relative_prob: float
    is_greedy: bool
    tokens: list[Entry]
    bounds: NotRequired[Bounds]


class QuestionResult(TypedDict):
    index: int
    best_index: int
    best_text: str
    total_prob: float
    prompt_tail: str
    warnings: list[str]
    choices: list[ScoredChoice]


class QuestionResults(Fingerprinted):
    object: Literal["list"]
    data: list[QuestionResult]
    usage: Usage


class PredicateAnswer(TypedDict):
    type: Literal["predicate"]
    name: str | None
    probability: float


class OptionProbability(TypedDict):
    value: str | bool
    probability: float


class ChoiceAnswer(TypedDict):
    type: Literal["choice"]
    name: str | None
    choice: str | bool
    confidence: float
    probabilities: list[OptionProbability]


class LevelProbability(TypedDict):
    value: int
    label: str
    probability: float


class ScoreAnswer(TypedDict):
    type: Literal["score"]
    name: str | None
    score: float
    confidence: float
    probabilities: list[LevelProbability]


class Decisions(TypedDict):
    model: str
    answers: list[PredicateAnswer | ChoiceAnswer | ScoreAnswer]
    usage: InputOutputUsage


class Columns(Fingerprinted):
    """A row for each scored token. Sequence i has the rows from `offsets[i]` to `offsets[i+1]`."""

    usage: Usage
    offsets: list[int]
    starts: list[int]
    ids: list[int]
    logprobs: list[float]
    top_ids: NotRequired[list[list[int]]]
    top_logprobs: NotRequired[list[list[float]]]
    entropy: NotRequired[list[float]]
    variance: NotRequired[list[float]]
    group_logprobs: NotRequired[list[list[float]]]
    watched_offsets: NotRequired[list[int]]
    watched_logprobs: NotRequired[list[float]]


class PairUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class _OfPairs(TypedDict):
    id: str
    model: str
    usage: PairUsage


class DocumentText(TypedDict):
    text: str


class RankedDocument(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[DocumentText]


class Ranking(_OfPairs):
    results: list[RankedDocument]


class PairScore(TypedDict):
    index: int
    object: Literal["score"]
    score: float


class PairScores(_OfPairs):
    object: Literal["list"]
    data: list[PairScore]
