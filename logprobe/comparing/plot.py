"""Draws the models' sizes against their mean divergences, as SVG."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape

from logprobe.comparing.table import describe_size
from logprobe.results.comparisons import Comparison, Divergence
from logprobe.results.display import printable

_WIDTH, _HEIGHT = 760, 420
_LEFT, _RIGHT, _TOP, _BOTTOM = 80, 730, 30, 360
_ZERO_GAP = 30  # a logarithmic axis has no 0, so that gets a line of its own below it
_MOST_TICKS = 8
_LONGEST_LABEL = 40
_INK, _GRID = "#0b5cad", "#ddd"


@dataclass(frozen=True)
class _Axes:
    largest_size: float
    powers: range  # of ten, for the divergences
    has_zero: bool

    def x(self, size: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * size / self.largest_size, 1)

    def y(self, kl: float) -> float:
        low, high = self.powers[0], self.powers[-1]
        share = (min(math.log10(max(kl, 10.0**low)), high) - low) / (high - low)
        floor = _BOTTOM - _ZERO_GAP * self.has_zero
        return _BOTTOM if kl == 0 else round(floor - (floor - _TOP) * share, 1)


def plot_svg(comparison: Comparison) -> str:
    models = comparison.models
    sizes = [comparison.base_size_bytes, *(model.size_bytes for model in models)]
    logs = [math.log10(x.mean_kl) for x in models if 0 < x.mean_kl < math.inf] or [-3]
    powers = range(math.floor(min(logs)), math.floor(max(logs)) + 2)
    axes = _Axes(1.08 * max(sizes), powers, any(model.mean_kl == 0 for model in models))
    base = axes.x(comparison.base_size_bytes)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        'font-family="sans-serif" font-size="13">',
        "<title>Each model's size against its mean KL divergence from the base</title>",
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="#fff"/>',
        *_grid(axes),
        f'<path d="M{base} {_TOP}V{_BOTTOM}" stroke="#666" stroke-dasharray="4"/>',
        _text(base, _TOP - 8, "base", "middle"),
        *(_point(model, axes) for model in models),
        "</svg>",
    ]
    return "\n".join(parts)


def _grid(axes: _Axes) -> Iterator[str]:
    powers = axes.powers[:: math.ceil(len(axes.powers) / _MOST_TICKS)]
    for kl in [0.0] * axes.has_zero + [10.0**power for power in powers]:
        yield f'<path d="M{_LEFT} {axes.y(kl)}H{_RIGHT}" stroke="{_GRID}"/>'
        yield _text(_LEFT - 8, axes.y(kl) + 4, f"{kl:g}", "end")
    step = 2 ** math.ceil(math.log2(axes.largest_size / _MOST_TICKS))
    for size in (step * number for number in range(int(axes.largest_size / step) + 1)):
        yield f'<path d="M{axes.x(size)} {_TOP}V{_BOTTOM}" stroke="{_GRID}"/>'
        yield _text(axes.x(size), _BOTTOM + 20, describe_size(size) if size else "0", "middle")
    yield _text((_LEFT + _RIGHT) / 2, _HEIGHT - 14, "size of the weights' files", "middle")
    title = _text(-(_TOP + _BOTTOM) / 2, 18, "mean KL from the base, in nats", "middle")
    yield f'<g transform="rotate(-90)">{title}</g>'


def _point(model: Divergence, axes: _Axes) -> str:
    """Returns a model's dot, with a bar of one standard error each way, and its name."""
    x, y, name = axes.x(model.size_bytes), axes.y(model.mean_kl), printable(model.model)
    bar, error = "", model.mean_kl_standard_error
    if error and math.isfinite(error):
        low, high = axes.y(model.mean_kl - error), axes.y(model.mean_kl + error)
        bar = f'<path d="M{x} {low}V{high}" stroke="{_INK}"/>'
    short = name if len(name) <= _LONGEST_LABEL else f"…{name[1 - _LONGEST_LABEL :]}"
    offset, anchor = (9, "start") if x < _WIDTH / 2 else (-9, "end")
    return (
        f"<g><title>{escape(name)}: {model.mean_kl:.4g}</title>{bar}"
        f'<circle cx="{x}" cy="{y}" r="4" fill="{_INK}"/>'
        f"{_text(x + offset, y - 5, short, anchor)}</g>"
    )


def _text(x: float, y: float, words: str, anchor: str) -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{escape(words)}</text>'
