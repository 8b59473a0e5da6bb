"""Finds how a model marks reasoning and calls: from the setting, its tokenizer, or its template."""

import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from workers.messages.errors import StartupError
from workers.messages.replies import NO_DELIMITERS, Mark, ReplyFormat, Splitting
from workers.text.delimiters import REGIONS, compile_template
from workers.text.regions import Scanner
from workers.text.template_probes import PROBE_CALL, Probes
from workers.text.vocabulary import Vocabulary

Template = dict[str, Any]

_THOUGHTS = {"open": "<think>", "close": "</think>"}
_CALLS = {"open": "<tool_call>", "close": "</tool_call>", "content": "json", "repeats": True}

# gpt-oss's. A call's recipient may come before its channel or after it.
_CHANNEL, _MESSAGE = r"<\|channel\|>", r"<\|message\|>"
_RECIPIENT = r"to=(?:functions\.)?(?P<name>[^\s<]+)"
_TYPED = rf" ?(?:<\|constrain\|> ?)?\w*{_MESSAGE}"
_CHANNELS: Template = {
    "start_anchor": "<|start|>assistant",
    "fields": {
        "thinking": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
        "content": {
            "open_pattern": (
                rf"{_CHANNEL}final{_MESSAGE}|{_CHANNEL}(?:final|commentary){_TYPED}|{_CHANNEL}\w*\Z"
            ),
            "close": ["<|end|>", "<|return|>"],
        },
        "tool_calls": {
            "open_pattern": (
                rf"{_CHANNEL}commentary {_RECIPIENT}{_TYPED}"
                rf"|{_CHANNEL}analysis {_RECIPIENT}{_TYPED}"
                rf"|{_RECIPIENT} ?{_CHANNEL}(?:commentary|analysis){_TYPED}"
            ),
            "close": ["<|call|>", "<|end|>"],
            "content": "json",
            "repeats": True,
            "transform": {"name": "{name}", "arguments": "{content}"},
        },
    },
}

_SPACES = r"(?:\\[sn][*+?])*"
_FIXED = re.compile(rf"{_SPACES}((?:(?:\\[\Wn]|[^\\.^$*+?()\[{{|])(?![*?{{]))*){_SPACES}(.?)")


def find_format(
    setting: str | None, tokenizer: Any, source: str, probes: Probes, vocabulary: Vocabulary
) -> ReplyFormat:
    """`source` is the chat template's."""
    has_channels = "<|channel|>" in source and "<|message|>" in source
    found = None
    if setting not in (None, "auto"):
        found = _configured(setting or "", vocabulary)
    elif isinstance(own := getattr(tokenizer, "response_template", None), dict):
        with suppress(Exception):  # the model must still serve all else
            fields = {name: field for name, field in own["fields"].items() if name in REGIONS}
            found = _described(own | {"fields": fields}, vocabulary)
    found = found or _described(_CHANNELS if has_channels else _tagged(source, probes), vocabulary)
    ends = vocabulary.ids_by_piece.get(b"<|call|>", ()) if has_channels else ()
    is_always_used = has_channels or setting is not None
    return replace(found, is_always_used=is_always_used, end_ids=frozenset(ends))


def _configured(setting: str, vocabulary: Vocabulary) -> ReplyFormat:
    is_file = os.path.isfile(setting)
    if not is_file and "{" not in setting:
        raise StartupError(f"response_template {setting!r} is neither a file, JSON nor `auto`.")
    try:
        template = json.loads(Path(setting).read_bytes() if is_file else setting)
        return _described(template, vocabulary)
    except (OSError, ValueError, TypeError) as error:
        raise StartupError(f"response_template is not usable: {error}") from error


def _tagged(source: str, probes: Probes) -> Template:
    template: Template = json.loads(NO_DELIMITERS)
    if "<think>" in source or "</think>" in source:
        template["fields"]["reasoning_content"] = _THOUGHTS
    if "<tool_call>" in source:
        with_calls = template | {"fields": template["fields"] | {"tool_calls": _CALLS}}
        # Some models write XML between the same tags.
        if not probes.written_call or _finds_the_call(with_calls, probes.written_call):
            return with_calls
    return template


def _finds_the_call(template: Template, text: str) -> bool:
    scanner = Scanner(Splitting(json.dumps(template)))
    scanner.feed(text, text)
    scanner.finish("", is_cut=False)
    calls = [call for run in scanner.runs for call in run.calls]
    return [{"name": c.name, "arguments": json.loads(c.arguments)} for c in calls] == [PROBE_CALL]


def _described(template: Template, vocabulary: Vocabulary) -> ReplyFormat:
    fields = template.get("fields") if isinstance(template, dict) else None
    for name, field in fields.items() if isinstance(fields, dict) else ():
        if name not in REGIONS:
            raise ValueError(f"its field {name!r} is none of {', '.join(REGIONS)}.")
        if name != "content" and not {"open", "open_pattern"} & set(field):
            raise ValueError(f"its field {name!r} has no `open`.")
    compile_template(json.dumps(template))
    source = json.dumps(template := _without_foresight(template))
    by_region = {REGIONS[name]: field for name, field in template["fields"].items()}
    thought, content, call = (
        by_region.get(own, {}) for own in ("reasoning", "content", "tool_call")
    )

    def mark(text: str) -> Mark:
        return _with_ids(text, vocabulary)

    content_opening, marks = _fixed(content, "open"), None
    if (opening := _fixed(thought, "open")) and (closing := _fixed(thought, "close")):
        anchor = _fixed(template, "start_anchor") if content_opening else ""
        marks = mark(opening), mark(closing + anchor)
    opening, closing = _fixed(call, "open", or_its_start=True), _fixed(call, "close")
    is_json = opening and _finds_the_call(template, opening + json.dumps(PROBE_CALL) + closing)
    return ReplyFormat(
        source,
        has_calls=bool(call),
        thought=marks,
        content_opening=mark(content_opening),
        call_opening=mark(opening),
        call_closing=mark(closing) if is_json else (),
    )


def _without_foresight(template: Template) -> Template:
    """Where the prompt opens a thought, some templates take any text for one if its closing tag
    is yet to come. A stream cannot wait for that, and the prompt itself says the same."""
    for name, field in template["fields"].items():
        closing = _fixed(field, "close")
        if r"(?=[\s\S]*" in field.get("open_pattern", "") and closing.startswith("</"):
            fixed = {"open": closing.replace("/", "", 1), "close": closing}
            return {"start_anchor_pattern": "^", "fields": template["fields"] | {name: fixed}}
    return template


def _fixed(field: Template, key: str, or_its_start: bool = False) -> str:
    """One text that the delimiter matches, if its pattern begins with that as a literal."""
    if literal := field.get(key):
        return literal if isinstance(literal, str) else str(literal[0])
    match = _FIXED.match(field.get(f"{key}_pattern", ""))
    if match is None or not (or_its_start or match[2] in "|"):
        return ""
    return re.sub(r"\\(.)", lambda own: own[1].replace("n", "\n"), match[1], flags=re.DOTALL)


def _with_ids(text: str, vocabulary: Vocabulary) -> Mark:
    ids = {
        vocabulary.pieces[token].decode(errors="replace"): token
        for token in vocabulary.special_ids
        if token < len(vocabulary)
    }
    spelled = [re.escape(own) for own in vocabulary.special_spellings if own in text]
    parts = re.split(f"({'|'.join(spelled)})", text) if spelled else [text]
    return tuple(ids.get(part, part) for part in parts if part)
