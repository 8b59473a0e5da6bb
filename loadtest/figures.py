"""Measure the figures of docs/performance.md on this machine's CPU, and write its tables and plot.

    python -m loadtest.figures [SECTION ...] [--vllm PEER] [--llama PEER --gguf FILE ...]

  vllm       `loadtest.benchmark` beside vLLM, which must serve --model in float32
  llama      its chat workloads beside llama-server, on each GGUF
  precision  `loadtest.precision` for --model, in every precision
  images     `loadtest.images`: questions about images, beside a transformers loop
  tables     `loadtest.scoring_tables`: what word rows and label columns cost `logprobe score`
  page       measures nothing, and only writes the page again

The default is every section that has its peer. A PEER is the address of a running server on this
machine, or a command that starts one, in which {port}, {model} and {threads} are filled in. Give it
as many threads as logprobe has.

Each section is stored in performance.json as soon as it ends, and the page and the plot are drawn
from that file. One that fails keeps its earlier figures and stops no other; the exit status is
then 1. Two servers that differ in their logprobs, or in their numbers of tokens, are a failure.
"""

import argparse
import json
import os
import platform
import secrets
import shlex
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import httpx
import psutil

from loadtest import benchmark, figures_page, flags, wire
from loadtest.processes import ROOT, free_port, started_process, started_server
from loadtest.wire import Json
from logprobe_workers.machine import available_cores
from logprobe_workers.messages.options import DEFAULT_MODEL

# Each workload's scale. The two that are halved take time in proportion to their size on both
# servers, so their ratios do not depend on it.
_VLLM_WORKLOADS = {"fewshot": 1, "choices": 0.5, "perplexity": 0.5, "chat": 1, "chat-single": 1}
# The largest mean difference of a logprob. The first lets float32 pass, but not half precision.
# The second allows for llama.cpp's 8-bit activations, which move a logprob by about 0.1.
_VLLM_AGREEMENT, _LLAMA_AGREEMENT = 1e-3, 0.3
_GGUF_FLAGS = ("--max-model-len=2048", "--cache-slots=8192")
_CPU_FEATURES = {"avx2": "AVX2", "avx512f": "AVX-512", "amx_bf16": "AMX"}


def _beside_vllm(options: argparse.Namespace) -> Json:
    with (
        running_peer(options.vllm, options.model, options.threads) as peer,
        _ours(options.model, options.threads) as ours,
    ):
        name = f"vLLM {_get(peer, '/version')['version']}"
        races = [
            _race(options, ours, peer, workload, _VLLM_AGREEMENT, scale)
            for workload, scale in _VLLM_WORKLOADS.items()
        ]
    data = [path.name for path in (options.arc, options.wikitext) if path]
    return {"model": Path(options.model).name, "peer": name, "data": data, "races": races}


def _beside_llama(options: argparse.Namespace) -> Json:
    files = [(file, ["chat", "chat-single"]) for file in options.gguf]
    files += [(file, ["chat-single"]) for file in options.large_gguf]
    races = []
    for file, workloads in files:
        with (
            running_peer(options.llama, str(file), options.threads) as peer,
            _ours(str(file), options.threads, *_GGUF_FLAGS) as ours,
        ):
            name = f"llama-server {_get(peer, '/props')['build_info']}"
            races += [
                _race(options, ours, peer, workload, _LLAMA_AGREEMENT) | {"file": file.stem}
                for workload in workloads
            ]
    return {"peer": name, "races": races}


def _precision(options: argparse.Namespace) -> Json:
    arguments = [options.model, "--dtype=bfloat16", "--dtype=float16"]
    arguments.append(f"--passages={max(1, round(4 * options.scale))}")
    return {"model": Path(options.model).name} | _tool("precision", arguments, options.threads)


def _images(options: argparse.Namespace) -> Json:
    arguments = ["--json", f"--images={max(1, round(8 * options.scale))}", "--seed"]
    return _tool("images", [*arguments, *map(str, options.seed)], options.threads)


def _tables(options: argparse.Namespace) -> Json:
    arguments = ["cost", "memory", f"--model={options.model}", f"--scale={options.scale}"]
    return {"model": Path(options.model).name} | _tool("scoring_tables", arguments, options.threads)


SECTIONS: dict[str, Callable[[argparse.Namespace], Json]] = {
    "vllm": _beside_vllm,
    "llama": _beside_llama,
    "precision": _precision,
    "images": _images,
    "tables": _tables,
}


def _race(
    options: argparse.Namespace,
    ours: str,
    peer: str,
    workload: str,
    agreement: float,
    scale: float = 1,
) -> Json:
    """Times one workload on two servers in turns, and checks that they did the same work."""
    arguments = [f"--url={ours}", f"--peer={peer}", f"--tokenizer={options.model}"]
    arguments += [f"--only={workload}", f"--scale={scale * options.scale}", "--seed"]
    arguments += map(str, options.seed)
    arguments += [
        f"--{name}={path}" for name in ("arc", "wikitext") if (path := vars(options)[name])
    ]
    entry = benchmark.main(arguments)[workload]
    if entry["tokens"] != entry["peer"]["tokens"]:
        sys.exit(f"The peer has {entry['peer']['tokens']} tokens, and logprobe {entry['tokens']}.")
    if not entry["mean_difference"] <= agreement:
        sys.exit(
            f"The two servers' logprobs differ by {entry['mean_difference']:.2g} on average. "
            "Does the peer have the same weights, precision and chat template?"
        )
    return {"workload": workload} | entry


@contextmanager
def _ours(model: str, threads: int, *serve_flags: str) -> Iterator[str]:
    arguments = [model, "--device=cpu", "--dtype=float32", f"--threads={threads}", *serve_flags]
    with started_server(arguments) as (url, _):
        yield url


