"""The served models, and the probes."""

from typing import Literal

from typing_extensions import TypedDict


class _BeyondOpenai(TypedDict, total=False):
    parent: str
    max_model_len: int
    commit: str | None
    start_token: str | None
    start_token_id: int | None
    dtype: str
    quantization: str | None
    runner: str
    runner_reason: str


class ModelCard(_BeyondOpenai):
    """Only an adapter has a `parent`. `--strict-openai` leaves out every optional key."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class ModelCards(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


class Healthy(TypedDict):
    status: Literal["ok"]


class Ready(TypedDict):
    status: Literal["ready"]
