"""Sets up the connection and the scorer from the flags."""

from argparse import Namespace
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any

from logprobe.aliases import Json
from logprobe.errors import InputError, LogprobeError
from logprobe.files.items.results import kind_of
from logprobe.files.items.templates import unescape
from logprobe.files.resuming.marker import MODEL, Pinned
from logprobe.scoring.batches import Scorer
from logprobe.scoring.choice_sets import ChoiceSet
from logprobe.scoring.choices import ChoiceScorer, Question, Start
from logprobe.scoring.columns import ColumnReader, Details
from logprobe.scoring.conversations import ChatScorer, current_time
from logprobe.scoring.pairs import PairScorer
from logprobe.scoring.start_token import StartToken, find_start_token
from logprobe.scoring.texts import TextScorer
from logprobe.transport.connection import Connection, open_connection
from logprobe.transport.local import load_local

# The flags that affect results. An unset one is null in the marker, as a stored marker may lack it.
_RESULT_FLAGS = (
    *("delimiter", "field", "template", "result_field", "context", "tokens", "words"),
    *("messages_field", "choices_field", "label_field", "label_type"),
    *("sheet", "ids_field", "pair_fields", "top_k", "format", "encoding"),
)


@dataclass(frozen=True)
class Scoring:
    score: Scorer[Any, Any]
    resolved: Json  # the effective values of the flags that affect its results
    start: StartToken | None = None  # set only when scoring texts


def create_connection(flags: Namespace) -> AbstractAsyncContextManager[Connection]:
    if flags.local is None:
        return open_connection(flags.url, flags.model, flags.api_key, flags.concurrency)
    names = "tokenizer", "dtype", "device", "step_tokens"
    options = {name: value for name in names if (value := getattr(flags, name))}
    return load_local(flags.local, options | flags.model_options, flags.concurrency)


def pin_values(flags: Namespace, connection: Connection) -> Pinned:
    """Returns the date and the start token for a new run."""
    is_auto = kind_of(flags) == "text" and _start_name(flags) == "auto"
    return Pinned(current_time(), connection.model.start_id if is_auto else None)


def describe_run(flags: Namespace, connection: Connection, scoring: Scoring) -> Json:
    """Returns what the results depend on besides the input, as a marker records it."""
    values = {f"--{name.replace('_', '-')}": getattr(flags, name) for name in _RESULT_FLAGS}
    start = _start_name(flags) if flags.ids_field else flags.start_token
    described = {
        MODEL: connection.model.fingerprint,
        "--start-token": None if start == "auto" else start,
        "--quotes": "none" if flags.quotes == "none" else None,
        "--output-format": None if flags.output_format == "jsonl" else flags.output_format,
    }
    given = {flag: None if value is False else value for flag, value in values.items()}
    return scoring.resolved | described | given


async def create_scoring(
    flags: Namespace, connection: Connection, pinned: Pinned, tokens: bool
) -> Scoring:
    reader, details = ColumnReader(connection), Details(tokens, flags.words, flags.top_k or 0)
    if flags.top_k:
        try:  # an error that every row would get stops the run
            await reader.read([{"ids": [connection.model.start_id] * 2}], details)
        except InputError as error:
            raise LogprobeError(str(error)) from error
    if flags.pair_fields:
        pairs = await PairScorer.create(reader, flags.window, pinned.time)
        return Scoring(pairs.score, {"--window": flags.window})
    if flags.messages_field:
        return Scoring(ChatScorer(reader, details, pinned.time).score, {})
    named = _start_name(flags)
    if not (flags.choices or flags.choices_field):
        given = named if pinned.start_id is None else pinned.start_id
        start = await find_start_token(connection, given)
        texts = TextScorer(reader, details, start, flags.window, flags.stride)
        score = texts.score_tokens if flags.ids_field else texts.score
        return Scoring(score, {"--window": texts.window, "--stride": texts.stride}, start)
    terminator = unescape(flags.terminator)
    choice_start: Start = "auto" if named == "auto" else await find_start_token(connection, named)
    classifier = ChoiceScorer(
        connection, flags.chat, terminator, flags.require_eos, choice_start, tokens, pinned.time
    )
    try:  # an error that every row would get stops the run
        await classifier.score([Question("?", ChoiceSet.of(flags.choices or ["?"]))])
    except InputError as error:
        raise LogprobeError(str(error)) from error
    resolved = {
        "--choices": flags.choices,
        "--chat": flags.chat,
        "--terminator": terminator,
        "--require-eos": flags.require_eos,
    }
    return Scoring(classifier.score, resolved)


def _start_name(flags: Namespace) -> str:
    """Ids are used as given, unless a flag names a start token."""
    return unescape(flags.start_token or ("none" if flags.ids_field else "auto"))
