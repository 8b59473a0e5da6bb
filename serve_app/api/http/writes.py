"""Sends a reply's bytes, in writes that each take a few milliseconds to make."""

import asyncio
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from starlette.types import Send

from serve_app.api.replies.lazy_json import encode

_WRITE_BYTES = 256 << 10


def coalesced(pieces: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    held, size = [], 0
    for piece in pieces:
        held.append(piece)
        size += len(piece)
        if size >= _WRITE_BYTES:
            yield b"".join(held)
            held, size = [], 0
    if size:
        yield b"".join(held)


def sliced(parts: list[memoryview]) -> Iterator[memoryview]:
    for part in parts:
        yield from (part[at : at + _WRITE_BYTES] for at in range(0, len(part), _WRITE_BYTES))


def as_events(events: Iterable[Any], are_named: bool = False) -> Iterator[bytes]:
    def opening(event: Any) -> bytes:
        return b"event: %b\ndata: " % event.type.encode() if are_named else b"data: "

    framed = (chain([opening(event)], encode(event), [b"\n\n"]) for event in events)
    for text in coalesced(chain.from_iterable(framed)):
        # Clients that split lines as Python's str.splitlines does would cut an event at these.
        for separator in "" if text.isascii() else "\x85\u2028\u2029":
            text = text.replace(separator.encode(), b"\\u%04x" % ord(separator))
        yield text


async def begin_response(headers: dict[str, str], send: Send) -> None:
    encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": encoded})


async def send_all(writes: Iterator[bytes], send: Send) -> None:
    for index, data in enumerate(writes):
        await send({"type": "http.response.body", "body": data, "more_body": True})
        if index:
            await asyncio.sleep(0)  # `send` lets others run only if the reader is slow
