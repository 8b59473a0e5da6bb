"""Finds how a model marks reasoning and calls: from the setting, its tokenizer, or its template."""

import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from logprobe_workers.messages.errors import StartupError
from logprobe_workers.messages.replies import NO_DELIMITERS, GrammarLiteral, ReplyFormat, Splitting
from logprobe_workers.text.chat.probes import PROBE_CALL, Probes
from logprobe_workers.text.replies.call_syntax import SAMPLE_CALL, read_syntax, sample_in_json
from logprobe_workers.text.replies.delimiters import REGIONS, compile_template
from logprobe_workers.text.replies.regions import Scanner
from logprobe_workers.text.tokens.vocabulary import Vocabulary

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
# As the model writes it. Its template puts the recipient first, where the model seldom does.
_CHANNEL_CALL = sample_in_json(
    "<|channel|>commentary to=functions.", " <|constrain|>json<|message|>", "<|call|>"
)

_SPACES = r"(?:\\[sn][*+?])*"
_PATTERN_PARTS = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]])*\]|[()|]", re.DOTALL)
_FIXED = re.compile(rf"{_SPACES}((?:(?:\\[\Wn]|[^\\.^$*+?()\[{{|])(?![*?{{]))*){_SPACES}(.?)")


def find_format(
    setting: str | None, tokenizer: Any, source: str, probes: Probes, vocabulary: Vocabulary
) -> ReplyFormat:
    """`source` is the chat template's."""
    has_channels = "<|channel|>" in source and "<|message|>" in source
    found, written = None, probes.written(SAMPLE_CALL)
    if setting not in (None, "auto"):
        found = _configured(setting or "", vocabulary, written)
    elif isinstance(own := getattr(tokenizer, "response_template", None), dict):
        with suppress(Exception):  # the model must still serve all else
            fields = {name: field for name, field in own["fields"].items() if name in REGIONS}
            found = _described(own | {"fields": fields}, vocabulary, written)
    if found is None and has_channels:
        found = _described(_CHANNELS, vocabulary, _CHANNEL_CALL)
    found = found or _described(_tagged(source, probes), vocabulary, written)
    ends = vocabulary.ids_by_piece.get(b"<|call|>", ()) if has_channels else ()
    is_always_used = has_channels or setting is not None
    return replace(found, is_always_used=is_always_used, end_ids=frozenset(ends))


def _configured(setting: str, vocabulary: Vocabulary, written: str) -> ReplyFormat:
    is_file = os.path.isfile(setting)
    if not is_file and "{" not in setting:
        raise StartupError(f"response_template {setting!r} is neither a file, JSON nor `auto`.")
    try:
        template = json.loads(Path(setting).read_bytes() if is_file else setting)
        return _described(template, vocabulary, written)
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


def _finds_the_call(template: Template, text: str, call: Template = PROBE_CALL) -> bool:
    scanner = Scanner(Splitting(json.dumps(template)))
    scanner.feed(text, text)
    scanner.finish("", is_cut=False)
    calls = [own for run in scanner.runs for own in run.calls]
    return [{"name": c.name, "arguments": json.loads(c.arguments)} for c in calls] == [call]


def _described(template: Template, vocabulary: Vocabulary, written: str) -> ReplyFormat:
    """`written` is a turn with `SAMPLE_CALL`, as the model would write it."""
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

    def mark(text: str) -> GrammarLiteral:
        return _with_ids(text, vocabulary)

    content_opening, marks = _fixed(content, "open"), None
    if (opening := _fixed(thought, "open")) and (closing := _fixed(thought, "close")):
        anchor = _fixed(template, "start_anchor") if content_opening else ""
        marks = mark(opening), mark(closing + anchor)
    opening, closing = _fixed(call, "open", or_its_start=True), _fixed(call, "close")
    is_json = opening and _finds_the_call(template, opening + json.dumps(PROBE_CALL) + closing)
    sample = _after_opening(template, written, opening) if opening and not is_json else ""
    return ReplyFormat(
        source,
        has_calls=bool(call),
        thought=marks,
        content_opening=mark(content_opening),
        call_opening=mark(opening),
        call_closing=mark(closing) if is_json else (),
        call_syntax=read_syntax(sample, mark),
        calls_open_alike=bool(opening) and not _has_other_openings(call),
    )


def _after_opening(template: Template, written: str, opening: str) -> str:
    """The rest of the sample call in a turn; empty unless the template reads that call back."""
    field = compile_template(json.dumps(template)).template.fields["tool_calls"]
    start = field.open_re.search(written)
    end = start and field.close_re and field.close_re.search(written, start.end())
    call = written[start.start() : end.end()].strip() if end else ""
    is_read = call.startswith(opening) and _finds_the_call(template, call, SAMPLE_CALL)
    return call.removeprefix(opening) if is_read else ""


def _has_other_openings(field: Template) -> bool:
    """Whether the field lists several, or its pattern has a `|` outside all brackets."""
    if isinstance(listed := field.get("open"), list):
        return len(listed) > 1
    depth = 0
    for part in _PATTERN_PARTS.findall(field.get("open_pattern", "")):
        depth += (part == "(") - (part == ")")
        if part == "|" and not depth:
            return True
    return False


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


def _with_ids(text: str, vocabulary: Vocabulary) -> GrammarLiteral:
    ids = {
        vocabulary.pieces[token].decode(errors="replace"): token
        for token in vocabulary.special_ids
        if token < len(vocabulary)
    }
    spelled = [re.escape(own) for own in vocabulary.special_spellings if own in text]
    parts = re.split(f"({'|'.join(spelled)})", text) if spelled else [text]
    return tuple(ids.get(part, part) for part in parts if part)
