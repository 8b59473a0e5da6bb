"""Serve's request router for engines with several replicas: it does as the call's ticket says.

Serve pickles this module by value, so the state lives in `serve_app.placement`.
"""

from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica


class TicketRouter(RequestRouter):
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
        if (ticket := pending_request.kwargs.get("ticket")) is None:
            return [candidate_replicas]
        by_name = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        chosen = by_name.pop(ticket.choose(list(by_name)))
        return [[chosen], list(by_name.values())]

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any
    ) -> None:
        if (ticket := pending_request.kwargs.get("ticket")) is not None:
            ticket.book(replica_id.unique_id)
