"""`logprobe serve`: runs the application on an embedded Ray until it is told to stop."""

import contextlib
import io
import json
import logging
import re
import shlex
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, TextIO

import psutil

from serve_app.cluster import private_ray, quiet_ray
from serve_app.settings import KEY_VARIABLE, ModelSettings, Settings, exposure_warning
from workers.checkpoint import fetch
from workers.messages.errors import StartupError

_APPLICATION = "logprobe"
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)
_OBJECT_STORE_BYTES = 256 << 20  # messages travel over gRPC, so Ray's store is hardly used


class _Stop(KeyboardInterrupt):
    """Python ends with SIGINT if a plain KeyboardInterrupt has ever passed through `exec`, as one
    may during an import, even though it was caught afterwards."""


def serve_until_stopped(settings: Settings, host: str, port: int) -> None:
    _handle_stop_signals(_interrupt)
    with contextlib.suppress(KeyboardInterrupt):
        _check_port(host, port)
        if warning := exposure_warning(host, settings):
            print(warning, file=sys.stderr, flush=True)
        models = [_fetched(model) for model in settings.models]
        quiet_ray.prepare()
        _run(settings.model_copy(update={"models": models}), host, port)
    signal.alarm(0)


def _fetched(model: ModelSettings) -> ModelSettings:
    """Downloads here, where the progress bar can be seen. Replicas then all load this very folder,
    also one that starts after the model has changed on the Hub."""
    folder = fetch(model, weights=True).absolute()
    return model.model_copy(update={"model": str(folder), "served_model_name": model.name})


def _run(settings: Settings, host: str, port: int) -> None:
    terminal = sys.stderr
    with contextlib.ExitStack() as cleanup:
        # Ray relays its workers' tracebacks. A failed start is told in one line instead.
        silence = cleanup.enter_context(contextlib.ExitStack())
        silence.enter_context(contextlib.redirect_stdout(io.StringIO()))
        silence.enter_context(contextlib.redirect_stderr(io.StringIO()))
        cleanup.callback(_stop_ray)
        with _progress("Starting Ray", terminal):
            _start_ray(host, port)
        names = ", ".join(model.name for model in settings.models)
        with _progress(f"Loading {names}", terminal):
            descriptions = _deploy(settings)
        silence.close()
        print(*descriptions, _invitation(host, port, settings), sep="\n", flush=True)
        [raylet] = [child for child in psutil.Process().children() if child.name() == "raylet"]
        while raylet.is_running() and raylet.status() != psutil.STATUS_ZOMBIE:
            time.sleep(1)  # psutil's own wait polls so often that it slows a CPU engine
        raise StartupError("Ray's node process has died, so the server has stopped.")


def _interrupt(*_: object) -> None:
    # An exception raised inside a finaliser or an import can get lost, so it is raised again
    # until the clean-up has begun.
    signal.alarm(1)
    raise _Stop


def _handle_stop_signals(handler: "signal._HANDLER") -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, handler)


def _check_port(host: str, port: int) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (")[0]
        raise StartupError(f"Cannot listen on {host}:{port}: {reason}.") from error


def _start_ray(host: str, port: int) -> None:
    import ray
    from ray import serve

    ray.init(
        address="local",
        include_dashboard=False,
        logging_level=logging.ERROR,
        object_store_memory=_OBJECT_STORE_BYTES,
    )
    _handle_stop_signals(_interrupt)  # Ray has installed its own
    serve.start(
        http_options={"host": host, "port": port},
        logging_config={"log_level": "WARNING", "enable_access_log": False},
    )


def _deploy(settings: Settings) -> list[str]:
    """Returns a line about each model once all are ready."""
    import ray
    from ray import serve

    from serve_app.cluster.graph import build_graph

    check_gpus(settings, ray.cluster_resources().get("GPU", 0))
    try:
        ingress: Any = serve.run(build_graph(settings, start_attempts=1), name=_APPLICATION)
    except RuntimeError as error:
        raise StartupError(_failure_reason(error)) from error
    # On Serve's own thread: a router on a loop that ends complains for as long as the server runs.
    private_ray.route_on_own_thread(ingress)
    engines = ingress.describe.remote().result()
    ingress.shutdown()
    return [
        f"{name}: {info.dtype} on {info.device}, {info.slots:,} cache slots, "
        f"{info.runner} runner ({info.runner_reason})"
        for name, info in engines.items()
    ]


def _failure_reason(error: RuntimeError) -> str:
    """A replica's exception arrives only as the text of its traceback, in Serve's status."""
    from ray import serve

    application = serve.status().applications.get(_APPLICATION)
    messages = (
        [status.message for status in application.deployments.values()] if application else []
    )
    text = re.sub(r"\x1b\[[0-9;]*m", "", "\n".join([str(error), *messages])).strip()
    reasons: list[str] = re.findall(r"StartupError: (.+)", text)
    return reasons[-1] if reasons else f"Start-up failed: {text.splitlines()[-1]}"


def check_gpus(settings: Settings, present: float) -> None:
    """Serve would wait for more GPUs for ever."""
    shares = [  # one for each process that needs a GPU
        min(1, model.gpus_per_replica)
        for model in settings.models
        if model.uses_gpu(present > 0)
        for _ in range(max(model.min_replicas, 1) * model.tensor_parallel_size)
    ]
    needed = sum(shares)
    if needed and not present:
        raise StartupError("device is cuda, but there is no GPU.")
    if needed > present + 1e-6:
        raise StartupError(
            f"The replicas need {needed:g} GPUs and there are {present:g}; "
            "lower min_replicas, or let them share with gpu_share."
        )
    room = [1.0] * int(present)
    for share in sorted(shares, reverse=True):
        gpu = next((gpu for gpu, left in enumerate(room) if share <= left + 1e-6), None)
        if gpu is None:
            raise StartupError(
                f"No GPU has a share of {share:g} left; lower gpu_share or min_replicas."
            )
        room[gpu] -= share


def _stop_ray() -> None:
    import ray

    _handle_stop_signals(signal.SIG_IGN)  # a second Ctrl-C must not cut the clean-up short
    descendants = psutil.Process().children(recursive=True)
    ray.shutdown()
    _, survivors = psutil.wait_procs(descendants, timeout=2)
    for process in survivors:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(survivors, timeout=2)


@contextlib.contextmanager
def _progress(activity: str, stream: TextIO) -> Iterator[None]:
    """Announces an activity, and on a terminal counts its seconds."""
    began, finished = time.monotonic(), threading.Event()

    def count() -> None:
        while stream.isatty() and not finished.wait(1):
            print(
                f"\r{activity}... {time.monotonic() - began:.0f} s", end="", file=stream, flush=True
            )

    print(f"{activity}...", end="", file=stream, flush=True)
    counter = threading.Thread(target=count, daemon=True)
    counter.start()
    try:
        yield
    finally:
        finished.set()
        counter.join()
        print(file=stream, flush=True)


def _invitation(host: str, port: int, settings: Settings) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    body = {"model": settings.models[0].name, "prompt": "The capital of France is"}
    request = json.dumps(body | {"max_tokens": 1, "logprobs": 3})
    key = f' -H "Authorization: Bearer ${KEY_VARIABLE}"' if settings.api_key else ""
    return f"Ready at {url}. Try:\n  curl {url}/v1/completions{key} -d {shlex.quote(request)}"
