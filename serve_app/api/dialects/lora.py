"""vLLM's `POST /v1/load_lora_adapter` and `/v1/unload_lora_adapter`."""

import asyncio

from pydantic import Field

from logprobe_workers.messages.errors import invalid
from serve_app.api.http.body import Body
from serve_app.api.http.endpoint import Document
from serve_app.api.planning.adapter_files import read_adapter
from serve_app.api.planning.adapter_registry import already_loaded
from serve_app.api.planning.requests import Input
from serve_app.api.planning.service import Service, no_such_adapter
from serve_app.settings import AdapterName


class UnloadBody(Body):
    lora_name: AdapterName

    without_effect = frozenset({"lora_int_id", "lora_path", "model"})


class LoadBody(Body):
    lora_name: AdapterName
    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool = False
    model: str | None = None


class SuccessLine(Document):
    """One line that begins with `Success`."""

    media_type = "text/plain; charset=utf-8"


async def load(body: LoadBody, service: Service) -> SuccessLine:
    """Serve a LoRA adapter from a folder under `--lora-root`."""
    await load_from(service.settings.lora_root, body, service)
    return _line(f"Success: the adapter {body.lora_name!r} is loaded.")


async def load_from(root: str | None, body: LoadBody, service: Service) -> None:
    name, base = body.lora_name, service.policy(body.model)
    if name in service.models:
        raise invalid("lora_name", f"is {name!r}, the name of a base model")
    if (loaded := await service.find_adapter(name)) is not None:
        if loaded.base is not base:
            raise invalid("lora_name", f"is {name!r}, an adapter of another model")
        if not body.load_inplace:
            raise already_loaded(name)
    files = await asyncio.to_thread(read_adapter, body.lora_path, root)
    most = service.settings.max_loras
    await base.registry.put(name, files, body.load_inplace, base.workers.prepare, most)


async def unload(body: UnloadBody, service: Service) -> SuccessLine:
    """Stop serving an adapter. Its running requests finish."""
    name = body.lora_name
    if not any([await base.registry.remove(name) for base in service.models.values()]):
        raise no_such_adapter(Input(name, "lora_name"))
    return _line(f"Success: the adapter {name!r} is unloaded.")


def _line(text: str) -> SuccessLine:
    return SuccessLine([memoryview(f"{text}\n".encode())])
