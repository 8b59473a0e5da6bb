"""Formats results for terminals and as HTML for notebooks. A user's text is always escaped."""

import codecs
import html
import math
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

from logprobe.results.tokens import Token

MAX_RESULTS = 10
_MAX_SHOWN = 4000
# White to deep orange, a step per factor of ten. Each is darker, for colour-blind readers.
_BACKGROUNDS = ("#ffffff", "#ffffd7", "#ffd7af", "#ffaf87", "#ff8700", "#d75f00")
_NO_FORMULAS = 'class="tex2jax_ignore mathjax_ignore"'  # or Jupyter would typeset $...$


def printable(text: str, keep: str = "") -> str:
    return "".join(
        repr(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") and c not in keep else c
        for c in text
    )


def token_texts(tokens: Sequence[Token]) -> Iterator[tuple[str, float]]:
    """Yields each token's text and logprob, joining the tokens that share a character."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    text, logprob = "", 0.0
    for count, token in enumerate(tokens, 1):
        text += decoder.decode(token.bytes, final=count == len(tokens))
        logprob += token.logprob
        if not decoder.getstate()[0]:
            yield text, logprob
            text, logprob = "", 0.0


def shade(logprob: float) -> int:
    return min(round(-logprob / math.log(10)), len(_BACKGROUNDS) - 1)


def visible(text: str) -> str:
    return printable(text.replace("\n", "↵\n"), keep="\n\t")


def describe_start(start_token: str | None) -> str:
    return "with no start token" if start_token is None else f"after {start_token!r}"


def text_html(text: str) -> str:
    return html.escape(visible(text[:_MAX_SHOWN])) + more_html(len(text) - _MAX_SHOWN, "characters")


def tokens_html(tokens: Sequence[Token]) -> str:
    spans = (
        f'<span style="color:#000;background:{_BACKGROUNDS[shade(logprob)]}" '
        f'title="logprob {logprob:.3f}, {math.exp(logprob):.2%}">{text_html(text)}</span>'
        for text, logprob in token_texts(tokens[:_MAX_SHOWN])
    )
    return "".join(spans) + more_html(len(tokens) - _MAX_SHOWN, "tokens")


def more_html(count: int, unit: str) -> str:
    return f"<em> and {count} more {unit}</em>" if count > 0 else ""


def block_html(markup: str, note: str) -> str:
    style = "white-space:pre-wrap;font-family:monospace"
    text = f'<div style="{style}">{markup}</div><small>{html.escape(note)}</small>'
    return f'<div {_NO_FORMULAS} style="margin-bottom:.5em">{text}</div>'


def table_html(header: Sequence[str], rows: Iterable[Sequence[str]], note: str) -> str:
    """Returns a table whose cells are already HTML."""

    def line(cells: Sequence[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{cell}</{tag}>' for cell in cells)}</tr>"

    body = "".join(line(row, "td") for row in rows)
    return block_html(f"<table>{line(header, 'th')}{body}</table>", note)
