"""Stores the measured figures beside docs/performance.md, and draws its tables and plot from them.

A section's text stands between `<!--NAME-->` and `<!--/NAME-->`. The rest of the page is kept.
"""

import json
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

from loadtest.figures_plot import Bar, describe_ratio, plot_svg
from loadtest.wire import Json

UNMEASURED = "Not measured yet."
_LABELS = {
    "fewshot": "few-shot scoring",
    "choices": "multiple choice",
    "perplexity": "perplexity",
    "chat": "chat, 16 streams",
    "chat-single": "chat, one stream",
}


def update(page: Path, measured: dict[str, Json]) -> None:
    """Adds these sections to the stored ones, and writes the page and the plot."""
    store = page.with_suffix(".json")
    sections = (json.loads(store.read_bytes()) if store.exists() else {}) | measured
    if measured:
        store.write_text(json.dumps(sections, indent=1) + "\n", encoding="utf-8")
    page.write_text(fill(page.read_text(encoding="utf-8"), sections), encoding="utf-8")
    page.with_suffix(".svg").write_text(plot(sections), encoding="utf-8")


def fill(page: str, sections: dict[str, Json]) -> str:
    blocks = {"machine": _machines(sections)}
    for name, describe in _BLOCKS.items():
        blocks[name] = describe(sections[name]) if name in sections else UNMEASURED
    for name, block in blocks.items():
        if not (marked := re.search(f"<!--{name}-->(.*?)<!--/{name}-->", page, re.DOTALL)):
            sys.exit(f"The page needs the markers <!--{name}--> and <!--/{name}-->.")
        page = f"{page[: marked.start(1)]}\n\n{block}\n\n{page[marked.end(1) :]}"
    return page


def plot(sections: dict[str, Json]) -> str:
    groups = {}
    if vllm := sections.get("vllm"):
        groups[f"{vllm['peer']}: {vllm['model']} in float32"] = list(map(_bar, vllm["races"]))
    if llama := sections.get("llama"):
        groups["llama-server: the same GGUF"] = list(map(_bar, llama["races"]))
    if images := sections.get("images"):
        groups[f"a transformers loop: {Path(images['model']).name}"] = [_image_bar(images)]
    hardware = dict.fromkeys(_hardware(section["setup"]) for section in sections.values())
    footer = f"{'; '.join(hardware)}. Bars are medians, and lines the range of the repeats."
    return plot_svg(groups, footer if groups else UNMEASURED)


def _hardware(setup: Json) -> str:
    details = f" ({', '.join(setup['cpu_details'])})" if setup["cpu_details"] else ""
    return f"{setup['cpu']}{details}, {setup['threads']} threads"


def _machines(sections: dict[str, Json]) -> str:
    """Returns a sentence on the setup, or one for each setup if the sections differ in theirs."""
    setups: dict[str, list[str]] = {}
    for name, section in sections.items():
        setup = section["setup"]
        versions = ", ".join(" ".join(pair) for pair in setup["versions"].items())
        words = f"{_hardware(setup)}, {setup['memory_gib']} GiB; {versions}"
        words += f"; {setup['repeats']} repeats"
        words += f"; workloads at {setup['scale']:g} of their size" if setup["scale"] != 1 else ""
        setups.setdefault(words, []).append(name)
    sentences = (
        f"Measured ({', '.join(names)}) on {words}." if len(setups) > 1 else f"Measured on {words}."
        for words, names in setups.items()
    )
    return "\n".join(sentences) or UNMEASURED


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    first, *rest = (f"| {' | '.join(cells)} |" for cells in (header, *rows))
    return "\n".join([first, "|---" * len(header) + "|", *rest])


def _bar(race: Json) -> Bar:
    label = _LABELS[race["workload"]]
    if "file" in race:
        label = f"{race['file']}, {label.removeprefix('chat, ')}"
    return Bar(label, **race["speed_over_peer"])


def _image_bar(section: Json) -> Bar:
    turns = zip(section["seconds"], section["peer_seconds"], strict=True)
    ratios = [peer / ours for ours, peer in turns]
    return Bar("questions about images", median(ratios), min(ratios), max(ratios))


def _speed(bar: Bar) -> str:
    middle, lowest, highest = map(describe_ratio, (bar.median, bar.lowest, bar.highest))
    return f"{middle}× ({lowest}–{highest})"


def _races(section: Json, caption: str) -> str:
    races, rows = section["races"], []
    for race in races:
        rates = (f"{side['tokens_per_second']:,.0f}" for side in (race, race["peer"]))
        rows.append([(bar := _bar(race)).label, *rates, _speed(bar)])
    difference = max(race["mean_difference"] for race in races)
    table = _table(["tokens a second", "logprobe", section["peer"], "speed"], rows)
    agreement = f"Their logprobs' mean difference was at most {_error(difference)}."
    return f"{table}\n\n{caption}{agreement}"


def _vllm(section: Json) -> str:
    text = " and ".join(section["data"]) or "made-up text"
    return _races(section, f"Both serve {section['model']} in float32, on {text}. ")


def _llama(section: Json) -> str:
    return _races(section, "")


def _precision(section: Json) -> str:
    def errors(side: Json) -> str:
        return f"{_error(side['mean_error'])} ({_error(side['largest_error'])})"

    rows = [
        [dtype, errors(section[dtype]["logprobe"]), errors(section[dtype]["transformers"])]
        for dtype in ("float32", "float16", "bfloat16")
    ]
    caption = (
        f"The mean (and largest) error of a logprob against float64, for {section['model']} "
        f"on {section['tokens']:,} tokens of English:"
    )
    return f"{caption}\n\n{_table(['`--dtype`', 'logprobe', 'transformers'], rows)}"


def _images(section: Json) -> str:
    ours, loop = (median(section[key]) for key in ("seconds", "peer_seconds"))
    return (
        f"{Path(section['model']).name} answers {section['questions']} questions of "
        f"{section['labels']} labels about each of {section['images']} images, scaled to "
        f"{section['longest_edge']} pixels, in {ours:.1f} s. The loop, which shares each "
        f"prompt between its labels, takes {loop:.1f} s, so logprobe's speed is "
        f"{_speed(_image_bar(section))}."
    )


def _tables(section: Json) -> str:
    prefix = "word_rows_peak_mib_for_"
    counts = [int(key.removeprefix(prefix).split("_")[0]) for key in section if prefix in key]
    rows = [
        [
            name.replace("_", " "),
            f"{section[f'{name}_cost']:+.0%}",
            *(f"{section[f'{name}_peak_mib_for_{count}_rows']:,}" for count in counts),
        ]
        for name in ("word_rows", "label_columns")
    ]
    header = ["CSV with", "time", *(f"MiB, {count:,} rows" for count in counts)]
    caption = (
        f"The time is beside plain JSON Lines, with {section['model']}. "
        "The peak memory is with a tiny model."
    )
    return f"{_table(header, rows)}\n\n{caption}"


def _error(value: float) -> str:
    return f"{value:.2g}" if value >= 1e-3 or not value else f"{value:.1e}".replace("e-0", "e-")


_BLOCKS: dict[str, Callable[[Json], str]] = {
    "vllm": _vllm,
    "llama": _llama,
    "precision": _precision,
    "images": _images,
    "tables": _tables,
}
