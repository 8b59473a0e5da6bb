"""SGLang's replies."""

from typing import Literal

from typing_extensions import TypedDict

Triples = list[tuple[float | None, int, str | None]]


class SglangLength(TypedDict):
    type: Literal["length"]
    length: int


class SglangStop(TypedDict):
    type: Literal["stop"]
    matched: str | int | None


class _Logprobs(TypedDict, total=False):
    input_logprob_temperature: float
    input_token_logprobs: Triples
    input_top_logprobs: list[Triples | None]
    input_token_ids_logprobs: list[Triples | None]
    output_token_logprobs: Triples
    output_top_logprobs: list[Triples]
    output_token_ids_logprobs: list[Triples]
    input_top_logprobs_shape: tuple[int, int]
    input_top_logprobs_null_prefix: int
    input_top_logprobs_val_flat: list[float]
    input_top_logprobs_idx_flat: list[int]
    input_top_logprobs_val_flat_b64: str
    input_top_logprobs_idx_flat_b64: str
    input_top_logprobs_val_flat_b64_dtype: Literal["float32"]
    input_top_logprobs_idx_flat_b64_dtype: Literal["int32"]


class SglangMetaInfo(_Logprobs):
    """A token is a triple of its logprob, id and text."""

    id: str
    finish_reason: SglangLength | SglangStop
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


class SglangGeneration(TypedDict):
    text: str
    output_ids: list[int]
    meta_info: SglangMetaInfo


class SglangModelInfo(TypedDict):
    model_path: str
    is_generation: bool
