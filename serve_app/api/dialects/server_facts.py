"""What llama.cpp's and TGI's clients ask about a server: `GET /props` and `GET /info`."""

from serve_app import __version__
from serve_app.api.dialects.llamacpp import CompletionRequest
from serve_app.api.planning.service import Service
from serve_app.api.replies.entries import Json


async def llamacpp_props(parameters: dict[str, str], service: Service) -> Json:
    """Give the context window, the chat template and the defaults of `/completion`."""
    model = await service.resolve(parameters.get("model"))
    [settings] = [own for own in service.settings.models if own.name == (model.base or model).name]
    request = CompletionRequest.model_validate({"prompt": ""})
    defaults = request.model_dump(exclude={"model", "prompt"}, exclude_none=True)
    return {
        "default_generation_settings": {"params": defaults, "n_ctx": model.window},
        "total_slots": settings.max_sequences,
        "model_alias": model.name,
        "model_path": model.name,
        "modalities": {"vision": False, "audio": False},
        "chat_template": model.tokenizer.chat_template or "",
        "bos_token": model.tokenizer.bos_token or "",
        "eos_token": model.tokenizer.eos_token or "",
        "build_info": f"logprobe-{__version__}",
    }


async def tgi_info(parameters: dict[str, str], service: Service) -> Json:
    """Give the model and the limits on a request."""
    model, settings = await service.resolve(parameters.get("model")), service.settings
    return {
        "model_id": model.name,
        "model_sha": model.tokenizer.commit,
        "model_dtype": f"torch.{model.engine.dtype}",
        "model_device_type": model.engine.device,
        "model_pipeline_tag": "text-generation",
        "max_concurrent_requests": settings.max_backlog_requests,
        "max_best_of": 1,
        "max_stop_sequences": settings.max_stop_strings,
        "max_input_length": model.window - 1,  # its name in older versions
        "max_input_tokens": model.window - 1,
        "max_total_tokens": model.window,
        "max_client_batch_size": settings.max_prompts,
        "router": "logprobe",
        "version": __version__,
    }