@contextmanager
def running_peer(peer: str, model: str, threads: int) -> Iterator[str]:
    """Yields the peer's address, and runs it meanwhile if it is a command."""
    if _is_address(peer):
        yield peer
        return
    port = free_port()
    url, command = f"http://127.0.0.1:{port}", shlex.split(peer)
    for name, value in {"{port}": port, "{model}": model, "{threads}": threads}.items():
        command = [word.replace(name, str(value)) for word in command]
    with (
        httpx.Client(base_url=url, trust_env=False) as http,
        started_process(command, lambda _: _is_healthy(http)),
    ):
        yield url


def _is_healthy(http: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return http.get("/health").is_success
    return False


def _get(peer: str, path: str) -> Any:
    headers = wire.headers(wire.PEER_KEY_VARIABLE)
    with benchmark.failures_as_messages():
        return httpx.get(peer + path, headers=headers, trust_env=False).raise_for_status().json()


def _tool(name: str, arguments: Sequence[str], threads: int) -> Json:
    """Runs another tool on the CPU, in a process of its own, and returns its JSON output."""
    command = [sys.executable, "-m", f"loadtest.{name}", *arguments]
    variables = os.environ | {"OMP_NUM_THREADS": str(threads), "CUDA_VISIBLE_DEVICES": ""}
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or the tool would outlive us
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=variables, text=True) as tool:
        try:
            output, _ = tool.communicate()
        finally:
            tool.terminate()  # not a kill, so that it can end its own server
    if tool.returncode:
        sys.exit(f"{output}loadtest.{name} ended with status {tool.returncode}.")
    return dict(json.loads(output))


def _setup(options: argparse.Namespace) -> Json:
    """Describes the machine and the run, in the parts that the page states."""
    facts: dict[str, str] = {}
    with suppress(OSError):
        lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
        facts = {name.strip(): value.strip() for name, _, value in lines}
    features = [shown for flag, shown in _CPU_FEATURES.items() if flag in facts.get("flags", "")]
    family = [f"family {facts['cpu family']}"] if "cpu family" in facts else []
    return {
        "cpu": facts.get("model name", platform.machine()),
        "cpu_details": family + features[-1:],
        "threads": options.threads,
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "versions": {name: version(name) for name in ("logprobe", "torch", "transformers")},
        "repeats": len(options.seed),
        "scale": options.scale,
    }


def _is_address(peer: str) -> bool:
    return peer.startswith(("http://", "https://"))


def _peer_argument(peer: str) -> str:
    if _is_address(peer):
        return flags.loopback_url(peer).removesuffix("/v1")
    if "{port}" not in peer:
        raise argparse.ArgumentTypeError("must be an address, or a command that has {port}")
    return peer


def _file(name: str) -> Path:
    if not Path(name).is_file():
        raise argparse.ArgumentTypeError(f"{name} is not a file")
    return Path(name)


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = flags.create_parser("figures", __doc__)
    add = parser.add_argument
    seeds = [secrets.randbelow(10**9) for _ in range(3)]  # new to a peer that is already running
    files: Json = {"type": _file, "nargs": "+", "default": [], "metavar": "FILE"}
    add("sections", nargs="*", metavar="SECTION")
    add("--model", default=DEFAULT_MODEL, help="for vllm, precision and tables (%(default)s)")
    add("--vllm", type=_peer_argument, metavar="PEER")
    add("--llama", type=_peer_argument, metavar="PEER", help="with at least 16 slots")
    add("--gguf", **files, help="each is timed on 16 streams and on one")
    add("--large-gguf", **files, help="each is timed on one stream only")
    add("--arc", type=_file, metavar="FILE", help="ARC-Easy as JSON lines, in llm-foundry's format")
    add("--wikitext", type=_file, metavar="FILE", help="any long text (default: made-up text)")
    add("--threads", type=int, default=available_cores(), help="default: the available cores")
    add("--seed", type=int, nargs="+", default=seeds, help="a repeat for each (three new ones)")
    add("--scale", type=float, default=1, help="multiplies the size of every workload (1)")
    add("--page", type=_file, default=ROOT / "docs/performance.md", help="or a copy of that page")
    options = parser.parse_args(arguments)
    if len(set(options.seed)) < len(options.seed):
        parser.error("a repeated --seed would be answered from the cache")
    peerless = [name for name in ("vllm", "llama") if not vars(options)[name]]
    options.sections = options.sections or [name for name in SECTIONS if name not in peerless]
    for name in options.sections:
        if name not in (*SECTIONS, "page"):
            parser.error(f"there is no section {name}")
        if name in peerless:
            parser.error(f"the section {name} needs --{name}")
    if "llama" in options.sections:
        if not (count := len(options.gguf + options.large_gguf)):
            parser.error("--llama needs --gguf or --large-gguf")
        if count > 1 and (_is_address(options.llama) or "{model}" not in options.llama):
            parser.error("for several files, --llama must be a command that has {model}")
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    figures_page.update(options.page, {})  # finds a fault in the page before any time is spent
    failed = []
    for name in filter(SECTIONS.__contains__, options.sections):
        began = time.monotonic()
        try:
            figures = {"setup": _setup(options)} | SECTIONS[name](options)
            figures_page.update(options.page, {name: figures})
        except SystemExit as stop:
            print(stop, file=sys.stderr)
            failed.append(name)
        except Exception:
            traceback.print_exc()
            failed.append(name)
        outcome = "failed" if name in failed else "written"
        print(f"{name}: {outcome} after {time.monotonic() - began:.0f} s", flush=True)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
