"""The Ray on which a corpus is scored: a quiet one of its own, or a cluster's."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psutil

from logprobe_workers.deployments.imports import lasting_imports
from logprobe_workers.messages.errors import StartupError
from serve_app.cluster import embedded_ray, private_ray, quiet_ray

# A cluster has its own addresses and tokens. Ray Data's usage statistics would query Prometheus.
_FOR_A_DRIVER = (
    "RAY_USAGE_STATS_ENABLED",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV",
    "RAY_ENABLE_AUTO_CONNECT",
)


@contextmanager
def own_ray() -> Iterator[None]:
    """Runs a Ray that stays on this machine. Nothing may have imported Ray before."""
    with lasting_imports():
        quiet_ray.prepare()
    os.umask(umask := os.umask(0o077))
    callers = set(psutil.Process().children())  # which go on, as do those that it starts later
    with embedded_ray.logs_kept_after_a_crash(), ExitStack() as cleanup:
        try:
            embedded_ray.start()
        finally:
            cleanup.callback(embedded_ray.stop, set(psutil.Process().children()) - callers)
            os.umask(umask)  # Ray's processes keep the strict one, and outputs get the user's
        yield


@contextmanager
def joined_ray(address: str) -> Iterator[None]:
    """Connects to a running cluster, by its head's HOST:PORT or `auto`."""
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address  # as Ray would, after the check below
    if address == "local" or "://" in address:  # the first would start a Ray, and not quietly
        raise StartupError("--ray-address must be the HOST:PORT of a cluster's head, or auto.")
    os.environ.update({name: quiet_ray.QUIET_ENVIRONMENT[name] for name in _FOR_A_DRIVER})
    import ray

    try:
        config = private_ray.job_without_driver_paths()
        ray.init(address=address, job_config=config, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise StartupError(f"No Ray cluster could be joined at {address}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()
