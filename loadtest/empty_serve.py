"""The floor under the benchmark's `cached` figure: the same hops, with no work in them.

A request goes from Serve's proxy to an ingress, which makes one streamed call to an engine. Ray
starts as it does for `logprobe serve`, and the benchmark's client takes the times.
"""

import argparse
import asyncio
import signal
from collections.abc import AsyncIterator, Sequence
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from loadtest import benchmark
from loadtest.processes import free_port
from serve_app import launcher, quiet_ray


class Engine:
    async def run(self) -> AsyncIterator[bytes]:
        yield b"{}"


class Ingress:
    def __init__(self, engine: Any) -> None:
        self._run = engine.options(method_name="run", stream=True, _by_reference=False)

    def __serve_build_asgi_app__(self) -> Starlette:
        return Starlette(routes=[Route("/v1/completions", self._complete, methods=["POST"])])

    async def _complete(self, request: Request) -> Response:
        await request.body()
        parts = [part async for part in self._run.remote()]
        return Response(b"".join(parts), media_type="application/json")


def _deploy() -> None:
    from ray import serve

    options: dict[str, Any] = {
        "max_ongoing_requests": 4096,
        "ray_actor_options": {"num_cpus": 0},
        "logging_config": {"enable_access_log": False},
    }
    engine = serve.deployment(Engine).options(**options).bind()
    serve.run(serve.deployment(serve.ingress()(Ingress)).options(**options).bind(engine))


async def _measure(port: int, requests: int) -> benchmark.Figures:
    prompt = list(range(1000, 1000 + benchmark.CACHED_TOKENS))
    async with benchmark.connect(f"http://127.0.0.1:{port}") as http:
        return await benchmark.cached_latency(http, "empty", prompt, requests)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.empty_serve", description=__doc__)
    parser.add_argument("--requests", type=int, default=benchmark.CACHED_REQUESTS)
    requests, port = max(1, parser.parse_args(arguments).requests), free_port()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    quiet_ray.prepare()
    # The launcher's own steps, so that the two cannot come to differ.
    try:
        launcher._start_ray("127.0.0.1", port)
        _deploy()
        print(benchmark.describe("empty", asyncio.run(_measure(port, requests))), flush=True)
    finally:
        launcher._stop_ray()


if __name__ == "__main__":
    main()
