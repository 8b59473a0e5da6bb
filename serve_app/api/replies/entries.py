"""Score columns as OpenAI's logprob entries, with the keys that each view adds."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from logprobe_workers.messages.jobs import Views
from logprobe_workers.messages.reports import Column, Scores
from serve_app.api.replies.alternatives import by_id, finite, keyed, listed
from serve_app.api.replies.lazy_json import LazyList, as_run, score_blocks
from serve_app.api.replies.spelling import Spelling

Json = dict[str, Any]


def json_floats(column: Column) -> Any:
    """Nested lists of floats that strict JSON can hold."""
    return finite(column).tolist()


class EntryWriter:
    """What it gives as bytes are runs of items for a `LazyList`."""

    def __init__(self, spelling: Spelling, views: Views) -> None:
        self.spelling = spelling
        self.views = views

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
        labels: Sequence[Json] = (),
    ) -> Iterator[bytes]:
        for rows, block in score_blocks(scores):
            entries = self._entries(block, text_offsets[rows], byte_offsets[rows])
            for entry, label in zip(entries, labels[rows], strict=False):
                entry |= label
            yield as_run(entries)

    def _alternatives(self, scores: Scores) -> tuple[Column, Column]:
        """Each position's alternatives: the best tokens, or those that the request named."""
        if "listed_ids" in scores:  # the token itself stands in for padding
            ids = scores["listed_ids"]
            return np.where(ids < 0, scores["ids"][:, None], ids), scores["listed_logprobs"]
        if self.views.named:
            return np.tile(self.views.named, (len(scores), 1)), scores["named_logprobs"]
        best = slice(self.views.top_k)
        return scores["top_ids"][:, best], scores["top_logprobs"][:, best]

    def _entries(
        self, scores: Scores, text_offsets: Sequence[int], byte_offsets: Sequence[int]
    ) -> list[Json]:
        names, data = self.spelling.names, self.spelling.bytes
        own = scores["ids"].tolist(), json_floats(scores["logprobs"])
        ids, logprobs = self._alternatives(scores)
        if "listed_ids" in scores:
            cells = [
                np.s_[row : row + 1, :count] for row, count in enumerate(_listed_counts(scores))
            ]
            others = [listed(ids[own], logprobs[own], self.spelling)[0] for own in cells]
        else:
            others = listed(ids, logprobs, self.spelling)
        entries = [
            {"token": names[token], "logprob": logprob, "bytes": data[token], "top_logprobs": best}
            for token, logprob, best in zip(*own, others, strict=True)
        ]
        if self.views.entropy:
            _add(entries, id=scores["ids"].tolist(), rank=scores["ranks"].tolist())
            _add(entries, entropy=scores["entropies"].tolist())
            _add(entries, text_offset=text_offsets, byte_offset=byte_offsets)
        if self.views.post_sampling:
            self._add_sampled(entries, scores)
        if self.views.nucleus_p is not None:
            self._add_nucleus(entries, scores)
        if self.views.watched:
            self._add_watched(entries, scores)
        return entries

    def unscored_entry(self, token: int) -> Json:
        """The entry of a prompt's first token: whatever the model would give is null."""
        entry: Json = {
            "token": self.spelling.names[token],
            "logprob": None,
            "bytes": self.spelling.bytes[token],
            "top_logprobs": None,
        }
        if self.views.entropy:
            entry |= {
                "id": token,
                "rank": None,
                "entropy": None,
                "text_offset": 0,
                "byte_offset": 0,
            }
        if self.views.post_sampling:
            entry |= dict.fromkeys(("prob", "top_probs"))
        if self.views.nucleus_p is not None:
            entry |= dict.fromkeys(("top_p_logprobs", "nucleus", "in_top_p"))
        if self.views.watched:
            entry["watched"] = None
        return entry

    def prompt_logprobs(self, scores: Scores, top_k: int) -> LazyList:
        """vLLM's shape: null for the first token, then id -> logprob, rank and spelling."""
        runs = (self._by_id(block, top_k) for _, block in score_blocks(scores))
        return LazyList(chain([None], runs))

    def _by_id(self, scores: Scores, top_k: int) -> bytes:
        if "listed_ids" in scores:
            ids, logprobs = self._alternatives(scores)
            ranks = scores["listed_ranks"]
        else:
            ids, logprobs = scores["top_ids"][:, :top_k], scores["top_logprobs"][:, :top_k]
            ranks = np.broadcast_to(np.arange(1, ids.shape[1] + 1), ids.shape)
        own = scores["ids"], scores["logprobs"], scores["ranks"]
        ids, logprobs, ranks = map(np.column_stack, zip(own, (ids, logprobs, ranks), strict=True))
        return by_id(ids, logprobs, ranks, self.spelling)

    def _add_sampled(self, entries: list[Json], scores: Scores) -> None:
        if "probs" not in scores:  # prompt positions were not drawn
            _add(entries, prob=[None] * len(entries), top_probs=[None] * len(entries))
            return
        drawn = zip(scores["drawn_ids"].tolist(), scores["drawn_probs"].tolist(), strict=True)
        top_probs = [
            [
                self.spelling.numbered(token) | {"prob": p}
                for token, p in zip(ids, probs, strict=True)
                if p > 0
            ]
            for ids, probs in drawn
        ]
        _add(entries, prob=scores["probs"].tolist(), top_probs=top_probs)

    def _add_nucleus(self, entries: list[Json], scores: Scores) -> None:
        sizes, masses = scores["nucleus_sizes"].tolist(), scores["nucleus_masses"].tolist()
        for row, (entry, size, mass) in enumerate(zip(entries, sizes, masses, strict=True)):
            listed = (row, slice(min(size, self.views.nucleus_limit)))
            ids, values = (
                scores["top_ids"][listed].tolist(),
                scores["top_logprobs"][listed].tolist(),
            )
            entry["top_p_logprobs"] = [
                self.spelling.numbered(token)
                | {"logprob": value, "nucleus_prob": min(1.0, math.exp(value) / mass)}
                for token, value in zip(ids, values, strict=True)
            ]
            entry["nucleus"] = {"size": size, "mass": mass, "truncated": size > len(ids)}
            entry["in_top_p"] = bool(scores["ranks"][row] <= size)

    def _add_watched(self, entries: list[Json], scores: Scores) -> None:
        for row, entry in enumerate(entries):
            entry["watched"] = watched = [
                self.spelling.numbered(token) for token in self.views.watched
            ]
            ranks = scores["watched_ranks"][row]
            _add(watched, logprob=json_floats(scores["watched_logprobs"][row]), rank=ranks.tolist())
            if self.views.nucleus_p is not None:
                _add(watched, in_top_p=(ranks <= scores["nucleus_sizes"][row]).tolist())
            if "watched_probs" in scores:
                _add(watched, prob=scores["watched_probs"][row].tolist())
            elif self.views.post_sampling:
                _add(watched, prob=[None] * len(watched))


def _listed_counts(scores: Scores) -> list[int]:
    counts: list[int] = (scores["listed_ids"] >= 0).sum(axis=1).tolist()
    return counts


def _add(objects: list[Json], **columns: Sequence[object]) -> None:
    for name, values in columns.items():
        for target, value in zip(objects, values, strict=True):
            target[name] = value
