"""Starts Ray so that it stays on this machine.

By default Ray's API-server process queries cloud metadata addresses, even with usage statistics
off, and its ports face the network. Call `prepare` before anything imports Ray.
"""

import os
import secrets
import sys

from serve_app.cluster import private_ray

QUIET_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # The only way to a loopback node address on Linux.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # The only guard on the gRPC port that each replica opens on all interfaces and unpickles from.
    "RAY_AUTH_MODE": "token",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Or a thread of Serve's that outlives `ray.shutdown` would start a new Ray, with its defaults.
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Ray relays a worker's output late, so its progress bars would land among the requests' lines.
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    # Children that run `python -m` or `python -c` would import from the current directory.
    "PYTHONSAFEPATH": "1",
    # With SO_REUSEPORT a second server would silently share the first one's port.
    "SERVE_SOCKET_REUSE_PORT_ENABLED": "0",
}
FAST_ENVIRONMENT = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1),
    # At the default of 0.1 s a busy machine fills the terminal with warnings about late probes.
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",
    # Serve restarts a proxy that a busy machine makes late, which cuts every connection.
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "60",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
    # A frozen replica cannot drain, and would keep its GPU for as long as a request may last.
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
}
# Whatever wakes up stalls all of a CPU engine's threads. Without a dashboard nobody reads Ray's own
# metrics and events; /metrics does not use them.
_IDLE_ENVIRONMENT = {
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.3",
    "RAY_raylet_report_resources_period_milliseconds": "500",
}
# For each log file. Ray's own bounds are 512 MiB and five old files, and none for a replica.
_BOUNDED_LOGS = {"RAY_ROTATION_MAX_BYTES": str(4 << 20), "RAY_ROTATION_BACKUP_COUNT": "1"}
# Ray runs its workers at nice 15, so beside any busy program they would get a thirtieth of a core.
_NORMAL_PRIORITY = {"RAY_worker_niceness": "0"}


def prepare() -> None:
    if "ray" in sys.modules:
        raise RuntimeError(
            "Ray has read its environment already: call prepare() before importing it."
        )
    os.environ.update(QUIET_ENVIRONMENT)
    # Without a token in the environment Ray would write one into the user's home.
    defaults = FAST_ENVIRONMENT | _IDLE_ENVIRONMENT | _BOUNDED_LOGS | _NORMAL_PRIORITY
    defaults["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    os.environ.update({name: os.environ.get(name) or value for name, value in defaults.items()})
    # gRPC would send even loopback connections through a configured proxy.
    os.environ["no_grpc_proxy"] = "127.0.0.1,localhost"  # noqa: SIM112
    private_ray.disable_api_server()
