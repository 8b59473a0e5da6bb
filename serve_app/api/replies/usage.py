"""A request's count of tokens, and the two forms of `usage` in which OpenAI's routes give it."""

from dataclasses import dataclass
from typing import NotRequired

from typing_extensions import TypedDict


@dataclass
class TokenCounts:
    prompt: int  # each prompt once, however many samples or choices it has
    computed: int = 0  # those of them that ran through the model
    completion: int = 0
    reasoning: int | None = None  # counted only where the reply is split

    @property
    def cached(self) -> int:
        return max(0, self.prompt - self.computed)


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


def usage(counts: TokenCounts) -> Usage:
    written = Usage(
        prompt_tokens=counts.prompt,
        completion_tokens=counts.completion,
        total_tokens=counts.prompt + counts.completion,
        prompt_tokens_details={"cached_tokens": counts.cached},
    )
    if counts.reasoning is not None:
        written["completion_tokens_details"] = {"reasoning_tokens": counts.reasoning}
    return written


def input_output_usage(counts: TokenCounts) -> InputOutputUsage:
    """The form of Responses and Decisions. Every token that is computed is also cached."""
    written = counts.prompt - counts.cached
    return InputOutputUsage(
        input_tokens=counts.prompt,
        output_tokens=counts.completion,
        total_tokens=counts.prompt + counts.completion,
        input_tokens_details={"cached_tokens": counts.cached, "cache_write_tokens": written},
        output_tokens_details={"reasoning_tokens": counts.reasoning or 0},
    )
