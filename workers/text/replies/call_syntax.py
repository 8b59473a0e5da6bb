"""Learns how a model writes a call from one that its chat template has written."""

import json
import os
import re
from collections.abc import Callable
from itertools import chain, groupby

from logprobe_workers.messages.replies import CallSyntax, GrammarLiteral, ParameterTags
from logprobe_workers.text.chat.probes import PROBE_CALL

_NAME = str(PROBE_CALL["name"])
SAMPLE_CALL = {"name": _NAME, "arguments": {"ka4086": "va4086", "kb4086": "vb4086"}}

_IN_JSON = re.compile(
    rf'(.*){_NAME}(.+)\{{"ka4086": ?"va4086", ?"kb4086": ?"vb4086"\}}(.+)', re.DOTALL
)
_IN_TAGS = re.compile(rf"(.*){_NAME}(.+)ka4086(.+)va4086(.+)kb4086\3vb4086(.+)", re.DOTALL)
_CLOSING_TAG = re.compile(r"</[^<>\s]+")


def sample_in_json(before_name: str, after_name: str, closing: str) -> str:
    return before_name + _NAME + after_name + json.dumps(SAMPLE_CALL["arguments"]) + closing


def read_syntax(sample: str, literal: Callable[[str], GrammarLiteral]) -> CallSyntax | None:
    """Infers the syntax from `SAMPLE_CALL` as written after its opening, if a grammar can follow
    it. `literal` finds the special tokens in a text."""
    if match := _IN_JSON.fullmatch(sample):
        before_name, after_name, closing = map(literal, match.groups())
        return CallSyntax(before_name, after_name, closing)
    if not (match := _IN_TAGS.fullmatch(sample)) or not _CLOSING_TAG.match(match[4].lstrip()):
        return None
    # What both parameters have before their key opens a parameter; the rest ends what precedes.
    first, second, last = (_atoms(literal(match[group])) for group in (2, 4, 5))
    size = len(os.path.commonprefix([first[::-1], second[::-1]]))  # noqa: RUF071  # not paths
    after_value = second[:-size]
    if not (size and after_value) or last[: len(after_value)] != after_value:
        return None
    tags = ParameterTags(
        before_key=_joined(first[-size:]),
        after_key=literal(match[3]),
        after_value=_joined(after_value),
        closing_tags=tuple(dict.fromkeys(_CLOSING_TAG.findall(match[5]))),
    )
    return CallSyntax(
        literal(match[1]), _joined(first[:-size]), _joined(last[len(after_value) :]), tags
    )


def _atoms(literal: GrammarLiteral) -> list[str | int]:
    """Splits a literal into single characters and special tokens."""
    return [atom for part in literal for atom in (part if isinstance(part, str) else [part])]


def _joined(atoms: list[str | int]) -> GrammarLiteral:
    runs = ((kind, list(run)) for kind, run in groupby(atoms, type))
    parts = (["".join(map(str, run))] if kind is str else run for kind, run in runs)
    return tuple(chain.from_iterable(parts))
