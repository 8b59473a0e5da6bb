"""Infers the Arrow type of a JSON field from all of its values."""

import math
from collections import defaultdict
from contextlib import suppress
from typing import Any

import pyarrow as pa

from logprobe.files.readers.arrow_padding import Path, is_rendered_as_json
from logprobe.files.readers.records import Number, is_integers
from logprobe.files.writers.sparse_fields import MAX_RARE, is_rare

_MAX_DEPTH = 32  # Arrow opens no schema of 100 levels, and a list takes two
_SCALARS = {bool: pa.bool_(), str: pa.string(), int: pa.int64(), float: pa.float64()}


def to_python(value: Any) -> Any:
    """Returns the value with Python's numbers, as pyarrow takes it."""
    if isinstance(value, Number):
        is_whole = value.literal.lstrip("-").isdecimal()
        return int(value.literal) if is_whole else float(value.literal)
    if isinstance(value, dict):
        return {name: to_python(inner) for name, inner in value.items()}
    return (
        list(map(to_python, value)) if isinstance(value, list) and not is_integers(value) else value
    )


class FieldType:
    """Infers one field's type. There is none if it would lose a value, change what is scored when
    the output is scored again, or take far more room than the values do."""

    def __init__(self, name: str, is_scored: bool) -> None:
        self._name, self._is_scored = name, is_scored
        self._root: _Node | None = _Node()

    def add(self, value: Any) -> None:
        try:
            if self._root is not None:
                self._root.add(value, (self._name,), self._is_scored, depth=0)
        except _NoCommonType:
            self._root = None

    def empty(self) -> "FieldType":
        return FieldType(self._name, self._is_scored)

    def merge(self, other: "FieldType") -> None:
        """Adds all the values that another input has under the same name."""
        try:
            if self._root is None or other._root is None:
                raise _NoCommonType
            self._root.merge(other._root, (self._name,), self._is_scored)
        except _NoCommonType:
            self._root = None

    def arrow_type(self, rows: int) -> pa.DataType | None:
        if self._root is not None and self._root.rare_parts(rows) <= MAX_RARE:
            with suppress(_NoCommonType):
                return self._root.arrow_type()
        return None


class _NoCommonType(Exception):
    pass


class _Node:
    """The values that have been seen at one path in a field."""

    def __init__(self) -> None:
        self.count = 0
        self.kind: type | None = None
        self.has_long_integers = False  # which a float would round
        self.members: dict[str, _Node] = defaultdict(_Node)
        self.item: _Node | None = None

    def add(self, value: Any, path: Path, is_scored: bool, depth: int) -> None:
        self.count += 1
        if depth > _MAX_DEPTH:
            raise _NoCommonType
        if type(value) is int:
            value = Number(str(value))
        if isinstance(value, Number):
            self._add_number(value, is_scored or is_rendered_as_json(path))
            if is_rendered_as_json(path) and value.literal.endswith(".0"):
                raise _NoCommonType  # it would be read as an integer that Arrow may have widened
        elif value is not None:
            self._set_kind(type(value))
        if isinstance(value, list):
            self.item = self.item or _Node()
            items = [min(value), max(value)] if is_integers(value) else value
            self.item.count += len(value) - len(items)
            for item in items:
                self.item.add(item, path, is_scored, depth + 1)
        elif isinstance(value, dict):
            if is_rendered_as_json(path) and not self._round_trips(value):
                raise _NoCommonType
            for key, member in value.items():
                self.members[key].add(member, (*path, key), is_scored, depth + 1)

    def merge(self, other: "_Node", path: Path, is_scored: bool) -> None:
        self.count += other.count
        self.has_long_integers |= other.has_long_integers
        if {self.kind, other.kind} == {int, float} and not (is_scored or is_rendered_as_json(path)):
            self.kind = float
        elif other.kind is not None:
            self._set_kind(other.kind)
        if other.item is not None:
            self.item = self.item or _Node()
            self.item.merge(other.item, path, is_scored)
        if other.members and is_rendered_as_json(path) and not self._round_trips(other.members):
            raise _NoCommonType
        for key, member in other.members.items():
            self.members[key].merge(member, (*path, key), is_scored)

    def _round_trips(self, value: dict[str, Any]) -> bool:
        """Whether a struct gives the object back. It has one order of keys, and its nulls are
        read as padding."""
        has_same_keys = not self.members or list(self.members) == list(value)
        return has_same_keys and bool(value) and None not in value.values()

    def _add_number(self, number: Number, keeps_literal: bool) -> None:
        try:
            value = to_python(number)
        except ValueError:  # Python reads no integer of thousands of digits
            raise _NoCommonType from None
        is_whole = isinstance(value, int)
        fits = -(2**63) <= value < 2**63 if is_whole else math.isfinite(value)
        if not fits or (keeps_literal and str(value) != number.literal):
            raise _NoCommonType
        self.has_long_integers |= is_whole and abs(value) > 2**53
        if {self.kind, type(value)} == {int, float} and not keeps_literal:
            self.kind = float
        else:
            self._set_kind(type(value))

    def _set_kind(self, kind: type) -> None:
        if self.kind not in (None, kind):
            raise _NoCommonType
        self.kind = kind

    def rare_parts(self, cells: int) -> int:
        """Returns how many paths, from here down, would be nearly all padding."""
        below = sum(member.rare_parts(cells) for member in self.members.values())
        if self.item is not None:
            below += self.item.rare_parts(cells + self.item.count)
        return below + is_rare(self.count, cells)

    def arrow_type(self) -> pa.DataType:
        if self.item is not None:
            return pa.list_(self.item.arrow_type())
        if self.members:
            return pa.struct([(key, member.arrow_type()) for key, member in self.members.items()])
        # Parquet has no empty objects.
        if self.kind is dict or (self.kind is float and self.has_long_integers):
            raise _NoCommonType
        return _SCALARS[self.kind] if self.kind else pa.null()
