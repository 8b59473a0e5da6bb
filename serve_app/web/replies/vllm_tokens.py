"""The reply of vLLM's `/inference/v1/generate`."""

from typing import NotRequired

from typing_extensions import TypedDict

from serve_app.web.replies.entries import Fingerprinted, FinishReason, PromptLogprobs, Usage


class RankedId(TypedDict):
    token_id: int
    logprob: float
    rank: int


class IdEntry(RankedId):
    top_logprobs: list[RankedId]


class IdLogprobs(TypedDict):
    content: list[IdEntry]


class IdChoice(TypedDict):
    index: int
    token_ids: list[int]
    finish_reason: FinishReason
    logprobs: IdLogprobs | None


class IdGeneration(Fingerprinted):
    """`prompt_token_id_logprobs` is a NumPy `.npy` file in base64."""

    request_id: str
    choices: list[IdChoice]
    usage: Usage
    prompt_logprobs: PromptLogprobs | None
    prompt_token_id_logprobs: str | None
    prompt_token_ids: NotRequired[list[int]]
