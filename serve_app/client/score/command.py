"""Runs `logprobe score`."""

import asyncio
import os
import re
import sys
from argparse import Namespace
from contextlib import aclosing
from pathlib import Path

from tqdm import tqdm  # type: ignore[import-untyped]

from serve_app.client.score.batches import score_rows
from serve_app.client.score.classifier import Classifier
from serve_app.client.score.client import Client, Json, connect
from serve_app.client.score.errors import BadRowError, ScoreError
from serve_app.client.score.likelihood import Likelihood, measures
from serve_app.client.score.output import open_output
from serve_app.client.score.rows import Rows, Template, unescape
from serve_app.client.score.source import is_unicode, open_source
from serve_app.client.score.terminal import Totals, printable, show_choices, show_tokens

SOME_ROWS_BAD, FAILED, INTERRUPTED, PIPE_CLOSED = 1, 2, 130, 141

_LIKE_A_FILE = re.compile(r"\S+\.[A-Za-z]\w{1,6}|[./~]\S*/\S*|.*\.(?i:txt|jsonl?|ndjson|[ct]sv)")
_FILE_FLAGS = ("output", "overwrite", "format", "field", "encoding", "delimiter")


def score(flags: Namespace) -> int:
    try:
        _check_flags(flags)
        template = Template(flags.field, flags.template)
        if (text := _given_text(flags)) is not None:
            _refuse(flags, _FILE_FLAGS, "applies to a file or standard input, not to a text")
            asyncio.run(_show_text(template.fill({"text": text}), flags))
            sys.stdout.flush()
            return 0
        return SOME_ROWS_BAD if _score_file(template, flags).bad_rows else 0
    except BrokenPipeError:  # as after `| head`; Python would complain again when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except (ScoreError, BadRowError, OSError) as error:
        _say(f"logprobe: {error}")
        return FAILED
    except KeyboardInterrupt:
        again = "The same command" + (" without --overwrite" if flags.overwrite else "")
        _say("Interrupted." + (f" {again} resumes the run." if flags.output else ""))
        return INTERRUPTED


def _check_flags(flags: Namespace) -> None:
    if flags.choices:
        _refuse(flags, ("window", "stride"), "does not apply with --choices")
    else:
        _refuse(flags, ("chat", "terminator", "require_eos"), "needs --choices")
    typed = (flags.template, flags.field, flags.result_field, flags.terminator, flags.model)
    if not is_unicode("".join(text or "" for text in (*typed, *(flags.choices or ())))):
        raise ScoreError("An argument is not valid UTF-8.")


def _refuse(flags: Namespace, names: tuple[str, ...], reason: str) -> None:
    for name in names:
        if getattr(flags, name):
            raise ScoreError(f"--{name.replace('_', '-')} {reason}.")


def _given_text(flags: Namespace) -> str | None:
    """The text on the command line, or None if the input is a file or standard input."""
    text: str | None = flags.text
    if text is None and flags.input is None and sys.stdin.isatty():
        raise ScoreError("Give a text or a file, before any --choices, or pipe rows in.")
    if text is None and flags.input not in (None, "-") and not os.path.exists(flags.input):
        if _LIKE_A_FILE.fullmatch(flags.input):
            raise ScoreError(f"There is no file {flags.input!r}. To score it as text, use --text.")
        text = flags.input
    if text and not is_unicode(text):
        raise ScoreError("The text is not valid UTF-8.")
    return text


async def _scorer(client: Client, flags: Namespace) -> Likelihood | Classifier:
    if not flags.choices:
        return Likelihood(client, flags.window, flags.stride)
    terminator = unescape(flags.terminator)
    classifier = Classifier(client, flags.choices, flags.chat, terminator, flags.require_eos)
    await classifier.check()
    return classifier


async def _show_text(text: str, flags: Namespace) -> None:
    async with connect(flags.url, flags.model, flags.api_key, flags.concurrency) as client:
        scorer = await _scorer(client, flags)
        if isinstance(scorer, Classifier):
            show_choices(await scorer.alone(text))
        else:
            entries = [entry async for entry in scorer.entries(text)]
            show_tokens(entries, measures(text, [entry["logprob"] for entry in entries]))


def _score_file(template: Template, flags: Namespace) -> Totals:
    path = None if flags.input in (None, "-") else Path(flags.input)
    if flags.output and flags.output.is_file():
        given = path.stat() if path else os.fstat(sys.stdin.fileno())
        if os.path.samestat(given, flags.output.stat()):
            raise ScoreError("The output would overwrite the input.")
    with open_source(path, flags.encoding) as source:
        rows = Rows(source, flags.format, flags.delimiter, template, flags.result_field)
        # A first pass also meets what is wrong with the whole file before anything is written.
        if not (count := sum(1 for _ in rows)):
            raise ScoreError(f"{source.name} has no rows.")
        for note in rows.notes:
            _say(note)
        return asyncio.run(_write_rows(rows, count, flags))


async def _write_rows(rows: Rows, count: int, flags: Namespace) -> Totals:
    async with connect(flags.url, flags.model, flags.api_key, flags.concurrency) as client:
        scorer = await _scorer(client, flags)
        run = scorer.options | {
            "the input": rows.source.digest(),
            "the model or the server's version": client.model.fingerprint,
            "--format": rows.format,
            "--encoding": rows.source.encoding,
            "--delimiter": flags.delimiter,
            "--field": flags.field,
            "--template": flags.template,
            "--result-field": flags.result_field,
        }
        totals, remaining = Totals(), iter(rows)

        def record(result: Json) -> None:
            totals.add(result)
            if "error" in result:
                _say(f"{rows.source.name}, line {result['line']}: {result['error']}")

        with open_output(flags.output, flags.result_field, run, flags.overwrite) as output:
            for result in output.finished(remaining):
                record(result)
            if output.resumes:
                _say(f"Resuming after row {totals.rows} of {count}.")
            # Rows that are written to the terminal are their own sign of progress.
            hidden = not sys.stderr.isatty() or (not flags.output and sys.stdout.isatty())
            batches = score_rows(remaining, scorer, flags.batch_size, flags.concurrency)
            with tqdm(total=count, initial=totals.rows, unit="row", disable=hidden) as progress:
                async with aclosing(batches):
                    async for scored in batches:
                        output.write(scored)
                        progress.update(len(scored))
                        for _, result in scored:
                            record(result)
    _say(str(totals))
    return totals


def _say(message: str) -> None:
    tqdm.write(printable(message), sys.stderr)
