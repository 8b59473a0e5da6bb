"""The records of text and JSON Lines files."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import orjson

from serve_app.client.score.errors import ScoreError
from serve_app.client.score.source import Source


@dataclass(frozen=True)
class Record:
    line: int
    fields: dict[str, Any]
    error: str | None = None


@dataclass(frozen=True)
class Number:
    """A JSON number as it was written: through a float it could lose digits."""

    spelling: str


def dump_json(value: object) -> bytes:
    return orjson.dumps(
        value,
        default=lambda number: orjson.Fragment(number.spelling),
        option=orjson.OPT_PASSTHROUGH_DATACLASS,
    )


def text_records(source: Source) -> Iterator[Record]:
    for number, line in source.lines():
        if line.strip():
            yield _text_record(number, line.removesuffix("\n"), source)


def document_records(source: Source) -> Iterator[Record]:
    yield _text_record(1, "".join(line for _, line in source.lines()), source)


def json_records(source: Source) -> Iterator[Record]:
    lines = ((number, line.strip()) for number, line in source.lines() if line.strip())
    for place, (number, line) in enumerate(lines):
        if place == 0 and (line in ("[", "{") or line.startswith("[{")):
            raise ScoreError(
                f"{source.name} is one JSON document, not JSON Lines with an object per line. "
                "`jq -c '.[]'` converts an array, and `jq -c .` indented objects."
            )
        if problem := source.check(line):
            yield Record(number, {}, problem)
        else:
            yield _json_record(number, line)


def _text_record(number: int, text: str, source: Source) -> Record:
    problem = source.check(text)
    return Record(number, {} if problem else {"text": text}, problem)


def _json_record(number: int, line: str) -> Record:
    try:
        fields = _DECODER.decode(line)
        dump_json([fields])
    except json.JSONDecodeError as error:
        return Record(number, {}, f"Not valid JSON: {error.msg} (column {error.colno}).")
    except (ValueError, RecursionError, orjson.JSONEncodeError) as error:
        return Record(number, {}, f"Not valid JSON: {error}.")
    if not isinstance(fields, dict):
        return Record(number, {}, 'Not a JSON object such as {"text": "..."}.')
    return Record(number, fields)


def _unique_fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the field {name!r} appears twice")
    return fields


_DECODER = json.JSONDecoder(
    object_pairs_hook=_unique_fields,
    parse_int=Number,
    parse_float=Number,
    parse_constant=lambda _: None,  # Python writes NaN and Infinity, which JSON lacks
)
