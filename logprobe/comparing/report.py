"""A comparison as one HTML file, with no script and no other resource. All text is escaped."""

from collections.abc import Iterable, Iterator
from html import escape

from logprobe.comparing.plot import plot_svg
from logprobe.comparing.table import LEGEND, describe_place, describe_text, table_cells
from logprobe.results.comparisons import Comparison, Divergence
from logprobe.results.display import printable, text_html

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px sans-serif; max-width: 70em; margin: 2em auto; padding: 0 1em; }
svg { max-width: 50em; }
table { border-collapse: collapse; }
th, td { padding: .3em .6em; border-bottom: 1px solid #ddd; text-align: left; vertical-align: top; }
.figures tr > * + * { text-align: right; white-space: nowrap; }
code { white-space: pre-wrap; unicode-bidi: isolate; }
</style>"""


def report_html(comparison: Comparison) -> str:
    title = escape(f"Divergence from {printable(comparison.base)}")
    header, *rows = ([*map(escape, cells)] for cells in table_cells(comparison))
    parts = [
        _HEAD,
        f"<title>{title}</title>",
        f"<h1>{title}</h1>",
        f"<p>{escape(describe_text(comparison))} {escape(LEGEND)}</p>",
        *(f"<p>{escape(printable(warning))}</p>" for warning in comparison.warnings),
        plot_svg(comparison),
        _table("figures", header, rows),
    ]
    for model in comparison.models:
        if model.worst_places:
            parts.append(f"<h2>The worst places of {escape(printable(model.model))}</h2>")
            header = ["KL", "the token in its context", "where", "base → this model"]
            parts.append(_table("places", header, _place_rows(model)))
    return "\n".join([*parts, "</html>\n"])


def _place_rows(model: Divergence) -> Iterator[list[str]]:
    for place in model.worst_places:
        text = f"<code>{text_html(place.context)}<mark>{text_html(place.token)}</mark></code>"
        yield [f"{place.kl:.3g}", text, *map(escape, describe_place(place))]


def _table(kind: str, header: list[str], rows: Iterable[list[str]]) -> str:
    """Returns a table whose cells are already HTML."""

    def line(cells: list[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{cell}</{tag}>' for cell in cells)}</tr>\n"

    body = "".join(line(row, "td") for row in rows)
    return f'<table class="{kind}">\n{line(header, "th")}{body}</table>'
