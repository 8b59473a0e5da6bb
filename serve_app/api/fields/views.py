"""The request fields that ask for views of the distribution."""

from typing import Annotated

from pydantic import Field, StrictInt, StrictStr

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.jobs import Views
from logprobe_workers.text.requests import EncodeRequest
from serve_app.api.fields.body import Body, check_limit
from serve_app.api.fields.prompts import check_ids
from serve_app.api.planning.service import ServedModel, Service

Int64 = Annotated[StrictInt, Field(ge=-(2**63), lt=2**63)]
LogprobsTemperature = Annotated[float, Field(gt=0, le=100)]


def prompt_temperature(asked: float | None, sampling: float, service: Service) -> float:
    """For the prompt's values in the forms that trainers read."""
    return asked or (service.settings.temper_prompt_logprobs and sampling) or 1


class ModelFields(Body):
    model: str | None = None
    cache_salt: str | None = Field(None, max_length=1024)
    prompt_cache_key: str | None = Field(None, max_length=1024)

    without_effect = frozenset(
        {
            *("user", "store", "metadata", "service_tier", "safety_identifier", "prediction"),
            *("parallel_tool_calls", "prompt_cache_retention", "prompt_cache_options"),
        }
    )

    @property
    def salt(self) -> str:
        return self.cache_salt or self.prompt_cache_key or ""


class ViewFields(ModelFields):
    token_details: bool = False
    top_p_logprobs: bool = False
    nucleus_p: float | None = Field(None, ge=0, le=1)
    watch_tokens: list[Int64 | StrictStr] = Field(default_factory=list, fail_fast=True)

    @property
    def asks_for_views(self) -> bool:
        return self.token_details or self.top_p_logprobs or bool(self.watch_tokens)

    async def raw_views(
        self, top_k: int, top_p: float, model: ServedModel, service: Service
    ) -> Views:
        settings = service.settings
        check_limit(len(self.watch_tokens), settings.max_watch_tokens, "watch_tokens", "tokens")
        watched = [
            await _single_token(token, model, service) if isinstance(token, str) else token
            for token in self.watch_tokens
        ]
        check_ids(watched, model, "watch_tokens")
        nucleus_p = top_p if self.nucleus_p is None else self.nucleus_p
        return Views(
            top_k=top_k,
            ranks=self.token_details,
            entropy=self.token_details,
            nucleus_p=nucleus_p if self.top_p_logprobs else None,
            nucleus_limit=settings.max_top_logprobs if self.top_p_logprobs else 0,
            watched=tuple(watched),
        )


async def _single_token(text: str, model: ServedModel, service: Service) -> int:
    if ids := model.vocabulary.ids_by_piece.get(text.encode()):
        return ids[-1]  # byte-fallback twins come first in a vocabulary
    request = EncodeRequest(
        (text[:200],),
        "watch_tokens",
        service.settings.max_text_chars,
        special_tokens=False,
        model_input=False,
    )
    [prompt] = await model.workers.encode(request)
    pieces = [model.spelling.names[token] for token in prompt.ids.tolist()]
    raise RequestError(
        f"`watch_tokens`: {text[:200]!r} is not one token; its pieces are {pieces}.", "watch_tokens"
    )
