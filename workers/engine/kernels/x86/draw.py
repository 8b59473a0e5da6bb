"""Draws the reference sampler's tokens from its noise, with quickselect in place of a sort."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from logprobe_workers.engine.batch import NO_TOKEN, SamplingArrays
from logprobe_workers.engine.kernels.interface import Upload
from logprobe_workers.engine.kernels.reference import noise
from logprobe_workers.engine.kernels.reference.draw import BLOCK, SMALLEST_TEMPERATURE
from logprobe_workers.engine.kernels.x86.compiling import (
    inlined,
    parallel,
    serial,
    thread_count,
    thread_id,
)
from logprobe_workers.engine.kernels.x86.functions import exp, maximum, sum_lanes
from logprobe_workers.engine.kernels.x86.simd import (
    LANES,
    address,
    load,
    max_lane,
    offset,
    splat,
    store,
)
from logprobe_workers.engine.kernels.x86.summary import floor_of_best

_split_mix, _uniform = inlined(noise.split_mix), inlined(noise.uniform)


def draw(
    logits: Tensor, settings: SamplingArrays, upload: Upload, probs: Tensor | None = None
) -> Tensor:
    (rows, size), threads = logits.shape, torch.get_num_threads()
    blocks, busy, tokens = -(-size // BLOCK), min(threads, rows), np.empty(rows, np.int64)
    scratch = (  # for each thread that has a row
        np.empty((busy, 2, blocks * BLOCK), np.float32),
        np.empty((busy, 2, size + 1), np.int32),
        np.empty((busy, blocks)),
    )
    wanted = np.empty((0, size), np.float32) if probs is None else probs.zero_().numpy()
    _draw(threads, np.ascontiguousarray(logits.numpy()), settings, scratch, tokens, wanted)
    return torch.from_numpy(tokens)


@parallel
def _draw(logits: Any, all_settings: Any, scratch: Any, tokens: Any, probs: Any) -> None:
    thread, size, (floats, integers, masses) = thread_id(), logits.shape[1], scratch
    for row in range(thread, len(logits), thread_count()):
        scores, weights = floats[thread, 0], floats[thread, 1]
        ids, spare = integers[thread, 0], integers[thread, 1]
        settings = all_settings[row]
        temperature = max(settings.temperature, SMALLEST_TEMPERATURE)
        for token in range(len(scores)):
            scores[token] = logits[row, token] if token < size else -np.inf
        peak = _peak(scores)
        if not np.isfinite(peak):
            tokens[row] = NO_TOKEN
        elif settings.temperature == 0:
            tokens[row] = np.argmax(scores)
            if len(probs):
                probs[row, tokens[row]] = 1
        else:
            before = 1 if settings.temperature_last else temperature
            mass = _exponentiate(scores, peak, before, weights)
            count = _truncate(scores, weights, mass, settings, ids, spare)
            if settings.temperature_last:
                _exponentiate(scores, np.float32(0), temperature, weights)
            tokens[row] = _gumbel_max(weights, ids[:count], _key(settings), masses[thread])
            if len(probs):
                factor = 1 / masses[thread].sum()
                for token in ids[:count]:
                    probs[row, token] = weights[token] * factor


@inlined
def _peak(scores: Any) -> Any:
    peaks = splat(-np.inf)
    for at in range(0, len(scores), LANES):
        peaks = maximum(peaks, load(offset(address(scores), at)))
    return max_lane(peaks)


@inlined
def _exponentiate(scores: Any, peak: float, temperature: float, weights: Any) -> float:
    """Shifts and scales the scores, and returns the sum of their exponentials."""
    mass = 0.0
    for begin in range(0, len(scores), BLOCK):
        sums = splat(0)
        for at in range(begin, begin + BLOCK, LANES):
            place = offset(address(scores), at)
            score = (load(place) - splat(peak)) / splat(temperature)
            store(place, score)
            weight = exp(score)
            store(offset(address(weights), at), weight)
            sums = sums + weight
        mass += sum_lanes(sums)
    return mass


@inlined
def _truncate(scores: Any, weights: Any, mass: float, settings: Any, ids: Any, spare: Any) -> int:
    """Lists the tokens that stay in `ids`, in order, and returns how many they are."""
    size = len(ids) - 1
    has_top_k = 0 < settings.top_k < size
    floor = np.float32(-np.inf)
    if has_top_k:
        floor = np.nextafter(floor_of_best(scores, settings.top_k), floor)
    elif settings.top_p < 1:
        # All tokens below this together hold less than top-p drops.
        floor = np.float32(np.log(0.5 * (1 - settings.top_p) * mass / size))
    count = int(np.int64(0))  # for a literal, numba would compile `_keep_best` once more
    for token in range(size):
        ids[count] = token
        count += scores[token] > floor
    if has_top_k:
        count = _keep_best(scores, None, ids, count, settings.top_k, spare)
        mass = 0.0
        for token in ids[:count]:
            mass += weights[token]
    if settings.top_p < 1:
        count = _keep_best(scores, weights, ids, count, settings.top_p * mass, spare)
    if settings.min_p > 0:
        floor, kept = np.log(np.float32(settings.min_p)), 0
        for token in ids[:count]:
            ids[kept] = token
            kept += scores[token] >= floor
        count = kept
    return count


@serial
def _keep_best(scores: Any, weights: Any, ids: Any, count: int, needed: float, left: Any) -> int:
    """Keeps the fewest best of `ids` whose weights (1 each, without any) reach what is needed.
    Quickselect finds the last score to stay; of the tokens that tie with it, the lowest ids do."""
    source, size, missing = ids, count, float(needed)
    while True:
        # The pivots decide the order of the sums, so they must depend on the row alone.
        pivot = source[_split_mix(np.uint64(count), np.uint64(size)) % np.uint64(size)]
        cut, above, tied, lower = scores[pivot], 0.0, 0.0, 0
        for place in range(size):
            score = scores[source[place]]
            weight = 1.0 if weights is None else np.float64(weights[source[place]])
            above += weight * (score > cut)
            tied += weight * (score == cut)
            lower += score < cut
        goes_up = above > 0 and above >= missing
        if not goes_up and (above + tied >= missing or not lower):
            break
        missing -= 0.0 if goes_up else above + tied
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
def _key(settings: Any) -> Any:
    key = _split_mix(np.uint64(0), settings.seed)
    return _split_mix(_split_mix(key, np.uint64(settings.sample)), np.uint64(settings.length))


@inlined
def _gumbel_max(weights: Any, ids: Any, key: Any, masses: Any) -> int:
    """Draws a block and then a token in it, and leaves the blocks' weights in `masses`. Gumbel
    noise is -log(-log(u)), so the largest weight / -log(u) wins."""
    masses[:] = 0
    for token in ids:
        masses[token // BLOCK] += weights[token]
    block, best = 0, 0.0
    for place in range(len(masses)):
        score = _race_score(masses[place], key, BLOCK + place, best)
        if score > best:
            block, best = place, score
    winner, best = NO_TOKEN, 0.0
    for token in ids[np.searchsorted(ids, block * BLOCK) :]:
        if token >= (block + 1) * BLOCK:
            break
        score = _race_score(weights[token], key, token % BLOCK, best)
        if score > best:
            winner, best = token, score
    return winner


@inlined
def _race_score(weight: float, key: Any, counter: int, best: float) -> float:
    uniform = _uniform(_split_mix(key, np.uint64(counter)))
    # -log(u) is at least 1 - u, which spares most of the logarithms.
    return float(weight / -np.log(uniform)) if weight > best * (1 - uniform) else 0.0
