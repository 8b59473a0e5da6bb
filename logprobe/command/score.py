"""Runs `logprobe score`."""

import asyncio
import os
import re
import sys
from argparse import Namespace
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path

from logprobe.command.checks import (
    add_implied_flags,
    check_flags,
    read_templates,
    refuse_file_flags,
    warnings_for,
)
from logprobe.command.exits import SOME_ROWS_BAD, exit_status
from logprobe.command.file_run import score_file
from logprobe.command.terminal import log, show_answer, show_score
from logprobe.errors import LogprobeError
from logprobe.files.items.builder import Item, ItemBuilder
from logprobe.files.readers.locations import Location, is_url
from logprobe.files.readers.source import is_unicode
from logprobe.results.answers import Answer
from logprobe.runs.options import ENGINE_FLAGS
from logprobe.runs.scorers import create_connection, create_scoring, pin_values
from logprobe.runs.totals import Totals
from logprobe.scoring.choices import Question
from logprobe.transport.connection import Connection

_FILE_NAME = re.compile(
    r"\S+\.[A-Za-z]\w{1,6}|[./~]\S*/\S*|.*\.(?i:txt|jsonl?|ndjson|[ct]sv|parquet|gz|zst|arrow|xlsx)"
    r"|\S*/\*\S*"
)
_WILDCARD = re.compile(r"[*?[]")
_CLIENT_ARGUMENTS = (
    *("model", "url", "api_key", "window", "stride", "words", "top_k", "start_token"),
    *("min_k", "values", "calibrate", "system", "prefill", *ENGINE_FLAGS),
)


def score(flags: Namespace) -> int:
    again = "The same command" + (" without --overwrite" if flags.overwrite else "")
    advice = f"{again} resumes the run." if flags.output else ""
    return exit_status(partial(_score, flags), _CLIENT_ARGUMENTS, advice)


def _score(flags: Namespace) -> int:
    check_flags(flags)
    for warning in warnings_for(flags):
        log(warning)
    read_templates(flags)
    if (text := _given_text(flags)) is not None:
        refuse_file_flags(flags)
    add_implied_flags(flags)
    builder = ItemBuilder(flags)
    if text is None:
        return SOME_ROWS_BAD if _score_inputs(flags).bad_rows else 0
    asyncio.run(_show(builder.item({"text": text}), create_connection(flags), flags))
    return 0


def _score_inputs(flags: Namespace) -> Totals:
    inputs, output = flags.inputs, flags.output
    file = None if list(inputs) in ([], ["-"]) else Location.of(inputs[0])
    is_one = file is None or (len(inputs) == 1 and file.exists() and not file.is_folder())
    if not is_one and not output:
        if missing := [given for given in inputs if not _is_input(given, has_wildcards=True)]:
            raise _no_such_file(missing[0])
        if len(inputs) == 1 and not ((file and file.is_folder()) or _WILDCARD.search(inputs[0])):
            raise _no_such_file(Location.of(inputs[0]).name)
        raise LogprobeError("Several inputs need a folder for their outputs, as in -o scored/.")
    if output:
        target = Location.of(output)
        to_folder = not is_one or output.endswith("/") or target.is_folder()
        has_parts = os.path.exists(f"{target.path}.unfinished-parts")
        if to_folder or has_parts or is_url(output) or flags.workers:
            if file is None or "-" in inputs:
                raise LogprobeError("Standard input goes only to a file, and without --workers.")
            from logprobe.command.corpus_run import score_corpus  # pyarrow is slow to load

            return score_corpus(flags, to_folder)
        flags.output = Path(output)
    return score_file(file, flags)


def _is_input(given: str, has_wildcards: bool) -> bool:
    is_glob = has_wildcards and bool(_WILDCARD.search(given))
    return given == "-" or is_url(given) or is_glob or os.path.exists(given)


def _no_such_file(name: str) -> LogprobeError:
    return LogprobeError(f"There is no file {name!r}. To score it as text, use --text.")


def _given_text(flags: Namespace) -> str | None:
    """Returns the text on the command line, or None if the input is files or standard input."""
    text: str | None = flags.text
    if text is None and not flags.inputs and sys.stdin.isatty():
        raise LogprobeError("Give a text or a file, before any --choices, or pipe rows in.")
    if text is None and len(flags.inputs) == 1:
        [given] = flags.inputs
        is_file_name = bool(_FILE_NAME.fullmatch(given))
        if not _is_input(given, has_wildcards=is_file_name or bool(flags.output)):
            if is_file_name:
                raise _no_such_file(given)
            text = given
    if text and not is_unicode(text):
        raise LogprobeError("The text is not valid UTF-8.")
    return text


async def _show(
    item: Item, connecting: AbstractAsyncContextManager[Connection], flags: Namespace
) -> None:
    async with connecting as connection:
        tokens = flags.tokens or not isinstance(item, Question)
        scoring = await create_scoring(flags, connection, pin_values(flags, connection), tokens)
        [result] = await scoring.score([item])
    if isinstance(result, Answer):
        show_answer(result)
    else:
        show_score(result, as_table=flags.tokens)
