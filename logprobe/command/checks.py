"""Refuses flags that do not go together, and warns of those that are likely a mistake."""

import re
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from more_itertools import all_unique, collapse

from logprobe.command.terminal import log
from logprobe.errors import LogprobeError
from logprobe.files.items.questions import CHOICE_FLAGS, has_choices, has_prompt
from logprobe.files.items.results import VIEWS
from logprobe.files.readers.source import is_unicode, open_source
from logprobe.runs.options import ENGINE_FLAGS, flag_of
from logprobe.scoring.columns import Details
from logprobe.scoring.start_token import check_start_token

_TEXT_FLAGS = (
    *("template", "context", "terminator", "start_token", "system", "prefill", "calibrate"),
    *("choice_prefix", "choices", "wordings", "model", "local", "tokenizer", "result_field"),
)
_FIELD_FLAGS = (
    *("field", "choices_field", "choices_fields", "label_field", "messages_field", "ids_field"),
    *("pair_fields", "image_field", "group_by"),
)
_FILE_FLAGS = (
    *("output", "output_format", "overwrite", "format", "encoding", "delimiter", "quotes", "sheet"),
    *("top_k", "rows", "no_formula_guard"),
)
_FOR_TEXTS = ("window", "stride", "words")
_CONTEXT, _TEMPLATE = ("context", "context_file"), ("template", "template_file")
_IN_A_CHAT = ("chat", "system", "prefill")
_FOR_CHOICES = (
    *(*_IN_A_CHAT, "terminator", "require_eos", "label_field"),
    *("values", "calibrate", "length_normalization"),
)
_NEED_A_TEXT = (
    *("field", *_TEMPLATE, "messages_field", "image_field", *CHOICE_FLAGS),
    *("tokens", "words", "rows", *VIEWS),
)
# For each flag, those that do not apply with it.
_EXCLUDED = {
    "pair_fields": (*_NEED_A_TEXT, "ids_field", "top_k", "min_k", "stride", "start_token"),
    "ids_field": (*_NEED_A_TEXT, *_CONTEXT),
    "messages_field": (*_FOR_TEXTS, *_CONTEXT, "field", *_TEMPLATE, "start_token"),
    "image_field": (*_FOR_TEXTS, "start_token"),
    **dict.fromkeys(CHOICE_FLAGS, (*_FOR_TEXTS, *_CONTEXT, "top_k", "rows", "min_k", *VIEWS)),
    **dict.fromkeys(_IN_A_CHAT, ("start_token",)),
    "rows": ("min_k",),
    "local": ("model", "api_key"),
}
# For each flag, those that need it.
_DEPENDENT = {
    "label_field": ("label_type",),
    "choices_fields": ("choice_prefix",),
    "local": (*ENGINE_FLAGS, "workers"),
    "workers": ("ray_address",),
    "output": ("workers",),
}
_IN_BRACES = re.compile(r"\{\w[\w .-]*\}")


def check_flags(flags: Namespace) -> None:
    for name, excluded in _EXCLUDED.items():
        if getattr(flags, name):
            _refuse(flags, excluded, f"does not apply with {flag_of(name)}")
    if has_choices(flags):
        _check_choices(flags)
    else:
        _refuse(flags, _FOR_CHOICES, "needs --choices, --wordings or --choices-field")
    for name, dependent in _DEPENDENT.items():
        if not getattr(flags, name):
            _refuse(flags, dependent, f"needs {flag_of(name)}")
    if flags.rows == "words":
        others = ("messages_field", "image_field", "tokens", "top_k", *VIEWS)
        _refuse(flags, others, "does not apply with --rows words; see --rows tokens")
    elif flags.rows:
        _refuse(flags, ("words",), "does not apply with --rows tokens")
    if flags.field is not None and (flags.template is not None or flags.template_file):
        raise LogprobeError("Give --field or --template, not both; a template names its {fields}.")
    texts = collapse(getattr(flags, name) or "" for name in (*_TEXT_FLAGS, *_FIELD_FLAGS))
    if not is_unicode("".join(map(str, texts))):
        raise LogprobeError("An argument is not valid UTF-8.")
    if flags.start_token is not None:
        check_start_token(flags.start_token)
    Details(min_k=flags.min_k)  # which checks it


def _check_choices(flags: Namespace) -> None:
    labels = [label for label, *_ in flags.wordings or ()]
    named = {"choices": flags.choices, "choices_fields": flags.choices_fields, "wordings": labels}
    for name, given in named.items():
        if given and not all_unique(given):
            raise LogprobeError(f"{flag_of(name)} has duplicates.")
    if any(len(given) < 2 for given in flags.wordings or ()):
        raise LogprobeError("--wordings takes a label and its texts: positive ' good' ' Good'.")
    if not has_prompt(flags):
        reason = "needs a prompt; give --field or --template"
        _refuse(flags, (*_IN_A_CHAT, "calibrate"), reason)
    tasks = (*_TEMPLATE, "system", "prefill", "messages_field", "image_field")
    if not any(getattr(flags, name) for name in tasks):
        reason = "needs a task to put its text into: --template, --system or --prefill"
        _refuse(flags, ("calibrate",), reason)


def add_implied_flags(flags: Namespace) -> None:
    """Sets the flags that others imply. It follows the checks, which name only what was given."""
    flags.words = flags.words or flags.rows == "words"
    has_views = any(getattr(flags, name) for name in VIEWS)
    flags.tokens = flags.tokens or flags.rows == "tokens" or has_views
    if flags.length_normalization == "none":
        flags.length_normalization = None


def refuse_file_flags(flags: Namespace) -> None:
    names = (*_FILE_FLAGS, *_FIELD_FLAGS)
    _refuse(flags, names, "applies to a file or standard input, not to a text")


def warnings_for(flags: Namespace) -> Iterator[str]:
    choices = collapse(flags.choices or flags.wordings or ())
    if braced := next(filter(_IN_BRACES.search, choices), None):
        yield (
            f"Warning: the choice {braced!r} is scored as typed, braces and all. For options "
            "that differ by row, give --choices-field."
        )
    for name in ("terminator", "system", "prefill"):
        if _IN_BRACES.search(getattr(flags, name) or ""):
            yield f"Warning: {flag_of(name)} is scored as typed, braces and all."


def read_templates(flags: Namespace) -> None:
    """Sets the template and the context from their files, where those are given."""
    for name, from_file in (_TEMPLATE, _CONTEXT):
        if path := getattr(flags, from_file):
            setattr(flags, name, _read_template(path))


def _read_template(path: Path) -> str:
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
        if getattr(flags, name) or (name == "calibrate" and flags.calibrate == ""):
            raise LogprobeError(f"{flag_of(name)} {reason}.")
