"""What the benchmark's workloads are cut from: made-up text, or public data that the user has."""

import json
from dataclasses import dataclass
from pathlib import Path
from random import Random

from loadtest import text

Question = tuple[str, list[str]]  # a context and its answers
_CHARACTERS_PER_TOKEN = 8  # more than any tokenizer averages on prose


class CorpusError(Exception):
    pass


@dataclass(frozen=True)
class ArcRow:
    query: str
    choices: list[str]
    gold: int

    def asked(self, header: str) -> Question:
        return f"{header}{self.query}\nAnswer:", [f" {choice}" for choice in self.choices]

    def solved(self) -> str:
        context, answers = self.asked("")
        return f"{context}{answers[self.gold]}\n\n"


def read_arc(path: Path) -> list[ArcRow]:
    """Reads JSON lines in llm-foundry's format."""
    rows = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line)
            rows.append(ArcRow(fields["query"], fields["choices"], fields["gold"]))
            rows[-1].solved()
        except (ValueError, LookupError, TypeError) as error:
            raise CorpusError(
                f"{path}, line {number}: expected an object with `query`, `choices` and `gold`."
            ) from error
    return rows


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise CorpusError(f"Cannot read {path}: {error}") from error


def made_up_questions(random: Random, count: int, shots: int, one_header: bool) -> list[Question]:
    headers = [text.solved_examples(random, shots) for _ in range(1 if one_header else count)]
    asked = [text.question(random) for _ in range(count)]
    return [
        (headers[index % len(headers)] + context, answers)
        for index, (context, answers) in enumerate(asked)
    ]


def arc_questions(
    rows: list[ArcRow], random: Random, count: int, shots: int, one_header: bool
) -> list[Question]:
    """Draws questions and their solved examples, using no row twice."""
    drawn = draw(rows, random, count + shots * (1 if one_header else count))
    solved = [row.solved() for row in drawn[count:]]
    headers = ["".join(solved[start : start + shots]) for start in range(0, len(solved), shots)]
    return [row.asked(headers[index % len(headers)]) for index, row in enumerate(drawn[:count])]


def draw(rows: list[ArcRow], random: Random, count: int) -> list[ArcRow]:
    if count > len(rows):
        raise CorpusError(f"--arc has {len(rows)} rows, and a workload needs {count}.")
    return random.sample(rows, count)


def excerpt(whole: str, random: Random, tokens: int) -> str:
    """A stretch that has at least this many tokens, if the whole has."""
    length = tokens * _CHARACTERS_PER_TOKEN
    start = random.randint(0, max(0, len(whole) - length))
    return whole[start : start + length]
