"""Time a teacher: `/v1/logprobs` here, in turns with `prompt_logprobs` on a peer such as vLLM.

    python -m loadtest.teacher --peer URL [--url URL] [--seed 1 2 3]

There are 16 prompts of 500 random ids, each with 8 rollouts of 100, and 64 alternatives a row. Each
request is one prompt's rollouts. Only the rollouts' rows are wanted, though `prompt_logprobs` also
sends the prompts'. The time runs until a trainer has them as arrays. The exit status is 1 if the
two servers' logprobs differ.
"""

import argparse
import asyncio
import secrets
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import orjson
import safetensors.numpy
from numpy.typing import NDArray

from loadtest import benchmark, flags, wire
from loadtest.workloads import Figures

_PROMPTS, _PROMPT_TOKENS, _ROLLOUTS, _ROLLOUT_TOKENS, _ALTERNATIVES = 16, 500, 8, 100, 64
_IN_FLIGHT = 4
_IDS = 300, 500  # ordinary tokens in any vocabulary
_TOLERANCE = 2e-3

Group = list[list[int]]


class TopLogprobs(NamedTuple):
    best: NDArray[np.float32]  # [rollouts' rows, alternatives]
    sent_rows: int


@dataclass(frozen=True)
class Route:
    path: str
    request: Callable[[str, Group, int], wire.Json]  # of the model, a group and its prompt's length
    read: Callable[[bytes, int], TopLogprobs]


def _read_columns(reply: bytes, start: int) -> TopLogprobs:
    best = safetensors.numpy.load(reply)["top_logprobs"]
    return TopLogprobs(best, len(best))


def _read_prompt_logprobs(reply: bytes, start: int) -> TopLogprobs:
    sequences = [choice["prompt_logprobs"] for choice in orjson.loads(reply)["choices"]]
    rows = [
        sorted((entry["logprob"] for entry in row.values()), reverse=True)[:_ALTERNATIVES]
        for sequence in sequences
        for row in sequence[start:]
    ]
    return TopLogprobs(np.array(rows, np.float32), sum(len(sequence) - 1 for sequence in sequences))


_COLUMNS = Route(
    "/v1/logprobs",
    lambda model, group, start: wire.columns_request(model, group, start, _ALTERNATIVES),
    _read_columns,
)
_PROMPT_LOGPROBS = Route(
    "/v1/completions",
    lambda model, group, _: wire.prompt_logprobs_request(model, group, _ALTERNATIVES),
    _read_prompt_logprobs,
)


def _groups(seed: int, scale: float) -> tuple[list[Group], int]:
    prompts, start, length = (
        max(1, round(scale * size)) for size in (_PROMPTS, _PROMPT_TOKENS, _ROLLOUT_TOKENS)
    )
    ids = np.random.default_rng(seed).integers(*_IDS, (prompts, _ROLLOUTS, start + length))
    ids[:, :, :start] = ids[:, :1, :start]
    return ids.tolist(), start


async def _time_route(
    server: benchmark.Server, route: Route, groups: list[Group], start: int
) -> tuple[Figures, NDArray[np.float32]]:
    in_flight = asyncio.Semaphore(_IN_FLIGHT)

    async def send(group: Group) -> tuple[int, TopLogprobs]:
        async with in_flight:
            body = orjson.dumps(route.request(server.model, group, start))
            reply = (await server.http.post(route.path, content=body)).raise_for_status().content
        return len(reply), route.read(reply, start)

    began = time.perf_counter()
    sizes, replies = zip(*await asyncio.gather(*map(send, groups)), strict=True)
    seconds, best = time.perf_counter() - began, np.concatenate([part.best for part in replies])
    figures = {"rows": len(best), "seconds": seconds, "tokens_per_second": len(best) / seconds}
    figures["bytes_per_sent_row"] = sum(sizes) / sum(part.sent_rows for part in replies)
    return figures | {"bytes_per_wanted_row": sum(sizes) / len(best)}, best


async def _measure(options: argparse.Namespace) -> float:
    """Returns the largest difference between the two servers' values."""
    async with AsyncExitStack() as cleanup:
        ours = await benchmark.connect(cleanup, options.url)
        peer = await benchmark.connect(cleanup, options.peer, wire.PEER_KEY_VARIABLE)
        runs: tuple[list[Figures], ...] = ([], [])
        servers = [await benchmark.find_model(http) for http in (ours, peer)]
        turns = list(zip(servers, (_COLUMNS, _PROMPT_LOGPROBS), runs, strict=True))
        for server, route, _ in turns:
            await _time_route(server, route, *_groups(secrets.randbits(32), 0.05))  # a warm-up
        difference = 0.0
        for seed in options.seed:
            values = []
            for server, route, figures in turns:
                measured, best = await _time_route(server, route, *_groups(seed, options.scale))
                figures.append(measured)
                values.append(best)
            difference = max(difference, float(np.abs(values[0] - values[1]).max()))
            turns.reverse()
    benchmark.report("teacher", *runs)
    return difference


def main(arguments: Sequence[str] | None = None) -> int:
    parser = flags.create_parser("teacher", __doc__)
    benchmark.add_common_flags(parser, needs_peer=True)
    options = parser.parse_args(arguments)
    with benchmark.failures_as_messages():
        difference = asyncio.run(_measure(options))
    print(f"  largest difference in a logprob: {difference:.1e}")
    return int(not difference <= _TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
