"""How tokens are written in replies. The tables fill as tokens are first met."""

from collections.abc import Callable
from typing import Generic, TypeVar

import orjson

from workers.text.vocabulary import Vocabulary

Value = TypeVar("Value")


class _Table(dict[int, Value], Generic[Value]):
    def __init__(self, compute: Callable[[int], Value]) -> None:
        self._compute = compute

    def __missing__(self, token: int) -> Value:
        value = self[token] = self._compute(token)
        return value


def id_name(token: int) -> str:
    return f"token_id:{token}"


class Spelling:
    def __init__(self, vocabulary: Vocabulary, as_ids: bool = False) -> None:
        pieces = vocabulary.pieces

        def spell(token: int, prefix: str) -> str:
            if as_ids or not pieces[token]:
                return id_name(token)
            try:
                return pieces[token].decode()
            except UnicodeDecodeError:
                return prefix + pieces[token].decode("ascii", errors="backslashreplace")

        self.names = _Table(lambda token: spell(token, ""))  # in entries
        self.keys = _Table(lambda token: spell(token, "bytes:"))  # in completions' four arrays
        self.bytes = _Table(lambda token: orjson.Fragment(orjson.dumps(list(pieces[token]))))
