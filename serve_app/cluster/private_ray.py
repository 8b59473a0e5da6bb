"""Every private name of Ray that the project uses. Check these before Ray's pinned version moves.

Each function imports what it needs, because `quiet_ray.prepare` must run before Ray is imported.
"""

import asyncio
import socket
from pathlib import Path
from typing import Any

HEAD_NODE_RESOURCE = "node:__internal_head__"


def disable_api_server() -> None:
    from ray._private.node import Node

    if not hasattr(Node, "start_api_server"):
        raise RuntimeError("This version of Ray cannot be started quietly.")
    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]


def start_fewer_processes(has_runtime_envs: bool) -> None:
    """Makes Ray start no autoscaler and no dashboard agent, which one machine does not need. The
    raylet requires both of its agents, and exits if one takes 15 s to report its ports. So it is
    told the ports, and gets placeholders that end when their input closes, however it dies."""
    from ray._private import services
    from ray._private.node import Node

    start, placeholder = services.start_ray_process, '/bin/sh -c "exec cat"'
    # By itself the real agent outlives a killed raylet by minutes.
    watchdog = """/bin/sh -c 'exec 3<&0; (cat <&3; kill -9 $$) & exec "$@"' sh"""

    def start_process(command: list[str], process_type: str, **options: Any) -> Any:
        if process_type == "raylet":
            flags = dict(flag.partition("=")[::2] for flag in command[1:])
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            agent = f"{watchdog} {flags['--runtime_env_agent_command']}"
            agent = agent.replace("agent-port=0", f"agent-port={port}")
            command += [  # the last of a flag counts
                "--metrics-agent-port=-1",
                "--metrics_export_port=-1",
                "--dashboard_agent_listen_port=-1",
                f"--dashboard_agent_command={placeholder}",
                f"--runtime_env_agent_port={port}",
                f"--runtime_env_agent_command={agent if has_runtime_envs else placeholder}",
            ]
        return start(command, process_type, **options)

    services.start_ray_process = start_process  # type: ignore[assignment]
    Node.start_monitor = lambda *_: None  # type: ignore[method-assign]


def job_without_driver_paths() -> Any:
    """A job config with which workers import only what is installed. By default Ray puts the
    driver's current directory first on their `sys.path`, unless the job has a `working_dir`."""
    from ray.job_config import JobConfig

    config: Any = JobConfig()
    config._runtime_env_has_working_dir = lambda: True
    return config


def temporary_root() -> Path:
    from ray._common.utils import get_default_ray_temp_dir

    return Path(get_default_ray_temp_dir())


def fix_version(deployment: Any, version: str) -> None:
    """Sets a deployment's version. By default all of an application's deployments share one that
    changes with any of the `args`, so every update would restart every replica."""
    config = deployment._deployment_config

    class WithVersion(type(config)):  # type: ignore[misc]
        def to_proto_bytes(self) -> Any:
            self.version = version
            return super().to_proto_bytes()

    config.__class__ = WithVersion


def http_host() -> str:
    """The address on which Serve's proxy listens."""
    from ray.serve.context import _get_global_client

    client: Any = _get_global_client()
    return client.http_config.host or ""


def has_token_authentication() -> bool:
    """Whether this process's Ray servers, and those of a Ray that it starts, ask for the token."""
    from ray._private.authentication.authentication_utils import is_token_auth_enabled

    return is_token_auth_enabled()


def transport(*, over_grpc: bool) -> dict[str, Any]:
    """Options of a handle. Without gRPC, its messages go through Ray's object store."""
    return {"_by_reference": not over_grpc}


def route_on_own_thread(handle: Any) -> None:
    """Runs a handle's router on a thread of Serve's. Call this before the handle is used."""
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
    """Ray's control store, which outlives every replica: for pins, adapters and weights."""

    _NAMESPACE = "logprobe"

    def get(self, key: str) -> str | None:
        value = self.read(key)
        return None if value is None else str(value, "utf-8")

    def setdefault(self, key: str, value: str) -> str:
        self.write(key, value.encode(), overwrite=False)
        return self.get(key) or value

    def read(self, key: str) -> bytes | None:
        from ray.experimental.internal_kv import _internal_kv_get

        value: bytes | None = _internal_kv_get(key, namespace=self._NAMESPACE)
        return value

    def write(self, key: str, value: bytes | memoryview, overwrite: bool = True) -> bool:
        from ray.experimental.internal_kv import _internal_kv_put

        return not _internal_kv_put(
            key, bytes(value), overwrite=overwrite, namespace=self._NAMESPACE
        )

    def delete(self, key: str) -> bool:
        from ray.experimental.internal_kv import _internal_kv_del

        return bool(_internal_kv_del(key, namespace=self._NAMESPACE))

    def keys(self, prefix: str) -> list[str]:
        from ray.experimental.internal_kv import _internal_kv_list

        return [key.decode() for key in _internal_kv_list(prefix, namespace=self._NAMESPACE)]
