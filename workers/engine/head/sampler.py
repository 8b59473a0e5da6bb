"""Draws next tokens for a batch of sequences with different settings.

Order: bias and penalties, grammar, temperature, top-k, top-p, min-p.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from workers.engine.kernels.reference.distribution import nucleus, sort_descending
from workers.engine.scheduling.sequence import Continuation, Sequence, grammar_failure
from workers.messages.errors import RequestError
from workers.messages.jobs import Sampling

_BLOCK = 256
_SMALLEST_TEMPERATURE = 1e-30  # still positive in float32


@dataclass(frozen=True)
class Draws:
    tokens: Tensor  # [rows]; -1 where the settings allow no token at all
    probs: Tensor  # [rows, vocabulary], what the tokens were drawn from


def draw(logits: Tensor, sequences: list[Sequence]) -> Draws:
    """`logits` [rows, vocabulary] are overwritten."""
    settings = [_continuation(sequence).job.sampling for sequence in sequences]
    for row, sequence in zip(logits, sequences, strict=True):
        _adjust(row, sequence)
    peaks = logits.amax(-1, keepdim=True)
    possible = peaks > -torch.inf
    scores = logits.sub_(peaks).masked_fill_(~possible, 0)

    def temperatures(last: bool) -> Tensor:
        values = [
            max(s.temperature, _SMALLEST_TEMPERATURE)
            if s.temperature and s.temperature_last == last
            else 1.0
            for s in settings
        ]
        return scores.new_tensor(values)[:, None]

    scores /= temperatures(last=False)
    _truncate(scores, settings)
    if any(setting.temperature_last for setting in settings):
        scores /= temperatures(last=True)
    weights = scores.exp_()
    probs = weights.div_(weights.sum(-1, keepdim=True))
    return Draws(_gumbel_max(probs, sequences).masked_fill_(~possible[:, 0], -1), probs)


def no_token_allowed(sequence: Sequence) -> RequestError:
    continuation = _continuation(sequence)
    if continuation.matcher is not None and continuation.matcher.is_error():
        return grammar_failure(continuation)
    return RequestError(
        "The grammar, `allowed_token_ids`, `logit_bias` and `min_tokens` together leave no token "
        "to generate."
    )


def _continuation(sequence: Sequence) -> Continuation:
    assert sequence.continuation is not None
    return sequence.continuation


def _adjust(row: Tensor, sequence: Sequence) -> None:
    continuation = _continuation(sequence)
    sampling, stops, device = continuation.job.sampling, continuation.job.stops, row.device
    if sampling.logit_bias:
        ids, biases = (torch.as_tensor(array, device=device) for array in sampling.bias_arrays)
        row.index_add_(0, ids, biases)
    if sampling.repetition_penalty != 1:
        seen = torch.as_tensor(np.unique(sequence.tokens[: sequence.length]), device=device)
        values, penalty = row[seen], sampling.repetition_penalty
        row[seen] = torch.where(values < 0, values * penalty, values / penalty)
    if sampling.presence_penalty or sampling.frequency_penalty:
        generated = sequence.tokens[sequence.given : sequence.length]
        repeated, counts = np.unique(generated, return_counts=True)
        penalties = sampling.presence_penalty + sampling.frequency_penalty * counts
        row[torch.as_tensor(repeated, device=device)] -= row.new_tensor(penalties)
    if sequence.generated_count < stops.min_tokens and stops.token_ids:
        row[torch.as_tensor(stops.token_array, device=device)] = -torch.inf
    if sampling.allowed_ids is not None:
        banned = np.ones(len(row), np.bool_)
        banned[sampling.allowed_array] = False
        row.masked_fill_(torch.as_tensor(banned, device=device), -torch.inf)
    if continuation.matcher is not None:
        mask = np.frombuffer(continuation.matcher.compute_bitmask(), np.uint8)
        banned = np.unpackbits(mask, count=len(row), bitorder="little") == 0
        banned |= continuation.matcher.is_error()  # raising here would undo everyone's step
        row.masked_fill_(torch.as_tensor(banned, device=device), -torch.inf)


def _truncate(scores: Tensor, settings: list[Sampling]) -> None:
    """Apply top-k, top-p and min-p to scores whose largest is 0. Greedy is a top-k of 1."""
    size = scores.shape[1]
    top_k = [1 if s.temperature == 0 else min(s.top_k or size, size) for s in settings]
    rows = [row for row, s in enumerate(settings) if top_k[row] < size or s.top_p < 1]
    if rows:
        part, width = scores[rows], max(top_k[row] for row in rows)
        ordered = sort_descending(part) if width > size // 8 else part.topk(width).values
        counts = torch.tensor([top_k[row] for row in rows], device=scores.device)[:, None]
        places = torch.arange(ordered.shape[1], device=scores.device)
        ordered.masked_fill_(places >= counts, -torch.inf)
        top_p = [[settings[row].top_p] for row in rows]
        counts, _ = nucleus(ordered, scores.new_tensor(top_p, dtype=torch.float64))
        cut = ordered.gather(1, counts - 1)
        # Of the tokens level with the cut, the lowest ids fill the places that are left.
        level, places_left = part == cut, counts - (ordered > cut).sum(-1, keepdim=True)
        dropped = (part < cut) | (level & (level.cumsum(-1, dtype=torch.int32) > places_left))
        scores[rows] = part.masked_fill_(dropped, -torch.inf)
    if any(setting.min_p for setting in settings):
        floors = scores.new_tensor([setting.min_p for setting in settings]).log_()[:, None]
        scores.masked_fill_(scores < floors, -torch.inf)


def _gumbel_max(probs: Tensor, sequences: list[Sequence]) -> Tensor:
    """Draw a block of the vocabulary, then a token in it, each by the Gumbel-max rule.

    Packing moves logits by float noise. That shifts every boundary of a cumulative sum, but
    hardly ever changes an argmax. Two levels need a few hundred random numbers instead of one per
    token, so they can be float64 and come from the host, the same for every device.
    """
    blocks = torch.nn.functional.pad(probs, (0, -probs.shape[1] % _BLOCK))
    blocks = blocks.unflatten(1, (-1, _BLOCK))  # [rows, blocks, block]
    noise = np.empty((len(sequences), _BLOCK + blocks.shape[1]))
    for row, sequence in enumerate(sequences):
        continuation = _continuation(sequence)
        key = np.random.SeedSequence(
            continuation.seed, spawn_key=(continuation.sample, sequence.length)
        )
        noise[row] = np.random.default_rng(key).gumbel(size=noise.shape[1])
    gumbel = torch.as_tensor(noise, device=probs.device)
    block = (blocks.sum(-1).log_() + gumbel[:, _BLOCK:]).argmax(-1)
    inside = blocks[torch.arange(len(block), device=probs.device), block]
    tokens: Tensor = block * _BLOCK + (inside.log_() + gumbel[:, :_BLOCK]).argmax(-1)
    return tokens
