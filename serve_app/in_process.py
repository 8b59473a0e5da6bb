"""The API, tokenizer and engine of one model in this process, without Ray or a port."""

import asyncio
import math
import sys
from collections.abc import AsyncGenerator, AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from huggingface_hub.utils.tqdm import disable_progress_bars
from starlette.applications import Starlette
from starlette.routing import BaseRoute

from logprobe_workers.checkpoints.checkpoint import commit_of, fetch, fetch_tokenizer
from logprobe_workers.checkpoints.contents import unchanged
from logprobe_workers.deployments.pixels import PixelLoader
from logprobe_workers.engine.startup.loading import load_engine
from logprobe_workers.machine import requested_threads
from logprobe_workers.messages.adapters import Adapter, MemoryStore
from logprobe_workers.messages.jobs import Job
from logprobe_workers.messages.options import ModelOptions
from logprobe_workers.messages.reports import Report
from logprobe_workers.messages.weights import Source, WeightLog, WeightsCommand
from logprobe_workers.text.requests import EncodeChoicesRequest, EncodeRequest, JoinedQuestion
from logprobe_workers.text.service import TextService
from logprobe_workers.text.tokens.decoding import Prompt
from serve_app.api.app import create_app
from serve_app.api.direct import DirectApi
from serve_app.api.http.endpoint import Endpoint
from serve_app.api.planning.service import ServedModel, Service
from serve_app.api.planning.weight_registry import WeightRegistry
from serve_app.comparing.engine import ComparedEngine
from serve_app.comparing.files import ComparedTokenizer, fetch_weights
from serve_app.settings import Settings

# The client's one way to the engine, for `logprobe.load` and `logprobe.compare`.
__all__ = [
    "ComparedEngine",
    "ComparedTokenizer",
    "LocalWorkers",
    "fetch_weights",
    "load_compared",
    "load_workers",
    "local_app",
    "local_service",
]


class LocalWorkers:
    def __init__(self, options: ModelOptions) -> None:
        self.text = TextService(options)
        # OpenMP keeps a team of threads for each thread that has used it, and a second team
        # slows the engine's own. This one ends with its thread.
        with ThreadPoolExecutor(1) as loader:
            self.engine = loader.submit(load_engine, options).result()
        self._pixels = PixelLoader(lambda image: asyncio.to_thread(self.text.with_inputs, image))

    async def encode(self, request: EncodeRequest) -> list[Prompt]:
        return await asyncio.to_thread(self.text.encode, request)

    async def encode_choices(self, request: EncodeChoicesRequest) -> list[JoinedQuestion]:
        return await asyncio.to_thread(self.text.encode_choices, request)

    def run(self, job: Job) -> AsyncGenerator[list[Report], None]:
        return self._pixels.run(job, self.engine.run)

    async def prepare(self, adapter: Adapter) -> None:
        await self.engine.prepare(adapter)

    async def command_one(self, command: WeightsCommand) -> Any:
        return await self.engine.command(command)

    async def command_all(self, command: WeightsCommand) -> list[Any]:
        answer = await self.engine.command(command)
        return [] if answer is None else [answer]

    async def can_answer(self) -> bool:
        try:
            self.engine.check_health(longest_step=math.inf)
        except RuntimeError:
            return False
        return True


def load_workers(options: ModelOptions) -> LocalWorkers:
    """Loads the tokenizer and the engine from one commit, for which the Hub is asked once."""
    path, tokenizer = fetch(options, weights=True), fetch_tokenizer(options)
    changes = {
        "revision": commit_of(path) or options.revision,
        "tokenizer": tokenizer and str(tokenizer),
        "threads": options.threads or requested_threads(),
    }
    with (
        disable_progress_bars(),  # all is downloaded by now
        unchanged(path, options.model, tokenizer, weights=True, code=options.trust_remote_code),
    ):
        return LocalWorkers(options.model_copy(update=changes))


def load_compared(options: ModelOptions, adapter_folder: str | None) -> ComparedEngine:
    """Loads a model's engine for `logprobe.compare`."""
    return ComparedEngine(load_workers(options).engine, adapter_folder)


async def local_service(settings: Settings, workers: LocalWorkers) -> Service:
    [model] = settings.models
    weights = None
    if model.weight_updates:
        log = WeightLog(MemoryStore(), "weights", sys.maxsize)  # parts would be joined by a copy
        weights = WeightRegistry(log, workers, settings.request_timeout, keeps_tensors=False)
    served = ServedModel(
        model.name, workers.text.info, workers.engine.info, workers, weights=weights
    )
    await served.load_configured(model.adapter_folders)
    return Service(settings, {model.name: served})


@asynccontextmanager
async def local_app(settings: Settings, workers: LocalWorkers) -> AsyncIterator[Starlette]:
    """Yields the API's application, and stops the engine at the end."""
    try:
        app = create_app(service := await local_service(settings, workers), _NoPages())
        app.state.update_weights = partial(_update_weights, service.model(None))
        app.state.direct = DirectApi(service)
        yield app
    finally:
        workers.engine.close()


async def _update_weights(
    model: ServedModel, source: Source, name: str | None, config: dict[str, Any] | None
) -> tuple[str, str]:
    """Updates from tensors that are not copied on the way. Returns the version and fingerprint."""
    assert model.weights is not None
    version = await model.weights.update(source, name, config)
    return version.name, model.at(version).fingerprint


class _NoPages:
    def routes(self, endpoints: list[Endpoint]) -> list[BaseRoute]:
        return []

    def is_public(self, path: str) -> bool:
        return False
