"""`logprobe serve`: runs the application on an embedded Ray until it is told to stop."""

import contextlib
import io
import json
import re
import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, TextIO

from logprobe_workers.checkpoints.checkpoint import fetch
from logprobe_workers.machine import requested_threads
from logprobe_workers.messages.errors import StartupError
from serve_app.cluster import embedded_ray, exposure, private_ray, quiet_ray
from serve_app.cluster.listener import Loan
from serve_app.cluster.port import Port
from serve_app.config_file import ApplicationOptions
from serve_app.settings import KEY_VARIABLE, ModelSettings, Settings

_APPLICATION = "logprobe"
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)


class _Stop(KeyboardInterrupt):
    """Python ends with SIGINT if a plain KeyboardInterrupt has ever passed through `exec`, as one
    may during an import, even though it was caught afterwards."""


class _Drain(BaseException):
    pass


class _RefusalError(StartupError):
    """Its message is the whole story, so no logs are kept for it."""


def serve_until_stopped(
    settings: Settings, host: str, port: int, options: ApplicationOptions | None = None
) -> None:
    _handle_stop_signals(_interrupt)
    with (
        contextlib.suppress(KeyboardInterrupt),
        contextlib.closing(Port(host, port, settings.request_timeout)) as listening,
    ):
        options = options or ApplicationOptions()
        settings = options.with_replica_counts(settings)
        needs_key = exposure.needs_key(settings, listening.on_loopback) and not options.gives_key
        made_key = exposure.make_key() if needs_key else None
        invitation = _invitation(host, port, options, settings, made_key)
        changes: dict[str, Any] = {"models": [_fetched(model) for model in settings.models]}
        if listening.on_loopback:  # `host` may be this machine's own name
            changes["allowed_hosts"] = [*settings.allowed_hosts, host]
        quiet_ray.prepare()
        with _logs_kept_after_a_crash():
            _run(settings.model_copy(update=changes), options, listening, invitation)
    signal.alarm(0)


def _fetched(model: ModelSettings) -> ModelSettings:
    """Downloads here, where the progress bar can be seen. Replicas then all load this very folder,
    also one that starts after the model has changed on the Hub."""
    folder = fetch(model, weights=True).absolute()
    # Ray sets OMP_NUM_THREADS in its workers, so only here is it the user's.
    threads = model.threads or requested_threads()
    changes = {"model": str(folder), "served_model_name": model.name, "threads": threads}
    return model.model_copy(update=changes)


@contextlib.contextmanager
def _logs_kept_after_a_crash() -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, _RefusalError):
        embedded_ray.remove_folder()
        raise
    except Exception as error:
        if (folder := embedded_ray.folder()) is None:
            raise
        where = f"Ray's logs are in {folder / 'logs'}"
        if isinstance(error, StartupError):
            raise StartupError(f"{error} {where}") from error
        error.add_note(where)
        raise
    embedded_ray.remove_folder()


def _run(settings: Settings, options: ApplicationOptions, port: Port, invitation: str) -> None:
    terminal = sys.stderr
    with contextlib.ExitStack() as cleanup:
        # Ray relays its workers' tracebacks. A failed start is told in one line instead.
        silence = cleanup.enter_context(contextlib.ExitStack())
        silence.enter_context(contextlib.redirect_stdout(io.StringIO()))
        silence.enter_context(contextlib.redirect_stderr(io.StringIO()))
        cleanup.callback(embedded_ray.stop)
        # A second Ctrl-C must not cut the clean-up short.
        cleanup.callback(_handle_stop_signals, signal.SIG_IGN)
        with _progress("Starting Ray", terminal):
            embedded_ray.start(options.runtime_env if options.has_runtime_envs else None)
            _handle_stop_signals(_interrupt)  # Ray has installed its own
            embedded_ray.start_serve()
        names = ", ".join(model.name for model in settings.models)
        with _progress(f"Loading {names}", terminal):
            descriptions = _deploy(settings, options, port)
        silence.close()
        try:
            signal.signal(signal.SIGTERM, _begin_draining)
            print(*descriptions, invitation, sep="\n", flush=True)
            embedded_ray.watch()
        except _Drain:
            print("Finishing the running requests...", file=terminal, flush=True)
            if not port.drain(settings.drain_timeout):
                print("Some were cut off by --drain-timeout.", file=terminal, flush=True)


def _begin_draining(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # make passes on a signal that its group also got
    raise _Drain


def _interrupt(*_: object) -> None:
    # An exception raised inside a finaliser or an import can get lost, so it is raised again
    # until the clean-up has begun.
    signal.alarm(1)
    raise _Stop


def _handle_stop_signals(handler: "signal._HANDLER") -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, handler)


def _deploy(settings: Settings, options: ApplicationOptions, port: Port) -> list[str]:
    """Returns a line about each model once all are ready."""
    import ray
    from ray import serve

    from serve_app.cluster.graph import build_graph

    folder = embedded_ray.folder()
    assert folder is not None
    port.lend_at(desk := folder / "sockets" / "port")
    loan = Loan(str(desk), _APPLICATION, options.route_prefix, port.on_loopback)
    try:
        check_gpus(settings, ray.cluster_resources().get("GPU", 0))
        graph = build_graph(settings, 1, loan, options.overrides)
    except StartupError as error:
        raise _RefusalError(str(error)) from error
    try:
        ingress: Any = serve.run(graph, name=_APPLICATION, route_prefix=None)
    except RuntimeError as error:
        raise _failure(error) from error
    # On Serve's own thread: a router on a loop that ends complains for as long as the server runs.
    private_ray.route_on_own_thread(ingress)
    engines = ingress.describe.remote().result()
    ingress.shutdown()
    return [
        f"{name}: {info.dtype} on {info.device}, {info.slots:,} cache slots, "
        f"a window of {info.window:,}, {info.runner} runner ({info.runner_reason})"
        for name, info in engines.items()
    ]


def _failure(error: RuntimeError) -> StartupError:
    """A replica's exception arrives only as the text of its traceback, in Serve's status."""
    from ray import serve

    application = serve.status().applications.get(_APPLICATION)
    messages = (
        [status.message for status in application.deployments.values()] if application else []
    )
    text = re.sub(r"\x1b\[[0-9;]*m", "", "\n".join([str(error), *messages])).strip()
    reasons: list[str] = re.findall(r"StartupError: (.+)", text)
    if reasons:
        return _RefusalError(reasons[-1])
    return StartupError(f"Start-up failed: {text.splitlines()[-1]}")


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


def _invitation(
    host: str, port: int, options: ApplicationOptions, settings: Settings, made_key: str | None
) -> str:
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    url += options.route_prefix.rstrip("/")
    body = {"model": settings.models[0].name, "prompt": "The capital of France is"}
    request = json.dumps(body | {"max_tokens": 1, "logprobs": 3})
    has_key = settings.key or options.gives_key
    key = f' -H "Authorization: Bearer ${KEY_VARIABLE}"' if has_key else ""
    ready = f"Ready at {url}. Try:\n  curl {url}/v1/completions{key} -d {shlex.quote(request)}"
    if made_key is None:
        return ready
    return (
        "Other machines can reach this server, so it has made an API key for this run:\n"
        f"  export {KEY_VARIABLE}={made_key}\n{ready}"
    )
