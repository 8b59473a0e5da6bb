"""Scores texts. Every token is scored once, in sliding windows if the text is long."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from logprobe.aliases import Ids, Json
from logprobe.errors import InputError, LogprobeError
from logprobe.results.provenance import Provenance
from logprobe.results.scores import Score, measures
from logprobe.results.tokens import Decoded, Word
from logprobe.scoring.batches import gather_ordered
from logprobe.scoring.columns import ColumnReader, Columns, Details
from logprobe.scoring.min_k import min_k_scores
from logprobe.scoring.provenance import provenance_of
from logprobe.scoring.start_token import StartToken
from logprobe.scoring.words import words_of
from logprobe_workers.text.tokens.decoding import character_offsets, piece_starts

_CHARACTERS_PER_TOKEN = 4  # roughly
_LONG_TEXT = 1000  # characters
_ONE_TOKEN = "The text is one token, and without a start token that is not scored."


@dataclass(frozen=True)
class Passage:
    text: str
    context: str = ""

    @property
    def characters(self) -> int:
        return len(self.context) + len(self.text)


@dataclass(frozen=True, eq=False)
class Tokens:
    """A text that is given as its ids."""

    ids: Ids

    @property
    def characters(self) -> int:
        return _CHARACTERS_PER_TOKEN * len(self.ids)


@dataclass(frozen=True)
class _Tokenized:
    ids: Ids  # of context and text
    start: int  # the index of the first scored token
    byte_offsets: Ids | None  # in the text, from `start` on
    unscored: int | None = None  # if the text's first token is not scored, its bytes


def windows(count: int, size: int, stride: int, start: int = 0) -> Iterator[tuple[int, int, int]]:
    """Yields (first, start, end), where tokens[start:end] are scored after tokens[first:start].
    Each window holds `size` tokens, if the text has as many."""
    end = min(count, max(size, start + stride))
    while start < count:
        yield max(0, end - size), start, end
        start, end = end, min(count, end + stride)


def window_and_stride(window: int | None, stride: int | None, longest: int) -> tuple[int, int]:
    """Checks the two sizes, and fills in their defaults. `longest` is the model's window."""
    window = window or longest
    stride = stride or window // 2
    if not 2 <= window <= longest:
        raise LogprobeError(f"`window` must be from 2 to the model's {longest}.")
    if stride >= window:
        raise LogprobeError(f"`stride` must be less than the window, {window}.")
    return window, stride


