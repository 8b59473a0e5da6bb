"""The floor under the benchmark's `cached` figure: the same hops, with no work in them.

A request goes from Serve's proxy to an ingress, which makes one streamed call to an engine. Ray
starts as it does for `logprobe serve`, and the benchmark's client takes the times.
"""

import argparse
import asyncio
import signal
import statistics
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from loadtest import benchmark
from loadtest.processes import free_port
from serve_app.cluster import launcher, quiet_ray

_TURNS = 10  # a machine's speed drifts, and should do so for both servers alike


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


async def _measure(port: int, requests: int, beside: str | None) -> dict[str, benchmark.Figures]:
    prompt = list(range(1000, 1000 + benchmark.CACHED_TOKENS))
    async with AsyncExitStack() as cleanup:
        empty = await cleanup.enter_async_context(benchmark.connect(f"http://127.0.0.1:{port}"))
        if beside is None:
            return {"empty": await benchmark.cached_latency(empty, "empty", prompt, requests)}
        real = await cleanup.enter_async_context(benchmark.connect(beside))
        model = (await real.get("/v1/models")).raise_for_status().json()["data"][0]["id"]
        servers, each = {"empty": empty, "cached": real}, max(1, requests // _TURNS)
        turns: dict[str, list[benchmark.Figures]] = {name: [] for name in servers}
        for _ in range(_TURNS):
            for name, http in servers.items():
                turns[name].append(await benchmark.cached_latency(http, model, prompt, each))
    return {
        name: {key: statistics.median(turn[key] for turn in own) for key in own[0]}
        for name, own in turns.items()
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.empty_serve", description=__doc__)
    parser.add_argument("--requests", type=int, default=benchmark.CACHED_REQUESTS)
    parser.add_argument("--beside", metavar="URL", help="time this server too, taking turns")
    options, port = parser.parse_args(arguments), free_port()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    quiet_ray.prepare()
    # The launcher's own steps, so that the two cannot come to differ.
    try:
        launcher._start_ray("127.0.0.1", port)
        _deploy()
        results = asyncio.run(_measure(port, max(1, options.requests), options.beside))
        for name, figures in results.items():
            print(benchmark.describe(name, figures), flush=True)
    finally:
        launcher._stop_ray()


if __name__ == "__main__":
    main()
