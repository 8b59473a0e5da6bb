"""The table of routes."""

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
        table.append(Endpoint(("/v1/load_lora_adapter",), lora.load))
        table.append(Endpoint(("/v1/unload_lora_adapter",), lora.unload))
    return table


def _openai(path: str) -> tuple[str, str]:
    return f"/v1{path}", path
