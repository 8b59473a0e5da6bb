"""What each route answers, and how each dialect spells an error."""

from collections.abc import Callable
from dataclasses import dataclass, field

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
from serve_app.api.http.errors import openai_error
from serve_app.api.replies.entries import Json
from serve_app.web.replies.llamacpp import LlamaCompletion, LlamaError, LlamaProps, LlamaTokenEvent
from serve_app.web.replies.models import Healthy, ModelCard, ModelCards, Ready
from serve_app.web.replies.openai import (
    ChatChunk,
    ChatCompletion,
    Completion,
    CompletionChunk,
    Done,
    OpenaiError,
)
from serve_app.web.replies.responses import Event, Response
from serve_app.web.replies.scoring import Columns, Decisions, PairScores, QuestionResults, Ranking
from serve_app.web.replies.sglang import SglangGeneration, SglangModelInfo
from serve_app.web.replies.tgi import TgiError, TgiEvent, TgiGeneration, TgiInfo
from serve_app.web.replies.tokenizer import (
    Detokenized,
    LlamaTokenized,
    Templated,
    Tokenized,
    TokenizerInfo,
)
from serve_app.web.replies.vllm_tokens import IdGeneration


@dataclass(frozen=True)
class Replies:
    json: object = None  # a type
    event: object = None  # the type of one event's data
    documents: dict[str, Json] = field(default_factory=dict)  # a schema for each other media type


_LINE = {"text/plain": {"type": "string", "description": "One line that begins with `Success`."}}
_SAFETENSORS = {
    "application/octet-stream": {
        "contentMediaType": "application/octet-stream",
        "description": 'With `format: "safetensors"`: a safetensors file with a tensor for each '
        "column of the JSON reply. Its other keys are in the metadata, `usage` as JSON text.",
    }
}

REPLIES: dict[Callable[..., object], Replies] = {
    completions.complete: Replies(Completion, CompletionChunk | OpenaiError | Done),
    chat.chat: Replies(ChatCompletion, ChatChunk | OpenaiError | Done),
    responses.respond: Replies(Response, Event),
    choices.compare: Replies(QuestionResults),
    decisions.decide: Replies(Decisions),
    logprobs.logprobs: Replies(Columns, documents=_SAFETENSORS),
    rerank.rerank: Replies(Ranking),
    rerank.score: Replies(PairScores),
    vllm_tokens.generate: Replies(IdGeneration),
    sglang.generate: Replies(SglangGeneration | list[SglangGeneration]),
    sglang.model_info: Replies(SglangModelInfo),
    models.list_models: Replies(ModelCards),
    models.retrieve_model: Replies(ModelCard),
    models.health: Replies(Healthy),
    models.ready: Replies(Ready),
    server_facts.llamacpp_props: Replies(LlamaProps),
    server_facts.tgi_info: Replies(TgiInfo),
    tokenizer.apply_template: Replies(Templated),
    tokenizer.tokenize: Replies(Tokenized | LlamaTokenized),
    tokenizer.detokenize: Replies(Detokenized),
    tokenizer.tokenizer_info: Replies(TokenizerInfo),
    llamacpp.complete: Replies(
        LlamaCompletion | list[LlamaCompletion], LlamaTokenEvent | LlamaCompletion | LlamaError
    ),
    tgi.generate: Replies(TgiGeneration),
    tgi.generate_stream: Replies(event=TgiEvent | TgiError),
    tgi.generate_or_stream: Replies(list[TgiGeneration], TgiEvent | TgiError),
    lora.load: Replies(documents=_LINE),
    lora.unload: Replies(documents=_LINE),
}
ERRORS: dict[Callable[..., object], object] = {
    openai_error: OpenaiError,
    responses.format_error: OpenaiError,
    llamacpp.format_error: LlamaError,
    tgi.format_error: TgiError,
}
