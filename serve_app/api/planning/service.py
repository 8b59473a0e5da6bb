"""What routes can reach: the settings, and the served models with their workers."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

from logprobe_workers.messages.adapters import Adapter
from logprobe_workers.messages.errors import RequestError, StartupError, invalid
from logprobe_workers.messages.identity import fingerprint
from logprobe_workers.messages.jobs import Job
from logprobe_workers.messages.reports import EngineInfo, Report
from logprobe_workers.messages.weights import JobWeights, WeightVersion
from logprobe_workers.text.requests import (
    EncodeChoicesRequest,
    EncodeRequest,
    JoinedQuestion,
    TokenizerInfo,
)
from logprobe_workers.text.tokens.decoding import Prompt
from logprobe_workers.text.tokens.vocabulary import Vocabulary
from serve_app.api.planning.adapter_files import read_adapter
from serve_app.api.planning.adapter_registry import AdapterRegistry, RegisteredAdapter
from serve_app.api.planning.requests import Input
from serve_app.api.planning.weight_registry import WeightRegistry
from serve_app.api.replies.spelling import Spelling
from serve_app.settings import LONGEST_ADAPTER_NAME, Settings


class ModelClient(Protocol):
    """The way to one model's tokenizer and engine. Each method may raise `RequestError`."""

    async def encode(self, request: EncodeRequest) -> list[Prompt]: ...

    async def encode_choices(self, request: EncodeChoicesRequest) -> list[JoinedQuestion]: ...

    def run(self, job: Job) -> AsyncGenerator[list[Report], None]: ...

    async def prepare(self, adapter: Adapter) -> None:
        """Has the engine's replicas load an adapter."""

    async def can_answer(self) -> bool: ...


@dataclass(frozen=True)
class ServedModel:
    name: str
    tokenizer: TokenizerInfo
    engine: EngineInfo
    workers: ModelClient
    created: int = field(default_factory=lambda: int(time.time()))
    registry: AdapterRegistry = field(default_factory=AdapterRegistry)
    compiled_templates: set[str] = field(default_factory=set)  # for splitting its replies
    weights: WeightRegistry | None = None  # if it takes updates
    version: WeightVersion = field(default_factory=WeightVersion)
    _spellings: dict[bool, Spelling] = field(default_factory=dict)  # which its copies share
    # If it is an adapter of another:
    adapter: Adapter | None = None
    base: "ServedModel | None" = None

    def adapted(self, entry: RegisteredAdapter) -> "ServedModel":
        return replace(
            self, name=entry.name, created=entry.created, adapter=entry.adapter, base=self
        )

    def at(self, version: WeightVersion) -> "ServedModel":
        return self if version == self.version else replace(self, version=version)

    async def with_newest_weights(self) -> tuple["ServedModel", JobWeights | None]:
        """Returns the model as a job would find it now, and what the job says of its weights. It
        waits while the model is paused, and a trainer may replace its adapter meanwhile."""
        if self.weights is None:
            return self, None
        model, weights = self, await self.weights.for_job()
        if self.base is not None and (registered := await self.registry.find(self.name)):
            model = self.base.adapted(registered)
        return model.at(weights.version), weights

    async def load_configured(self, paths: dict[str, str]) -> None:
        """Loads the adapters of `lora_modules`, once for each registry: a later ingress must not
        read changed files, or undo a load or an unload."""
        if paths and not await self.registry.has_configured():
            for name, path in paths.items():
                try:
                    files = await asyncio.to_thread(read_adapter, path)
                    await self.registry.put(name, files, True, self.workers.prepare)
                except RequestError as error:
                    raise StartupError(f"lora_modules: {name}={path}: {error}") from error
            await self.registry.mark_configured()
        await self.registry.open()

    async def collect(self, job: Job) -> list[Report]:
        """Runs a job to its end, and returns its reports in the order of their indices."""
        async with aclosing(self.workers.run(job)) as batches:
            reports = [report async for batch in batches for report in batch]
        return sorted(reports, key=lambda report: report.index)

    @property
    def vocabulary(self) -> Vocabulary:
        return self.tokenizer.vocabulary

    @property
    def window(self) -> int:
        return self.engine.window

    @property
    def cannot_see_because(self) -> str | None:
        return self.engine.cannot_see_because or self.tokenizer.cannot_see_because

    @property
    def spelling(self) -> Spelling:
        return self._spelling(as_ids=False)

    @property
    def id_spelling(self) -> Spelling:
        return self._spelling(as_ids=True)

    @cached_property
    def fingerprint(self) -> str:
        adapter = self.adapter.digest if self.adapter else None
        return fingerprint(
            self.tokenizer.identity, self.engine.identity, adapter, self.version.digest
        )

    def _spelling(self, as_ids: bool) -> Spelling:
        if as_ids not in self._spellings:
            self._spellings[as_ids] = Spelling(self.vocabulary, as_ids=as_ids)
        return self._spellings[as_ids]


@dataclass
class IngressState:
    requests: int = 0  # admitted and unfinished
    is_draining: bool = False


@dataclass(frozen=True)
class Service:
    settings: Settings
    models: dict[str, ServedModel]
    state: IngressState = field(default_factory=IngressState)

    async def resolve(self, name: str | None, adapter: Input[str] | None = None) -> ServedModel:
        """Finds a base model, or an adapter with the weights that its name has now."""
        if adapter is None:
            is_base = name is None or name in self.models
            return (None if is_base else await self.find_adapter(name or "")) or self.model(name)
        if (adapted := await self.find_adapter(adapter.value)) is None:
            raise no_such_adapter(adapter)
        if name not in (None, adapted.name) and self.model(name) is not adapted.base:
            raise invalid(adapter.param, f"is {adapted.name!r}, an adapter of another model")
        return adapted

    async def find_adapter(self, name: str) -> ServedModel | None:
        if self.settings.has_adapters and len(name) <= LONGEST_ADAPTER_NAME:
            for base in self.models.values():
                if (registered := await base.registry.find(name)) is not None:
                    return base.adapted(registered)
        return None

    async def adapters(self) -> list[ServedModel]:
        bases = self.models.values() if self.settings.has_adapters else ()
        return [base.adapted(entry) for base in bases for entry in await base.registry.all()]

    def policy(self, name: str | None) -> ServedModel:
        """Finds a base model. Trainers name none, and mean the only one that takes updates."""
        live = [model for model in self.models.values() if model.weights is not None]
        return live[0] if name is None and len(live) == 1 else self.model(name)

    def model(self, name: str | None) -> ServedModel:
        """Finds a base model."""
        if name is None and len(self.models) == 1:
            return next(iter(self.models.values()))
        if name is not None and name in self.models:
            return self.models[name]
        served = ", ".join(self.models)
        if name is None:
            raise invalid("model", f"is required; this server has: {served}")
        raise RequestError(
            f"The model {name[:200]!r} does not exist; this server has: {served}.",
            "model",
            status=404,
            code="model_not_found",
        )


def no_such_adapter(name: Input[str]) -> RequestError:
    message = f"No adapter is named {name.value[:200]!r}."
    return RequestError(message, name.param, 404, "model_not_found")
