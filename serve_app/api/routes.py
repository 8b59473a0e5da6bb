"""The table of routes."""

from serve_app.api.dialects import (
    chat,
    choices,
    completions,
    decisions,
    llamacpp,
    models,
    server_facts,
    tgi,
    tokenizer,
)
from serve_app.api.http.endpoint import Endpoint
from serve_app.settings import Settings


def endpoints(settings: Settings) -> list[Endpoint]:
    table = [
        Endpoint(_openai("/completions"), completions.complete, completions.CompletionRequest),
        Endpoint(_openai("/chat/completions"), chat.chat, chat.ChatRequest),
        Endpoint(_openai("/choices"), choices.compare, choices.ChoicesRequest),
        Endpoint(_openai("/decisions"), decisions.decide, decisions.DecisionRequest),
        Endpoint(_openai("/models"), models.list_models),
        Endpoint(_openai("/models/{model:path}"), models.retrieve_model),
        Endpoint(("/health", "/v1/health"), models.health),
        Endpoint(("/ready",), models.ready),
        Endpoint(("/props",), server_facts.llamacpp_props, spell_error=llamacpp.spell_error),
        Endpoint(("/info",), server_facts.tgi_info, spell_error=tgi.spell_error),
        Endpoint(("/apply-template",), tokenizer.apply_template, tokenizer.TemplateRequest),
        Endpoint(("/tokenize",), tokenizer.tokenize, tokenizer.TokenizeRequest),
        Endpoint(("/detokenize",), tokenizer.detokenize, tokenizer.DetokenizeRequest),
        Endpoint(
            ("/completion",), llamacpp.complete, llamacpp.CompletionRequest, llamacpp.spell_error
        ),
        Endpoint(("/generate",), tgi.generate, tgi.GenerateRequest, tgi.spell_error),
        Endpoint(("/generate_stream",), tgi.generate_stream, tgi.GenerateRequest, tgi.spell_error),
        Endpoint(("/",), tgi.generate_or_stream, tgi.GenerateRequest, tgi.spell_error),
    ]
    if settings.enable_tokenizer_info_endpoint:
        table.append(Endpoint(("/tokenizer_info",), tokenizer.tokenizer_info))
    return table


def _openai(path: str) -> tuple[str, str]:
    return f"/v1{path}", path