class TextScorer:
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
        self._prefix_ids = np.array([] if start is None else [start.id], np.int64)
        self.window, self.stride = window_and_stride(window, stride, model.window)

    @property
    def provenance(self) -> Provenance:
        start = None if self._start is None else self._start.name
        return provenance_of(self._reader.connection, start, self.window, self.stride)

    async def score(self, passages: list[Passage]) -> list[Score]:
        distinct = list(dict.fromkeys(passages))
        scores = await self._score_as_texts(list(filter(self._can_send_as_text, distinct)))
        others = [passage for passage in distinct if passage not in scores]
        scores |= zip(others, await self._score_as_ids(others), strict=True)
        return [scores[passage] for passage in passages]

    async def score_tokens(self, given: list[Tokens]) -> list[Score]:
        """Scores ids. Their results have no text, and so no bits per byte."""
        first = 1 - len(self._prefix_ids)
        if any(len(tokens.ids) <= first for tokens in given):
            raise InputError(_ONE_TOKEN)
        tokenized = [_Tokenized(tokens.ids, first, None) for tokens in given]
        return await self._score_windows([""] * len(given), tokenized)

    def _can_send_as_text(self, passage: Passage) -> bool:
        # A token is nearly always a byte or more, so these fit a window and need no call to the
        # tokenizer. Where a normaliser makes one longer, the count of its tokens shows it.
        fits = len(passage.text.encode()) < self.window - 1
        # The server starts an empty prompt from the model's own start token.
        has_default_start = (
            self._start is not None and self._start.id == self._reader.connection.model.start_id
        )
        # In this process, a call to the tokenizer costs less than joining a long text to a prompt.
        is_cheaper = self._reader.connection.direct is None or len(passage.text) < _LONG_TEXT
        return fits and has_default_start and is_cheaper and not passage.context

    async def _score_as_texts(self, passages: list[Passage]) -> dict[Passage, Score]:
        """Scores passages without `/tokenize`, leaving out those that turn out to need it."""
        scores, details, model = {}, self._details, self._reader.connection.model
        # The last word needs one more token, and a special one leaves the text's own as they are.
        ending = model.start_token if details.words else ""
        with suppress(InputError):
            sequences = ({"prompt": "", "continuation": own.text + ending} for own in passages)
            scored = await self._reader.read(sequences, details)
            for passage, columns in zip(passages, scored, strict=True):
                ids = columns["ids"]
                if len(ids) >= self.window or (ending and ids[-1] != model.start_id):
                    continue
                offsets = self._offsets_from_pieces(passage.text, ids[:-1] if ending else ids)
                if offsets is not None or not details.needs_pieces:
                    scores[passage] = self._result(passage.text, columns, offsets)
        return scores

    def _offsets_from_pieces(self, text: str, ids: Ids) -> Ids | None:
        """Returns the tokens' byte offsets. Returns None if they are not wanted, or if the
        tokenizer changed the text by more than a leading space."""
        if not self._details.needs_pieces:
            return None
        pieces, data = [self._reader.pieces[token].bytes for token in ids.tolist()], text.encode()
        if (joined := b"".join(pieces)) not in (data, b" " + data):
            return None
        return np.maximum(piece_starts(pieces) - (len(joined) - len(data)), 0)

    async def _score_as_ids(self, passages: list[Passage]) -> list[Score]:
        tokenized = await gather_ordered(map(self._tokenize, passages), len(passages))
        return await self._score_windows([passage.text for passage in passages], tokenized)

    async def _score_windows(self, texts: list[str], tokenized: list[_Tokenized]) -> list[Score]:
        spans = [list(self._windows(text)) for text in tokenized]
        sequences = chain.from_iterable(map(self._sequences, tokenized, spans))
        scored = iter(await self._reader.read(sequences, self._details))
        scores = []
        for given, text, text_spans in zip(texts, tokenized, spans, strict=True):
            parts = list(islice(scored, len(text_spans)))
            columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
            scores.append(self._result(given, columns, text.byte_offsets, text.unscored))
        return scores

    async def _tokenize(self, passage: Passage) -> _Tokenized:
        first = 1 - len(self._prefix_ids)
        needs_offsets = bool(first or passage.context or self._details.needs_pieces)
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
            return _Tokenized(ids, 0, None)
        offsets = np.array([piece["byte_offset"] for piece in reply["pieces"]], np.int64)
        offsets -= len(passage.context.encode())
        first_in_text = first_token_in_text(offsets)
        if (start := max(first, first_in_text)) == len(ids):
            raise InputError(_ONE_TOKEN)
        self._reader.cache_pieces(reply["pieces"][start:])
        offsets = np.maximum(offsets[start:], 0)
        return _Tokenized(ids, start, offsets, int(offsets[0]) if start > first_in_text else None)

    def _windows(self, text: _Tokenized) -> Iterator[tuple[int, int, int]]:
        count, size = len(text.ids), self.window - len(self._prefix_ids)
        # The last word needs the distribution after it: one more token, which moves no window.
        if self._details.words and count < size:
            yield 0, text.start, count + 1
            return
        yield from windows(count, size, self.stride, text.start)
        if self._details.words:
            yield from windows(count + 1, size, 1, count)

    def _sequences(self, text: _Tokenized, spans: list[tuple[int, int, int]]) -> Iterator[Json]:
        ids = np.append(text.ids, self._reader.connection.model.start_id)  # any token would do
        for first, start, end in spans:
            window = np.concatenate([self._prefix_ids, ids[first:end]])
            yield {"ids": window, "start": len(window) - (end - start)}

    def _result(
        self, text: str, columns: Columns, byte_offsets: Ids | None, unscored: int | None = None
    ) -> Score:
        data, decoded, words = text.encode(), None, None
        masses = columns.pop("group_logprobs", None)
        if masses is not None:
            columns = {name: column[:-1] for name, column in columns.items()}
        if byte_offsets is not None and self._details.needs_pieces:
            decoded = Decoded(
                character_offsets(data, byte_offsets), self._reader.pieces_in(columns)
            )
        if masses is not None and decoded is not None:
            pieces = [decoded.pieces[token].bytes for token in columns["ids"].tolist()]
            words = words_of(text, decoded.text_offsets, pieces, columns["logprobs"], masses[:, 0])
            if unscored is not None:
                words[:1] = [
                    Word(w.text, w.offset, w.token_count + 1, None, None) for w in words[:1]
                ]
        values: Json = measures(columns["logprobs"], len(data) - (unscored or 0))
        values |= min_k_scores([columns], self._details.min_k) | self._details.asked_for(columns)
        provenance = self.provenance
        return Score(
            **values,
            text=text,
            start_token=provenance.start_token,
            provenance=provenance,
            words=words,
            _decoded=decoded if self._details.tokens else None,
        )


def first_token_in_text(offsets: Ids) -> int:
    """Returns the first token with a byte of the text. `offsets` count from the context's end."""
    index = int(np.searchsorted(offsets, 0))
    return index if index < len(offsets) and offsets[index] == 0 else max(0, index - 1)
