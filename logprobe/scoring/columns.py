"""Reads the scores of sequences from `/v1/logprobs`, as arrays."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, pairwise
from numbers import Real
from typing import Any

import numpy as np
from more_itertools import constrained_batches
from numpy.typing import NDArray

from logprobe.aliases import Json
from logprobe.errors import LogprobeError
from logprobe.results.tokens import Piece
from logprobe.scoring.batches import gather_ordered
from logprobe.scoring.prompts import images_in
from logprobe.transport.connection import Connection

Columns = dict[str, NDArray[Any]]  # each has a row for every scored token

RULED_OUT = -9999.0  # as in the API's JSON
_VIEWS = ("entropy", "variance", "rank")
_COLUMNS = ("ids", "logprobs", "top_ids", "top_logprobs", "group_logprobs", *_VIEWS)
_MAX_SEQUENCES, _MAX_TOKENS = 32, 8192  # in one request


@dataclass(frozen=True)
class Details:
    """What a result holds besides ids and logprobs."""

    tokens: bool = False
    words: bool = False
    top_k: int = 0
    entropy: bool = False
    variance: bool = False
    rank: bool = False
    min_k: float | None = None  # the share of the tokens that Min-K% takes

    def __post_init__(self) -> None:
        share = self.min_k
        is_share = isinstance(share, Real) and not isinstance(share, bool) and 0 < share <= 1
        if not (share is None or is_share):
            raise LogprobeError("`min_k` must be above 0 and at most 1, such as 0.2 for 20%.")

    @property
    def needs_pieces(self) -> bool:
        return self.tokens or self.words

    def asked_for(self, columns: Columns) -> Columns:
        """Returns the columns without those that only `min_k` needed."""
        return {n: column for n, column in columns.items() if n not in _VIEWS or getattr(self, n)}


class ColumnReader:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.pieces: dict[int, Piece] = {}  # a cache of each id's text and bytes

    async def read(
        self, sequences: Iterable[Json], details: Details, **fields: Any
    ) -> list[Columns]:
        """Returns each sequence's columns. `sequences` and `fields` are those of `/v1/logprobs`,
        and `sequences` is consumed only as it is sent."""
        batches = constrained_batches(sequences, _MAX_TOKENS, _MAX_SEQUENCES, _size, strict=False)
        work = (self._request(batch, details, **fields) for batch in batches)
        return list(chain.from_iterable(await gather_ordered(work, self.connection.concurrency)))

    def cache_pieces(self, entries: Iterable[Json]) -> None:
        for entry in entries:
            if entry["id"] not in self.pieces:
                self.pieces[entry["id"]] = Piece(entry["token"], bytes(entry["bytes"]))

    def pieces_in(self, columns: Columns) -> dict[int, Piece]:
        return {token: self.pieces[token] for token in _ids_in(columns)}

    async def _request(
        self, sequences: tuple[Json, ...], details: Details, **fields: Any
    ) -> list[Columns]:
        reply = await self.connection.post(
            "/v1/logprobs",
            sequences=list(sequences),
            add_special_tokens=False,
            top_k=details.top_k,
            entropy=details.entropy or details.min_k is not None,
            variance=details.variance or details.min_k is not None,
            rank=details.rank,
            groups=["word_start"] if details.words else [],
            format="safetensors",
            **fields,
        )
        columns: Columns = {name: reply[name] for name in _COLUMNS if name in reply}
        for name, column in columns.items():
            if name.endswith("logprobs"):
                columns[name] = np.where(column == -np.inf, RULED_OUT, column)
        if details.needs_pieces and (unknown := _ids_in(columns) - self.pieces.keys()):
            fields = {"tokens": sorted(unknown), "return_pieces": True}
            self.cache_pieces((await self.connection.post("/detokenize", **fields))["pieces"])
        return [
            {name: column[begin:end] for name, column in columns.items()}
            for begin, end in pairwise(reply["offsets"].tolist())
        ]


def _ids_in(columns: Columns) -> set[int]:
    arrays = [columns[name].ravel() for name in ("ids", "top_ids") if name in columns]
    return set(np.concatenate(arrays).tolist())


def _size(sequence: Json) -> int:
    """Estimates a sequence's tokens. Texts count as none: their batch already bounds them."""
    messages = sequence.get("messages", [])
    return len(sequence.get("ids", ())) + 16 * len(messages) + 1000 * len(images_in(messages))
