"""Every private name of Ray that the project uses. Check these before Ray's pinned version moves.

Each function imports what it needs, because `quiet_ray.prepare` must run before Ray is imported.
"""

import asyncio
from typing import Any

HEAD_NODE_RESOURCE = "node:__internal_head__"


def disable_api_server() -> None:
    from ray._private.node import Node

    if not hasattr(Node, "start_api_server"):
        raise RuntimeError("This version of Ray cannot be started quietly.")
    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]


def http_host() -> str:
    """The address on which Serve's proxy listens."""
    from ray.serve.context import _get_global_client

    client: Any = _get_global_client()
    return client.http_config.host or ""


def transport(*, over_grpc: bool) -> dict[str, Any]:
    """Options of a handle. Without gRPC, its messages go through Ray's object store."""
    return {"_by_reference": not over_grpc}


def route_on_own_thread(handle: Any) -> None:
    """Comes before the handle's first call."""
    handle._init(_run_router_in_separate_loop=True)


async def replica_calls(broadcast: Any) -> list[Any]:
    """A broadcast's calls, each of which has its own `get_async`."""
    calls: list[Any] = await broadcast._fetch_replica_results_async()
    return calls


def assigned_call(response: Any) -> Any | None:
    """The call behind a response, if a replica has taken it."""
    assignment = response._replica_result_future
    return assignment.result() if assignment.done() and not assignment.cancelled() else None


def default_router() -> type:
    from ray.serve._private.request_router.pow_2_router import PowerOfTwoChoicesRequestRouter

    return PowerOfTwoChoicesRequestRouter


def router_loop(router: Any) -> asyncio.AbstractEventLoop:
    loop: asyncio.AbstractEventLoop = router._event_loop
    return loop


async def close_channel(replica: Any) -> None:
    """Fails the gRPC calls that are open to a router's replica."""
    if replica._channel is not None:
        await replica._channel.close()


class ClusterStore:
    """Strings in Ray's control store, which outlives every replica. Each is written once."""

    _NAMESPACE = "logprobe"

    def get(self, key: str) -> str | None:
        from ray.experimental.internal_kv import _internal_kv_get

        value = _internal_kv_get(key, namespace=self._NAMESPACE)
        return None if value is None else str(value, "utf-8")

    def setdefault(self, key: str, value: str) -> str:
        from ray.experimental.internal_kv import _internal_kv_put

        _internal_kv_put(key, value, overwrite=False, namespace=self._NAMESPACE)
        return self.get(key) or value
