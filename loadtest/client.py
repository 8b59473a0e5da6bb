"""Time the Python client in this process, in turns with minicons.

    python -m loadtest.client [--model MODEL] [--seed 1 2 3] [--alone]

minicons is no dependency of the project: install it beside it, or give --alone. Both get the same
made-up texts, new for each seed, in float32 on the CPU, and must agree on every number.
"""

import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np

import logprobe
from loadtest import flags
from loadtest.text import question, sentences, solved_examples
from loadtest.timing import timed
from logprobe_workers.messages.options import DEFAULT_MODEL

_AGREEMENT = 2e-3  # nats, on the sum of a text's tokens
_FIRST_SCORE = """
import sys, time
began = time.perf_counter()
import logprobe
with logprobe.load(sys.argv[1], device="cpu") as model:
    model.score("The wren sings.")
    print(time.perf_counter() - began)
"""


@dataclass(frozen=True)
class Pairs:
    """Sentences, each beside a copy with a wrong verb, as in BLiMP."""

    texts: list[str]

    @classmethod
    def make(cls, random: Random, count: int) -> "Pairs":
        texts = []
        for _ in range(count):
            words = (good := sentences(random, 1)).split()
            texts += [good, " ".join([*words[:3], words[3].removesuffix("s"), *words[4:]])]
        return cls(texts)

    def by_client(self, model: logprobe.Model) -> list[float]:
        return [score.log_likelihood for score in model.score(self.texts, progress=False)]

    def by_peer(self, scorer: Any, batch: int) -> list[float]:
        return [
            value
            for first in range(0, len(self.texts), batch)
            for value in scorer.sequence_score(
                self.texts[first : first + batch], reduction=_total, bos_token=True
            )
        ]


@dataclass(frozen=True)
class FewShot:
    """Questions with four choices, behind the same solved examples."""

    prompts: list[str]
    choices: list[list[str]]

    @classmethod
    def make(cls, random: Random, count: int, shots: int) -> "FewShot":
        header, asked = solved_examples(random, shots), [question(random) for _ in range(count)]
        return cls([header + prompt for prompt, _ in asked], [choices for _, choices in asked])

    def by_client(self, model: logprobe.Model) -> list[float]:
        answers = model.choose(self.prompts, self.choices, progress=False)
        return [choice.logprob for answer in answers for choice in answer.choices]

    def by_peer(self, scorer: Any, batch: int) -> list[float]:
        questions = zip(self.prompts, self.choices, strict=True)
        prompts = [prompt for prompt, choices in questions for _ in choices]
        choices = [choice for listed in self.choices for choice in listed]
        return [
            value
            for part in (slice(first, first + batch) for first in range(0, len(choices), batch))
            for value in scorer.conditional_score(
                prompts[part], choices[part], separator="", reduction=_total
            )
        ]


def measure(
    work: Pairs | FewShot, model: logprobe.Model, scorer: Any, batch: int
) -> dict[str, float]:
    values, seconds = timed(lambda: work.by_client(model))
    figures = {"texts": len(values), "texts_per_second": len(values) / seconds}
    if scorer is None:
        return figures
    theirs, their_seconds = timed(lambda: work.by_peer(scorer, batch))
    if not (difference := float(np.abs(np.subtract(values, theirs)).max())) <= _AGREEMENT:
        raise SystemExit(f"The two differ by {difference:.3g} nats, so they did different work.")
    return figures | {
        "peer_texts_per_second": len(theirs) / their_seconds,
        "times_as_fast": their_seconds / seconds,
        "largest_difference": difference,
    }


def first_score_seconds(model: str) -> float:
    """The seconds from `import logprobe` to a first score, in a new process."""
    command = [sys.executable, "-c", _FIRST_SCORE, model]
    return float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main(arguments: list[str] | None = None) -> None:
    parser = flags.create_parser("client", __doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL)
    add("--seed", type=int, nargs="+", default=[1, 2, 3])
    add("--pairs", type=int, default=128)
    add("--questions", type=int, default=16)
    add("--shots", type=int, default=5)
    add("--peer-batches", type=int, nargs=2, default=[32, 4], help="for pairs, and for choices")
    add("--starts", type=int, default=3, help="times to measure from the import to a first score")
    add("--alone", action="store_true", help="without minicons")
    options = parser.parse_args(arguments)

    if starts := [first_score_seconds(options.model) for _ in range(options.starts)]:
        print(f"first score: seconds {_spread(starts)}", flush=True)
    workloads: dict[str, Callable[[Random], Pairs | FewShot]] = {
        "pairs": lambda random: Pairs.make(random, options.pairs),
        "few-shot": lambda random: FewShot.make(random, options.questions, options.shots),
    }
    with logprobe.load(options.model, device="cpu") as model:
        scorer = None if options.alone else _minicons(options.model)
        measure(Pairs.make(Random(0), 4), model, scorer, 8)  # warms both
        for (name, make), batch in zip(workloads.items(), options.peer_batches, strict=True):
            runs = [measure(make(Random(seed)), model, scorer, batch) for seed in options.seed]
            for figure in runs[0]:
                print(f"{name}: {figure} {_spread([run[figure] for run in runs])}", flush=True)


def _minicons(model: str) -> Any:
    from minicons.scorer import IncrementalLMScorer

    return IncrementalLMScorer(model, "cpu", dtype="float32")


def _total(logprobs: Any) -> float:
    return float(logprobs.sum())


def _spread(values: list[float]) -> str:
    return f"{statistics.median(values):.4g} ({min(values):.4g} to {max(values):.4g})"


if __name__ == "__main__":
    main()
