"""The reference's draws, from the same noise, with selection in place of a sort."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from logprobe_workers.engine.batch import NO_TOKEN, Settings
from logprobe_workers.engine.kernels.interface import Upload
from logprobe_workers.engine.kernels.reference.draw import BLOCK, SMALLEST_TEMPERATURE
from logprobe_workers.engine.kernels.x86.compiling import inlined, parallel, serial
from logprobe_workers.engine.kernels.x86.functions import exp, larger, total
from logprobe_workers.engine.kernels.x86.noise import fill_uniform
from logprobe_workers.engine.kernels.x86.simd import LANES, address, ahead, lane, load, splat, store


def draw(logits: Tensor, settings: Settings, upload: Upload) -> Tensor:
    tokens = np.empty(len(settings), np.int64)
    threads = min(torch.get_num_threads(), len(settings))
    _draw(np.ascontiguousarray(logits.numpy()), settings, tokens, threads)
    return torch.from_numpy(tokens)


@parallel
def _draw(logits: Any, settings: Any, tokens: Any, threads: int) -> None:
    for thread in prange(threads):
        _draw_rows(logits, settings, tokens, np.int64(thread), threads)


@serial
def _draw_rows(logits: Any, settings: Any, tokens: Any, first: int, step: int) -> None:
    size = logits.shape[1]
    blocks = -(-size // BLOCK)
    scores, weights = np.empty(blocks * BLOCK, np.float32), np.empty(blocks * BLOCK, np.float32)
    ids, spare = np.empty(size + 1, np.int32), np.empty(size + 1, np.int32)
    noise, masses = np.empty(BLOCK + blocks), np.empty(blocks)
    for row in range(first, len(logits), step):
        own = settings[row]
        temperature = max(own.temperature, SMALLEST_TEMPERATURE)
        for token in range(len(scores)):
            scores[token] = logits[row, token] if token < size else -np.inf
        peak = _peak(scores)
        if not np.isfinite(peak):
            tokens[row] = NO_TOKEN
        elif own.temperature == 0:
            tokens[row] = np.argmax(scores)
        else:
            mass = _weigh(scores, peak, 1 if own.temperature_last else temperature, weights)
            count = _truncate(scores, weights, mass, own, ids, spare)
            if own.temperature_last:
                _weigh(scores, 0, temperature, weights)
            fill_uniform(own.seed, own.sample, own.length, noise)
            tokens[row] = _gumbel_max(weights, ids[:count], noise, masses)


@inlined
def _peak(scores: Any) -> Any:
    peaks = splat(-np.inf)
    for at in range(0, len(scores), LANES):
        peaks = larger(peaks, load(ahead(address(scores), at)))
    peak = lane(peaks, 0)
    for place in range(1, LANES):
        peak = max(peak, lane(peaks, place))
    return peak


@inlined
def _weigh(scores: Any, peak: float, temperature: float, weights: Any) -> float:
    """Shifts and scales the scores, and returns the sum of their exponentials."""
    mass = 0.0
    for begin in range(0, len(scores), BLOCK):
        sums = splat(0)
        for at in range(begin, begin + BLOCK, LANES):
            place = ahead(address(scores), at)
            score = (load(place) - splat(peak)) / splat(temperature)
            store(place, score)
            weight = exp(score)
            store(ahead(address(weights), at), weight)
            sums = sums + weight
        mass += total(sums)
    return mass


@inlined
def _truncate(scores: Any, weights: Any, mass: float, own: Any, ids: Any, spare: Any) -> int:
    """Lists the tokens that stay in `ids`, rising, and returns how many they are."""
    size = len(ids) - 1
    has_top_k = 0 < own.top_k < size
    floor = np.float32(-np.inf)
    if own.top_p < 1 and not has_top_k:  # all tokens below this hold less than the nucleus leaves
        floor = np.float32(np.log(0.5 * (1 - own.top_p) * mass / size))
    count = 0
    for token in range(size):
        ids[count] = token
        count += scores[token] > floor
    if has_top_k and own.top_k < count:
        count = _keep_best(scores, None, ids, count, own.top_k, spare)
        mass = 0.0
        for token in ids[:count]:
            mass += weights[token]
    if own.top_p < 1:
        count = _keep_best(scores, weights, ids, count, own.top_p * mass, spare)
    if own.min_p > 0:
        floor, kept = np.log(np.float32(own.min_p)), 0
        for token in ids[:count]:
            ids[kept] = token
            kept += scores[token] >= floor
        count = kept
    return count


@serial
def _keep_best(scores: Any, weights: Any, ids: Any, count: int, needed: float, left: Any) -> int:
    """Keeps the fewest best of `ids` whose weights (1 each, without any) reach what is needed.
    Quickselect finds the last score to stay; of the tokens level with it, the lowest ids do."""
    source, size, missing = ids, count, float(needed)
    while True:
        pivot = source[np.random.randint(size)]
        cut, above, level, lower = scores[pivot], 0.0, 0.0, 0
        for place in range(size):
            score = scores[source[place]]
            weight = 1.0 if weights is None else np.float64(weights[source[place]])
            above += weight * (score > cut)
            level += weight * (score == cut)
            lower += score < cut
        goes_up = above > 0 and above >= missing
        if not goes_up and (above + level >= missing or not lower):
            break
        missing -= 0.0 if goes_up else above + level
        kept, sign = 0, np.float32(1 if goes_up else -1)
        for place in range(size):
            left[kept] = token = source[place]
            kept += sign * scores[token] > sign * cut
        source, size = left, kept
    each = 1.0 if weights is None else np.float64(weights[pivot]) + 1e-300
    ties, kept = int(min(max(1.0, np.ceil((missing - above) / each)), count)), 0
    for place in range(count):
        ids[kept] = token = ids[place]
        is_tie = (scores[token] == cut) & (ties > 0)
        kept += (scores[token] > cut) | is_tie
        ties -= is_tie
    return kept


@inlined
def _gumbel_max(weights: Any, ids: Any, noise: Any, masses: Any) -> int:
    """numpy's Gumbel noise is -log(-log(1 - u)), so the most weight / -log(1 - u) wins."""
    masses[:] = 0
    for token in ids:
        masses[token // BLOCK] += weights[token]
    block, lead = 0, 0.0
    for place in range(len(masses)):
        pace = _pace(masses[place], noise[BLOCK + place], lead)
        if pace > lead:
            block, lead = place, pace
    winner, lead = NO_TOKEN, 0.0
    for token in ids[np.searchsorted(ids, block * BLOCK) :]:
        if token >= (block + 1) * BLOCK:
            break
        pace = _pace(weights[token], noise[token % BLOCK], lead)
        if pace > lead:
            winner, lead = token, pace
    return winner


@inlined
def _pace(weight: float, uniform: float, lead: float) -> float:
    # -log(1 - u) is at least u, which spares most of the logarithms.
    return float(weight / -np.log1p(-uniform)) if weight > lead * uniform else 0.0
