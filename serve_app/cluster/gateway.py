"""Calls to one model's tokenizer service and engine replicas, through Serve's handles."""

import asyncio
import contextlib
import contextvars
import json
import os
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import grpc  # type: ignore[import-untyped]
from ray import serve
from ray.exceptions import ObjectLostError, RayActorError, RayTaskError, TaskCancelledError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from logprobe_workers.deployments.pinning import COMMIT, ENGINE, TOKENIZER, Pins
from logprobe_workers.messages.adapters import Adapter
from logprobe_workers.messages.errors import ENGINE_STOPPED, ENGINE_UNAVAILABLE, RequestError
from logprobe_workers.messages.identity import MODEL_CHANGED
from logprobe_workers.messages.images import Image
from logprobe_workers.messages.jobs import Job
from logprobe_workers.messages.reports import EngineInfo, ReplicaState
from logprobe_workers.messages.weights import WeightsCommand
from logprobe_workers.text.requests import (
    EncodeChoicesRequest,
    EncodeRequest,
    JoinedQuestion,
    TokenizerInfo,
)
from logprobe_workers.text.tokens.decoding import Prompt
from serve_app.cluster import private_ray
from serve_app.dispatch.dispatcher import Attempts, Batches, Dispatcher, ReplicaLostError
from serve_app.dispatch.placement import Placement, Placer, RoutingHint
from serve_app.settings import ModelSettings

Handle = DeploymentHandle[Any]

_DEATHS = (RayActorError, ObjectLostError, TaskCancelledError, grpc.RpcError)
_LEAVING = (MODEL_CHANGED, ENGINE_STOPPED)
_ENGINE_INFO = "engine"
_BROADCAST_SECONDS = 5
_UPDATE_POLL_SECONDS = 0.5


class Gateway:
    def __init__(
        self,
        model: ModelSettings,
        tokenizer: Handle,
        engine: Handle,
        pins: Pins,
        on_retry: Callable[[], None],
    ) -> None:
        self._tokenizer, self._engine = _with_transport(tokenizer), _with_transport(engine)
        self._encode, self._encode_choices = self._tokenizer.encode, self._tokenizer.encode_choices
        self._run = self._engine.options(method_name="run", stream=True)
        self._model = model
        self._pins = pins
        self._on_retry = on_retry
        self._probing: asyncio.Future[list[bool]] | None = None

    async def connect(
        self, announce: Callable[[Placement], None] | None
    ) -> tuple[TokenizerInfo, EngineInfo]:
        """Returns both deployments' info; call it first. In an update it waits for new replicas."""
        self._tokenizer_identity, self.engine_identity = await asyncio.gather(
            self._pinned(TOKENIZER, self._tokenizer), self._pinned(ENGINE, self._engine)
        )
        tokenizer, engine = await asyncio.gather(
            self._describe(self._tokenizer, self._tokenizer_identity), self._describe_engine()
        )
        self.placer = Placer(engine.slots, announce)
        replicas = self._model.most_replicas
        self._dispatcher = Dispatcher(self._send, replicas, self.placer, self._on_retry)
        # An earlier revision's tokenizer may have answered, if only the weights differ.
        return replace(tokenizer, commit=self._pins.get(COMMIT)), engine

    async def encode(self, request: EncodeRequest) -> list[Prompt]:
        prompts: list[Prompt] = await self._call(self._encode, request, self._tokenizer_identity)
        return prompts

    async def encode_choices(self, request: EncodeChoicesRequest) -> list[JoinedQuestion]:
        questions: list[JoinedQuestion] = await self._call(
            self._encode_choices, request, self._tokenizer_identity
        )
        return questions

    def run(self, job: Job) -> Batches:
        return self._dispatcher.run(job)

    async def prepare(self, adapter: Adapter) -> None:
        """Loads an adapter on the running replicas, and waits for one if there is none. A replica
        that misses this loads it with its first job."""
        arguments = adapter, self.engine_identity
        await self._call(self._engine.prepare, *arguments)
        if self._model.most_replicas > 1:
            for error in await broadcast(self._engine, "prepare", *arguments):
                if error.code != MODEL_CHANGED:
                    raise error

    async def command_one(self, command: WeightsCommand) -> Any:
        return await self._call(self._engine.command, command, self.engine_identity)

    async def command_all(self, command: WeightsCommand) -> list[Any]:
        """Waits for each replica that lives. A lost one's successor reads the store."""
        calls = await _call_each(self._engine, "command", (command, self.engine_identity), None)
        answers = [answer for answer in await asyncio.gather(*calls) if answer is not None]
        for error in answers:
            if isinstance(error, RequestError) and error.code not in _LEAVING:
                raise error
        return [answer for answer in answers if not isinstance(answer, RequestError)]

    async def states(self) -> list[ReplicaState]:
        return await broadcast(self._engine, "state")

    async def can_answer(self) -> bool:
        """Whether a tokenizer and an engine are healthy. Probes that overlap share their calls."""
        if self._probing is None or self._probing.done():
            self._probing = asyncio.gather(*map(_any_can_answer, (self._tokenizer, self._engine)))
        return all(await asyncio.shield(self._probing))

    async def _pinned(self, name: str, deployment: Any) -> str:
        """The identity that the first of this build's replicas has pinned."""
        while (identity := self._pins.get(name)) is None:
            await self._call(deployment.describe, None)  # raises if none will ever start
            if self._pins.get(name) is None:  # an earlier build's replica has answered
                await asyncio.sleep(_UPDATE_POLL_SECONDS)
        return identity

    async def _describe_engine(self) -> EngineInfo:
        """The engine's info. It is stored, or a new ingress would wake a model scaled to zero."""
        if (known := self._pins.get(_ENGINE_INFO)) is None:
            info = await self._describe(self._engine, self.engine_identity)
            known = self._pins.setdefault(_ENGINE_INFO, json.dumps(asdict(info)))
        return EngineInfo(**json.loads(known))

    async def _describe(self, deployment: Any, identity: str) -> Any:
        while True:
            try:
                return await self._call(deployment.describe, identity)
            except RequestError as error:
                if error.code != MODEL_CHANGED:
                    raise
            await asyncio.sleep(_UPDATE_POLL_SECONDS)

    async def _call(self, method: Any, *arguments: object) -> Any:
        return await _call(method, arguments, self._on_retry)

    async def _send(self, job: Job, hint: RoutingHint | None) -> Batches:
        routing = {} if hint is None else {"hint": hint}
        response = _in_new_context(self._run.remote, job, self.engine_identity, **routing)
        try:
            async for reports in response:
                if isinstance(reports, RequestError):
                    raise reports
                yield reports
        except BaseException as error:
            _cancel(response)  # leaving the loop does not tell the replica
            raise _as_loss(error) from error


