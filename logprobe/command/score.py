"""Runs `logprobe score`."""

import asyncio
import os
import re
import sys
import traceback
from argparse import Namespace
from contextlib import AbstractAsyncContextManager
from pathlib import Path

from logprobe.command.checks import check_flags, read_template, refuse_file_flags, warnings_for
from logprobe.command.file_run import score_file
from logprobe.command.scorers import create_connection, create_scoring, pin_values
from logprobe.command.terminal import log, show_answer, show_score
from logprobe.errors import LogprobeError
from logprobe.files.items.builder import Item, ItemBuilder
from logprobe.files.readers.source import is_unicode
from logprobe.results.scores import Answer
from logprobe.scoring.choices import Question
from logprobe.transport.connection import Connection

SOME_ROWS_BAD, FAILED, INTERRUPTED, PIPE_CLOSED = 1, 2, 130, 141

_FILE_NAME = re.compile(
    r"\S+\.[A-Za-z]\w{1,6}|[./~]\S*/\S*|.*\.(?i:txt|jsonl?|ndjson|[ct]sv|parquet|gz)"
)
_CLIENT_ARGUMENT = re.compile(r"`(model|url|api_key|window|stride|words|start_token)`")


def score(flags: Namespace) -> int:
    try:
        check_flags(flags)
        for warning in warnings_for(flags):
            log(warning)
        for name in ("template", "context"):
            if path := getattr(flags, f"{name}_file"):
                setattr(flags, name, read_template(path))
        builder = ItemBuilder(flags)
        if (text := _given_text(flags)) is not None:
            refuse_file_flags(flags)
            item = builder.item({"text": text})
            asyncio.run(_show(item, create_connection(flags), flags))
            sys.stdout.flush()
            return 0
        path = None if flags.input in (None, "-") else Path(flags.input)
        return SOME_ROWS_BAD if score_file(path, builder, flags).bad_rows else 0
    except BrokenPipeError:  # as after `| head`; Python would complain again when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except (LogprobeError, OSError) as error:
        as_flags = _CLIENT_ARGUMENT.sub(lambda name: f"--{name[1].replace('_', '-')}", str(error))
        log(f"logprobe: {as_flags}")
        return FAILED
    except KeyboardInterrupt:
        again = "The same command" + (" without --overwrite" if flags.overwrite else "")
        log("Interrupted." + (f" {again} resumes the run." if flags.output else ""))
        return INTERRUPTED
    except Exception:  # Python's own status for it would be 1, which says that the run is complete
        traceback.print_exc()
        return FAILED


def _given_text(flags: Namespace) -> str | None:
    """Returns the text on the command line, or None if the input is a file or standard input."""
    text: str | None = flags.text
    if text is None and flags.input is None and sys.stdin.isatty():
        raise LogprobeError("Give a text or a file, before any --choices, or pipe rows in.")
    if text is None and flags.input not in (None, "-") and not os.path.exists(flags.input):
        if _FILE_NAME.fullmatch(flags.input):
            problem = f"There is no file {flags.input!r}. To score it as text, use --text."
            raise LogprobeError(problem)
        text = flags.input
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
