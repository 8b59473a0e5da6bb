"""What routes can reach: the settings, and the served models with their workers."""

import hashlib
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from serve_app import __version__
from serve_app.api.pipeline.spelling import Spelling
from serve_app.settings import Settings
from workers.messages.errors import RequestError
from workers.messages.jobs import Job
from workers.messages.namespace import Namespace
from workers.messages.reports import EngineInfo, Report
from workers.text.decoding import Prompt
from workers.text.requests import EncodeRequest, JoinedQuestion, JoinRequest, TokenizerInfo
from workers.text.vocabulary import Vocabulary


class Workers(Protocol):
    """One model's tokenizer service and engine. Each method may raise `RequestError`."""

    async def encode(self, request: EncodeRequest) -> list[Prompt]: ...

    async def join(self, request: JoinRequest) -> list[JoinedQuestion]: ...

    def run(self, job: Job) -> AsyncGenerator[list[Report], None]: ...

    async def can_answer(self) -> bool: ...


@dataclass(frozen=True)
class ServedModel:
    name: str
    tokenizer: TokenizerInfo
    engine: EngineInfo
    workers: Workers
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def vocabulary(self) -> Vocabulary:
        return self.tokenizer.vocabulary

    @property
    def window(self) -> int:
        return self.engine.window

    @cached_property
    def spelling(self) -> Spelling:
        return Spelling(self.vocabulary)

    @cached_property
    def id_spelling(self) -> Spelling:
        return Spelling(self.vocabulary, as_ids=True)

    @cached_property
    def fingerprint(self) -> str:
        namespace = Namespace(self.tokenizer.version)
        model = (self.name, *namespace.model_facts, self.tokenizer.chat_template)
        facts = (*model, self.engine.dtype, self.window, __version__)
        return "fp_" + hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


@dataclass
class Admission:
    requests: int = 0  # admitted and unfinished
    is_draining: bool = False


@dataclass(frozen=True)
class Service:
    settings: Settings
    models: dict[str, ServedModel]
    admission: Admission = field(default_factory=Admission)

    def model(self, name: str | None) -> ServedModel:
        if name is None and len(self.models) == 1:
            return next(iter(self.models.values()))
        if name is not None and name in self.models:
            return self.models[name]
        served = ", ".join(self.models)
        if name is None:
            raise RequestError(f"`model` is required; this server has: {served}.", "model")
        raise RequestError(
            f"The model {name[:200]!r} does not exist; this server has: {served}.",
            "model",
            status=404,
            code="model_not_found",
        )
