"""The memory and the time that a quantised model takes to start, beside the size of its files.

It writes random models into FOLDER, unless they are there. Each is loaded in a fresh process, with
a cache of a few tokens, and scores a text. From that process's resident memory at the end, and from
its peak, it subtracts what a process holds at the end with a tiny model of the same format and
tokenizer, less that model's own files. It needs Linux.
"""

import multiprocessing
import re
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

import logprobe
from loadtest import flags, text
from loadtest.random_quantized import MODELS, RandomModel
from logprobe_workers.checkpoints.contents import weight_bytes
from logprobe_workers.machine import release_free_memory

_WINDOW = 64
_TINY = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}


@dataclass(frozen=True)
class Usage:
    resident: int  # bytes
    peak: int
    seconds: float  # until it can score
    cpu_seconds: float
    log_likelihood: float


def measure(path: Path) -> Usage:
    """Loads the model into this process."""
    began, cpu_before = time.monotonic(), time.process_time()
    with logprobe.load(path, device="cpu", max_model_len=_WINDOW, cache_slots=2 * _WINDOW) as model:
        times = time.monotonic() - began, time.process_time() - cpu_before
        score = model.score(text.sentences(Random(0), 1))
        release_free_memory()
        # `getrusage` would give the parent's peak, if that is larger.
        status = dict(re.findall(r"(Vm\w+):\s+(\d+) kB", Path("/proc/self/status").read_text()))
    resident, peak = (1024 * int(status[name]) for name in ("VmRSS", "VmHWM"))
    return Usage(resident, peak, *times, score.log_likelihood)


def written(model: RandomModel, folder: Path) -> Path:
    if not (path := folder / model.name).exists():
        folder.mkdir(parents=True, exist_ok=True)
        model.write(unfinished := folder / f"unfinished-{model.name}", model.sizes)
        unfinished.rename(path)
    return path


def _in_fresh_process(path: Path) -> Usage:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, path).result()


def row(name: str, folder: Path) -> str:
    model = MODELS[name]
    tiny = written(replace(model, name=f"tiny-{model.name}", sizes=model.sizes | _TINY), folder)
    _in_fresh_process(tiny)  # a process that has compiled the kernels holds far more
    baseline = _in_fresh_process(tiny).resident - weight_bytes(tiny)
    size = weight_bytes(path := written(model, folder))
    usage = _in_fresh_process(path)
    cells = [name, f"{size / 2**20:,.0f} MiB"]
    for used in (usage.resident - baseline, usage.peak - baseline):
        cells.append(f"{used / 2**20:,.0f} MiB ({used / size:.2f}×)")
    cells += [f"{usage.seconds:.0f} s ({usage.cpu_seconds:.0f} s)", f"{usage.log_likelihood:.1f}"]
    return f"| {' | '.join(cells)} |"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = flags.create_parser("quantized_memory", __doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=MODELS,
        default=list(MODELS)[:3],
        help="the models (default: those of 1B, which take 3 GiB; gpt-oss-20b takes 13 GiB)",
    )
    options = parser.parse_args(arguments)
    heads = ["model", "files", "weights", "peak", "start-up (CPU)", "log-likelihood"]
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for name in options.only:
        print(row(name, options.folder), flush=True)


if __name__ == "__main__":
    main()
