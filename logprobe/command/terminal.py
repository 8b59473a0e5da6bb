"""Prints results for people to read. A text's control characters never reach the terminal."""

import os
import sys
import time
from typing import Any, Self

from tqdm import tqdm

from logprobe.files.items.results import VIEWS
from logprobe.results.answers import Answer
from logprobe.results.display import printable, shade, token_texts, visible
from logprobe.results.scores import Score

_BACKGROUNDS = (231, 230, 223, 216, 208, 166)  # the shades, among a terminal's 256 colours
_LEGEND = ("100%", "10%", "1%", "0.1%", "0.01%", "0.001%")
_BAR_WIDTH = 20


def log(message: str) -> None:
    tqdm.write(printable(message), sys.stderr)


class ProgressBar:
    """Shows on a terminal how far a run is, its tokens a second and the time that is left."""

    def __init__(self, total: int, done: int = 0, hidden: bool = False, **options: Any) -> None:
        hidden = hidden or not sys.stderr.isatty()
        options = {"unit": "row", "smoothing": 0} | options  # parts end in bursts
        self._bar = tqdm(total=total, initial=done, disable=hidden, **options)
        self._began, self._tokens = time.monotonic(), 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def advance(self, count: int, tokens: int = 0) -> None:
        self._tokens += tokens
        if self._tokens:
            rate = self._tokens / (time.monotonic() - self._began)
            self._bar.set_postfix_str(f"{rate:,.0f} tokens/s", refresh=False)
        self._bar.update(count)


def show_score(score: Score, as_table: bool) -> None:
    """Prints coloured text on a terminal, and a table elsewhere."""
    has_colours = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    if sys.stdout.isatty() and has_colours and not as_table:
        cells = (_tint(text, shade(logprob)) for text, logprob in token_texts(score.tokens))
        print("".join(cells), end="\n\n")
        print("".join(_tint(f" {label} ", level) for level, label in enumerate(_LEGEND)))
    else:
        views = {name: own for name in VIEWS if (own := getattr(score, name)) is not None}
        print(" logprob ", *(f"{name:>8} " for name in views), "token")
        for row, (text, logprob) in enumerate(token_texts(score.tokens)):
            print(f"{logprob:8.3f} ", *(f"{own[row]:8.6g} " for own in views.values()), repr(text))
    if score.words is not None:
        print(" logprob  corrected  word")
        for word in score.words:
            values = (word.logprob, word.corrected_logprob)
            plain, corrected = ("" if value is None else f"{value:.3f}" for value in values)
            print(f"{plain:>8}  {corrected:>9}  {word.text!r}")
    print(score._summary())
    if score.min_k is not None:
        print(f"Min-K% {score.min_k:.4f}, Min-K%++ {score.min_k_plus_plus:.4f}")


def show_answer(answer: Answer) -> None:
    print(f"{'':{_BAR_WIDTH}}  relative  absolute  choice")
    for choice in answer.choices:
        bar = "#" * round(_BAR_WIDTH * choice.relative_prob)
        shares = f"{choice.relative_prob:8.1%}  {choice.absolute_prob:8.3g}"
        print(f"{bar:{_BAR_WIDTH}}  {shares}  {choice.text!r}")
        worded = [token for own in choice.wordings or () for token in own.tokens or ()]
        for text, logprob in token_texts(choice.tokens or worded):
            print(f"{'':{_BAR_WIDTH + 10}}  {logprob:8.3f}    {text!r}")
    if answer.expected is not None:
        print(f"expected value {answer.expected:.4f}")
    for warning in answer.warnings:
        log(warning)


def _tint(text: str, level: int) -> str:
    lines = visible(text).split("\n")
    return "\n".join(f"\x1b[38;5;16;48;5;{_BACKGROUNDS[level]}m{line}\x1b[0m" for line in lines)