@dataclass
class PixelSource:
    """Runs in an engine's replica, and fetches an image's inputs from the tokenizer service. It
    makes its handle for the first image, so a model that sees none pays for no router."""

    deployment: str
    _method: Any = None

    async def __call__(self, image: Image) -> Image:
        if self._method is None:
            self._method = _with_transport(serve.get_deployment_handle(self.deployment)).with_inputs
        whole: Image = await _call(self._method, (image,), lambda: None)
        return whole


def _with_transport(handle: Handle) -> Any:
    # gRPC handles are the faster kind, but unusable under their default cap of 4 MiB a message.
    cap = int(os.environ.get("RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH", 0))
    over_grpc = cap >= 1 << 30
    transport = private_ray.transport(over_grpc=over_grpc)
    if over_grpc:  # messages are plain data, which needs none of cloudpickle's slow care
        transport |= {"request_serialization": "pickle", "response_serialization": "pickle"}
    return handle.options(**transport)


async def _call(method: Any, arguments: tuple[object, ...], on_retry: Callable[[], None]) -> Any:
    """Returns a replica's answer, and asks again if the replica is lost."""
    attempts = Attempts(on_retry)
    while True:
        response = _in_new_context(method.remote, *arguments)
        try:
            answer = await response
        except BaseException as error:
            _cancel(response)
            await attempts.after(_as_loss(error))
            continue
        if isinstance(answer, RequestError):
            raise answer
        return answer


async def broadcast(deployment: Handle, method: str, *arguments: object) -> list[Any]:
    """Calls the running replicas and returns their answers. No replica is started for it."""
    calls = await _call_each(deployment, method, arguments)
    return [answer for answer in await asyncio.gather(*calls) if answer is not None]


async def _any_can_answer(deployment: Handle) -> bool:
    for answer in asyncio.as_completed(await _call_each(deployment, "can_answer")):
        if await answer:
            return True
    return False


async def _call_each(
    deployment: Handle,
    method: str,
    arguments: tuple[object, ...] = (),
    seconds: float | None = _BROADCAST_SECONDS,
) -> list[Awaitable[Any]]:
    """Returns an awaitable for each replica. It gives None if the replica fails or is late."""

    async def answer(call: Any) -> Any:
        waiting = asyncio.wait_for(call.get_async(), seconds)
        [outcome] = await asyncio.gather(waiting, return_exceptions=True)
        return None if isinstance(outcome, BaseException) else outcome

    try:
        # The public `results_async` has one time limit, and drops every answer if one is late.
        calls = await private_ray.replica_calls(deployment.broadcast(method, *arguments))
    except DeploymentUnavailableError:
        return []
    return list(map(answer, calls))


def _in_new_context(remote: Callable[..., Any], *arguments: object, **keywords: object) -> Any:
    """Makes a call outside the request's context. Calls inside it share an id, and a router that
    matches calls by their id would leave all but one waiting."""
    return contextvars.Context().run(remote, *arguments, **keywords)


def _cancel(response: Any) -> None:
    # A call that has failed raises its error again here.
    with contextlib.suppress(Exception):
        response.cancel()
        # Serve misses a call that was assigned in this turn of the loop; it would stay open.
        if (call := private_ray.assigned_call(response)) is not None:
            call.cancel()


def _as_loss(error: BaseException) -> ReplicaLostError:
    """Returns the error as a lost replica, or raises it if a retry elsewhere would not help."""
    if isinstance(error, RequestError) and error.code in (ENGINE_STOPPED, ENGINE_UNAVAILABLE):
        return ReplicaLostError(refused=error.code == ENGINE_UNAVAILABLE)
    if isinstance(error, DeploymentUnavailableError):
        raise RequestError("The model has failed to start.", status=503) from error
    task = asyncio.current_task()
    if task is not None and task.cancelling():
        raise error
    # gRPC reports a call that a closing replica dropped as if this task had been cancelled.
    if isinstance(error, (*_DEATHS, asyncio.CancelledError)) and not isinstance(
        error, RayTaskError
    ):
        return ReplicaLostError()
    raise error
