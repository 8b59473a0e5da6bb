"""Measure what `logprobe score`'s tables cost: a CSV with a row for each word, and one with labels.

  cost    the time of each beside that of the plain run to JSON Lines, in turns, with --model
  memory  the peak of each for 10,000 rows and for 100,000, with the instant model

It prints one JSON object. A cost of 0.05 is 5% more than the plain run, as the median of the turns.
The timed texts have 19 words each. Shorter ones cost more, as words need one more token a text.
"""

import io
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stderr
from pathlib import Path
from random import Random
from statistics import median
from typing import Any
from unittest.mock import patch

from loadtest import flags, instant_model, text
from loadtest.processes import memory_samples
from loadtest.scoring import started_score
from logprobe.cli import main as run_command
from logprobe_workers.messages.options import DEFAULT_MODEL, ModelOptions

_CHOICES = ("--template", r"{text}\nIt is", "--choices", " old", " red")
# The flags of the plain run, and those of the table.
_TABLES = {"word_rows": ((), ("--rows", "words")), "label_columns": (_CHOICES, _CHOICES)}
_TIMED_ROWS, _TURNS = 64, 21
_FEW_ROWS, _MANY_ROWS = 10_000, 100_000


def _seconds(sentences: list[str], run: int, arguments: Sequence[object], output: Path) -> float:
    """Times one run. Its rows begin with its number, so that it finds none of them in the cache."""
    (file := output.with_name("rows.txt")).write_text("".join(f"{run:02} {s}\n" for s in sentences))
    command = ["score", str(file), *map(str, arguments), "-o", str(output), "--overwrite"]
    with redirect_stderr(io.StringIO()) as told:
        began = time.perf_counter()
        if run_command(command):
            sys.exit(told.getvalue())
        return time.perf_counter() - began


def _cost(folder: Path, options: Any) -> dict[str, object]:
    from serve_app import in_process  # which imports torch

    random, runs = Random(0), iter(range(100))
    sentences = [text.sentences(random, 2) for _ in range(max(1, int(_TIMED_ROWS * options.scale)))]
    workers = in_process.load_workers(ModelOptions(model=options.model))
    figures: dict[str, object] = {}
    with ExitStack() as stack:
        # All runs share one engine, since loading it would take longer than they do.
        stack.callback(workers.engine.close)
        stack.enter_context(patch.object(workers.engine, "close"))
        stack.enter_context(patch.object(in_process, "load_workers", return_value=workers))

        def seconds(arguments: Sequence[str], name: str, rows: list[str] = sentences) -> float:
            return _seconds(rows, next(runs), ["--local", options.model, *arguments], folder / name)

        for name, (plain, table) in _TABLES.items():
            seconds(table, "out.csv", sentences[:4])  # the first run of a kind imports and compiles
            turns = [
                (seconds(plain, "out.jsonl"), seconds(table, "out.csv")) for _ in range(_TURNS)
            ]
            costs = sorted(round(ours / theirs - 1, 3) for theirs, ours in turns)
            figures[f"{name}_cost"], figures[f"{name}_costs"] = median(costs), costs
            figures[f"{name}_plain_seconds"] = round(median(own for own, _ in turns), 3)
    return figures


def _memory(folder: Path, options: Any) -> dict[str, object]:
    """Runs the two tables side by side. The cache is small, so that the few rows fill it too."""
    instant_model.save(model := folder / "instant")
    engine, peaks = ("--local", model, "--cache-slots", 16384, "--step-tokens", 8192), {}
    for count in (int(_FEW_ROWS * options.scale), int(_MANY_ROWS * options.scale)):
        random, file = Random(0), folder / f"{count}.csv"
        file.write_text(
            "id,text\n" + "".join(f"{n},{n} {text.phrase(random)}\n" for n in range(count))
        )
        with ExitStack() as stack:
            runs = {}
            for name, (_, table) in _TABLES.items():
                command = [file, *engine, *table, "-o", folder / f"{name}-{count}.csv"]
                run = stack.enter_context(started_score(command))
                runs[name] = run, stack.enter_context(memory_samples(run.pid, 0.1))
            for name, (run, samples) in runs.items():
                if run.wait():
                    sys.exit("A run has failed.")
                peaks[f"{name}_peak_mib_for_{count}_rows"] = round(max(size for _, size in samples))
    return dict(peaks)


_MEASURES = {"cost": _cost, "memory": _memory}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = flags.create_parser("scoring_tables", __doc__)
    parser.add_argument("measures", nargs="+", choices=_MEASURES)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="for cost (%(default)s)")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the rows (1)")
    options, figures = parser.parse_args(arguments), dict[str, object]()
    with tempfile.TemporaryDirectory() as root:
        for name in options.measures:
            figures |= _MEASURES[name](Path(root), options)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
