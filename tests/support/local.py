"""The real API, tokenizer and engine in this process, without Ray: it starts in a moment."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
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

    async def join(self, request):
        self.tokenizer_calls += 1
        return await super().join(request)


@contextmanager
def local_server(model, port=None, model_settings=None, **settings):
    """Yields an `Api`, with the model's `workers` attached."""
    entry = {"model": model, "device": "cpu", "cache_slots": 8192} | (model_settings or {})
    settings = Settings(models=[entry], **settings)
    workers = CountingWorkers(settings.models[0].options())
    with ThreadPoolExecutor(1) as other:  # Playwright keeps a loop running in this thread
        service = other.submit(asyncio.run, local_service(settings, workers)).result()
    served = service.model(None)
    port = port or free_port()
    app = create_app(service, web)
    server = uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=port, log_level="warning"))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    while not server.started:
        assert thread.is_alive()
        time.sleep(0.01)
    api = Api(f"http://127.0.0.1:{port}", served.name)
    api.workers, api.admission, api.registry = workers, service.admission, served.registry
    try:
        yield api
    finally:
        api.http.close()
        server.should_exit = True
        thread.join()
        workers.engine.close()
