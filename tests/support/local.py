"""The real API, tokenizer and engine in this process, without Ray: it starts in a moment."""

import asyncio
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import uvicorn

from serve_app import web
from serve_app.api.app import create_app
from serve_app.in_process import LocalWorkers, local_service
from serve_app.settings import Settings
from tests.support.http import Api, free_port


class CountingWorkers(LocalWorkers):
    tokenizer_calls = 0

    async def encode(self, request):
        self.tokenizer_calls += 1
        return await super().encode(request)

    async def encode_choices(self, request):
        self.tokenizer_calls += 1
        return await super().encode_choices(request)


class _Server(uvicorn.Server):
    """Starts and stops on events, where uvicorn's own server polls and sleeps."""

    def __init__(self, app, port, loop):
        options = {"loop": loop, "log_level": "warning", "timeout_keep_alive": 10**6}
        super().__init__(uvicorn.Config(app, "127.0.0.1", port, **options))
        self.ready, self.stop = Future(), Future()

    def run(self):
        try:
            super().run()
        finally:
            if not self.ready.done():
                self.ready.set_exception(RuntimeError("the server did not start"))

    def skip(self, seconds):
        """Moves the event loop's clock forward, so that no test has to wait for a deadline."""
        clock = self._loop.time
        self._loop.time = lambda: clock() + seconds
        self._loop.call_soon_threadsafe(lambda: None)

    @property
    def is_blocked(self):
        """Whether a reply waits for its client to read."""
        return any(each.flow.write_paused for each in list(self.server_state.connections))

    async def main_loop(self):
        self._loop = asyncio.get_running_loop()
        await self.on_tick(0)  # sets the default headers
        self.ready.set_result(None)
        await asyncio.wrap_future(self.stop)

    async def shutdown(self, sockets=None):
        for listener in self.servers:
            listener.close()
        for connection in list(self.server_state.connections):
            connection.shutdown()
        while self.server_state.connections or self.server_state.tasks:  # noqa: ASYNC110
            await asyncio.sleep(0.002)
        await self.lifespan.shutdown()


@contextmanager
def local_server(model, port=None, model_settings=None, skips_time=False, **settings):
    """Yields an `Api`, with the model's `workers` and the `server` attached. `server.skip` needs
    `skips_time`, since uvloop's clock cannot be moved."""
    entry = {"model": model, "device": "cpu", "cache_slots": 8192}
    entry["threads"] = 1  # for a tiny model a second thread costs a third more, and gains nothing
    entry |= model_settings or {}
    settings = Settings(models=[entry], **settings)
    workers = CountingWorkers(settings.models[0].options())
    with ThreadPoolExecutor(1) as other:  # Playwright keeps a loop running in this thread
        service = other.submit(asyncio.run, local_service(settings, workers)).result()
    served = service.model(None)
    port = port or free_port()
    server = _Server(create_app(service, web), port, "asyncio" if skips_time else "auto")
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    server.ready.result()
    api = Api(f"http://127.0.0.1:{port}", served.name)
    api.workers, api.state, api.registry = workers, service.state, served.registry
    api.server = server
    try:
        yield api
    finally:
        api.http.close()
        server.stop.set_result(None)
        thread.join()
        workers.engine.close()
