"""A text's likelihood. Every token is scored once, however long the text is."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from logprobe.aliases import Ids, Json
from logprobe.errors import InputError, LogprobeError
from logprobe.results.scores import Score, measures
from logprobe.results.tokens import Spelled, Word
from logprobe.scoring.batches import all_of
from logprobe.scoring.columns import ColumnReader, Columns, Details
from logprobe.scoring.start_token import StartToken
from logprobe.scoring.words import words_of
from logprobe_workers.text.tokens.decoding import character_offsets, piece_starts


@dataclass(frozen=True)
class Passage:
    text: str
    context: str = ""

    @property
    def characters(self) -> int:
        return len(self.context) + len(self.text)


@dataclass(frozen=True)
class _Tokenised:
    ids: Ids  # of context and text
    start: int  # the first that is scored
    byte_offsets: Ids | None  # in the text, from `start` on
    unscored: int | None = None  # if the text's first token is not scored, its bytes


def windows(count: int, room: int, stride: int, start: int = 0) -> Iterator[tuple[int, int, int]]:
    """(first, start, end): tokens[start:end] are scored after tokens[first:start]. Each window
    holds `room` tokens, if the text allows."""
    end = min(count, max(room, start + stride))
    while start < count:
        yield max(0, end - room), start, end
        start, end = end, min(count, end + stride)


class Likelihood:
    def __init__(
        self,
        reader: ColumnReader,
        details: Details,
        start: StartToken | None,
        window: int | None,
        stride: int | None,
    ) -> None:
        model = reader.connection.model
        self._reader, self._details, self._start = reader, details, start
        self._opening = np.array([] if start is None else [start.id], np.int64)
        self.window = window or model.window
        self.stride = stride or self.window // 2
        if not 2 <= self.window <= model.window:
            raise LogprobeError(f"`window` must be from 2 to the model's {model.window}.")
        if self.stride >= self.window:
            raise LogprobeError(f"`stride` must be less than the window, {self.window}.")

    async def score(self, passages: list[Passage]) -> list[Score]:
        distinct = list(dict.fromkeys(passages))
        scores = await self._as_texts(list(filter(self._is_plain, distinct)))
        others = [passage for passage in distinct if passage not in scores]
        scores |= zip(others, await self._as_ids(others), strict=True)
        return [scores[passage] for passage in passages]

    def _is_plain(self, passage: Passage) -> bool:
        # A token is nearly always a byte or more, so these fit a window and need no call to the
        # tokenizer. Where a normaliser makes one longer, the count of its tokens shows it.
        fits = len(passage.text.encode()) < self.window - 1
        # The server starts an empty prompt from the model's own start token.
        is_usual = (
            self._start is not None and self._start.id == self._reader.connection.model.start_id
        )
        return fits and is_usual and not (passage.context or self._details.words)

    async def _as_texts(self, passages: list[Passage]) -> dict[Passage, Score]:
        """Those that this shorter way turns out to suit."""
        scores = {}
        with suppress(InputError):
            sequences = ({"prompt": "", "continuation": own.text} for own in passages)
            scored = await self._reader.read(sequences, self._details)
            for passage, columns in zip(passages, scored, strict=True):
                offsets = self._offsets_by_spelling(passage.text, columns["ids"])
                is_placed = offsets is not None or not self._details.tokens
                if is_placed and len(columns["ids"]) < self.window:
                    scores[passage] = self._result(passage.text, columns, offsets)
        return scores

    def _offsets_by_spelling(self, text: str, ids: Ids) -> Ids | None:
        """None also if the tokenizer changed the text by more than a space in front."""
        if not self._details.tokens:
            return None
        pieces, data = [self._reader.pieces[token].bytes for token in ids.tolist()], text.encode()
        if (spelled := b"".join(pieces)) not in (data, b" " + data):
            return None
        return np.maximum(piece_starts(pieces) - (len(spelled) - len(data)), 0)

    async def _as_ids(self, passages: list[Passage]) -> list[Score]:
        tokenised = await all_of(map(self._tokenise, passages), len(passages))
        spans = [list(self._windows(own)) for own in tokenised]
        sequences = chain.from_iterable(map(self._sequences, tokenised, spans))
        scored = iter(await self._reader.read(sequences, self._details))
        scores = []
        for passage, own, its_spans in zip(passages, tokenised, spans, strict=True):
            parts = list(islice(scored, len(its_spans)))
            columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
            scores.append(self._result(passage.text, columns, own.byte_offsets, own.unscored))
        return scores

    async def _tokenise(self, passage: Passage) -> _Tokenised:
        first = 1 - len(self._opening)
        needs_offsets = bool(
            first or passage.context or self._details.tokens or self._details.words
        )
        reply = await self._reader.connection.post(
            "/tokenize",
            prompt=passage.context + passage.text,
            add_special_tokens=False,
            return_offsets=needs_offsets,
        )
        ids = np.array(reply["tokens"], np.int64)
        if not len(ids):
            raise InputError("The text has no tokens.")
        if not needs_offsets:
            return _Tokenised(ids, 0, None)
        offsets = np.array([piece["byte_offset"] for piece in reply["pieces"]], np.int64)
        offsets -= len(passage.context.encode())
        holder = _first_holding_text(offsets)
        if (start := max(first, holder)) == len(ids):
            raise InputError("The text is one token, and without a start token that is not scored.")
        self._reader.learn(reply["pieces"][start:])
        offsets = np.maximum(offsets[start:], 0)
        return _Tokenised(ids, start, offsets, int(offsets[0]) if start > holder else None)

    def _windows(self, text: _Tokenised) -> Iterator[tuple[int, int, int]]:
        count, room = len(text.ids), self.window - len(self._opening)
        yield from windows(count, room, self.stride, text.start)
        if self._details.words:  # the last word needs the distribution after it
            yield from windows(count + 1, room, 1, count)

    def _sequences(self, text: _Tokenised, spans: list[tuple[int, int, int]]) -> Iterator[Json]:
        ids = np.append(text.ids, self._reader.connection.model.start_id)  # any token would do
        for first, start, end in spans:
            window = np.concatenate([self._opening, ids[first:end]])
            yield {"ids": window, "start": len(window) - (end - start)}

    def _result(
        self, text: str, columns: Columns, byte_offsets: Ids | None, unscored: int | None = None
    ) -> Score:
        data, spelled, words = text.encode(), None, None
        masses = columns.pop("group_logprobs", None)
        if masses is not None:
            columns = {name: column[:-1] for name, column in columns.items()}
        if byte_offsets is not None and (self._details.tokens or masses is not None):
            spelled = Spelled(
                character_offsets(data, byte_offsets), self._reader.pieces_in(columns)
            )
        if masses is not None and spelled is not None:
            pieces = [spelled.pieces[token].bytes for token in columns["ids"].tolist()]
            words = words_of(text, spelled.text_offsets, pieces, columns["logprobs"], masses[:, 0])
            if unscored is not None:
                words[:1] = [Word(first.text, None, None) for first in words[:1]]
        values: Json = measures(columns["logprobs"], len(data) - (unscored or 0)) | columns
        return Score(
            **values,
            text=text,
            start_token=None if self._start is None else self._start.name,
            words=words,
            _spelled=spelled if self._details.tokens else None,
        )


def _first_holding_text(offsets: Ids) -> int:
    """`offsets` are the tokens' starts, counted from the end of the context."""
    place = int(np.searchsorted(offsets, 0))
    return place if place < len(offsets) and offsets[place] == 0 else max(0, place - 1)
