"""Sets up the connection and the scorer from the flags."""

from argparse import Namespace
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any

from logprobe.aliases import Json
from logprobe.errors import InputError, LogprobeError
from logprobe.files.items.questions import common_choices, has_choices, has_prompt
from logprobe.files.items.results import VIEWS, kind_of
from logprobe.files.items.templates import unescape
from logprobe.files.resuming.marker import MODEL, Pinned
from logprobe.results.provenance import Provenance
from logprobe.runs.options import RESULT_FLAGS, engine_options, flag_of
from logprobe.scoring.batches import Scorer
from logprobe.scoring.choice_sets import ChoiceSet, prefix_of_cells
from logprobe.scoring.choices import ChoiceScorer, Question, Start
from logprobe.scoring.columns import ColumnReader, Details
from logprobe.scoring.conversations import ChatScorer, current_time
from logprobe.scoring.pairs import PairScorer
from logprobe.scoring.prompts import with_images
from logprobe.scoring.start_token import StartToken, find_start_token
from logprobe.scoring.texts import TextScorer
from logprobe.transport.connection import Connection, open_connection
from logprobe.transport.local import load_local
from serve_app import __version__

# 32 by 32 black pixels, to ask whether the model takes images.
_BLANK_IMAGE = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAQAAAABbAUdZ"
    "AAAADElEQVR42mNgGNwAAACgAAGO+7G0AAAAAElFTkSuQmCC"
)


@dataclass(frozen=True)
class Scoring:
    score: Scorer[Any, Any]
    provenance: Provenance
    resolved: Json  # the effective values of the flags that affect its results
    start: StartToken | None = None  # set only when scoring texts


def create_connection(flags: Namespace) -> AbstractAsyncContextManager[Connection]:
    if flags.local is None:
        return open_connection(flags.url, flags.model, flags.api_key, flags.concurrency)
    return load_local(flags.local, engine_options(flags), flags.concurrency)


def pin_values(flags: Namespace, connection: Connection) -> Pinned:
    """Returns the date and the start token for a new run."""
    is_auto = kind_of(flags) == "text" and _start_name(flags) == "auto"
    return Pinned(current_time(), connection.model.start_id if is_auto else None)


def describe_run(flags: Namespace, connection: Connection, scoring: Scoring) -> Json:
    """Returns what the results depend on besides the input, as a marker records it."""
    values = {flag_of(name): getattr(flags, name) for name in RESULT_FLAGS}
    start = _start_name(flags) if flags.ids_field else flags.start_token
    described = {
        MODEL: connection.model.fingerprint,
        "--start-token": None if start == "auto" else start,
        "--quotes": "none" if flags.quotes == "none" else None,
        "--output-format": None if flags.output_format == "jsonl" else flags.output_format,
    }
    given = {flag: None if value is False else value for flag, value in values.items()}
    return scoring.resolved | described | given


def record_run(flags: Namespace, connection: Connection, scoring: Scoring, pinned: Pinned) -> Json:
    """Returns what an output records of its run, so that a paper can say what was run."""
    run = describe_run(flags, connection, scoring)
    of_model = ("tokenizer", "chat_template")
    options = run | {flag_of(name): getattr(flags, name) for name in of_model}
    if flags.choices_fields:
        options["--choice-prefix"] = prefix_of_cells(flags.choice_prefix, has_prompt(flags))
    given = {flag: value for flag, value in options.items() if flag != MODEL and value is not None}
    record = scoring.provenance.to_dict() | {"logprobe_version": __version__}
    return record | ({"template_time": pinned.time} if is_chat(flags) else {}) | {"options": given}


def is_chat(flags: Namespace) -> bool:
    """Whether every row goes through the chat template."""
    return bool(
        flags.chat or flags.system or flags.prefill or flags.messages_field or flags.image_field
    )


async def create_scoring(
    flags: Namespace, connection: Connection, pinned: Pinned, tokens: bool
) -> Scoring:
    try:  # an error that every row would get stops the run
        if flags.image_field:
            await connection.post("/tokenize", messages=with_images("?", [_BLANK_IMAGE]))
        create = _choice_scoring if has_choices(flags) else _sequence_scoring
        return await create(flags, connection, pinned, tokens)
    except InputError as error:
        raise LogprobeError(str(error)) from error


async def _sequence_scoring(
    flags: Namespace, connection: Connection, pinned: Pinned, tokens: bool
) -> Scoring:
    views = {name: getattr(flags, name) for name in (*VIEWS, "min_k")}
    reader, details = (
        ColumnReader(connection),
        Details(tokens, flags.words, flags.top_k or 0, **views),
    )
    if flags.top_k:
        await reader.read([{"ids": [connection.model.start_id] * 2}], details)
    if flags.pair_fields:
        pairs = await PairScorer.create(reader, flags.window, pinned.time)
        return Scoring(pairs.score, pairs.provenance, {"--window": flags.window})
    if is_chat(flags):
        chats = ChatScorer(reader, details, pinned.time)
        return Scoring(chats.score, chats.provenance, {})
    given = _start_name(flags) if pinned.start_id is None else pinned.start_id
    start = await find_start_token(connection, given)
    texts = TextScorer(reader, details, start, flags.window, flags.stride)
    score = texts.score_tokens if flags.ids_field else texts.score
    resolved = {"--window": texts.window, "--stride": texts.stride}
    return Scoring(score, texts.provenance, resolved, start)


async def _choice_scoring(
    flags: Namespace, connection: Connection, pinned: Pinned, tokens: bool
) -> Scoring:
    named, terminator = _start_name(flags), unescape(flags.terminator)
    start: Start = "auto" if named == "auto" else await find_start_token(connection, named)
    classifier = ChoiceScorer(
        *(connection, is_chat(flags), terminator, flags.require_eos, start, tokens, pinned.time),
        system=flags.system and unescape(flags.system),
        prefill=flags.prefill and unescape(flags.prefill),
        length_normalization=flags.length_normalization or "none",
    )
    choices = common_choices(flags) or ChoiceSet.of(["?"])
    [trial] = await classifier.score([Question("?" if has_prompt(flags) else "", choices)])
    assert trial.provenance is not None
    resolved = {
        "--choices": flags.choices,
        "--chat": flags.chat,
        "--terminator": terminator,
        "--require-eos": flags.require_eos,
    }
    return Scoring(classifier.score, trial.provenance, resolved)


def _start_name(flags: Namespace) -> str:
    """Ids are used as given, unless a flag names a start token."""
    return unescape(flags.start_token or ("none" if flags.ids_field else "auto"))
