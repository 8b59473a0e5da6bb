"""The client as the flags set it up."""

from argparse import Namespace
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any

from serve_app.client.batches import Scorer
from serve_app.client.classifier import Classifier, Question
from serve_app.client.columns import ColumnReader, Details
from serve_app.client.connection import Connection, Json, open_connection
from serve_app.client.conversations import Replies
from serve_app.client.errors import InputError, LogprobeError
from serve_app.client.likelihood import Likelihood
from serve_app.client.local import load_local
from serve_app.client.score.templates import unescape


@dataclass(frozen=True)
class Scoring:
    score: Scorer[Any, Any]
    resolved: Json  # by flag, what decides its results and may differ from what was typed


def connection_for(flags: Namespace) -> AbstractAsyncContextManager[Connection]:
    if flags.local is None:
        return open_connection(flags.url, flags.model, flags.api_key, flags.concurrency)
    options = {name: value for name in ("dtype", "device") if (value := getattr(flags, name))}
    return load_local(flags.local, options, flags.concurrency)


async def scoring_for(flags: Namespace, connection: Connection, tokens: bool) -> Scoring:
    reader, details = ColumnReader(connection), Details(tokens, flags.words)
    has_start_token = flags.start_token != "none"
    if flags.messages_field:
        return Scoring(Replies(reader, details).score, {})
    if not (flags.choices or flags.choices_field):
        texts = Likelihood(reader, details, has_start_token, flags.window, flags.stride)
        return Scoring(texts.score, {"--window": texts.window, "--stride": texts.stride})
    terminator = unescape(flags.terminator)
    classifier = Classifier(
        connection, flags.chat, terminator, flags.require_eos, has_start_token, flags.tokens
    )
    try:  # what would fail every row fails the run
        await classifier.score([Question("?", flags.choices or ["?"])])
    except InputError as error:
        raise LogprobeError(str(error)) from error
    resolved = {
        "--chat": flags.chat,
        "--terminator": terminator,
        "--require-eos": flags.require_eos,
    }
    return Scoring(classifier.score, {"--choices": flags.choices} | resolved)
