"""Run locust against a local server for a bounded time. Flags after `--` go to `logprobe serve`.

    python -m loadtest.run --users 12 --duration 60
    python -m loadtest.run --users 48 --overload 2 --duration 600 -- --max-backlog-requests 64

The exit status is 1 if a request failed or a cache slot is unaccounted for. A 429 is no failure,
nor is a stream that ends with `replica_lost` when an engine is to be killed or frozen.

Under overload a chat is slow, because each of its steps also carries a full budget of prompt
tokens. A lower `--step-tokens` shortens the steps.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from loadtest import faults, flags, wire
from loadtest.processes import ROOT, memory_samples, started_server

_LEVELS = ("slots", "free_slots", "cached_slots", "pinned_slots", "requests")
_SETTLING_SECONDS = 10

Counts = dict[str, Counter[str]]


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse_arguments(arguments)
    with ExitStack() as cleanup:
        if options.url is None:
            model = [options.model] if options.model else []
            options.url, options.pid = cleanup.enter_context(started_server(model + options.serve))
            options.model = None  # the flags may have given it another name
        rates = options.rates
        answers: list[faults.Answer] = []
        if options.overload:
            # Waiting for slow readers at the end would count as time, and understate the rates.
            plain = argparse.Namespace(**vars(options) | {"slow_readers": None})
            counts, seconds, answers = _locust(plain, options.calibration, None)
            if not _report_requests("Calibration", counts, seconds):
                return 1
            rates = [options.overload * counts["answered"][kind] / seconds for kind in wire.KINDS]
        with ExitStack() as watch:
            samples = watch.enter_context(memory_samples(options.pid, 1)) if options.pid else []
            asked = {name: at for name in faults.SIGNALS if (at := getattr(options, name))}
            recovered = watch.enter_context(faults.injected(options.url, options.pid, asked))
            counts, seconds, under_load = _locust(options, options.duration, rates)
            answers += under_load
        lost = counts["failures"].pop(wire.LostReplicaError.__name__, 0) if asked else 0
        passed = _report_requests("Load test", counts, seconds)
        if asked:
            print(f"  streams lost with their replica: {lost}")
            print(f"  faults recovered from: {len(recovered)} of {len(asked)}")
            passed &= len(recovered) == len(asked)
        duration = min(options.duration, seconds) if options.requests else options.duration
        if rates:
            offered = counts["sent"].total() / duration
            print(f"  offered: {offered:.2f} a second, aiming at {sum(rates):.2f}")
        _report_memory(samples, duration)
        passed &= _report_slots(options.url)
    if options.check:
        error = faults.largest_error(options.check, answers) if answers else float("nan")
        print(f"  largest error in {len(answers)} answers: {error:.1e}")
        passed &= error <= faults.TOLERANCE
    print(f"  report: {options.report}")
    return 0 if passed else 1


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = flags.create_parser("run", __doc__)
    add = parser.add_argument
    add("--url", type=flags.loopback_url, help="use this running server instead of starting one")
    add("--pid", type=_positive, help="with --url: the server's process id, to follow its memory")
    add("--model", help="model to serve or, with --url, to ask; it needs a chat template")
    add("--users", type=_positive, default=12, help="users who wait for each reply (12)")
    add("--duration", type=_positive, default=60, help="seconds of load (60)")
    add("--requests", type=_positive, help="end sooner, after this many requests of each kind")
    add("--drain", type=_positive, default=120, help="seconds for the last replies (120)")
    pace = parser.add_mutually_exclusive_group().add_argument
    names = tuple(kind.upper() for kind in wire.KINDS)
    pace("--rates", type=float, nargs=3, metavar=names, help="offer these requests a second")
    pace("--overload", type=float, help="find the rates that --users sustain; offer this multiple")
    add("--calibration", type=_positive, default=60, help="seconds for finding those rates (60)")
    add("--slow-readers", type=_positive, help="further users, who leave large streams unread")
    add("--kill", type=_positive, metavar="SECONDS", help="kill an engine replica at this time")
    add("--freeze", type=_positive, metavar="SECONDS", help="freeze one at this time")
    add("--check", metavar="MODEL", help="compare a sample of the answers with this, in float32")
    add("--report", type=Path, default=ROOT / "loadtest" / "report.html", help="HTML report")
    add("serve", nargs="*", help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.url and options.serve:
        parser.error("flags for `logprobe serve` have no effect with --url")
    if options.url and (options.kill or options.freeze) and not options.pid:
        parser.error("--kill and --freeze need --pid beside --url")
    if min(options.rates or [0]) < 0 or (options.overload or 0) < 0:
        parser.error("a rate cannot be negative")
    return options


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError("must be a whole number above 0")
    return int(text)


def _locust(
    options: argparse.Namespace, duration: int, rates: Sequence[float] | None
) -> tuple[Counts, float, list[faults.Answer]]:
    """Runs locust in a process of its own, since importing it patches the standard library."""
    users = (len(wire.KINDS) if rates else options.users) + (options.slow_readers or 0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "counts.json"
        values = {
            "--locustfile": ROOT / "loadtest" / "locustfile.py",
            "--host": options.url,
            "--model": options.model or "",
            "--users": users,
            "--spawn-rate": users,
            "--rates": ",".join(map(str, rates or ())),
            "--run-time": duration,
            "--requests": options.requests or 0,
            "--slow-readers": options.slow_readers or 0,
            "--stop-timeout": options.drain,
            "--html": options.report.resolve(),
            "--counts-file": path,
            "--loglevel": "WARNING",
        }
        command = [sys.executable, "-m", "locust", "--headless", "--only-summary"]
        command += [f"{flag}={value}" for flag, value in values.items()]
        limit = duration + options.drain + 120
        subprocess.run(command, cwd=ROOT, stdin=subprocess.DEVNULL, timeout=limit)
        if not path.exists():
            sys.exit("Locust did not finish.")
        written = json.loads(path.read_text())
    counts = {name: Counter(count) for name, count in written["counts"].items()}
    answers = [answer for kept in written["answers"].values() for answer in kept]
    return counts, written["seconds"], answers


def _report_requests(title: str, counts: Counts, seconds: float) -> bool:
    def listed(counter: Counter[str]) -> str:
        return ", ".join(f"{name}: {count}" for name, count in sorted(counter.items())) or "none"

    answered, failures = counts["answered"], counts["failures"]
    unfinished = counts["sent"].total() - counts["statuses"].total()
    rates = ", ".join(f"{kind} {answered[kind] / seconds:.2f}" for kind in wire.KINDS)
    print(
        f"{title}, {seconds:.0f} s to the last reply",
        f"  statuses: {listed(counts['statuses'])}",
        f"  answered: {answered.total() / seconds:.2f} a second ({rates})",
        f"  failures: {listed(failures)}",
        f"  cut streams: {failures[wire.CutStreamError.__name__]}",
        f"  unfinished: {unfinished}",
        sep="\n",
        flush=True,
    )
    return bool(answered) and not failures and not unfinished


def _report_memory(samples: list[tuple[float, float]], duration: float) -> None:
    if not samples:
        print("  memory: not followed; give --pid")
        return

    def at(share: float) -> float:
        """The median of the samples nearest to this share of the run."""
        nearest = sorted(samples, key=lambda sample: abs(sample[0] - share * duration))
        return statistics.median(size for _, size in nearest[: max(1, int(duration) // 20)])

    warm, end, peak = at(0.3), at(1), max(size for _, size in samples)
    print(
        f"  memory: {warm:.0f} MiB after warm-up (30% in), {end:.0f} MiB at the end "
        f"({end / warm - 1 if warm else 0:+.1%}), peak {peak:.0f} MiB",
        "  memory by tenths: " + " ".join(f"{at(tenth / 10):.0f}" for tenth in range(11)),
        sep="\n",
    )


def _report_slots(url: str) -> bool:
    deadline = time.monotonic() + _SETTLING_SECONDS
    while True:
        try:
            replicas = engine_levels(faults.read_metrics(url).raise_for_status().text)
        except httpx.HTTPError as error:
            print(f"  slots: /metrics failed ({type(error).__name__})")
            return False
        settled = bool(replicas) and all(map(is_accounted_for, replicas.values()))
        if settled or time.monotonic() > deadline:
            break
        time.sleep(0.5)
    for name, levels in replicas.items():
        print(f"  {name}: " + ", ".join(f"{level} {levels[level]}" for level in _LEVELS))
    print(f"  slots: {'all' if settled else 'NOT all'} accounted for")
    return settled


def engine_levels(metrics: str) -> dict[str, dict[str, int]]:
    replicas: dict[str, dict[str, int]] = {}
    for family in text_string_to_metric_families(metrics):
        level = family.name.removeprefix("logprobe_engine_")
        for sample in family.samples if level in _LEVELS else ():
            name = f"{sample.labels['model']} {sample.labels['replica']}"
            replicas.setdefault(name, {})[level] = int(sample.value)
    return replicas


def is_accounted_for(levels: dict[str, int]) -> bool:
    """In an idle engine every slot is free or cached, and none is pinned."""
    is_idle = levels["requests"] == levels["pinned_slots"] == 0
    return is_idle and levels["free_slots"] + levels["cached_slots"] == levels["slots"]


if __name__ == "__main__":
    sys.exit(main())
