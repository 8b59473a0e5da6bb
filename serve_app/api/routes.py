"""The table of routes."""

from functools import partial

from serve_app.api.dialects import (
    chat,
    choices,
    completions,
    decisions,
    llamacpp,
    llamacpp_output,
    logprobs,
    lora,
    models,
    rerank,
    responses,
    rollouts,
    server_facts,
    sglang,
    tgi,
    tokenizer,
    vllm_tokens,
    weights,
)
from serve_app.api.http.endpoint import Endpoint
from serve_app.settings import Settings


def endpoints(settings: Settings) -> list[Endpoint]:
    of_sglang = sglang.is_sglang_body, Endpoint(("/generate",), sglang.generate)
    table = [
        Endpoint(_openai("/completions"), completions.complete),
        Endpoint(_openai("/chat/completions"), chat.chat),
        Endpoint(_openai("/responses"), responses.respond),
        Endpoint(_openai("/choices"), choices.compare),
        Endpoint(_openai("/decisions"), decisions.decide),
        Endpoint(("/v1/logprobs",), logprobs.logprobs),
        Endpoint(("/v1/rollouts",), rollouts.sample),
        Endpoint(("/v1/rerank", "/v2/rerank", "/rerank"), rerank.rerank),
        Endpoint(_openai("/score"), rerank.score),
        Endpoint(("/inference/v1/generate",), vllm_tokens.generate),
        Endpoint(("/get_model_info",), server_facts.sglang_model_info),
        Endpoint(("/server_info",), server_facts.vllm_server_info),
        Endpoint(("/version",), server_facts.vllm_version),
        Endpoint(_openai("/models"), models.list_models),
        Endpoint(_openai("/models/{model:path}"), models.retrieve_model),
        Endpoint(("/health", "/v1/health", "/health_generate"), models.health),
        Endpoint(("/ready",), models.ready),
        Endpoint(("/props",), server_facts.llamacpp_props, llamacpp_output.format_error),
        Endpoint(("/info",), server_facts.tgi_info, tgi.format_error),
        Endpoint(("/apply-template",), tokenizer.apply_template),
        Endpoint(("/tokenize",), tokenizer.tokenize),
        Endpoint(("/detokenize",), tokenizer.detokenize),
        Endpoint(("/completion",), llamacpp.complete, llamacpp_output.format_error),
        Endpoint(("/generate",), tgi.generate, tgi.format_error, of_sglang),
        Endpoint(("/generate_stream",), tgi.generate_stream, tgi.format_error),
        Endpoint(("/",), tgi.generate_or_stream, tgi.format_error),
    ]
    if settings.enable_tokenizer_info_endpoint:
        table.append(Endpoint(("/tokenizer_info",), tokenizer.tokenizer_info))
    if settings.lora_root is not None:
        table.append(Endpoint(("/v1/load_lora_adapter",), lora.load, is_control=True))
        table.append(Endpoint(("/v1/unload_lora_adapter",), lora.unload, is_control=True))
    return table + (_weight_endpoints() if settings.has_weight_updates else [])


def _weight_endpoints() -> list[Endpoint]:
    control = partial(Endpoint, is_control=True)
    of_sglang = partial(control, format_error=weights.format_sglang_error)
    return [
        control(("/v1/weights/{update}/{bucket}",), weights.put_bucket),
        control(("/v1/weights",), weights.commit),
        of_sglang(("/update_weights_from_disk",), weights.update_from_disk),
        of_sglang(("/init_weights_update_group",), weights.init_group),
        of_sglang(("/update_weights_from_distributed",), weights.update_from_distributed),
        of_sglang(("/destroy_weights_update_group",), weights.destroy_group),
        of_sglang(("/pause_generation",), weights.pause_generation),
        of_sglang(("/continue_generation",), weights.continue_generation),
        of_sglang(("/flush_cache", "/reset_prefix_cache"), weights.flush_cache),
        of_sglang(("/flush_cache",), weights.flush_cache_by_get),
        control(("/update_weights",), weights.update_from_weight_dir),
        control(("/load_lora_adapter",), weights.replace_adapter),
        control(("/liveness",), models.health),
        control(("/pause",), weights.pause),
        control(("/resume",), weights.resume),
        control(("/is_paused",), weights.is_paused),
        control(("/get_world_size",), weights.world_size),
    ]


def _openai(path: str) -> tuple[str, str]:
    return f"/v1{path}", path
