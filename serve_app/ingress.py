"""The ingress deployment: the HTTP API, wired to the other deployments' handles."""

import asyncio

from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from serve_app.api.app import create_app
from serve_app.api.service import ServedModel, Service
from serve_app.gateway import Gateway
from serve_app.settings import Settings


class Ingress:
    async def __init__(  # type: ignore[misc]  # Serve awaits constructors
        self, settings: Settings, workers: dict[str, tuple[DeploymentHandle, DeploymentHandle]]
    ) -> None:
        models = await asyncio.gather(*(_connect(name, *pair) for name, pair in workers.items()))
        self._service = Service(settings, {model.name: model for model in models})

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return create_app(self._service)


async def _connect(name: str, tokenizer: DeploymentHandle, engine: DeploymentHandle) -> ServedModel:
    gateway = Gateway(tokenizer, engine)
    return ServedModel(name, *await gateway.describe(), gateway)
