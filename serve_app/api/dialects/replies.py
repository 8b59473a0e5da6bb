"""The parts of a reply that OpenAI's routes share."""

import secrets
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing

from serve_app.api.fields.generation import StreamOptions
from serve_app.api.http.endpoint import EventStream
from serve_app.api.planning.generation import Generation, Piece
from serve_app.api.planning.service import ServedModel
from serve_app.api.replies.entries import Json


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def envelope(id_prefix: str, kind: str, model: ServedModel) -> Json:
    return {
        "id": new_id(f"{id_prefix}-"),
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
    own = usage(generation.prompt_tokens, generation.completion_tokens, generation.cached_tokens)
    if generation.splitting is not None:
        own["completion_tokens_details"] = {"reasoning_tokens": generation.reasoning_tokens}
    return own


def stream_chunks(
    generation: Generation,
    head: Json,
    choices_of: Callable[[Piece], list[Json]],
    options: StreamOptions,
    opening: Sequence[Json] = (),
) -> EventStream:
    """One choice per chunk. The `opening` chunks wait for the engine's first answer."""
    head = head | {"usage": None} if options.include_usage else head

    async def batches() -> AsyncGenerator[list[Json], None]:
        unsent, tokens = list(opening), 0
        async with aclosing(generation.stream()) as stream:
            async for pieces in stream:
                chunks = [head | chunk | counted(0) for chunk in unsent]
                for piece in pieces:
                    tokens += len(piece.scores)
                    own = head | counted(tokens)
                    chunks += [own | {"choices": [choice]} for choice in choices_of(piece)]
                yield chunks
                unsent = []
        if options.include_usage:
            yield [head | {"choices": [], "usage": generation_usage(generation)}]

    def counted(tokens: int) -> Json:
        """What was cached is known only at the end."""
        if not options.continuous_usage_stats:
            return {}
        so_far = usage(generation.prompt_tokens, tokens, 0)
        del so_far["prompt_tokens_details"]
        return {"usage": so_far}

    return EventStream(batches())
