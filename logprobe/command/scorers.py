"""The client as the flags set it up."""

from argparse import Namespace
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any

from logprobe.aliases import Json
from logprobe.errors import InputError, LogprobeError
from logprobe.files.items.templates import unescape
from logprobe.files.resuming.marker import Kept
from logprobe.scoring.batches import Scorer
from logprobe.scoring.choices import Classifier, Question, Start
from logprobe.scoring.columns import ColumnReader, Details
from logprobe.scoring.conversations import Replies, present_time
from logprobe.scoring.start_token import StartToken, find_start_token
from logprobe.scoring.texts import Likelihood
from logprobe.transport.connection import Connection, open_connection
from logprobe.transport.local import load_local


@dataclass(frozen=True)
class Scoring:
    score: Scorer[Any, Any]
    resolved: Json  # by flag, what decides its results and may differ from what was typed
    start: StartToken | None = None  # of texts


def connection_for(flags: Namespace) -> AbstractAsyncContextManager[Connection]:
    if flags.local is None:
        return open_connection(flags.url, flags.model, flags.api_key, flags.concurrency)
    options = {name: value for name in ("dtype", "device") if (value := getattr(flags, name))}
    return load_local(flags.local, options, flags.concurrency)


def begin(flags: Namespace, connection: Connection) -> Kept:
    """What a new run settles."""
    are_texts = not (flags.messages_field or flags.choices or flags.choices_field)
    is_auto = are_texts and flags.start_token in (None, "auto")
    return Kept(present_time(), connection.model.start_id if is_auto else None)


async def scoring_for(
    flags: Namespace, connection: Connection, kept: Kept, tokens: bool
) -> Scoring:
    reader, details = ColumnReader(connection), Details(tokens, flags.words)
    if flags.messages_field:
        return Scoring(Replies(reader, details, kept.time).score, {})
    named = unescape(flags.start_token or "auto")
    if not (flags.choices or flags.choices_field):
        given = named if kept.start_id is None else kept.start_id
        start = await find_start_token(connection, given)
        texts = Likelihood(reader, details, start, flags.window, flags.stride)
        return Scoring(texts.score, {"--window": texts.window, "--stride": texts.stride}, start)
    terminator = unescape(flags.terminator)
    opening: Start = "auto" if named == "auto" else await find_start_token(connection, named)
    classifier = Classifier(
        connection, flags.chat, terminator, flags.require_eos, opening, tokens, kept.time
    )
    try:  # what would fail every row fails the run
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
