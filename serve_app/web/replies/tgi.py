"""Text Generation Inference's replies."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict


class TgiError(TypedDict):
    error: str
    error_type: Literal["validation", "unauthorized", "overloaded", "generation"]


class TgiPromptToken(TypedDict):
    id: int
    text: str
    logprob: float | None


class TgiToken(TypedDict):
    id: int
    text: str
    logprob: float
    special: bool


class _Ending(TypedDict):
    finish_reason: Literal["length", "eos_token", "stop_sequence"]
    generated_tokens: int
    seed: int | None


class TgiDetails(_Ending):
    prefill: list[TgiPromptToken]
    tokens: list[TgiToken]
    top_tokens: NotRequired[list[list[TgiToken]]]


class TgiGeneration(TypedDict):
    generated_text: str
    details: NotRequired[TgiDetails]


class TgiStreamDetails(_Ending):
    input_length: int


class TgiEvent(TypedDict):
    index: int
    token: TgiToken
    top_tokens: NotRequired[list[TgiToken]]
    generated_text: str | None
    details: TgiStreamDetails | None


class TgiInfo(TypedDict):
    model_id: str
    model_sha: str | None
    model_dtype: str
    model_device_type: str
    model_pipeline_tag: Literal["text-generation"]
    max_concurrent_requests: int
    max_best_of: int
    max_stop_sequences: int
    max_input_length: int
    max_input_tokens: int
    max_total_tokens: int
    max_client_batch_size: int
    router: str
    version: str
