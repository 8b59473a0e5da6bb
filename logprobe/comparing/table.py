"""A comparison's figures in words, as cells that the terminal and the report share."""

from collections.abc import Iterator

from logprobe.results.comparisons import Comparison, Divergence, Place
from logprobe.results.display import describe_start, printable

_HEADER = (
    *("model", "size", "mean KL", "± error", "median", "99%", "largest"),
    *("same top", "perplexity", "mean Δp", "RMS Δp"),
)
LEGEND = "KL is from the base, in nats. Δp is the change in the true token's probability."


def describe_size(size: float) -> str:
    unit, name = next(
        (pair for pair in ((1 << 30, "GiB"), (1 << 20, "MiB")) if size >= pair[0]), (1024, "KiB")
    )
    return f"{size / unit:.4g} {name}"


def describe_text(comparison: Comparison) -> str:
    windows = f"{comparison.window_count} window{'s' * (comparison.window_count > 1)}"
    text = f"{comparison.token_count} tokens in {windows} of up to {comparison.window}"
    if comparison.stride is None:
        return f"{text}."
    return f"{text}, stride {comparison.stride}, {describe_start(comparison.start_token)}."


def describe_place(place: Place) -> tuple[str, str]:
    """Returns where the place is, and what the two models predicted there."""
    turn = "" if place.message is None else f", message {place.message}"
    tops = f"{place.base_top_token!r} → {place.top_token!r}"
    return (
        f"line {place.line}{turn}, token {place.position}",
        f"probability {place.base_prob:.3g} → {place.prob:.3g}, top token {tops}",
    )


def table_cells(comparison: Comparison) -> list[tuple[str, ...]]:
    """Returns the header, the base's row, and a row for each other model."""
    base = dict.fromkeys(_HEADER, "") | {
        "model": f"{printable(comparison.base)} (base)",
        "size": describe_size(comparison.base_size_bytes),
        "perplexity": f"{comparison.models[0].base_perplexity:.3f}",
    }
    return [_HEADER, tuple(base.values()), *map(_cells, comparison.models)]


def table_lines(comparison: Comparison) -> Iterator[str]:
    """Yields the table and the worst places. A text's control characters are escaped."""
    rows = table_cells(comparison)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *numbers in rows:
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:])]).rstrip()
    yield from ("", describe_text(comparison), LEGEND)
    for model in comparison.models:
        if model.worst_places:
            yield from ("", f"The worst places of {printable(model.model)}:")
        for place in model.worst_places:
            where, predictions = describe_place(place)
            yield f"  KL {place.kl:<8.3g} {place.context!r} then {place.token!r}"
            yield f"{'':14}{where}: {predictions}"


def _cells(model: Divergence) -> tuple[str, ...]:
    error = model.mean_kl_standard_error
    return (
        printable(model.model),
        describe_size(model.size_bytes),
        f"{model.mean_kl:.4g}",
        "" if error is None else f"{error:.2g}",
        *(f"{kl:.3g}" for kl in (model.median_kl, model.p99_kl, model.max_kl)),
        f"{model.same_top_token:.2%}",
        f"{model.perplexity:.3f}",
        f"{model.mean_prob_change:+.3%}",
        f"{model.rms_prob_change:.3%}",
    )
