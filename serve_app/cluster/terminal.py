"""What `logprobe serve` prints while it starts."""

import contextlib
import json
import shlex
import threading
import time
from collections.abc import Iterator
from typing import TextIO

from logprobe_workers.messages.reports import EngineInfo
from serve_app.config_file import ApplicationOptions
from serve_app.settings import KEY_VARIABLE, Settings


@contextlib.contextmanager
def progress(activity: str, stream: TextIO) -> Iterator[None]:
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


def describe(engines: dict[str, EngineInfo]) -> str:
    return "\n".join(
        f"{name}: {_weights(info)}{info.dtype} on {info.device}, {info.slots:,} cache slots, "
        f"a window of {info.window:,}, {info.runner} runner ({info.runner_reason})"
        + _about_bits(info)
        for name, info in engines.items()
    )


def _weights(info: EngineInfo) -> str:
    return f"{info.quantization} weights, computed in " if info.quantization else ""


def _about_bits(info: EngineInfo) -> str:
    if info.varies_because is not None:
        return f"; last bits may vary, since {info.varies_because}"
    return f"; the same bits on {info.device_kind}"


def invitation(
    host: str, port: int, options: ApplicationOptions, settings: Settings, made_key: str | None
) -> str:
    """The server's address and a request to try, after the API key if one was made."""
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
