"""Results for people to read. A text's control characters never reach the terminal."""

import codecs
import math
import os
import sys
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

from serve_app.client.score.client import Json
from serve_app.client.score.likelihood import perplexity

# Black on white to deep orange, a step per factor of ten; it darkens, so it needs no colour vision.
_BACKGROUNDS = (231, 230, 223, 216, 208, 166)
_LEGEND = ("100%", "10%", "1%", "0.1%", "0.01%", "0.001%")
_BAR_WIDTH = 20


def printable(text: str, keep: str = "") -> str:
    return "".join(
        repr(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") and c not in keep else c
        for c in text
    )


def show_tokens(entries: list[Json], result: Json) -> None:
    """Tinted text on a terminal; elsewhere a table."""
    if sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
        cells = (_tint(text, -logprob / math.log(10)) for text, logprob in _characters(entries))
        print("".join(cells), end="\n\n")
        print("".join(_tint(f" {label} ", decade) for decade, label in enumerate(_LEGEND)))
    else:
        print(" logprob  token")
        for text, logprob in _characters(entries):
            print(f"{logprob:8.3f}  {text!r}")
    print(
        f"perplexity {result['perplexity']:.2f}, log-likelihood {result['log_likelihood']:.2f}, "
        f"{result['token_count']} tokens, {result['bits_per_byte']:.3f} bits per byte"
    )


def show_choices(result: Json) -> None:
    print(f"{'':{_BAR_WIDTH}}  relative  absolute  choice")
    for choice in result["choices"]:
        bar = "#" * round(_BAR_WIDTH * choice["relative_prob"])
        shares = f"{choice['relative_prob']:8.1%}  {choice['absolute_prob']:8.3g}"
        print(f"{bar:{_BAR_WIDTH}}  {shares}  {choice['text']!r}")
    for warning in result["warnings"]:
        print(printable(warning), file=sys.stderr)


@dataclass
class Totals:
    rows: int = 0
    bad_rows: int = 0
    tokens: int = 0
    log_likelihood: float = 0

    def add(self, result: Json) -> None:
        self.rows += 1
        self.bad_rows += "error" in result
        self.tokens += result.get("token_count", 0)
        self.log_likelihood += result.get("log_likelihood", 0)

    def __str__(self) -> str:
        text = f"Scored {self.rows - self.bad_rows} of {self.rows} rows"
        if self.tokens:
            overall = perplexity(self.log_likelihood, self.tokens)
            text += f": {self.tokens} tokens, perplexity {overall:.2f}"
        return f"{text}."


def _characters(entries: list[Json]) -> Iterator[tuple[str, float]]:
    """Each token's text and logprob, with the pieces of one character joined."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    text, logprob = "", 0.0
    for count, entry in enumerate(entries, 1):
        text += decoder.decode(bytes(entry["bytes"]), final=count == len(entries))
        logprob += entry["logprob"]
        if not decoder.getstate()[0]:
            yield text, logprob
            text, logprob = "", 0.0


def _tint(text: str, decades: float) -> str:
    background = _BACKGROUNDS[min(round(decades), len(_BACKGROUNDS) - 1)]
    lines = printable(text.replace("\n", "↵\n"), keep="\n\t").split("\n")
    return "\n".join(f"\x1b[38;5;16;48;5;{background}m{line}\x1b[0m" for line in lines)
