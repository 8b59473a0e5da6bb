"""The real API, tokenizer and engine in this process, without Ray: it starts in a moment."""

import asyncio
import threading
import time
from contextlib import contextmanager

import uvicorn

from serve_app import web
from serve_app.api.app import create_app
from serve_app.api.dialects.lora import load_configured
from serve_app.api.pipeline.service import ServedModel, Service
from serve_app.settings import Settings
from tests.support.http import Api, free_port
from workers.engine.startup.loading import load_engine
from workers.text.service import TextService


class LocalWorkers:
    def __init__(self, options):
        self.text = TextService(options)
        self.engine = load_engine(options)
        self.tokenizer_calls = 0

    async def encode(self, request):
        self.tokenizer_calls += 1
        return await asyncio.to_thread(self.text.encode, request)

    async def join(self, request):
        self.tokenizer_calls += 1
        return await asyncio.to_thread(self.text.join, request)

    def run(self, job):
        return self.engine.run(job)

    async def prepare(self, adapter):
        await self.engine.prepare(adapter)

    async def can_answer(self):
        return self.engine._thread.is_alive()


@contextmanager
def local_server(model, port=None, model_settings=None, **settings):
    """Yields an `Api`, with the model's `workers` attached."""
    entry = {"model": model, "device": "cpu", "cache_slots": 8192} | (model_settings or {})
    settings = Settings(models=[entry], **settings)
    name, workers = settings.models[0].name, LocalWorkers(settings.models[0].options())
    served = ServedModel(name, workers.text.info, workers.engine.info, workers)
    asyncio.run(load_configured(served, settings.models[0].adapter_folders))
    port = port or free_port()
    service = Service(settings, {name: served})
    app = create_app(service, web)
    server = uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=port, log_level="warning"))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    while not server.started:
        assert thread.is_alive()
        time.sleep(0.01)
    api = Api(f"http://127.0.0.1:{port}", name)
    api.workers, api.admission, api.shelf = workers, service.admission, served.shelf
    try:
        yield api
    finally:
        api.http.close()
        server.should_exit = True
        thread.join()
        workers.engine.close()
