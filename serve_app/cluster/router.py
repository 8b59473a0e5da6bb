"""The request routers that Serve runs inside the ingress.

Serve pickles this module by value, so what is shared with the ingress lives in `placement`.
"""

import asyncio
import contextlib
from typing import Any

from ray.exceptions import ActorDiedError, ActorUnavailableError
from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from serve_app.cluster import private_ray

_WATCH_SECONDS = 2


class _DeadReplicaRouter(RequestRouter):
    """Fails the open calls to a replica once Ray knows that it is dead. A node that loses power
    closes no connection and Serve's channels send no pings, so the calls would time out."""

    def initialize_state(self, **_: Any) -> None:
        self._present: list[RunningReplica] = []
        self._watches: set[asyncio.Task[None]] = set()

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        for replica in set(self._present).difference(replicas):
            watch = private_ray.router_loop(self).create_task(_close_once_dead(replica))
            self._watches.add(watch)
            watch.add_done_callback(self._watches.discard)
        self._present = list(replicas)
        super().update_replicas(replicas)


async def _close_once_dead(replica: RunningReplica) -> None:
    """Closes a removed replica's channel once it is dead. While it drains, its streams go on."""
    with contextlib.suppress(ActorDiedError):
        while True:
            with contextlib.suppress(ActorUnavailableError):
                await replica.get_queue_len(deadline_s=_WATCH_SECONDS)
            await asyncio.sleep(_WATCH_SECONDS)
    await asyncio.sleep(_WATCH_SECONDS)  # its last messages may be unread
    await private_ray.close_channel(replica)


class PlainRouter(_DeadReplicaRouter, private_ray.default_router()):  # type: ignore[misc]
    """Chooses as Serve does by default."""


class PrefixRouter(_DeadReplicaRouter):
    """Prefix-aware routing for an engine with several replicas: the call's hint chooses."""

    # A busy replica that answers a probe late is still the one with the prefix.
    queue_len_response_deadline_s = 1.0

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        if (hint := pending_request.kwargs.get("hint")) is None:
            return [candidate_replicas]
        by_name = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        chosen = by_name.pop(hint.choose(list(by_name)))
        return [[chosen], list(by_name.values())]

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any
    ) -> None:
        if (hint := pending_request.kwargs.get("hint")) is not None:
            hint.accepted_by(replica_id.unique_id)
