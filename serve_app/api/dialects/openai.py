"""The parts of a reply that completions and chat share."""

import secrets
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from typing import Literal, NotRequired, TypeVar

from typing_extensions import TypedDict

from serve_app.api.dialects.fields.generation import GenerationFields
from serve_app.api.http.errors import OpenaiError
from serve_app.api.planning.running import Generation, Output, VersionSpan
from serve_app.api.planning.service import ServedModel
from serve_app.api.replies.entries import EntryWriter
from serve_app.api.replies.usage import TokenCounts, Usage, usage

StreamEnd = OpenaiError | Literal["[DONE]"]


class Fingerprinted(TypedDict):
    model: str
    system_fingerprint: str


class Envelope(Fingerprinted):
    id: str
    created: int


class ChunkEnvelope(Envelope):
    usage: NotRequired[Usage | None]


class Sample(TypedDict):
    index: int
    stop_reason: NotRequired[str | int | None]
    token_ids: NotRequired[list[int]]
    weight_versions: NotRequired[list[VersionSpan]]


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def fingerprinted(model: ServedModel) -> Fingerprinted:
    return {"model": model.name, "system_fingerprint": model.fingerprint}


def envelope(id_prefix: str, model: ServedModel) -> Envelope:
    return Envelope(id=new_id(id_prefix), created=int(time.time()), **fingerprinted(model))


def entry_writer(body: GenerationFields, generation: Generation) -> EntryWriter:
    model = generation.model
    spelling = model.id_spelling if body.return_tokens_as_token_ids else model.spelling
    return EntryWriter(spelling, generation.job.views, len(body.watch_tokens))


def stop_reason(body: GenerationFields, output: Output) -> str | int | None:
    """The stop string or id that matched. An end-of-text id counts only if the body named it."""
    is_named = isinstance(output.stopped_by, str) or output.stopped_by in (
        body.stop_token_ids or ()
    )
    return output.stopped_by if is_named else None


Choice = TypeVar("Choice")
Chunk = TypeVar("Chunk", bound=ChunkEnvelope)


async def stream_chunks(
    body: GenerationFields,
    generation: Generation,
    chunk: Callable[[list[Choice]], Chunk],
    choices_of: Callable[[Output], list[Choice]],
    opening: Iterable[Chunk] = (),
) -> AsyncGenerator[list[Chunk], None]:
    """Yields chunks of one choice each. The `opening` ones wait for the engine's first answer."""
    options, tokens = body.stream_options, 0

    def counted(part: Chunk) -> Chunk:
        if options.continuous_usage_stats:
            part["usage"] = so_far = usage(TokenCounts(generation.counts.prompt, completion=tokens))
            del so_far["prompt_tokens_details"]  # what was cached is known only at the end
        elif options.include_usage:
            part["usage"] = None
        return part

    chunks = list(map(counted, opening))
    async with aclosing(generation.stream()) as stream:
        async for outputs in stream:
            for output in outputs:
                tokens += len(output.scores)
                chunks += [counted(chunk([choice])) for choice in choices_of(output)]
            for part in chunks:
                part["system_fingerprint"] = generation.model.fingerprint
            yield chunks
            chunks = []
    if options.include_usage:
        last = chunk([])
        last["system_fingerprint"] = generation.model.fingerprint
        last["usage"] = usage(generation.counts)
        yield [last]
