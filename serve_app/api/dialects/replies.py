"""The parts of a reply that OpenAI's routes share."""

import secrets
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing

from serve_app.api.http.endpoint import EventStream
from serve_app.api.pipeline.entries import Json
from serve_app.api.pipeline.generation import Generation, Piece
from serve_app.api.pipeline.service import ServedModel


def envelope(id_prefix: str, kind: str, model: ServedModel) -> Json:
    return {
        "id": f"{id_prefix}-{secrets.token_hex(12)}",
        "object": kind,
        "created": int(time.time()),
        "model": model.name,
        "system_fingerprint": model.fingerprint,
    }


def usage(prompt_tokens: int, completion_tokens: int, cached_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }


def generation_usage(generation: Generation) -> Json:
    return usage(generation.prompt_tokens, generation.completion_tokens, generation.cached_tokens)


def stream_chunks(
    generation: Generation,
    head: Json,
    choices_of: Callable[[Piece], list[Json]],
    include_usage: bool,
    opening: Sequence[Json] = (),
) -> EventStream:
    """One choice per chunk. The `opening` chunks wait for the engine's first answer."""
    head = head | {"usage": None} if include_usage else head

    def render(pieces: list[Piece]) -> list[Json]:
        return [head | {"choices": [choice]} for piece in pieces for choice in choices_of(piece)]

    async def batches() -> AsyncGenerator[list[Json], None]:
        unsent = [head | chunk for chunk in opening]
        async with aclosing(generation.stream()) as stream:
            async for pieces in stream:
                yield unsent + render(pieces)
                unsent = []
        if include_usage:
            yield [head | {"choices": [], "usage": generation_usage(generation)}]

    return EventStream(batches())
