"""Tells the other ingress replicas where this one has sent prefixes, so that they agree."""

import asyncio
from collections.abc import Awaitable, Callable

from serve_app.dispatch.placement import Placement

_SECONDS_BETWEEN_MESSAGES = 0.05


class Announcer:
    """Sends placements: the first at once, and those that follow it closely in one message."""

    def __init__(self, send: Callable[[list[Placement]], Awaitable[object]]) -> None:
        self._send = send
        self._loop = asyncio.get_running_loop()
        self._unsent: list[Placement] = []
        self._pacing: asyncio.Task[None] | None = None
        self._sending: set[asyncio.Future[object]] = set()

    def __call__(self, placement: Placement) -> None:
        """Queues a placement; any thread may call this."""
        self._loop.call_soon_threadsafe(self._add, placement)

    def _add(self, placement: Placement) -> None:
        self._unsent.append(placement)
        if self._pacing is None or self._pacing.done():
            self._pacing = self._loop.create_task(self._send_all())

    async def _send_all(self) -> None:
        while self._unsent:
            placements, self._unsent = self._unsent, []
            # Not awaited: one replica that does not answer must not hold up the news for the rest.
            self._sending.add(sending := asyncio.ensure_future(self._send(placements)))
            sending.add_done_callback(self._sending.discard)
            await asyncio.sleep(_SECONDS_BETWEEN_MESSAGES)
