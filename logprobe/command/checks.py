"""Refuses flags that do not go together, and warns of those that are likely a mistake."""

import re
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from logprobe.command.terminal import log
from logprobe.errors import LogprobeError
from logprobe.files.readers.source import is_unicode, open_source
from logprobe.scoring.start_token import check_start_token

_TEXT_FLAGS = ("template", "context", "terminator", "start_token")
_NAME_FLAGS = ("model", "local", "tokenizer", "field", "result_field")
_FIELD_FLAGS = ("choices_field", "label_field", "messages_field", "ids_field")
_FILE_FLAGS = ("output", "output_format", "overwrite", "format", "field", "encoding", "delimiter")
_FOR_TEXTS = ("window", "stride", "context", "context_file", "words")
_FOR_CHOICES = ("chat", "terminator", "require_eos", "label_field")
_NEED_A_TEXT = ("field", "template", "template_file", "tokens", "words", "choices", "choices_field")
_IN_BRACES = re.compile(r"\{\w[\w .-]*\}")


def check_flags(flags: Namespace) -> None:
    if flags.pair_fields:
        others: tuple[str, ...] = ("messages_field", "ids_field", "top_k", "stride", "start_token")
        _refuse(flags, (*_NEED_A_TEXT, *others), "does not apply with --pair-fields")
    if flags.ids_field:
        others = ("messages_field", "context", "context_file")
        _refuse(flags, (*_NEED_A_TEXT, *others), "does not apply with --ids-field")
    if flags.messages_field:
        reason = "does not apply with --messages-field"
        hint = "the Python client's `choose` takes messages"
        _refuse(flags, ("choices", "choices_field"), f"{reason}; {hint}")
        _refuse(flags, (*_FOR_TEXTS, "field", "template", "template_file", "start_token"), reason)
    if flags.choices or flags.choices_field:
        _refuse(flags, (*_FOR_TEXTS, "top_k"), "does not apply with --choices or --choices-field")
    else:
        _refuse(flags, _FOR_CHOICES, "needs --choices or --choices-field")
    if flags.chat:
        _refuse(flags, ("start_token",), "does not apply with --chat")
    if not flags.label_field:
        _refuse(flags, ("label_type",), "needs --label-field")
    if flags.local:
        _refuse(flags, ("model", "api_key"), "does not apply with --local")
    else:
        _refuse(flags, ("tokenizer", "dtype", "device", "step_tokens", "workers"), "needs --local")
    if not flags.workers:
        _refuse(flags, ("ray_address",), "needs --workers")
    if not flags.output:
        _refuse(flags, ("workers",), "needs --output")
    if flags.field is not None and (flags.template is not None or flags.template_file):
        raise LogprobeError("Give --field or --template, not both; a template names its {fields}.")
    values = [getattr(flags, name) or "" for name in (*_TEXT_FLAGS, *_NAME_FLAGS, *_FIELD_FLAGS)]
    if not is_unicode("".join([*values, *(flags.choices or ()), *(flags.pair_fields or ())])):
        raise LogprobeError("An argument is not valid UTF-8.")
    if flags.start_token is not None:
        check_start_token(flags.start_token)
    if flags.choices and len(set(flags.choices)) < len(flags.choices):
        raise LogprobeError("--choices has duplicates.")


def refuse_file_flags(flags: Namespace) -> None:
    names = (*_FILE_FLAGS, "quotes", "sheet", "pair_fields", "top_k", *_FIELD_FLAGS)
    _refuse(flags, names, "applies to a file or standard input, not to a text")


def warnings_for(flags: Namespace) -> Iterator[str]:
    if braced := next(filter(_IN_BRACES.search, flags.choices or ()), None):
        yield (
            f"Warning: the choice {braced!r} is scored as typed, braces and all. For options "
            "that differ by row, give --choices-field."
        )
    if _IN_BRACES.search(flags.terminator):
        yield "Warning: --terminator is scored as typed, braces and all."


def read_template(path: Path) -> str:
    """Returns a template file's text, without the line end after its last line."""
    with open_source(path, None) as source:
        text = "".join(line for _, line in source.lines())
        if source.check(text) or not source.is_text():
            raise LogprobeError(f"{path} is not text in UTF-8; save it so.")
    if text.endswith("\n\n"):
        log(f"Warning: {path} ends in a blank line, which is part of the template.")
    return text.removesuffix("\n")


def _refuse(flags: Namespace, names: tuple[str, ...], reason: str) -> None:
    for name in names:
        if getattr(flags, name):
            raise LogprobeError(f"--{name.replace('_', '-')} {reason}.")
