"""`/v1/models`, `/health` and `/ready`."""

import asyncio

from logprobe_workers.messages.errors import RequestError, shutting_down
from serve_app.api.planning.service import ServedModel, Service
from serve_app.api.replies.entries import Json


async def list_models(_: dict[str, str], service: Service) -> Json:
    """List the served models."""
    models = [*service.models.values(), *await service.adapters()]
    return {"object": "list", "data": [_card(model, service) for model in models]}


async def retrieve_model(parameters: dict[str, str], service: Service) -> Json:
    """Describe one served model."""
    return _card(await service.resolve(parameters["model"]), service)


async def health(_: dict[str, str], service: Service) -> Json:
    """Answer 200 once start-up has succeeded."""
    return {"status": "ok"}


async def ready(_: dict[str, str], service: Service) -> Json:
    """Answer 200 while every model that keeps a replica can answer, and 503 otherwise."""
    if service.admission.is_draining:
        raise shutting_down()
    kept = [service.models[model.name] for model in service.settings.models if model.min_replicas]
    if not all(await asyncio.gather(*(model.workers.can_answer() for model in kept))):
        # It needs no key, so it names no model.
        raise RequestError("A model has no working replica.", status=503, code="not_ready")
    return {"status": "ready"}


def _card(model: ServedModel, service: Service) -> Json:
    card = {"id": model.name, "object": "model", "created": model.created, "owned_by": "logprobe"}
    if service.settings.strict_openai:
        return card
    if model.base is not None:
        card["parent"] = model.base.name
    return card | {
        "max_model_len": model.window,
        "commit": model.tokenizer.commit,
        "start_token": model.tokenizer.start_token,
        "start_token_id": model.tokenizer.start_id,
        "dtype": model.engine.dtype,
        "quantization": model.engine.quantization,
        "runner": model.engine.runner,
        "runner_reason": model.engine.runner_reason,
    }
