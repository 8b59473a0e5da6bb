"""One path through the prefix tree: given tokens to score, then perhaps tokens to generate."""

import secrets
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workers.messages.errors import RequestError
from workers.messages.jobs import GenerationJob, Ids, Views
from workers.messages.reports import Scores
from workers.text.stopping import TextStream


@dataclass(eq=False)
class Continuation:
    """The state of one sample that a sequence generates."""

    job: GenerationJob
    sample: int
    max_tokens: int
    text: TextStream | None  # only where there are stop strings to look for
    matcher: Any | None  # an llguidance matcher
    seed: int = field(init=False)

    def __post_init__(self) -> None:
        seed = self.job.sampling.seed
        self.seed = secrets.randbits(64) if seed is None else seed % 2**64


class Sequence:
    def __init__(
        self,
        index: int,
        given: Ids,
        salt: Hashable,
        *,
        score_from: int,
        views: Views,
        continuation: Continuation | None = None,
        feed_last: bool = True,
    ) -> None:
        """Positions from `score_from` are scored. `feed_last=False` spares the last token's
        forward pass, which only a successor would need."""
        room = len(given) + (continuation.max_tokens if continuation else 0)
        self.index = index
        self.salt = salt
        self.views = views
        self.continuation = continuation
        self.feed_last = feed_last
        self.given = self.length = len(given)
        self.tokens: Ids = np.empty(room, np.int64)
        self.tokens[: self.given] = given
        self.slots: Ids = np.empty(room, np.int64)
        self.fed = 0  # tokens that have a slot, which this sequence pins
        self.next_to_score = score_from
        self.computed = 0
        self.scored: list[Scores] = []
        self.generated: list[Scores] = []
        self.reported = False
        self.finish_reason: str | None = None

    @property
    def path(self) -> Ids:
        return self.slots[: self.fed]

    @property
    def unfed(self) -> int:
        return self.length - (not self.feed_last) - self.fed

    @property
    def is_scored(self) -> bool:
        return self.next_to_score >= self.given

    @property
    def generated_count(self) -> int:
        return self.length - self.given

    @property
    def is_decoding(self) -> bool:
        return self.generated_count > 0 and self.unfed <= 1

    def append(self, drawn: Scores) -> None:
        """Take a generated token, and finish if it is the last."""
        continuation = self.continuation
        assert continuation is not None
        token = int(drawn["ids"][0])
        self.tokens[self.length] = token
        self.length += 1
        self.generated.append(drawn)
        stopped = token in continuation.job.stops.token_ids
        if continuation.text is not None:
            continuation.text.push(token)
            stopped |= continuation.text.stopped_by is not None
        if continuation.matcher is not None and not stopped:
            if not continuation.matcher.consume_token(token):
                raise grammar_failure(continuation)
            stopped = continuation.matcher.is_stopped()
        if stopped:
            self.finish_reason = "stop"
        elif self.generated_count == continuation.max_tokens:
            self.finish_reason = "length"


def grammar_failure(continuation: Continuation) -> RequestError:
    assert continuation.job.grammar is not None
    assert continuation.matcher is not None
    param = continuation.job.grammar.param
    reason = continuation.matcher.get_error().partition("\n")[0][:200]
    return RequestError(f"`{param}` could not be followed to its end: {reason}", param)
