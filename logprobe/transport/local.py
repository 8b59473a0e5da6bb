"""A connection to a model in this process."""

import gc
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import httpx
from pydantic import ValidationError

from logprobe.aliases import Json
from logprobe.errors import LogprobeError
from logprobe.transport.connection import Connection, open_connection
from logprobe_workers.messages.errors import RequestError, StartupError
from logprobe_workers.messages.options import ModelOptions
from serve_app.settings import ModelSettings, Settings

if TYPE_CHECKING:
    from serve_app.api.direct import DirectApi

_NO_DEADLINE = 1e9  # seconds: nobody else waits for this engine


def load_local(
    model: str, options: dict[str, Any], concurrency: int
) -> AbstractAsyncContextManager[Connection]:
    """Loads the model now, on the caller's thread, where Ctrl+C can end a download."""
    settings = _settings(model, options)
    try:
        with gc_disabled():
            from serve_app.in_process import load_workers, local_app  # which imports torch

            workers = load_workers(settings.models[0].options())
    except StartupError as error:
        raise LogprobeError(str(error)) from error

    @asynccontextmanager
    async def connected() -> AsyncIterator[Connection]:
        async with local_app(settings, workers) as app:
            asgi = httpx.ASGITransport(app)
            async with open_connection("localhost", None, None, concurrency, asgi) as connection:
                connection.update_in_process = app.state.update_weights
                connection.direct = partial(_post_directly, app.state.direct)
                yield connection

    return connected()


async def _post_directly(api: "DirectApi", path: str, body: Json) -> httpx.Response:
    """Returns the response that the application would give."""
    try:
        reply = await api.post(path, body)
    except RequestError as error:
        details = {"message": error.message, "code": error.code}
        return httpx.Response(error.status, json={"error": details})
    headers = {"content-type": reply.media_type, "x-ignored-fields": ", ".join(reply.ignored)}
    return httpx.Response(200, headers=headers, content=reply.content)


@contextmanager
def gc_disabled() -> Iterator[None]:
    """Pauses the garbage collector, which would slow the imports of torch and transformers."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def local_options(model: str, options: dict[str, Any]) -> ModelOptions:
    """Checks the options of a model that is to run in this process."""
    try:
        checked = ModelOptions.model_validate(options | {"model": model})
    except ValidationError as error:
        first = error.errors()[0]
        raise LogprobeError(f"`{first['loc'][0]}`: {first['msg']}.") from error
    if checked.tensor_parallel_size > 1:
        raise LogprobeError("`tensor_parallel_size` above 1 needs `logprobe serve`.")
    return checked


def _settings(model: str, options: dict[str, Any]) -> Settings:
    checked = local_options(model, options)
    fields = {"request_timeout": _NO_DEADLINE, "wait_when_full": True, "log_requests": "errors"}
    return Settings.model_validate(fields | {"models": [ModelSettings(**checked.model_dump())]})
