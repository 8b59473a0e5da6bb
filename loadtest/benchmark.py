"""Time an OpenAI-style server, alone or in turns with a peer.

    python -m loadtest.benchmark --url http://127.0.0.1:8000 [--only fewshot chat]
    python -m loadtest.benchmark --peer URL --seed 1 2 3 --arc FILE --wikitext FILE

The text is made up, unless --arc and --wikitext name public data. Scoring workloads send what
lm-evaluation-harness sends. A seed is cold only once per server start, so the default is a new
one. `growth-cache` counts on a server that has just started and whose cache holds 25,000 tokens;
it therefore runs first, and suits one seed only. `long-header` is meant for a hybrid model, such as
`python -m loadtest.instant_model hybrid --width 256 --layers 4 --hybrid` saves.

Every reply's shape is checked. With a peer, `mean_difference` is that between the two servers'
logprobs, over each scoring request's last prompt and each chat's first token.
"""

import argparse
import asyncio
import json
import secrets
import statistics
import sys
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import httpx

from loadtest import corpora, flags, wire
from loadtest.workloads import CHATS, WORKLOADS, Bench, Figures


@dataclass(frozen=True)
class Server:
    http: httpx.AsyncClient
    model: str
    window: int


async def connect(
    cleanup: AsyncExitStack, url: str, key_variable: str = wire.KEY_VARIABLE
) -> httpx.AsyncClient:
    base, headers = url.rstrip("/").removesuffix("/v1"), wire.headers(key_variable)
    http = httpx.AsyncClient(base_url=base, headers=headers, timeout=3600, trust_env=False)
    return await cleanup.enter_async_context(http)


async def find_model(http: httpx.AsyncClient, model: str | None = None) -> Server:
    """Looks up the model's window. The default model is the server's first."""
    cards = (await http.get("/v1/models")).raise_for_status().json()["data"]
    name = model or cards[0]["id"]
    window = next((card.get("max_model_len") for card in cards if card["id"] == name), None)
    return Server(http, name, window or 2048)


def medians(runs: list[Figures]) -> Figures:
    return {key: statistics.median(run[key] for run in runs) for key in runs[0]}


def describe(name: str, figures: Figures) -> str:
    values = (f"{key} {round(value, 3)}" for key, value in figures.items())
    return f"{name:15}{', '.join(values)}"


def speed_ratio(ours: list[Figures], peer: list[Figures]) -> Figures | None:
    """Over the seeds, how many times as fast as the peer. The growth workloads have no speed."""
    if "ratio" in ours[0]:
        return None
    ratios = [_speed(first) / _speed(second) for first, second in zip(ours, peer, strict=True)]
    return {"median": statistics.median(ratios), "lowest": min(ratios), "highest": max(ratios)}


def _speed(figures: Figures) -> float:
    return 1 / figures["median_ms"] if "median_ms" in figures else figures["tokens_per_second"]


def differences(ours: Bench, peer: Bench) -> list[float]:
    """Returns how far apart the two servers' sampled logprobs are, token by token."""
    return [
        abs(first - second)
        for prompt, logprobs in ours.sampled.items()
        for first, second in zip(logprobs, peer.sampled[prompt], strict=True)
    ]


def report(name: str, ours: list[Figures], peer: list[Figures] | None = None) -> dict[str, Any]:
    """Prints a workload's medians, and returns its entry for --json."""
    print(describe(name, medians(ours)), flush=True)
    entry: dict[str, Any] = medians(ours) | ({"runs": ours} if len(ours) > 1 else {})
    if peer is not None:
        entry["peer"] = report("  peer", peer)
        if ratio := speed_ratio(ours, peer):
            entry["speed_over_peer"] = ratio
            line = "{median:.2f}x ({lowest:.2f} to {highest:.2f})".format_map(ratio)
            print(f"  speed over peer: {line}", flush=True)
    return entry


def _load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer  # slow to import, and chats need none

    return AutoTokenizer.from_pretrained(name)


