"""Draws logprobe's speed over its peers as bars, in SVG."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape

_WIDTH, _LEFT, _RIGHT, _TOP, _LINE = 760, 290, 700, 40, 24
_FASTER, _SLOWER, _GRID = "#0b5cad", "#b3541e", "#ddd"


@dataclass(frozen=True)
class Bar:
    label: str
    median: float
    lowest: float
    highest: float


@dataclass(frozen=True)
class _Axis:
    powers: range  # of two: the scale is logarithmic, so that half and double are equally long

    def x(self, ratio: float) -> float:
        share = (math.log2(ratio) - self.powers[0]) / (self.powers[-1] - self.powers[0])
        return round(_LEFT + (_RIGHT - _LEFT) * share, 1)


def describe_ratio(ratio: float) -> str:
    return f"{ratio:.0f}" if ratio >= 10 else f"{ratio:.1f}" if ratio >= 1.1 else f"{ratio:.2f}"


def plot_svg(groups: dict[str, list[Bar]], footer: str) -> str:
    """Returns the plot. Each group of bars stands under its heading."""
    ends = [end for bars in groups.values() for bar in bars for end in (bar.lowest, bar.highest)]
    low, high = math.log2(min([1, *ends])), math.log2(max([2, *ends]))
    axis = _Axis(range(math.floor(low), math.ceil(high) + 1))
    bottom = _TOP + _LINE * sum(1 + len(bars) for bars in groups.values()) + _LINE // 2
    height, title = bottom + 2 * _LINE + 10, "How many times as fast logprobe is"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" role="img" '
        'font-family="sans-serif" font-size="13">',
        f"<title>{title}</title>",
        f'<rect width="{_WIDTH}" height="{height}" fill="#fff"/>',
        _text(12, 24, title, 'font-size="16" font-weight="bold"'),
        *(_grid(axis, bottom) if groups else ()),
    ]
    y = _TOP
    for heading, bars in groups.items():
        parts.append(_text(12, y := y + _LINE, heading, 'font-weight="bold"'))
        for bar in bars:
            parts += _bar(bar, axis, y := y + _LINE)
    parts += [_text(12, height - 12, footer, 'fill="#555" font-size="12"'), "</svg>\n"]
    return "\n".join(parts)


def _grid(axis: _Axis, bottom: int) -> Iterator[str]:
    for power in axis.powers:
        x = axis.x(2**power)
        yield f'<path d="M{x} {_TOP + 8}V{bottom}" stroke="{_GRID if power else "#666"}"/>'
        yield _text(x, bottom + 16, f"{2**power:g}×", 'text-anchor="middle"')


def _bar(bar: Bar, axis: _Axis, y: int) -> Iterator[str]:
    """Yields the label, a bar from 1 to the median, a line over the range, and the median."""
    colour = _FASTER if bar.median >= 1 else _SLOWER
    yield _text(24, y, bar.label)
    yield _line(axis.x(1), axis.x(bar.median), y - 5, colour, 14)
    yield _line(axis.x(bar.lowest), axis.x(bar.highest), y - 5, "#000", 1)
    yield _text(axis.x(max(bar.highest, 1)) + 6, y, f"{describe_ratio(bar.median)}×")


def _line(start: float, end: float, y: float, colour: str, width: int) -> str:
    return f'<path d="M{start} {y}H{end}" stroke="{colour}" stroke-width="{width}"/>'


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {attributes}>{escape(words)}</text>'
