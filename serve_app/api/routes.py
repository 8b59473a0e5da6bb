"""The table of routes."""

from serve_app.api.dialects import (
    chat,
    choices,
    completions,
    decisions,
    llamacpp,
    logprobs,
    lora,
    models,
    rerank,
    responses,
    server_facts,
    sglang,
    tgi,
    tokenizer,
    vllm_tokens,
)
from serve_app.api.http.endpoint import Endpoint
from serve_app.settings import Settings


def endpoints(settings: Settings) -> list[Endpoint]:
    sglangs = sglang.is_sglangs, Endpoint(("/generate",), sglang.generate, sglang.SglangRequest)
    table = [
        Endpoint(_openai("/completions"), completions.complete, completions.CompletionRequest),
        Endpoint(_openai("/chat/completions"), chat.chat, chat.ChatRequest),
        Endpoint(
            _openai("/responses"),
            responses.respond,
            responses.ResponsesRequest,
            responses.format_error,
        ),
        Endpoint(_openai("/choices"), choices.compare, choices.ChoicesRequest),
        Endpoint(_openai("/decisions"), decisions.decide, decisions.DecisionRequest),
        Endpoint(("/v1/logprobs",), logprobs.logprobs, logprobs.LogprobsRequest),
        Endpoint(("/v1/rerank", "/v2/rerank", "/rerank"), rerank.rerank, rerank.RerankRequest),
        Endpoint(_openai("/score"), rerank.score, rerank.ScoreRequest),
        Endpoint(("/inference/v1/generate",), vllm_tokens.generate, vllm_tokens.TokensRequest),
        Endpoint(("/get_model_info",), sglang.model_info),
        Endpoint(_openai("/models"), models.list_models),
        Endpoint(_openai("/models/{model:path}"), models.retrieve_model),
        Endpoint(("/health", "/v1/health", "/health_generate"), models.health),
        Endpoint(("/ready",), models.ready),
        Endpoint(("/props",), server_facts.llamacpp_props, format_error=llamacpp.format_error),
        Endpoint(("/info",), server_facts.tgi_info, format_error=tgi.format_error),
        Endpoint(("/apply-template",), tokenizer.apply_template, tokenizer.TemplateRequest),
        Endpoint(("/tokenize",), tokenizer.tokenize, tokenizer.TokenizeRequest),
        Endpoint(("/detokenize",), tokenizer.detokenize, tokenizer.DetokenizeRequest),
        Endpoint(
            ("/completion",), llamacpp.complete, llamacpp.CompletionRequest, llamacpp.format_error
        ),
        Endpoint(("/generate",), tgi.generate, tgi.GenerateRequest, tgi.format_error, sglangs),
        Endpoint(("/generate_stream",), tgi.generate_stream, tgi.GenerateRequest, tgi.format_error),
        Endpoint(("/",), tgi.generate_or_stream, tgi.GenerateRequest, tgi.format_error),
    ]
    if settings.enable_tokenizer_info_endpoint:
        table.append(Endpoint(("/tokenizer_info",), tokenizer.tokenizer_info))
    if settings.lora_root is not None:
        table.append(Endpoint(("/v1/load_lora_adapter",), lora.load, lora.LoadRequest))
        table.append(Endpoint(("/v1/unload_lora_adapter",), lora.unload, lora.UnloadRequest))
    return table


def _openai(path: str) -> tuple[str, str]:
    return f"/v1{path}", path
