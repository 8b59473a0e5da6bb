"""`/v1/models` and `/health`."""

from serve_app.api.pipeline.entries import Json
from serve_app.api.pipeline.service import ServedModel, Service


async def list_models(_: dict[str, str], service: Service) -> Json:
    """List the served models."""
    return {"object": "list", "data": [_card(model, service) for model in service.models.values()]}


async def retrieve_model(parameters: dict[str, str], service: Service) -> Json:
    """Describe one served model."""
    return _card(service.model(parameters["model"]), service)


async def health(_: dict[str, str], service: Service) -> Json:
    """Answer 200 once start-up has succeeded."""
    return {"status": "ok"}


def _card(model: ServedModel, service: Service) -> Json:
    card = {"id": model.name, "object": "model", "created": model.created, "owned_by": "logprobe"}
    if service.settings.strict_openai:
        return card
    return card | {
        "max_model_len": model.window,
        "commit": model.tokenizer.commit,
        "dtype": model.engine.dtype,
        "runner": model.engine.runner,
        "runner_reason": model.engine.runner_reason,
    }
