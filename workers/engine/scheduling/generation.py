"""What one sample may draw next, and when it stops: logit bias, grammar and stop rules."""

import secrets
from dataclasses import InitVar, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from logprobe_workers.engine.batch import LogitAdjustment
from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.jobs import GenerationJob
from logprobe_workers.text.replies.splitting import SplitStream
from logprobe_workers.text.replies.stopping import TextStream


@dataclass(eq=False)
class GenerationState:
    """The state of one sample that a sequence generates."""

    job: GenerationJob
    sample: int
    max_tokens: int
    text: TextStream | SplitStream | None  # only where a stop string or a call would end it
    matcher: Any | None  # an llguidance matcher
    special_stops: tuple[int, ...] = ()  # the stop ids that are special tokens
    prompt: InitVar[int] = 0  # its place in the job
    seed: int = field(init=False)
    _failure: Exception | None = None

    def __post_init__(self, prompt: int) -> None:
        seed = self.job.seed_of(prompt)
        self.seed = secrets.randbits(64) if seed is None else seed % 2**64

    @property
    def is_constrained(self) -> bool:
        """Whether every draw needs an `LogitAdjustment`."""
        sampling = self.job.sampling
        return (
            bool(sampling.logit_bias)
            or sampling.allowed_ids is not None
            or self.matcher is not None
        )

    @property
    def is_greedy(self) -> bool:
        """Whether, after `min_tokens`, each token is simply the best of the raw distribution."""
        sampling = self.job.sampling
        return (
            sampling.temperature == sampling.presence_penalty == sampling.frequency_penalty == 0
            and sampling.repetition_penalty == 1
            and not self.is_constrained
        )

    def adjustment(self, generated: int) -> LogitAdjustment:
        """The biases and the mask for the next draw. The matcher must have seen all tokens."""
        sampling, stops = self.job.sampling, self.job.stops
        ids, biases = sampling.bias_arrays
        if generated < stops.min_tokens:
            bans = np.full(len(stops.token_array), -np.inf, np.float32)
            ids, biases = np.concatenate([ids, stops.token_array]), np.concatenate([biases, bans])
        allowed = sampling.allowed_bits
        if self.matcher is not None:
            mask = self._grammar_mask(self.matcher)
            size = min(len(allowed), len(mask))
            allowed = allowed[:size] & mask[:size] if size else mask
        return LogitAdjustment(ids, biases, allowed)

    def _grammar_mask(self, matcher: Any) -> NDArray[np.uint8]:
        """The grammar's token bitmask. A failed matcher allows nothing: raising fails the step."""
        try:
            bits = np.frombuffer(matcher.compute_bitmask(), np.uint8).copy()
        except Exception as error:
            self._failure = error
            return np.zeros(1, np.uint8)
        if matcher.is_error():
            return np.zeros_like(bits)
        stops = self.job.stops.token_array
        if matcher.is_accepting():  # a token that ends the turn is allowed wherever EOS is
            ends = np.array(self.special_stops, np.int64)
            if not self.job.stops.include_in_output:
                np.bitwise_or.at(bits, ends >> 3, (1 << (ends & 7)).astype(np.uint8))
            return bits
        # A stop id would cut the text short, so it waits, unless the grammar must end with it.
        others = bits.copy()
        np.bitwise_and.at(others, stops >> 3, ~(1 << (stops & 7)).astype(np.uint8))
        if not others.any():
            for token in stops[(bits[stops >> 3] >> (stops & 7)) & 1 == 1].tolist():
                if (after := matcher.deep_copy()).consume_token(token) and after.is_accepting():
                    others[token >> 3] |= 1 << (token & 7)
        return others

    def stops_at(self, token: int) -> bool:
        """Whether this token ends the sample. Stop strings and grammars must see every token."""
        stopped = token in self.job.stops.token_ids
        if self.text is not None:
            self.text.push(token)
            stopped |= self.text.is_stopped
        if self.matcher is not None and not stopped:
            if not self.matcher.consume_token(token):
                raise self._grammar_failure()
            stopped = self.matcher.is_stopped()
        return stopped

    def no_token_allowed(self) -> Exception:
        if self._failure is not None:
            return self._failure
        if self.matcher is not None and self.matcher.is_error():
            return self._grammar_failure()
        return RequestError(
            "The grammar, `allowed_token_ids`, `logit_bias` and `min_tokens` together leave no "
            "token to generate."
        )

    def _grammar_failure(self) -> RequestError:
        assert self.job.grammar is not None
        assert self.matcher is not None
        param = self.job.grammar.param
        reason = self.matcher.get_error().partition("\n")[0][:200]
        return RequestError(f"`{param}` could not be followed to its end: {reason}", param)
