"""The records of a file that is one JSON array, read an element at a time."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from logprobe.errors import LogprobeError
from logprobe.files.readers.records import Record, json_record
from logprobe.files.readers.source import Source

_BLOCK = 1 << 16
_MAX_ELEMENT_CHARS = 1 << 26  # also bounds what a broken one reads into memory
_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_DECODER = json.JSONDecoder(parse_int=str, strict=False)  # only finds where an element ends


def array_records(source: Source) -> Iterator[Record]:
    """Yields a record for each object or string. A concatenated file holds several arrays."""
    with source.text() as text:
        scanner = _Scanner(text, source.name)
        while scanner.peek():
            scanner.expect("[")
            while scanner.peek() != "]":
                line, element = scanner.line, scanner.element()
                row = f'{{"text":{element}}}' if element[0] == '"' else element
                yield json_record(line, row, source)
                if scanner.peek() != "]":
                    scanner.expect(",")
            scanner.expect("]")


class _Scanner:
    def __init__(self, text: TextIO, name: str) -> None:
        self.line = 1
        self._text, self._name = text, name
        self._buffer, self._position = "", 0

    def peek(self) -> str:
        """Returns the next character after white space, or "" at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._position)
            assert space is not None
            self._advance(space.end())
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def expect(self, character: str) -> None:
        if (found := self.peek()) != character:
            where = repr(found) if found else "the end of the file"
            raise self._invalid(f"Expecting {character!r}, not {where}", self.line)
        self._position += 1

    def element(self) -> str:
        while True:
            try:
                _, end = _DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                line = self.line + self._buffer.count("\n", self._position, error.pos)
                if len(self._buffer) > _MAX_ELEMENT_CHARS or not self._read_more():
                    raise self._invalid(error.msg, line) from error
            except RecursionError as error:
                raise self._invalid("It is nested too deeply", self.line) from error
            else:
                if end + 2 < len(self._buffer) or not self._read_more():  # a number may go on
                    element = self._buffer[self._position : end]
                    self._advance(end)
                    return element

    def _advance(self, end: int) -> None:
        self.line += self._buffer.count("\n", self._position, end)
        self._position = end

    def _read_more(self) -> bool:
        """Doubles the unread buffer, so that a long element is parsed only a few times."""
        if block := self._text.read(max(_BLOCK, len(self._buffer) - self._position)):
            self._buffer, self._position = self._buffer[self._position :] + block, 0
        return bool(block)

    def _invalid(self, problem: str, line: int) -> LogprobeError:
        return LogprobeError(f"{self._name}, line {line}: not a valid JSON array: {problem}.")
