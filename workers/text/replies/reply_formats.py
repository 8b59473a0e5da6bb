"""Finds how a model marks reasoning and calls: from the setting, its tokenizer, or its template."""

import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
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
    """Returns the model's reply format. `source` is the text of its chat template."""
    has_channels = "<|channel|>" in source and "<|message|>" in source
    found, written = None, probes.written(SAMPLE_CALL)
    if setting not in (None, "auto"):
        found = _configured(setting or "", vocabulary, written)
    elif isinstance(saved := getattr(tokenizer, "response_template", None), dict):
        with suppress(Exception):  # the model must still serve all else
            fields = {name: field for name, field in saved["fields"].items() if name in REGIONS}
            found = _describe(saved | {"fields": fields}, vocabulary, written)
    if found is None and has_channels:
        found = _describe(_CHANNELS, vocabulary, _CHANNEL_CALL)
    found = found or _describe(_tagged(source, probes), vocabulary, written)
    ends = vocabulary.ids_by_piece.get(b"<|call|>", ()) if has_channels else ()
    is_always_used = has_channels or setting is not None
    return replace(found, is_always_used=is_always_used, end_ids=frozenset(ends))


def _configured(setting: str, vocabulary: Vocabulary, written: str) -> ReplyFormat:
    is_file = os.path.isfile(setting)
    if not is_file and "{" not in setting:
        raise StartupError(f"response_template {setting!r} is neither a file, JSON nor `auto`.")
    try:
        template = json.loads(Path(setting).read_bytes() if is_file else setting)
        return _describe(template, vocabulary, written)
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
    scanner.feed(text)
    scanner.finish("", is_cut=False)
    calls = [found for run in scanner.runs for found in run.calls]
    return [{"name": c.name, "arguments": json.loads(c.arguments)} for c in calls] == [call]


def _describe(template: Template, vocabulary: Vocabulary, written: str) -> ReplyFormat:
    """Checks a response template and describes it. `written` is a turn with `SAMPLE_CALL`."""
    fields = template.get("fields") if isinstance(template, dict) else None
    for name, field in fields.items() if isinstance(fields, dict) else ():
        if name not in REGIONS:
            raise ValueError(f"its field {name!r} is none of {', '.join(REGIONS)}.")
        if name != "content" and not {"open", "open_pattern"} & set(field):
            raise ValueError(f"its field {name!r} has no `open`.")
    compile_template(json.dumps(template))
    source = json.dumps(template := _without_lookahead(template))
    by_region = {REGIONS[name]: field for name, field in template["fields"].items()}
    thought, content = by_region.get("reasoning", {}), by_region.get("content", {})
    call, literal = by_region.get("tool_call", {}), partial(_with_ids, vocabulary)
    content_opening, tags = _fixed_text(content, "open"), None
    if (opening := _fixed_text(thought, "open")) and (closing := _fixed_text(thought, "close")):
        anchor = _fixed_text(template, "start_anchor") if content_opening else ""
        tags = literal(opening), literal(closing + anchor)
    opening, closing = _fixed_text(call, "open", or_its_start=True), _fixed_text(call, "close")
    is_json = opening and _finds_the_call(template, opening + json.dumps(PROBE_CALL) + closing)
    sample = _after_opening(template, written, opening) if opening and not is_json else ""
    return ReplyFormat(
        source,
        has_calls=bool(call),
        thought=tags,
        content_opening=literal(content_opening),
        call_opening=literal(opening),
        call_closing=literal(closing) if is_json else (),
        call_syntax=read_syntax(sample, literal),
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


def _without_lookahead(template: Template) -> Template:
    """Replaces an opening that looks ahead for its closing tag with the plain opening tag.
    A stream cannot wait that long, and the prompt shows anyway whether a thought is open."""
    for name, field in template["fields"].items():
        closing = _fixed_text(field, "close")
        if r"(?=[\s\S]*" in field.get("open_pattern", "") and closing.startswith("</"):
            fixed = {"open": closing.replace("/", "", 1), "close": closing}
            return {"start_anchor_pattern": "^", "fields": template["fields"] | {name: fixed}}
    return template


def _fixed_text(field: Template, key: str, or_its_start: bool = False) -> str:
    """One text that the delimiter matches, if its pattern begins with that as a literal."""
    if literal := field.get(key):
        return literal if isinstance(literal, str) else str(literal[0])
    match = _FIXED.match(field.get(f"{key}_pattern", ""))
    if match is None or not (or_its_start or match[2] in "|"):
        return ""
    return re.sub(r"\\(.)", lambda pair: pair[1].replace("n", "\n"), match[1], flags=re.DOTALL)


def _with_ids(vocabulary: Vocabulary, text: str) -> GrammarLiteral:
    """Splits a text at the special tokens that it spells, and gives those as ids."""
    ids = {vocabulary.known_bytes([t]).decode(errors="replace"): t for t in vocabulary.special_ids}
    spelled = [re.escape(name) for name in vocabulary.special_spellings if name in text]
    parts = re.split(f"({'|'.join(spelled)})", text) if spelled else [text]
    return tuple(ids.get(part, part) for part in parts if part)
