"""Score columns as OpenAI's logprob entries, with the keys that each view adds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, NotRequired

import numpy as np
import orjson
from typing_extensions import TypedDict

from logprobe_workers.messages.images import Images
from logprobe_workers.messages.jobs import Views
from logprobe_workers.messages.reports import Column, Scores
from logprobe_workers.text.replies.delimiters import Region
from serve_app.api.replies.alternatives import as_entries, by_id, json_floats, keyed
from serve_app.api.replies.lazy_json import LazyList, encode_items, encodes, score_blocks
from serve_app.api.replies.spelling import NumberedToken, SpelledToken, Spelling


class Alternative(SpelledToken):
    logprob: float


class DrawableToken(NumberedToken):
    prob: float


class NucleusToken(NumberedToken):
    logprob: float
    nucleus_prob: float


class WatchedToken(NumberedToken):
    logprob: float
    rank: int
    in_top_p: NotRequired[bool]
    prob: NotRequired[float | None]


class Nucleus(TypedDict):
    size: int
    mass: float
    truncated: bool


class ViewKeys(TypedDict, total=False):
    id: int
    rank: int | None
    entropy: float | None
    text_offset: int
    byte_offset: int
    region: Region
    tool_call_index: int
    prob: float | None
    top_probs: list[DrawableToken] | None
    allowed_logprob: float
    top_p_logprobs: list[NucleusToken] | None
    nucleus: Nucleus | None
    in_top_p: bool | None
    watched: list[WatchedToken] | None


class Entry(SpelledToken, ViewKeys):
    """One token. The optional keys come with the views. What the model would give is null for a
    prompt's first token, and `prob` and `top_probs` are null for all of a prompt."""

    logprob: float | None
    top_logprobs: Annotated[orjson.Fragment, encodes(list[Alternative])] | None


class PromptLogprob(TypedDict):
    logprob: float
    rank: int
    decoded_token: str


PromptLogprobs = LazyList[dict[str, PromptLogprob] | None]


