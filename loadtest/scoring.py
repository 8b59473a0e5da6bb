"""Measure `logprobe score` on made-up corpora.

  ids      one worker, the instant model, documents of 1,000 ids in Parquet
  text     the same with text in zstd, beside the tokenizer alone
  scaling  two workers of one thread beside two separate processes, with --model
  memory   the peak of all processes, for 100,000 rows in one file and for ten times as many

Rates are slopes over the middle of a run, so they leave out the start, which is given apart. Those
for a core divide by the CPU time of all processes, Ray's included.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from random import Random
from statistics import linear_regression
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer

from loadtest import flags, instant_model, text
from loadtest.processes import memory_samples, process_tree
from logprobe_workers.messages.options import DEFAULT_MODEL

_ONE_THREAD = {"OMP_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}
_ONE_WORKER = ("--workers", 1, "--step-tokens", 8192)  # a GPU's steps, as it stands in for one
_SHARDS, _DOCUMENT_TOKENS, _ROW_TOKENS = 6, 1000, 20


@dataclass(frozen=True)
class Rates:
    tokens_per_second: float
    tokens_per_cpu_second: float
    seconds_to_first_part: float
    seconds: float


@contextmanager
def started_score(arguments: Sequence[object], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-m", "logprobe", "score", *map(str, arguments)]
    with subprocess.Popen(command, env=os.environ | _ONE_THREAD, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def save_zstd(path: Path, rows: Sequence[object]) -> None:
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    path.write_bytes(pa.compress(lines.encode(), "zstd", asbytes=True))


def stored_rows(output: Path) -> int:
    """Returns how many rows an output folder holds so far, in parts and in finished tables."""
    parts = (path.stem.split("-") for path in output.glob(".unfinished/*/*.json"))
    in_parts = sum(int(end) - int(first) for first, end in parts)
    return in_parts + sum(pq.read_metadata(path).num_rows for path in output.glob("*.parquet"))


def measure(commands: Sequence[Sequence[object]], folder: Path) -> Rates:
    """Runs the commands side by side, each into a folder of its own."""
    outputs = [Path(tempfile.mkdtemp(dir=folder)) for _ in commands]
    began, spent = time.monotonic(), dict[int, float]()
    samples: list[tuple[int, float, float]] = []  # rows, seconds, CPU seconds
    with ExitStack() as stack:
        runs = [
            stack.enter_context(started_score([*command, "-o", output]))
            for command, output in zip(commands, outputs, strict=True)
        ]
        while any(run.poll() is None for run in runs):
            time.sleep(0.25)
            with suppress(FileNotFoundError):  # a finished output's parts are removed
                if (rows := sum(map(stored_rows, outputs))) > (samples[-1][0] if samples else 0):
                    for process in (own for run in runs for own in process_tree(run.pid)):
                        with suppress(psutil.NoSuchProcess):
                            spent[process.pid] = sum(process.cpu_times()[:2])
                    samples.append((rows, time.monotonic() - began, sum(spent.values())))
        if any(run.returncode for run in runs):
            sys.exit("A run has failed.")
    seconds = time.monotonic() - began
    counts = [
        n
        for output in outputs
        for n in pq.read_table(output).flatten()["logprobe.token_count"].to_pylist()
    ]
    middle = [sample for sample in samples if 0.1 <= sample[0] / len(counts) <= 0.9]
    if len(middle) < 3:
        sys.exit("The run was too short to measure; raise --scale.")
    done, *clocks = zip(*middle, strict=True)
    tokens = [rows * sum(counts) / len(counts) for rows in done]
    wall, cpu = (linear_regression(clock, tokens).slope for clock in clocks)
    return Rates(round(wall), round(cpu), round(samples[0][1], 1), round(seconds, 1))


def _save_ids(path: Path, rows: int, length: int, seed: int) -> None:
    ids = np.random.default_rng(seed).integers(1, instant_model.VOCABULARY, rows * length, np.int32)
    lists = pa.ListArray.from_arrays(np.arange(rows + 1, dtype=np.int32) * length, ids)
    pq.write_table(pa.table({"id": np.arange(rows), "input_ids": lists}), path, row_group_size=4096)


def _ids(folder: Path, instant: Path, options: Any) -> object:
    for shard in range(_SHARDS):
        _save_ids(folder / f"{shard}.parquet", int(3000 * options.scale), _DOCUMENT_TOKENS, shard)
    command = [folder / "*.parquet", "--ids-field", "input_ids", "--local", instant]
    return vars(measure([[*command, *_ONE_WORKER]], folder))


def _text(folder: Path, instant: Path, options: Any) -> object:
    random, tokenizer = Random(0), Tokenizer.from_file(str(instant / "tokenizer.json"))
    sentences = 100 * _DOCUMENT_TOKENS // len(tokenizer.encode(text.sentences(random, 100)))
    for shard in range(_SHARDS):
        texts = [text.sentences(random, sentences) for _ in range(int(1500 * options.scale))]
        save_zstd(folder / f"{shard}.jsonl.zst", [{"text": own} for own in texts])
    began = time.process_time()
    tokens = sum(len(tokenizer.encode(own).ids) for own in texts)
    alone = {"tokenizer_tokens_per_cpu_second": round(tokens / (time.process_time() - began))}
    return vars(measure([[folder / "*.zst", "--local", instant, *_ONE_WORKER]], folder)) | alone


def _scaling(folder: Path, instant: Path, options: Any) -> object:
    random = Random(0)
    for shard in range(int(48 * options.scale)):  # small, since a part takes this model so long
        for half in "ab":
            save_zstd(folder / f"{half}{shard}.jsonl.zst", [{"text": text.sentences(random, 35)}])
    model = ["--local", options.model]
    apart = measure([[folder / f"{half}*.zst", *model] for half in "ab"], folder)
    on_ray = measure([[folder / "*.zst", *model, "--workers", 2]], folder)
    share = round(on_ray.tokens_per_second / apart.tokens_per_second, 3)
    return {"two_processes": vars(apart), "two_workers": vars(on_ray), "share": share}


def _memory(folder: Path, instant: Path, options: Any) -> object:
    peaks = {}
    for rows in (int(100_000 * options.scale), int(1_000_000 * options.scale)):
        _save_ids(file := folder / f"{rows}.parquet", rows, _ROW_TOKENS, rows)
        command = [file, "--ids-field", "input_ids", "--local", instant, *_ONE_WORKER]
        with (
            started_score([*command, "-o", folder / f"scored-{rows}.parquet"]) as run,
            memory_samples(run.pid, 0.5) as samples,
        ):
            if run.wait():
                sys.exit("A run has failed.")
        peaks[f"peak_mib_for_{rows}_rows"] = round(max(size for _, size in samples))
    return peaks


_WORKLOADS: dict[str, Callable[[Path, Path, Any], object]] = {
    "ids": _ids,
    "text": _text,
    "scaling": _scaling,
    "memory": _memory,
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = flags.create_parser("scoring", __doc__)
    parser.add_argument("workloads", nargs="+", choices=_WORKLOADS)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="for scaling (%(default)s)")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the rows (1)")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as root:
        instant_model.save(instant := Path(root, "instant"))
        for name in options.workloads:
            folder = Path(tempfile.mkdtemp(dir=root))
            print(name, json.dumps(_WORKLOADS[name](folder, instant, options)), flush=True)


if __name__ == "__main__":
    main()
