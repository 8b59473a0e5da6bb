"""Score columns as OpenAI's logprob entries, with the keys that each view adds."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from serve_app.api.pipeline.spelling import Spelling, id_name
from workers.messages.jobs import Views
from workers.messages.reports import Column, Scores

Json = dict[str, Any]

MINUS_INFINITY = -9999.0


def json_floats(column: Column) -> Any:
    """Nested lists of floats that strict JSON can hold."""
    return np.where(column == -np.inf, MINUS_INFINITY, column).tolist()


class EntryWriter:
    def __init__(self, spelling: Spelling, views: Views) -> None:
        self.spelling = spelling
        self.views = views

    def alternatives(self, scores: Scores) -> tuple[list[list[int]], list[list[float]]]:
        """Each position's alternatives: the best tokens, or those that the request named."""
        if self.views.named and len(scores):
            return [list(self.views.named)] * len(scores), json_floats(scores["named_logprobs"])
        best = slice(self.views.top_k)
        return scores["top_ids"][:, best].tolist(), json_floats(scores["top_logprobs"][:, best])

    def keyed_alternatives(self, scores: Scores) -> list[dict[str, float]]:
        """Completions' `top_logprobs`: the token itself, then its alternatives, by spelling."""
        keys, objects = self.spelling.keys, []
        own = zip(scores["ids"].tolist(), json_floats(scores["logprobs"]), strict=True)
        for (token, logprob), ids, values in zip(own, *self.alternatives(scores), strict=True):
            keyed = {keys[token]: logprob}
            for other, value in zip(ids, values, strict=True):
                if other != token:
                    key = keys[other]
                    keyed[id_name(other) if key in keyed else key] = value
            objects.append(keyed)
        return objects

    def entries(
        self, scores: Scores, text_offsets: Sequence[int], byte_offsets: Sequence[int]
    ) -> list[Json]:
        names, data = self.spelling.names, self.spelling.bytes
        own = zip(scores["ids"].tolist(), json_floats(scores["logprobs"]), strict=True)
        entries = [
            {
                "token": names[token],
                "logprob": logprob,
                "bytes": data[token],
                "top_logprobs": [
                    {"token": names[other], "logprob": value, "bytes": data[other]}
                    for other, value in zip(ids, values, strict=True)
                ],
            }
            for (token, logprob), ids, values in zip(own, *self.alternatives(scores), strict=True)
        ]
        if not entries:
            return entries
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

    def prompt_logprobs(self, scores: Scores, top_k: int) -> list[Json | None]:
        """vLLM's shape: null for the first token, then id -> logprob, rank and spelling."""
        positions: list[Json | None] = [None]
        if not len(scores):
            return positions
        own = zip(
            scores["ids"].tolist(),
            json_floats(scores["logprobs"]),
            scores["ranks"].tolist(),
            strict=True,
        )
        best = scores["top_ids"][:, :top_k].tolist(), json_floats(scores["top_logprobs"][:, :top_k])
        names = self.spelling.names
        for first, ids, values in zip(own, *best, strict=True):
            ranked = [first, *zip(ids, values, range(1, len(ids) + 1), strict=True)]
            positions.append(
                {
                    str(token): {"logprob": value, "rank": rank, "decoded_token": names[token]}
                    for token, value, rank in ranked
                }
            )
        return positions

    def _token(self, token: int) -> Json:
        return {
            "id": token,
            "token": self.spelling.names[token],
            "bytes": self.spelling.bytes[token],
        }

    def _add_sampled(self, entries: list[Json], scores: Scores) -> None:
        if "probs" not in scores:  # prompt positions were not drawn
            _add(entries, prob=[None] * len(entries), top_probs=[None] * len(entries))
            return
        drawn = zip(scores["drawn_ids"].tolist(), scores["drawn_probs"].tolist(), strict=True)
        top_probs = [
            [self._token(token) | {"prob": p} for token, p in zip(ids, probs, strict=True) if p > 0]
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
                self._token(token)
                | {"logprob": value, "nucleus_prob": min(1.0, math.exp(value) / mass)}
                for token, value in zip(ids, values, strict=True)
            ]
            entry["nucleus"] = {"size": size, "mass": mass, "truncated": size > len(ids)}
            entry["in_top_p"] = bool(scores["ranks"][row] <= size)

    def _add_watched(self, entries: list[Json], scores: Scores) -> None:
        for row, entry in enumerate(entries):
            entry["watched"] = watched = [self._token(token) for token in self.views.watched]
            ranks = scores["watched_ranks"][row]
            _add(watched, logprob=json_floats(scores["watched_logprobs"][row]), rank=ranks.tolist())
            if self.views.nucleus_p is not None:
                _add(watched, in_top_p=(ranks <= scores["nucleus_sizes"][row]).tolist())
            if "watched_probs" in scores:
                _add(watched, prob=scores["watched_probs"][row].tolist())
            elif self.views.post_sampling:
                _add(watched, prob=[None] * len(watched))


def _add(objects: list[Json], **columns: Sequence[object]) -> None:
    for name, values in columns.items():
        for target, value in zip(objects, values, strict=True):
            target[name] = value
