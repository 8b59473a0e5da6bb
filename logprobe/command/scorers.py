"""Sets up the connection and the scorer from the flags."""

from argparse import Namespace
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any

from logprobe.aliases import Json
from logprobe.errors import InputError, LogprobeError
from logprobe.files.items.templates import unescape
from logprobe.files.resuming.marker import Pinned
from logprobe.scoring.batches import Scorer
from logprobe.scoring.choices import ChoiceScorer, Question, Start
from logprobe.scoring.columns import ColumnReader, Details
from logprobe.scoring.conversations import ChatScorer, current_time
from logprobe.scoring.start_token import StartToken, find_start_token
from logprobe.scoring.texts import TextScorer
from logprobe.transport.connection import Connection, open_connection
from logprobe.transport.local import load_local


@dataclass(frozen=True)
class Scoring:
    score: Scorer[Any, Any]
    resolved: Json  # the effective values of the flags that affect its results
    start: StartToken | None = None  # set only when scoring texts


def create_connection(flags: Namespace) -> AbstractAsyncContextManager[Connection]:
    if flags.local is None:
        return open_connection(flags.url, flags.model, flags.api_key, flags.concurrency)
    names = "tokenizer", "dtype", "device"
    options = {name: value for name in names if (value := getattr(flags, name))}
    return load_local(flags.local, options, flags.concurrency)


def pin_values(flags: Namespace, connection: Connection) -> Pinned:
    """Returns the date and the start token for a new run."""
    are_texts = not (flags.messages_field or flags.choices or flags.choices_field)
    is_auto = are_texts and flags.start_token in (None, "auto")
    return Pinned(current_time(), connection.model.start_id if is_auto else None)


async def create_scoring(
    flags: Namespace, connection: Connection, pinned: Pinned, tokens: bool
) -> Scoring:
    reader, details = ColumnReader(connection), Details(tokens, flags.words)
    if flags.messages_field:
        return Scoring(ChatScorer(reader, details, pinned.time).score, {})
    named = unescape(flags.start_token or "auto")
    if not (flags.choices or flags.choices_field):
        given = named if pinned.start_id is None else pinned.start_id
        start = await find_start_token(connection, given)
        texts = TextScorer(reader, details, start, flags.window, flags.stride)
        return Scoring(texts.score, {"--window": texts.window, "--stride": texts.stride}, start)
    terminator = unescape(flags.terminator)
    choice_start: Start = "auto" if named == "auto" else await find_start_token(connection, named)
    classifier = ChoiceScorer(
        connection, flags.chat, terminator, flags.require_eos, choice_start, tokens, pinned.time
    )
    try:  # an error that every row would get stops the run
        await classifier.score([Question("?", flags.choices or ["?"])])
    except InputError as error:
        raise LogprobeError(str(error)) from error
    resolved = {
        "--choices": flags.choices,
        "--chat": flags.chat,
        "--terminator": terminator,
        "--require-eos": flags.require_eos,
    }
    return Scoring(classifier.score, resolved)
