"""llama.cpp's replies."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from serve_app.web.replies.entries import DrawableToken, NumberedToken


class LlamaErrorDetails(TypedDict):
    code: int
    message: str
    type: Literal[
        "invalid_request_error",
        "exceed_context_size_error",
        "authentication_error",
        "not_found_error",
        "unavailable_error",
        "server_error",
    ]


class LlamaError(TypedDict):
    error: LlamaErrorDetails


class LlamaToken(NumberedToken):
    logprob: float


class LlamaEntry(LlamaToken):
    top_logprobs: list[LlamaToken]


class LlamaDrawnEntry(DrawableToken):
    top_probs: list[DrawableToken]


class LlamaTimings(TypedDict):
    cache_n: int
    prompt_n: int
    prompt_ms: float
    prompt_per_token_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_token_ms: float
    predicted_per_second: float


class _Text(TypedDict):
    index: int
    content: str
    tokens: list[int]
    completion_probabilities: NotRequired[list[LlamaEntry | LlamaDrawnEntry]]


class LlamaTokenEvent(_Text):
    stop: Literal[False]


class LlamaCompletion(_Text):
    stop: Literal[True]
    model: str
    stop_type: Literal["eos", "limit", "word"]
    stopping_word: str
    tokens_predicted: int
    tokens_evaluated: int
    truncated: bool
    timings: LlamaTimings


class LlamaDefaults(TypedDict):
    params: dict[str, Any]
    n_ctx: int


class LlamaModalities(TypedDict):
    vision: bool
    audio: bool


class LlamaProps(TypedDict):
    default_generation_settings: LlamaDefaults
    total_slots: int
    model_alias: str
    model_path: str
    modalities: LlamaModalities
    chat_template: str
    bos_token: str
    eos_token: str
    build_info: str
