"""How tokens are written in replies. The tables fill as tokens are first met."""

from collections.abc import Callable
from typing import Annotated, Generic, TypeVar

import numpy as np
import orjson
from typing_extensions import TypedDict

from logprobe_workers.messages.reports import Column
from logprobe_workers.text.tokens.vocabulary import Vocabulary
from serve_app.api.replies.lazy_json import encodes

Value = TypeVar("Value")


class SpelledToken(TypedDict):
    token: str
    bytes: Annotated[orjson.Fragment, encodes(list[int])]


class NumberedToken(SpelledToken):
    id: int


class _Table(dict[int, Value], Generic[Value]):
    def __init__(self, compute: Callable[[int], Value]) -> None:
        self._compute = compute

    def __missing__(self, token: int) -> Value:
        value = self[token] = self._compute(token)
        return value


class _Fragments:
    """Pieces of JSON, looked up by whole arrays of ids."""

    def __init__(self, size: int, write: Callable[[int], bytes]) -> None:
        self._write = write
        self._fragments, self._known = np.empty(size, object), np.zeros(size, bool)

    def __getitem__(self, ids: Column) -> Column:
        if not (known := self._known[ids]).all():
            for token in set(ids[~known].tolist()):
                self._fragments[token] = self._write(token)
                self._known[token] = True
        found: Column = self._fragments[ids]
        return found


def id_name(token: int) -> str:
    return f"token_id:{token}"


def key_fragment(key: str) -> bytes:
    return b",%b:" % orjson.dumps(key)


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

        size, dumps = len(pieces), orjson.dumps
        # Before and after an alternative's logprob: in a list of entries, and in an object.
        self.heads = _Fragments(size, lambda t: b'{"token":%b,"logprob":' % dumps(self.names[t]))
        self.tails = _Fragments(size, lambda t: b',"bytes":%b},' % dumps(self.bytes[t]))
        self.first_keys = _Fragments(size, lambda token: b"},{%b:" % dumps(self.keys[token]))
        self.later_keys = _Fragments(size, self._later_key)
        self.first_id_keys = _Fragments(size, lambda token: b'},{"%d":{"logprob":' % token)
        self.later_id_keys = _Fragments(size, lambda token: b',"%d":{"logprob":' % token)
        self.decoded_tails = _Fragments(
            size, lambda t: b',"decoded_token":%b}' % dumps(self.names[t])
        )
        # Among the ids that `later_keys` has met, the first with each one's spelling.
        self.first_with_spelling, self.duplicates = np.arange(size), 0
        self._by_key: dict[str, int] = {}

    def numbered(self, token: int) -> NumberedToken:
        return {"id": token, "token": self.names[token], "bytes": self.bytes[token]}

    def _later_key(self, token: int) -> bytes:
        self.first_with_spelling[token] = first = self._by_key.setdefault(self.keys[token], token)
        self.duplicates += first != token
        return key_fragment(self.keys[token])
