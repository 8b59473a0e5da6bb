"""Runs a comparison. All that can be checked without weights is checked before any are loaded."""

import os
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import fields
from functools import partial
from itertools import chain, combinations
from pathlib import Path
from typing import Any

from logprobe.arguments import check_counts
from logprobe.comparing.figures import divergence_of
from logprobe.comparing.inputs import Reading, Text
from logprobe.comparing.models import find_models
from logprobe.comparing.passes import Measured, Passes
from logprobe.comparing.plan import Plan, plan_comparison
from logprobe.comparing.report import report_html
from logprobe.comparing.spool import Spool
from logprobe.comparing.token_rows import check_format, token_rows, write_rows
from logprobe.errors import LogprobeError
from logprobe.files.readers.source import is_unicode
from logprobe.results.comparisons import Comparison
from logprobe.scoring.start_token import check_start_token

Name = str | os.PathLike[str]


def compare(
    base: Name,
    *others: Name | Iterable[Name],
    text: Text,
    window: int | None = None,
    stride: int | None = None,
    start_token: str | int = "auto",
    output: Name | None = None,
    report: Name | None = None,
    overwrite: bool = False,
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
    text, output, report = _expanded(text), _expanded(output), _expanded(report)
    try:
        models = find_models(_names(base, others), options)
        _check_outputs(text, output, report, overwrite)
        with ExitStack() as cleanup:
            plan = plan_comparison(models, text, reading, window, stride, start_token, cleanup)
            first, *rest = plan.models
            passes = Passes(plan.batches, plan.token_count, progress, cleanup)
            first.run(partial(passes.run_base, first.name))
            measured = [(x.name, x.run(partial(passes.run_other, x.name))) for x in rest]
            comparison = _summary(plan, measured)
            if output is not None:
                rows = (token_rows(*pair, plan.tokenizer.token_names) for pair in measured)
                write_rows(Path(output), chain.from_iterable(rows))
        if report is not None:
            Path(report).write_text(report_html(comparison), encoding="utf-8")
    except OSError as error:
        raise LogprobeError(str(error)) from error
    return comparison


def _summary(plan: Plan, measured: list[tuple[str, Spool[Measured]]]) -> Comparison:
    return Comparison(
        base=plan.models[0].name,
        base_size_bytes=plan.sizes[0],
        token_count=plan.token_count,
        window_count=plan.window_count,
        window=plan.window,
        stride=plan.stride,
        start_token=plan.start_token,
        models=[
            divergence_of(name, size, batches, plan.tokenizer)
            for (name, batches), size in zip(measured, plan.sizes[1:], strict=True)
        ],
        warnings=plan.warnings,
    )


def _names(base: Name, others: Iterable[Name | Iterable[Name]]) -> list[str]:
    lists = ([x] if isinstance(x, str | os.PathLike) else x for x in others)
    names = [os.fspath(name) for name in (base, *chain.from_iterable(lists))]
    if len(names) < 2:
        raise LogprobeError("Name at least one model to compare with the base.")
    if not is_unicode("".join(names)):
        raise LogprobeError("A model's name is not valid UTF-8.")
    return names


def _expanded(given: Any) -> Any:
    """With the home folder for its `~`, if it is a path that has one."""
    has_tilde = isinstance(given, str | os.PathLike) and os.fspath(given).startswith("~")
    return os.path.expanduser(given) if has_tilde else given


def _check_outputs(text: Text, output: Name | None, report: Name | None, overwrite: bool) -> None:
    """Refuses now what would otherwise fail, or do harm, after the models have run."""
    if output is not None:
        check_format(Path(output))
    given = {"text": text, "output": output, "report": report}
    paths = {name: Path(x) for name, x in given.items() if isinstance(x, str | os.PathLike)}
    for (name, path), (later, written) in combinations(paths.items(), 2):
        are_linked = path.exists() and written.exists() and path.samefile(written)
        if are_linked or path.resolve() == written.resolve():
            raise LogprobeError(f"`{later}` would overwrite `{name}`.")
    paths.pop("text", None)
    for name, path in paths.items():
        is_new = not path.exists() and path.parent.is_dir()
        is_writable = os.access(path.parent if is_new else path, os.W_OK) and not path.is_dir()
        if not is_writable:
            raise LogprobeError(f"`{name}`: {str(path)!r} cannot be written.")
        if path.is_file() and (found := path.stat()).st_size:
            is_piped = isinstance(text, str) and text == "-"
            if is_piped and os.path.samestat(os.fstat(sys.stdin.fileno()), found):
                raise LogprobeError(f"`{name}` would overwrite `text`.")
            if not overwrite:
                raise LogprobeError(f"`{name}`: {str(path)!r} exists. `overwrite` replaces it.")
