"""What other servers' clients ask about a server and its model."""

from typing import Literal

from typing_extensions import TypedDict

from serve_app import __version__
from serve_app.api.dialects.llamacpp import LlamaBody
from serve_app.api.http.endpoint import Query
from serve_app.api.planning.service import Service
from serve_app.api.replies.lazy_json import Json

_VLLM_VERSION = "0.32.0"
_ANY_RANK = 2**31 - 1


class LlamaDefaults(TypedDict):
    params: Json
    n_ctx: int


class LlamaProps(TypedDict):
    default_generation_settings: LlamaDefaults
    total_slots: int
    model_alias: str
    model_path: str
    modalities: dict[Literal["vision", "audio"], bool]
    chat_template: str
    bos_token: str
    eos_token: str
    build_info: str


class TgiInfo(TypedDict):
    model_id: str
    model_sha: str | None
    model_dtype: str
    model_device_type: str
    model_pipeline_tag: Literal["text-generation"]
    max_concurrent_requests: int
    max_best_of: int
    max_stop_sequences: int
    max_input_length: int
    max_input_tokens: int
    max_total_tokens: int
    max_client_batch_size: int
    router: str
    version: str


class SglangModelInfo(TypedDict):
    model_path: str
    is_generation: bool


class VllmModelConfig(TypedDict):
    model: str
    dtype: str
    max_model_len: int
    logprobs_mode: str
    return_sampling_mask: bool


class VllmConfig(TypedDict):
    model_config: VllmModelConfig
    lora_config: dict[Literal["max_lora_rank", "max_loras"], int] | None
    parallel_config: dict[Literal["data_parallel_size", "tensor_parallel_size"], int]
    weight_transfer_config: None


class VllmServerInfo(TypedDict):
    vllm_config: VllmConfig


class Versions(TypedDict):
    """`version` is that of the vLLM whose contract the server follows."""

    version: str
    logprobe: str


async def vllm_server_info(query: Query, service: Service) -> VllmServerInfo:
    """Give the part of vLLM's configuration that trainers read.

    By default it is of the first model that takes updates, or else of the first."""
    settings = service.settings
    first = max(settings.models, key=lambda model: model.weight_updates)
    model = await service.resolve(query.get("model", first.name))
    facts = VllmModelConfig(
        model=model.name,
        dtype=f"torch.{model.engine.dtype}",
        max_model_len=model.window,
        logprobs_mode=settings.logprobs_mode,
        return_sampling_mask=settings.return_sampling_mask,
    )
    config = VllmConfig(
        model_config=facts,
        lora_config=None,
        # A request reaches every replica, so to a client they are one engine.
        parallel_config={"data_parallel_size": 1, "tensor_parallel_size": model.engine.ranks},
        weight_transfer_config=None,  # vLLM's handshake unpickles what it is sent
    )
    if settings.lora_root is not None:
        config["lora_config"] = {"max_lora_rank": _ANY_RANK, "max_loras": settings.max_loras}
    return {"vllm_config": config}


async def vllm_version(_: Query, service: Service) -> Versions:
    """Give the server's version, and that of the vLLM which it stands in for."""
    return {"version": _VLLM_VERSION, "logprobe": __version__}


async def llamacpp_props(query: Query, service: Service) -> LlamaProps:
    """Give the context window, the chat template and the defaults of `/completion`."""
    model = await service.resolve(query.get("model"))
    [settings] = [m for m in service.settings.models if m.name == (model.base or model).name]
    body = LlamaBody.model_validate({"prompt": ""})
    defaults = body.model_dump(exclude={"model", "prompt"}, exclude_none=True)
    defaults["logit_bias"] = []  # llama.cpp's form
    return {
        "default_generation_settings": {"params": defaults, "n_ctx": model.window},
        "total_slots": settings.max_sequences,
        "model_alias": model.name,
        "model_path": model.name,
        "modalities": {"vision": model.cannot_see_because is None, "audio": False},
        "chat_template": model.tokenizer.chat_template or "",
        "bos_token": model.tokenizer.bos_token or "",
        "eos_token": model.tokenizer.eos_token or "",
        "build_info": f"logprobe-{__version__}",
    }


async def tgi_info(query: Query, service: Service) -> TgiInfo:
    """Give the model and the limits on a request."""
    model, settings = await service.resolve(query.get("model")), service.settings
    return {
        "model_id": model.name,
        "model_sha": model.tokenizer.commit,
        "model_dtype": f"torch.{model.engine.dtype}",
        "model_device_type": model.engine.device,
        "model_pipeline_tag": "text-generation",
        "max_concurrent_requests": settings.max_backlog_requests,
        "max_best_of": 1,
        "max_stop_sequences": settings.max_stop_strings,
        "max_input_length": model.window - 1,  # its name in older versions of TGI
        "max_input_tokens": model.window - 1,
        "max_total_tokens": model.window,
        "max_client_batch_size": settings.max_prompts,
        "router": "logprobe",
        "version": __version__,
    }


async def sglang_model_info(query: Query, service: Service) -> SglangModelInfo:
    """Name the model, as SGLang does."""
    return {"model_path": (await service.resolve(query.get("model"))).name, "is_generation": True}
