"""`logprobe serve`: runs the application on an embedded Ray until it is told to stop."""

import contextlib
import io
import signal
import sys
from typing import Any

from logprobe_workers.checkpoints.checkpoint import fetch, fetch_tokenizer
from logprobe_workers.deployments.imports import lasting_imports
from logprobe_workers.machine import requested_threads
from serve_app.cluster import embedded_ray, exposure, quiet_ray, terminal
from serve_app.cluster.port import Port
from serve_app.config_file import ApplicationOptions
from serve_app.settings import ModelSettings, Settings

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)


class _Stop(KeyboardInterrupt):
    """Stops the server at once. It is a subclass because Python exits with SIGINT once a plain
    KeyboardInterrupt has passed through `exec`, as in an import, even if it was caught later."""


class _Drain(BaseException):
    """Stops the server once its running requests have finished."""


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
        invitation = terminal.invitation(host, port, options, settings, made_key)
        changes: dict[str, Any] = {"models": [_fetched(model) for model in settings.models]}
        if listening.on_loopback:  # `host` may be this machine's own name
            changes["allowed_hosts"] = [*settings.allowed_hosts, host]
        with lasting_imports():
            quiet_ray.prepare()
        with embedded_ray.logs_kept_after_a_crash():
            _run(settings.model_copy(update=changes), options, listening, invitation)
    signal.alarm(0)


def _fetched(model: ModelSettings) -> ModelSettings:
    """Downloads the model, here where the progress bar shows, and returns settings that name its
    path. So a replica that starts after the model has changed on the Hub loads the same files."""
    path, tokenizer = fetch(model, weights=True).absolute(), fetch_tokenizer(model)
    # Ray sets OMP_NUM_THREADS in its workers, so only here is it the user's.
    threads = model.threads or requested_threads()
    changes = {"model": str(path), "served_model_name": model.name, "threads": threads}
    if tokenizer is not None:
        changes["tokenizer"] = str(tokenizer.absolute())
    return model.model_copy(update=changes)


def _run(settings: Settings, options: ApplicationOptions, port: Port, invitation: str) -> None:
    stderr = sys.stderr
    with contextlib.ExitStack() as cleanup:
        # Ray relays its workers' tracebacks. A failed start is told in one line instead.
        silence = cleanup.enter_context(contextlib.ExitStack())
        silence.enter_context(contextlib.redirect_stdout(io.StringIO()))
        silence.enter_context(contextlib.redirect_stderr(io.StringIO()))
        cleanup.callback(embedded_ray.stop)
        # A second Ctrl-C must not cut the clean-up short.
        cleanup.callback(_handle_stop_signals, signal.SIG_IGN)
        with terminal.progress("Starting Ray", stderr):
            with lasting_imports():
                from serve_app.cluster.deploying import deploy  # imports Ray, so not at the top

            embedded_ray.start(options.runtime_env if options.has_runtime_envs else None)
            _handle_stop_signals(_interrupt)  # Ray has installed its own
            embedded_ray.start_serve()
        names = ", ".join(model.name for model in settings.models)
        with terminal.progress(f"Loading {names}", stderr):
            engines = deploy(settings, options, port)
        silence.close()
        try:
            signal.signal(signal.SIGTERM, _begin_draining)
            print(terminal.describe(engines), invitation, sep="\n", flush=True)
            embedded_ray.watch()
        except _Drain:
            print("Finishing the running requests...", file=stderr, flush=True)
            if not port.drain(settings.drain_timeout):
                print("Some were cut off by --drain-timeout.", file=stderr, flush=True)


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