async def _measure(options: argparse.Namespace) -> dict[str, dict[str, Any]]:
    arc = options.arc and corpora.read_arc(options.arc)
    wikitext = options.wikitext and corpora.read_text(options.wikitext)
    results = {}
    async with AsyncExitStack() as cleanup:
        servers = [await find_model(await connect(cleanup, options.url), options.model)]
        if options.peer:
            peer = await connect(cleanup, options.peer, wire.PEER_KEY_VARIABLE)
            servers.append(await find_model(peer, options.peer_model or options.model))
        model, window = servers[0].model, min(server.window for server in servers)
        is_scoring = not CHATS.issuperset(options.only)
        tokenizer = _load_tokenizer(options.tokenizer or model) if is_scoring else None
        seeds = " ".join(map(str, options.seed))
        print(f"{model}, seed {seeds}, scale {options.scale:g}", flush=True)

        def bench(server: Server, seed: int, name: str) -> Bench:
            random = Random(f"{seed} {name}")  # both servers get the same text
            return Bench(
                server.http, server.model, window, tokenizer, random, options.scale, arc, wikitext
            )

        if is_scoring:  # a chat workload warms itself up
            for server in servers:
                await bench(server, options.seed[0], "warm-up").warm_up()
        for name in filter(options.only.__contains__, WORKLOADS):
            runs: list[list[Figures]] = [[] for _ in servers]
            turns, apart = list(range(len(servers))), list[float]()
            for seed in options.seed:
                benches = [bench(server, seed, name) for server in servers]
                for turn in turns:
                    runs[turn].append(await WORKLOADS[name](benches[turn]))
                turns.reverse()  # a machine's speed drifts, so neither is always first
                apart += differences(*benches) if options.peer else []
            results[name] = report(name, *runs)
            if apart:
                results[name]["mean_difference"] = statistics.fmean(apart)
                print(f"  mean_difference {statistics.fmean(apart):.1e}", flush=True)
    return results


@contextmanager
def failures_as_messages() -> Iterator[None]:
    try:
        yield
    except corpora.CorpusError as error:
        sys.exit(str(error))
    except httpx.HTTPStatusError as error:
        response = error.response
        sys.exit(f"{response.url} answered {response.status_code}: {response.text[:300]}")
    except httpx.TransportError as error:
        sys.exit(f"No answer from {error.request.url}: {error!r}")


def add_common_flags(parser: argparse.ArgumentParser, needs_peer: bool) -> None:
    """Adds the flags of a benchmark that takes turns between a server and a peer."""
    add, peer_help = parser.add_argument, f"another server; key in ${wire.PEER_KEY_VARIABLE}"
    add("--url", default="http://127.0.0.1:8000", help=f"the server; key in ${wire.KEY_VARIABLE}")
    add("--peer", metavar="URL", required=needs_peer, help=peer_help)
    add("--seed", type=int, nargs="+", default=[secrets.randbelow(10**6)], help="a run for each")
    add("--scale", type=float, default=1, help="multiplies the size of every workload (1)")


def main(arguments: Sequence[str] | None = None) -> dict[str, dict[str, Any]]:
    """Runs the command, and returns the figures that --json writes."""
    parser = flags.create_parser("benchmark", __doc__)
    add_common_flags(parser, needs_peer=False)
    add = parser.add_argument
    add("--model", help="default: the server's first")
    add("--tokenizer", help="Hugging Face id or folder (default: the model's name)")
    add("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    add("--peer-model", help="default: --model, or else the peer's first")
    add("--arc", type=Path, metavar="FILE", help="ARC-Easy as JSON lines, in llm-foundry's format")
    add("--wikitext", type=Path, metavar="FILE", help="WikiText-2's test text")
    add("--json", type=Path, help="also write the figures here")
    options = parser.parse_args(arguments)
    if len(set(options.seed)) < len(options.seed):
        parser.error("a repeated --seed would be answered from the cache")
    with failures_as_messages():
        results = asyncio.run(_measure(options))
    if options.json:
        options.json.write_text(json.dumps(results, indent=2) + "\n")
    return results


if __name__ == "__main__":
    main()
