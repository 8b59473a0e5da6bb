"""vLLM's `POST /v1/load_lora_adapter` and `/v1/unload_lora_adapter`."""

import asyncio

from pydantic import Field

from logprobe_workers.messages.errors import RequestError, StartupError
from serve_app.api.fields.body import Body
from serve_app.api.http.endpoint import Document
from serve_app.api.planning.adapter_files import read_adapter
from serve_app.api.planning.adapter_registry import already_loaded
from serve_app.api.planning.service import ServedModel, Service
from serve_app.settings import AdapterName


class UnloadRequest(Body):
    lora_name: AdapterName

    without_effect = frozenset({"lora_int_id", "lora_path", "model"})


class LoadRequest(Body):
    lora_name: AdapterName
    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool = False
    model: str | None = None


async def load(body: LoadRequest, service: Service) -> Document:
    """Serve a LoRA adapter from a folder under `--lora-root`."""
    name, base = body.lora_name, service.model(body.model)
    if name in service.models:
        raise RequestError(f"{name!r} is the name of a base model.", "lora_name")
    if (loaded := await service.find_adapter(name)) is not None:
        if loaded.base is not base:
            raise RequestError(f"{name!r} is an adapter of another model.", "lora_name")
        if not body.load_inplace:
            raise already_loaded(name)
    files = await asyncio.to_thread(read_adapter, body.lora_path, service.settings.lora_root)
    most = service.settings.max_loras
    await base.registry.put(name, files, body.load_inplace, base.workers.prepare, most)
    return _line(f"Success: the adapter {name!r} is loaded.")


async def unload(body: UnloadRequest, service: Service) -> Document:
    """Stop serving an adapter. Its running requests finish."""
    name = body.lora_name
    if not any([await base.registry.remove(name) for base in service.models.values()]):
        raise RequestError(f"No adapter is named {name!r}.", "lora_name", 404, "model_not_found")
    return _line(f"Success: the adapter {name!r} is unloaded.")


async def load_configured(base: ServedModel, paths: dict[str, str]) -> None:
    """Those of `lora_modules`, before the server answers. Only once for a registry: a later ingress
    must not read changed files, or undo a load or an unload."""
    if paths and not await base.registry.is_stocked():
        await _stock(base, paths)
    await base.registry.open()


async def _stock(base: ServedModel, paths: dict[str, str]) -> None:
    for name, path in paths.items():
        try:
            files = await asyncio.to_thread(read_adapter, path)
            await base.registry.put(name, files, True, base.workers.prepare)
        except RequestError as error:
            raise StartupError(f"lora_modules: {name}={path}: {error}") from error
    await base.registry.mark_stocked()


def _line(text: str) -> Document:
    return Document([memoryview(f"{text}\n".encode())], "text/plain; charset=utf-8")
