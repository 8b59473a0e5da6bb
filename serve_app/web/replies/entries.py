"""A token's entry, with the keys that each view adds, and what else several replies share."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from logprobe_workers.text.replies.delimiters import Region

FinishReason = Literal["stop", "length"]


class SpelledToken(TypedDict):
    token: str
    bytes: list[int]


class Alternative(SpelledToken):
    logprob: float


class NumberedToken(SpelledToken):
    id: int


class DrawableToken(NumberedToken):
    prob: float


class NucleusToken(NumberedToken):
    logprob: float
    nucleus_prob: float


class WatchedToken(NumberedToken):
    logprob: float
    rank: int
    in_top_p: NotRequired[bool]
    prob: NotRequired[float | None]


class Nucleus(TypedDict):
    size: int
    mass: float
    truncated: bool


class ViewKeys(TypedDict, total=False):
    id: int
    rank: int | None
    entropy: float | None
    text_offset: int
    byte_offset: int
    region: Region
    tool_call_index: int
    prob: float | None
    top_probs: list[DrawableToken] | None
    top_p_logprobs: list[NucleusToken] | None
    nucleus: Nucleus | None
    in_top_p: bool | None
    watched: list[WatchedToken] | None


class Entry(SpelledToken, ViewKeys):
    """One token. The optional keys come with the views. What the model would give is null for a
    prompt's first token, and `prob` and `top_probs` are null for all of a prompt."""

    logprob: float | None
    top_logprobs: list[Alternative] | None


class PromptLogprob(TypedDict):
    logprob: float
    rank: int
    decoded_token: str


PromptLogprobs = list[dict[str, PromptLogprob] | None]


class CachedTokens(TypedDict):
    cached_tokens: int


class ReasoningTokens(TypedDict):
    reasoning_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: NotRequired[CachedTokens]
    completion_tokens_details: NotRequired[ReasoningTokens]


class InputTokensDetails(CachedTokens):
    cache_write_tokens: int


class InputOutputUsage(TypedDict):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens_details: ReasoningTokens


class Fingerprinted(TypedDict):
    model: str
    system_fingerprint: str
