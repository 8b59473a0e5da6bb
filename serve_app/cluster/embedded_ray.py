"""A Ray of the launcher's own: quiet, with no process that it can spare, and gone afterwards."""

import contextlib
import logging
import os
import shutil
import time
from pathlib import Path
from typing import Any

import psutil

from logprobe_workers.messages.errors import StartupError
from serve_app.cluster import private_ray

_OBJECT_STORE_BYTES = 256 << 20  # messages travel over gRPC, so Ray's store is hardly used


def start(runtime_env: dict[str, Any] | None = None) -> None:
    """`quiet_ray.prepare` comes first. Without a `runtime_env`, not even an empty one, no
    deployment can have one of its own."""
    import ray

    os.umask(0o077)  # for its logs and sockets: Ray keeps their folders open to every user
    private_ray.start_fewer_processes(has_runtime_envs=runtime_env is not None)
    ray.init(
        address="local",
        include_dashboard=False,
        logging_level=logging.ERROR,
        object_store_memory=_OBJECT_STORE_BYTES,
        runtime_env=runtime_env or None,
    )


def start_serve(proxy_port: int | None = None) -> None:
    from ray import serve

    serve.start(
        proxy_location="Disabled" if proxy_port is None else "HeadOnly",
        http_options={"host": "127.0.0.1", "port": proxy_port or 8000},
        logging_config={"log_level": "WARNING", "enable_access_log": False},
    )


def watch() -> None:
    """Raises once Ray has died."""
    [raylet] = [child for child in psutil.Process().children() if child.name() == "raylet"]
    while raylet.is_running() and raylet.status() != psutil.STATUS_ZOMBIE:
        time.sleep(1)  # psutil's own wait polls so often that it slows a CPU engine
    raise StartupError("Ray's node process has died, so the server has stopped.")


def stop() -> None:
    import ray

    descendants = psutil.Process().children(recursive=True)
    ray.shutdown()
    _, survivors = psutil.wait_procs(descendants, timeout=2)
    for process in survivors:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(survivors, timeout=2)


def folder() -> Path | None:
    """Where Ray keeps this process's logs and sockets, once it has begun to start."""
    # The name goes on from the time, and an earlier process may have had the same id.
    folders = private_ray.temporary_root().glob(f"session_*_{os.getpid()}")
    return max(folders, default=None)


def remove_folder() -> None:
    if (own := folder()) is not None:
        if (link := own.with_name("session_latest")).resolve() == own.resolve():
            link.unlink(missing_ok=True)
        shutil.rmtree(own, ignore_errors=True)
