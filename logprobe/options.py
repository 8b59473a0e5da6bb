"""The keyword arguments of the Python client's methods, for type checkers and editors."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

from logprobe.scoring.shares import LengthNormalization


class _DetailOptions(TypedDict, total=False):
    tokens: bool
    top_k: int
    entropy: bool
    variance: bool
    rank: bool
    min_k: float | None
    progress: bool


class ConversationOptions(_DetailOptions, total=False):
    tools: Iterable[Any] | None
    chat_template_kwargs: Iterable[Any] | None


class ScoreOptions(_DetailOptions, total=False):
    words: bool
    start_token: str | int
    window: int | None
    stride: int | None


class _PromptOptions(TypedDict, total=False):
    system: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    progress: bool


class ChooseOptions(_PromptOptions, total=False):
    template: str | None
    chat: bool
    prefill: str | None
    choice_prefix: str | None
    terminator: str
    require_eos: bool
    length_normalization: LengthNormalization
    calibrate: str | None
    values: Iterable[float] | Mapping[Any, float] | None
    start_token: str | int
    tokens: bool


class ExtractOptions(_PromptOptions, total=False):
    max_tokens: int | None


class GenerateOptions(TypedDict, total=False):
    """The server's fields of these names."""

    top_k: int
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    allowed_token_ids: Sequence[int]
    min_tokens: int
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    skip_special_tokens: bool
