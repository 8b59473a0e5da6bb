"""Runs a comparison. All that can be checked without weights is checked before any are loaded."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import fields
from functools import partial
from itertools import chain, combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from more_itertools import constrained_batches

from logprobe.arguments import check_counts
from logprobe.comparing.figures import divergence_of
from logprobe.comparing.inputs import Reading, Text, open_rows
from logprobe.comparing.models import ComparedModel, find_models
from logprobe.comparing.passes import Batch, Passes
from logprobe.comparing.report import report_html
from logprobe.comparing.spool import Spool
from logprobe.comparing.token_rows import check_format, token_rows, write_rows
from logprobe.comparing.windows import Window, WindowCutter
from logprobe.errors import LogprobeError
from logprobe.files.readers.source import is_unicode
from logprobe.results.comparisons import Comparison
from logprobe.scoring.conversations import TOOLS_IGNORED
from logprobe.scoring.start_token import check_start_token
from logprobe.scoring.texts import window_and_stride

if TYPE_CHECKING:
    from logprobe.comparing.models import ComparedTokenizer

Name = str | os.PathLike[str]

_BATCH_TOKENS, _BATCH_WINDOWS = 8192, 256


class _Counts(NamedTuple):
    tokens: int  # scored ones
    windows: int
    longest: int  # of the windows, in tokens


def compare(
    base: Name,
    *others: Name | Iterable[Name],
    text: Text,
    window: int | None = None,
    stride: int | None = None,
    start_token: str | int = "auto",
    output: Name | None = None,
    report: Name | None = None,
    progress: bool = True,
    **options: Any,
) -> Comparison:
    """Measure how far each of the `others` is from `base`, as `logprobe compare` does. `text` is a
    file's name, or a list of texts or conversations. `options` are the command's flags for reading
    that file, such as `field`, and those of `load`, which apply to every model."""
    check_counts(1, window=window, stride=stride)
    check_start_token(start_token)
    reading = Reading(**{x.name: options.pop(x.name) for x in fields(Reading) if x.name in options})
    if reading.messages_field and (window or stride or start_token != "auto"):
        flags = "`window`, `stride` and `start_token`"
        raise LogprobeError(f"{flags} do not apply with `messages_field`.")
    try:
        models = find_models(_names(base, others), options)
        _check_outputs(text, output, report)
        with ExitStack() as cleanup:
            with open_rows(text, reading) as (rows, notes):
                tokenizer = models[0].load_tokenizer()
                longest = min(
                    tokenizer.window, *(_check_other(x, models[0], tokenizer) for x in models[1:])
                )
                window, stride = window_and_stride(window, stride, longest)
                with models[0].naming_errors():
                    cutter = WindowCutter(tokenizer, window, stride, start_token)
                counts = _store(cutter.cut(rows), batches := Spool[Batch](cleanup))
            base_size, *sizes = (model.fetch_weights() for model in models)

            passes = Passes(batches, counts.tokens, progress, cleanup)
            first, *rest = (model.sized_for(counts.longest, longest) for model in models)
            first.run(partial(passes.run_base, first.name))
            measured = [model.run(partial(passes.run_other, model.name)) for model in rest]

            names = [model.name for model in rest]
            start_id = cutter.start_id if cutter.has_texts else None
            comparison = Comparison(
                base=first.name,
                base_size_bytes=base_size,
                token_count=counts.tokens,
                window_count=counts.windows,
                window=window,
                stride=stride if cutter.has_texts else None,
                start_token=None if start_id is None else tokenizer.token_names[start_id],
                models=list(map(partial(divergence_of, base=tokenizer), names, sizes, measured)),
                warnings=notes + [TOOLS_IGNORED] * cutter.ignores_tools,
            )
            if output is not None:
                by_model = map(partial(token_rows, names=tokenizer.token_names), names, measured)
                write_rows(Path(output), chain.from_iterable(by_model))
        if report is not None:
            Path(report).write_text(report_html(comparison), encoding="utf-8")
    except OSError as error:
        raise LogprobeError(str(error)) from error
    return comparison


def _names(base: Name, others: Iterable[Name | Iterable[Name]]) -> list[str]:
    lists = ([x] if isinstance(x, str | os.PathLike) else x for x in others)
    names = [os.fspath(name) for name in (base, *chain.from_iterable(lists))]
    if len(names) < 2:
        raise LogprobeError("Name at least one model to compare with the base.")
    if not is_unicode("".join(names)):
        raise LogprobeError("A model's name is not valid UTF-8.")
    return names


def _check_outputs(text: Text, output: Name | None, report: Name | None) -> None:
    """Refuses now what would otherwise fail, or do harm, after the models have run."""
    if output is not None:
        check_format(Path(output))
    given = {"text": text, "output": output, "report": report}
    paths = {name: Path(x) for name, x in given.items() if isinstance(x, str | os.PathLike)}
    for (name, path), (later, written) in combinations(paths.items(), 2):
        are_linked = path.exists() and written.exists() and path.samefile(written)
        if are_linked or path.resolve() == written.resolve():
            raise LogprobeError(f"`{later}` would overwrite `{name}`.")
    for name, path in paths.items():
        is_new = not path.exists() and path.parent.is_dir()
        is_writable = os.access(path.parent if is_new else path, os.W_OK) and not path.is_dir()
        if name != "text" and not is_writable:
            raise LogprobeError(f"`{name}`: {str(path)!r} cannot be written.")


def _check_other(
    model: ComparedModel, base: ComparedModel, base_tokenizer: "ComparedTokenizer"
) -> int:
    """Refuses a model whose vocabulary is not the base's, and returns its window."""
    tokenizer = model.load_tokenizer()
    if (difference := base_tokenizer.vocabulary_difference(tokenizer)) is not None:
        pair = f"{base.name!r} and {model.name!r}"
        raise LogprobeError(f"{pair} do not share a vocabulary: {difference}.")
    return tokenizer.window


def _store(windows: Iterable[Window], batches: Spool[Batch]) -> _Counts:
    tokens = count = longest = 0
    for batch in constrained_batches(
        windows, _BATCH_TOKENS, _BATCH_WINDOWS, lambda window: len(window.ids), strict=False
    ):
        batches.append(batch)
        tokens += sum(window.token_count for window in batch)
        count += len(batch)
        longest = max(longest, *(len(window.ids) for window in batch))
    if not tokens:
        raise LogprobeError("`text` has no token to score.")
    return _Counts(tokens, count, longest)
