"""The records of a file that is one JSON array, read an element at a time."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from logprobe.errors import LogprobeError
from logprobe.files.readers.records import Record, json_record
from logprobe.files.readers.source import Source

_BLOCK = 1 << 16
_LONGEST_ELEMENT = 1 << 26  # also bounds what a broken one reads into memory
_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_FINDER = json.JSONDecoder(parse_int=str, strict=False)  # only finds where an element ends


def array_records(source: Source) -> Iterator[Record]:
    """An element is an object, or a string that is the text. Joined files hold several arrays."""
    with source.text() as text:
        scanner = _Scanner(text, source.name)
        while scanner.peek():
            scanner.take("[")
            while scanner.peek() != "]":
                line, element = scanner.line, scanner.element()
                row = f'{{"text":{element}}}' if element[0] == '"' else element
                yield json_record(line, row, source)
                if scanner.peek() != "]":
                    scanner.take(",")
            scanner.take("]")


class _Scanner:
    def __init__(self, text: TextIO, name: str) -> None:
        self.line = 1
        self._text, self._name = text, name
        self._held, self._place = "", 0

    def peek(self) -> str:
        """The next character after white space; empty at the end."""
        while True:
            space = _SPACE.match(self._held, self._place)
            assert space is not None
            self._advance(space.end())
            if self._place < len(self._held) or not self._read_on():
                return self._held[self._place : self._place + 1]

    def take(self, mark: str) -> None:
        if (found := self.peek()) != mark:
            where = repr(found) if found else "the end of the file"
            raise self._broken(f"Expecting {mark!r}, not {where}", self.line)
        self._place += 1

    def element(self) -> str:
        while True:
            try:
                _, end = _FINDER.raw_decode(self._held, self._place)
            except json.JSONDecodeError as error:
                line = self.line + self._held.count("\n", self._place, error.pos)
                if len(self._held) > _LONGEST_ELEMENT or not self._read_on():
                    raise self._broken(error.msg, line) from error
            except RecursionError as error:
                raise self._broken("It is nested too deeply", self.line) from error
            else:
                if end + 2 < len(self._held) or not self._read_on():  # a number may go on
                    element = self._held[self._place : end]
                    self._advance(end)
                    return element

    def _advance(self, end: int) -> None:
        self.line += self._held.count("\n", self._place, end)
        self._place = end

    def _read_on(self) -> bool:
        """As much again, so that a long element is parsed only a few times."""
        if block := self._text.read(max(_BLOCK, len(self._held) - self._place)):
            self._held, self._place = self._held[self._place :] + block, 0
        return bool(block)

    def _broken(self, problem: str, line: int) -> LogprobeError:
        return LogprobeError(f"{self._name}, line {line}: not a valid JSON array: {problem}.")