@dataclass(frozen=True)
class EntryWriter:
    """What it yields as bytes is the JSON of some items of a `LazyList`."""

    spelling: Spelling
    views: Views
    # The first so many extra ids are `watched`. Any others take the place of the best tokens.
    watched: int = 0

    @property
    def has_details(self) -> bool:
        """Whether `token_details` is on, which alone asks for entropies on these routes."""
        return self.views.entropy

    def keyed_alternatives(self, scores: Scores) -> Iterator[bytes]:
        """Completions' `top_logprobs`: the token itself, then its alternatives, by spelling."""
        for _, block in score_blocks(scores):
            ids, logprobs = self._alternatives(block)
            ids = np.concatenate([block["ids"][:, None], ids], axis=1)
            logprobs = np.concatenate([block["logprobs"][:, None], logprobs], axis=1)
            yield keyed(ids, logprobs, self.spelling)

    def entries(
        self,
        scores: Scores,
        text_offsets: Sequence[int],
        byte_offsets: Sequence[int],
        labels: Sequence[ViewKeys] = (),
    ) -> Iterator[bytes]:
        for rows, block in score_blocks(scores):
            entries = self._entries(block, text_offsets[rows], byte_offsets[rows])
            for entry, label in zip(entries, labels[rows], strict=False):
                keys: ViewKeys = entry
                keys.update(label)
            yield encode_items(entries)

    def unscored_entry(self, token: int) -> Entry:
        """The entry of a prompt's first token: whatever the model would give is null."""
        name, data = self.spelling.names[token], self.spelling.bytes[token]
        entry = Entry(token=name, logprob=None, bytes=data, top_logprobs=None)
        if self.has_details:
            entry |= {
                "id": token,
                "rank": None,
                "entropy": None,
                "text_offset": 0,
                "byte_offset": 0,
            }
        if self.views.post_sampling:
            entry |= {"prob": None, "top_probs": None}
        if self.views.nucleus_p is not None:
            entry |= {"top_p_logprobs": None, "nucleus": None, "in_top_p": None}
        if self.watched:
            entry["watched"] = None
        return entry

    def prompt_logprobs(self, scores: Scores, top_k: int, images: Images = ()) -> PromptLogprobs:
        """vLLM's shape: null for the first token and for images, and otherwise id -> logprob, rank
        and spelling."""

        def items() -> Iterator[bytes | None]:
            spans = [(0, 1), *((placed.start, placed.stop) for placed in images)]
            for (start, stop), (end, _) in pairwise([*spans, (len(scores) + 1, 0)]):
                yield from [None] * (stop - start)
                text = scores.rows(slice(stop - 1, end - 1))
                yield from (self._by_id(block, top_k) for _, block in score_blocks(text))

        return LazyList(items())

    def _alternatives(self, scores: Scores) -> tuple[Column, Column]:
        """Each position's alternatives: the extra ids that stand in for them, or the best."""
        if "alternative_ids" in scores:
            return scores["alternative_ids"], scores["alternative_logprobs"]
        if ids := self.views.extra_ids[self.watched :]:
            return np.tile(ids, (len(scores), 1)), scores["extra_logprobs"][:, self.watched :]
        best = slice(self.views.top_k)
        return scores["top_ids"][:, best], scores["top_logprobs"][:, best]

    def _entries(
        self, scores: Scores, text_offsets: Sequence[int], byte_offsets: Sequence[int]
    ) -> list[Entry]:
        names, data = self.spelling.names, self.spelling.bytes
        ids, logprobs = self._alternatives(scores)
        if "alternative_ids" in scores:
            counts = enumerate(scores["alternative_counts"].tolist())
            cells = [np.s_[row : row + 1, :count] for row, count in counts]
            others = [as_entries(ids[cell], logprobs[cell], self.spelling)[0] for cell in cells]
        else:
            others = as_entries(ids, logprobs, self.spelling)
        rows = zip(scores["ids"].tolist(), json_floats(scores["logprobs"]), others, strict=True)
        entries: list[Entry] = [
            {"token": names[token], "logprob": logprob, "bytes": data[token], "top_logprobs": best}
            for token, logprob, best in rows
        ]
        if self.has_details:
            _add(entries, id=scores["ids"].tolist(), rank=scores["ranks"].tolist())
            _add(entries, entropy=scores["entropies"].tolist())
            _add(entries, text_offset=text_offsets, byte_offset=byte_offsets)
        if self.views.post_sampling:
            self._add_sampled(entries, scores)
        if "allowed_logprobs" in scores:
            _add(entries, allowed_logprob=json_floats(scores["allowed_logprobs"]))
        if self.views.nucleus_p is not None:
            self._add_nucleus(entries, scores)
        if self.watched:
            self._add_watched(entries, scores)
        return entries

    def _by_id(self, scores: Scores, top_k: int) -> bytes:
        if "alternative_ids" in scores:
            others = *self._alternatives(scores), scores["alternative_ranks"]
        else:
            best = scores["top_ids"][:, :top_k]
            ranks = np.broadcast_to(np.arange(1, best.shape[1] + 1), best.shape)
            others = best, scores["top_logprobs"][:, :top_k], ranks
        tokens = scores["ids"], scores["logprobs"], scores["ranks"]
        ids, logprobs, ranks = map(np.column_stack, zip(tokens, others, strict=True))
        return by_id(ids, logprobs, ranks, self.spelling)

    def _add_sampled(self, entries: list[Entry], scores: Scores) -> None:
        if "probs" not in scores:  # prompt positions were not drawn
            _add(entries, prob=[None] * len(entries), top_probs=[None] * len(entries))
            return
        top_probs = drawable_tokens(scores, self.spelling)
        _add(entries, prob=scores["probs"].tolist(), top_probs=top_probs)

    def _add_nucleus(self, entries: list[Entry], scores: Scores) -> None:
        sizes, masses = scores["nucleus_sizes"].tolist(), scores["nucleus_masses"].tolist()
        for row, (entry, size, mass) in enumerate(zip(entries, sizes, masses, strict=True)):
            shown = row, slice(min(size, self.views.nucleus_limit))
            ids, values = scores["top_ids"][shown].tolist(), scores["top_logprobs"][shown].tolist()
            shares = [min(1.0, math.exp(value) / mass) for value in values]
            entry["top_p_logprobs"] = [
                NucleusToken(**self.spelling.numbered(token), logprob=value, nucleus_prob=share)
                for token, value, share in zip(ids, values, shares, strict=True)
            ]
            entry["nucleus"] = {"size": size, "mass": mass, "truncated": size > len(ids)}
            entry["in_top_p"] = bool(scores["ranks"][row] <= size)

    def _add_watched(self, entries: list[Entry], scores: Scores) -> None:
        ids = self.views.extra_ids[: self.watched]
        for row, entry in enumerate(entries):
            cells = row, slice(self.watched)
            values, ranks = (
                json_floats(scores["extra_logprobs"][cells]),
                scores["extra_ranks"][cells],
            )
            entry["watched"] = watched = [
                WatchedToken(**self.spelling.numbered(token), logprob=value, rank=rank)
                for token, value, rank in zip(ids, values, ranks.tolist(), strict=True)
            ]
            if self.views.nucleus_p is not None:
                _add(watched, in_top_p=(ranks <= scores["nucleus_sizes"][row]).tolist())
            if "extra_probs" in scores:
                _add(watched, prob=scores["extra_probs"][cells].tolist())
            elif self.views.post_sampling:
                _add(watched, prob=[None] * len(watched))


def drawable_tokens(scores: Scores, spelling: Spelling) -> list[list[DrawableToken]]:
    """For each position, the best tokens of the distribution that the sampler drew from."""
    rows = zip(scores["drawn_ids"].tolist(), scores["drawn_probs"].tolist(), strict=True)
    return [
        [
            DrawableToken(**spelling.numbered(token), prob=prob)
            for token, prob in zip(ids, probs, strict=True)
            if prob > 0
        ]
        for ids, probs in rows
    ]


def _add(objects: Sequence[Any], **columns: Sequence[object]) -> None:
    for name, values in columns.items():
        for target, value in zip(objects, values, strict=True):
            target[name] = value
