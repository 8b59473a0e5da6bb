"""The floor under the benchmark's `cached` figure: the same hops, with no work in them.

A request goes from Serve's proxy to an ingress, which makes one streamed call to an engine. Ray
starts as it does for `logprobe serve`, and the benchmark's client takes the times.
"""

import asyncio
import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from loadtest import benchmark, flags, workloads
from loadtest.processes import free_port
from serve_app.cluster import embedded_ray, private_ray, quiet_ray

_TURNS = 10  # a machine's speed drifts, and should do so for both servers alike


class Engine:
    async def run(self) -> AsyncIterator[bytes]:
        yield b"{}"


class Ingress:
    def __init__(self, engine: Any) -> None:
        transport = private_ray.transport(over_grpc=True)
        self._run = engine.options(method_name="run", stream=True, **transport)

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


async def _measure(port: int, requests: int, beside: str | None) -> dict[str, workloads.Figures]:
    prompt = list(range(1000, 1000 + workloads.CACHED_TOKENS))
    each = max(1, requests // _TURNS)
    async with AsyncExitStack() as cleanup:
        servers = {"empty": await benchmark.connect(cleanup, f"http://127.0.0.1:{port}")}
        model = "empty"
        if beside is not None:
            servers["cached"] = await benchmark.connect(cleanup, beside)
            model = (await benchmark.find_model(servers["cached"])).model
        turns: dict[str, list[workloads.Figures]] = {name: [] for name in servers}
        for _ in range(_TURNS):
            for name, http in servers.items():
                turns[name].append(await workloads.cached_latency(http, model, prompt, each))
    return {name: benchmark.medians(runs) for name, runs in turns.items()}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = flags.create_parser("empty_serve", __doc__)
    parser.add_argument("--requests", type=int, default=workloads.CACHED_REQUESTS)
    parser.add_argument("--beside", metavar="URL", help="time this server too, taking turns")
    options, port = parser.parse_args(arguments), free_port()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    quiet_ray.prepare()
    # The launcher's own steps, so that the two cannot come to differ.
    try:
        embedded_ray.start()
        embedded_ray.start_serve(proxy_port=port)
        _deploy()
        results = asyncio.run(_measure(port, options.requests, options.beside))
        for name, figures in results.items():
            print(benchmark.describe(name, figures), flush=True)
    finally:
        embedded_ray.stop()
        embedded_ray.remove_folder()


if __name__ == "__main__":
    main()
