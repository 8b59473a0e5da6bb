"""The Ray that the launcher starts: on loopback, with few processes, and removed afterwards."""

import contextlib
import logging
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import psutil

from logprobe_workers.machine import is_alive
from logprobe_workers.messages.errors import StartupError
from serve_app.cluster import private_ray

_OBJECT_STORE_BYTES = 256 << 20  # messages travel over gRPC, so Ray's store is hardly used


class RefusalError(StartupError):
    """A failed start whose message says all, so Ray's logs are not kept for it."""


def start(runtime_env: dict[str, Any] | None = None) -> None:
    """Starts Ray; call `quiet_ray.prepare` first. If `runtime_env` is None rather than empty, no
    deployment can have one either."""
    import ray

    os.umask(0o077)  # for its logs and sockets: Ray keeps their folders open to every user
    private_ray.start_fewer_processes(has_runtime_envs=runtime_env is not None)
    ray.init(
        address="local",
        include_dashboard=False,
        job_config=private_ray.job_without_driver_paths(),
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
    while is_alive(raylet):
        time.sleep(1)  # psutil's own wait polls so often that it slows a CPU engine
    raise StartupError("Ray's node process has died, so the server has stopped.")


def stop(children: Iterable[psutil.Process] | None = None) -> None:
    """Ends Ray. `children` are its own among those of this process; by default all are."""
    import ray

    descendants = []
    for child in psutil.Process().children() if children is None else children:
        with contextlib.suppress(psutil.NoSuchProcess):
            descendants += [child, *child.children(recursive=True)]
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
    if (session := folder()) is not None:
        if (link := session.with_name("session_latest")).resolve() == session.resolve():
            link.unlink(missing_ok=True)
        shutil.rmtree(session, ignore_errors=True)


@contextlib.contextmanager
def logs_kept_after_a_crash() -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, RefusalError):
        remove_folder()
        raise
    except Exception as error:
        if (session := folder()) is None:
            raise
        where = f"Ray's logs are in {session / 'logs'}"
        if isinstance(error, StartupError):
            raise StartupError(f"{error} {where}") from error
        error.add_note(where)
        raise
    remove_folder()
