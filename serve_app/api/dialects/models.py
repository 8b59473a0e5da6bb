"""`/v1/models`, `/health` and `/ready`."""

import asyncio
from typing import Literal

from typing_extensions import TypedDict

from logprobe_workers.messages.errors import RequestError, shutting_down
from serve_app.api.http.endpoint import Query
from serve_app.api.planning.service import ServedModel, Service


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
    same_bits: bool
    same_bits_reason: str
    vision: bool
    vision_reason: str | None
    weight_version: str


class ModelCard(_BeyondOpenai):
    """Only an adapter has a `parent`, and only a model that takes updates a `weight_version`.
    `vision` says whether it takes images, and `vision_reason` why it does not.
    `--strict-openai` leaves out every optional key."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class ModelCards(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


class Status(TypedDict):
    status: Literal["ok", "ready"]


async def list_models(_: Query, service: Service) -> ModelCards:
    """List the served models."""
    models = [*service.models.values(), *await service.adapters()]
    return {"object": "list", "data": [await _card(model, service) for model in models]}


async def retrieve_model(query: Query, service: Service) -> ModelCard:
    """Describe one served model."""
    return await _card(await service.resolve(query["model"]), service)


async def health(_: Query, service: Service) -> Status:
    """Answer 200 once start-up has succeeded."""
    return {"status": "ok"}


async def ready(_: Query, service: Service) -> Status:
    """Answer 200 while every model that keeps a replica can answer, and 503 otherwise."""
    if service.state.is_draining:
        raise shutting_down()
    kept = [service.models[model.name] for model in service.settings.models if model.min_replicas]
    if not all(await asyncio.gather(*(model.workers.can_answer() for model in kept))):
        # It needs no key, so it names no model.
        raise RequestError("A model has no working replica.", status=503, code="not_ready")
    return {"status": "ready"}


async def _card(model: ServedModel, service: Service) -> ModelCard:
    card = ModelCard(id=model.name, object="model", created=model.created, owned_by="logprobe")
    if service.settings.strict_openai:
        return card
    if model.base is not None:
        card["parent"] = model.base.name
    if model.weights is not None:
        card["weight_version"] = (await model.weights.newest()).version.name
    return card | {
        "max_model_len": model.window,
        "commit": model.tokenizer.commit,
        "start_token": model.tokenizer.start_token,
        "start_token_id": model.tokenizer.start_id,
        "dtype": model.engine.dtype,
        "quantization": model.engine.quantization,
        "runner": model.engine.runner,
        "runner_reason": model.engine.runner_reason,
        "same_bits": model.engine.varies_because is None,
        "same_bits_reason": model.engine.same_bits_reason,
        "vision": model.cannot_see_because is None,
        "vision_reason": model.cannot_see_because,
    }
