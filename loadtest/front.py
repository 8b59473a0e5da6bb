"""What a token costs each of the server's processes, and what one client can cost the others.

It serves `loadtest.instant_model` itself, unless --url and --pid name a server of that model.
"""

import asyncio
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random

import aiohttp
import orjson
import psutil

from loadtest import flags, instant_model, text, wire
from loadtest.processes import memory_samples, process_tree, started_server
from loadtest.timing import slowest_until

_ROLES = ("proxy", "ingress", "tokenizer", "engine")
_COMPLETIONS = "/v1/completions"
_ECHO = {"echo": True, "max_tokens": 1, "logprobs": 1, "temperature": 0}
_STALL_SECONDS = 30


@dataclass(frozen=True)
class Load:
    path: str
    bodies: list[wire.Json] | list[bytes]
    in_flight: int
    tokens: int = 0  # without any, it is measured for its harm to others
    unread_seconds: float = 0  # its clients read nothing for this long, and then hang up


_SHORT, _SHORT_BODIES = Load(_COMPLETIONS, [], 1), [b'{"prompt": "The baker", "max_tokens": 1}']


class Loads:
    def __init__(self, random: Random, scale: float) -> None:
        self._random, self._scale = random, scale

    def fewshot(self) -> Load:
        header = self._ids(900)
        questions = [header + self._ids(60) for _ in range(self._scaled(512))]
        return self._echo([asked + self._ids(12) for asked in questions for _ in range(4)], 16, 1)

    def perplexity(self) -> Load:
        return self._echo([self._ids(1000) for _ in range(self._scaled(512))], 8, 1)

    def teacher(self) -> Load:
        return self._echo([self._ids(1000) for _ in range(self._scaled(128))], 8, 20)

    def teacher_binary(self) -> Load:
        asked = range(self._scaled(32))
        batches = [[self._ids(1000) for _ in range(8)] for _ in asked]
        bodies = [wire.columns_request(None, batch, 1, 64) for batch in batches]
        return Load("/v1/logprobs", bodies, 8, 8000 * len(bodies))

    def chat(self, streams: int, **fields: object) -> Load:
        length, asked = self._scaled(512), range(max(streams, 4))
        bodies = [wire.chat_request("", text.sentences(self._random, 2), length, 20) for _ in asked]
        bodies = [
            body | {"model": None, "temperature": 0.7, "top_p": 0.9} | fields for body in bodies
        ]
        return Load("/v1/chat/completions", bodies, streams, length * len(bodies))

    def stalled_streams(self) -> Load:
        body = {"logprobs": 250, "n": 4, "max_tokens": 4000, "ignore_eos": True, "stream": True}
        bodies = [body | {"prompt": self._ids(8)} for _ in range(12)]
        return Load(_COMPLETIONS, bodies, 12, unread_seconds=_STALL_SECONDS * self._scale)

    def large_echo(self) -> Load:
        prompts = [self._ids(self._scaled(1000)) for _ in range(16)]
        body = _ECHO | {"prompt": prompts, "logprobs": 140, "token_details": True}
        return Load(_COMPLETIONS, [body], 1)

    def trl_batch(self) -> Load:
        prompts = [self._ids(self._scaled(800)) for _ in range(64)]
        return Load(_COMPLETIONS, [wire.prompt_logprobs_request(None, prompts, 100)], 1)

    def long_texts(self) -> Load:
        prose = (text.sentences(self._random, 1000) * 30)[: self._scaled(1_800_000)]
        return Load("/tokenize", [{"prompt": prose}] * 6, 6)

    def body_of_ids(self) -> Load:
        """A body of the most ids that fit. Only the last is used, so all the work is parsing."""
        ids = b"300," * self._scaled((32 << 20) // 4 - 32)
        return Load(_COMPLETIONS, [b'{"truncate_prompt_tokens":1,"prompt":[%b300]}' % ids], 1)

    def _echo(self, prompts: list[list[int]], batch: int, alternatives: int) -> Load:
        batches = (prompts[start : start + batch] for start in range(0, len(prompts), batch))
        bodies = [_ECHO | {"prompt": part, "logprobs": alternatives} for part in batches]
        return Load(_COMPLETIONS, bodies, batch, sum(map(len, prompts)))

    def _ids(self, count: int) -> list[int]:
        return self._random.choices(range(2, instant_model.VOCABULARY), k=count)

    def _scaled(self, count: int) -> int:
        return max(1, round(count * self._scale))


LOADS: dict[str, Callable[[Loads], Load]] = {
    "fewshot": Loads.fewshot,
    "perplexity": Loads.perplexity,
    "teacher": Loads.teacher,
    "teacher-binary": Loads.teacher_binary,
    "chat-256": lambda loads: loads.chat(256),
    "chat-256-split": lambda loads: loads.chat(256, reasoning_effort="low"),
    "chat-1": lambda loads: loads.chat(1),
    "stalled-streams": Loads.stalled_streams,
    "large-echo": Loads.large_echo,
    "trl-batch": Loads.trl_batch,
    "long-texts": Loads.long_texts,
    "body-of-ids": Loads.body_of_ids,
}


async def _send(http: aiohttp.ClientSession, load: Load, bodies: list[bytes]) -> None:
    in_flight = asyncio.Semaphore(load.in_flight)

    async def send(body: bytes) -> None:
        async with in_flight, AsyncExitStack() as cleanup:
            response = await cleanup.enter_async_context(http.post(load.path, data=body))
            if response.status != 200:
                raise SystemExit(f"{load.path} answered {response.status}: {await response.text()}")
            if load.unread_seconds:
                await asyncio.sleep(load.unread_seconds)
                return
            ending = b""
            async for data in response.content.iter_any():
                ending = (ending + data[-512:])[-512:]
            if b'data: {"error"' in ending:
                raise wire.StreamedError(ending.decode(errors="replace"))

    await asyncio.gather(*map(send, bodies))


def _cpu_seconds(pid: int) -> Counter[str]:
    used: Counter[str] = Counter()
    for process in process_tree(pid):
        with suppress(psutil.NoSuchProcess):
            title, times = " ".join(process.cmdline()).lower(), process.cpu_times()
            if title.startswith("ray::"):
                used.update({role: times.user + times.system for role in _ROLES if role in title})
    return used


async def _measure(http: aiohttp.ClientSession, pid: int, load: Load) -> str:
    bodies = [body if isinstance(body, bytes) else orjson.dumps(body) for body in load.bodies]
    before, began = _cpu_seconds(pid), time.perf_counter()
    sending = asyncio.create_task(_send(http, load, bodies))
    if not load.tokens:
        with memory_samples(pid, 0.05) as samples:
            wait = await slowest_until(sending, partial(_send, http, _SHORT, _SHORT_BODIES), 0.05)
        await sending
        rise = max(size for _, size in samples) - samples[0][1]
        return f"{rise:+.0f} MiB, a short request took up to {wait:.2f} s"
    await sending
    rate, used = load.tokens / (time.perf_counter() - began), _cpu_seconds(pid) - before
    costs = ", ".join(f"{role} {1e6 * used[role] / load.tokens:.2f}" for role in _ROLES)
    return f"{rate:.0f} tokens/s; microseconds of CPU a token: {costs}"


async def _run(url: str, pid: int, names: Sequence[str], scale: float) -> None:
    async with aiohttp.ClientSession(
        url,
        connector=aiohttp.TCPConnector(limit=0),
        headers=wire.headers(),
        timeout=aiohttp.ClientTimeout(total=900),
    ) as http:
        for name in names:
            await _measure(http, pid, LOADS[name](Loads(Random(), scale / 32)))  # a warm-up
            figures = await _measure(http, pid, LOADS[name](Loads(Random(), scale)))
            print(f"{name:17}{figures}", flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = flags.create_parser("front", __doc__)
    parser.add_argument("--url", type=flags.loopback_url)
    parser.add_argument("--pid", type=int, help="of the `logprobe serve` behind --url")
    parser.add_argument("--only", nargs="+", choices=list(LOADS), default=list(LOADS))
    parser.add_argument("--scale", type=float, default=1, help="multiplies every load's size (1)")
    options = parser.parse_args(arguments)
    if (options.url is None) != (options.pid is None):
        parser.error("--url and --pid go together")
    with ExitStack() as cleanup:
        if options.url is None:
            folder = cleanup.enter_context(tempfile.TemporaryDirectory())
            instant_model.save(Path(folder))
            server = started_server([folder, *instant_model.FLAGS])
            options.url, options.pid = cleanup.enter_context(server)
        asyncio.run(_run(options.url, options.pid, options.only, options.scale))


if __name__ == "__main__":
    main()
