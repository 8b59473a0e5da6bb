"""The top-k, the log-sum-exp and the moments of each row of logits.

One thread takes a whole row, in an order that only its length decides.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from logprobe_workers.engine.kernels.distributions import UNDERFLOW, Distributions, best_tokens
from logprobe_workers.engine.kernels.x86.compiling import parallel, serial, thread_rows
from logprobe_workers.engine.kernels.x86.functions import exp, maximum, sum_lanes
from logprobe_workers.engine.kernels.x86.simd import (
    LANES,
    address,
    count_bits,
    lane,
    lanes_less,
    load,
    max_lane,
    offset,
    splat,
    store,
)

_MOST_INSERTED = 32  # a longer list is found faster by sorting
_PARTIAL_SUM = 16 * LANES  # summed in float32; a longer sum would drop the smallest terms


def summarise(logits: Tensor, count: int) -> tuple[Distributions, Tensor, Tensor]:
    rows, size = logits.shape
    kept = min(count, size) if count <= _MOST_INSERTED else 1
    arrays = np.empty((rows, kept), np.float32), np.empty((rows, kept), np.int64)
    log_sums = np.empty((rows, 1), np.float32)
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    memory = logits.as_strided([(rows - 1) * logits.stride(0) + size], [1]).numpy()
    _summarise(torch.get_num_threads(), memory, logits.stride(0), size, *arrays, log_sums)
    best, ids = map(torch.from_numpy, arrays)
    if count > _MOST_INSERTED:
        best, ids = best_tokens(logits, count)
    return Distributions(logits, best[:, :1], torch.from_numpy(log_sums), exponentiate), best, ids


def exponentiate(scores: Tensor) -> Tensor:
    if not scores.is_contiguous():
        raise ValueError("The scores must be contiguous.")
    moments = np.empty((len(scores), 3), np.float32)
    _exponentiate(torch.get_num_threads(), scores.numpy(), moments)
    return torch.from_numpy(moments)


@parallel
def _summarise(memory: Any, stride: int, size: int, best: Any, ids: Any, log_sums: Any) -> None:
    for row in thread_rows(len(best)):
        logits = memory[row * stride :][:size]
        _find_best(logits, best[row], ids[row])
        log_sums[row, 0] = _log_sum(logits, best[row, 0])


@serial
def _find_best(row: Any, best: Any, ids: Any) -> None:
    floor, found, last = splat(floor_of_best(row, len(best))), 0, len(best) - 1
    for begin in range(0, len(row), LANES):
        candidates = (1 << min(LANES, len(row) - begin)) - 1  # a bit for each lane
        if begin + LANES <= len(row):
            logits = load(offset(address(row), begin))
            if found > last:
                candidates = lanes_less(splat(best[last]), logits)
            else:
                candidates ^= lanes_less(logits, floor)
        while candidates:
            token = begin + count_bits((candidates & -candidates) - 1)
            candidates &= candidates - 1
            if found <= last or row[token] > best[last]:
                place = min(found, last)
                while place > 0 and row[token] > best[place - 1]:  # a tie stays behind
                    best[place], ids[place] = best[place - 1], ids[place - 1]
                    place -= 1
                best[place], ids[place] = row[token], token
                found += 1


@serial
def floor_of_best(row: Any, count: int) -> Any:
    """Returns a lower bound on the `count` best logits that few others reach: the row is split
    into 4 * LANES groups, and this is the `count`-th largest of their maxima, if any."""
    a = b = c = d = splat(-np.inf)
    for begin in range(0, len(row) - 4 * LANES + 1, 4 * LANES):
        at = offset(address(row), begin)
        a, b = maximum(a, load(at)), maximum(b, load(offset(at, LANES)))
        c, d = maximum(c, load(offset(at, 2 * LANES))), maximum(d, load(offset(at, 3 * LANES)))
    if count == 1:
        return max_lane(maximum(maximum(a, b), maximum(c, d)))
    floor = np.float32(-np.inf)
    for peaks in (a, b, c, d):
        for place in range(LANES):
            peak, below = lane(peaks, place), 0
            for others in (a, b, c, d):
                below += count_bits(lanes_less(others, splat(peak)))
            floor = max(floor, peak if 4 * LANES - below >= count else floor)
    return floor


@serial
def _log_sum(row: Any, peak: float) -> float:
    whole, mass = len(row) - len(row) % LANES, 0.0
    for begin in range(0, whole, _PARTIAL_SUM):
        sums = splat(0)
        for at in range(begin, min(begin + _PARTIAL_SUM, whole), LANES):
            sums = sums + exp(load(offset(address(row), at)) - splat(peak))
        mass += sum_lanes(sums)
    for token in range(whole, len(row)):
        mass += np.exp(row[token] - peak)
    return float(np.log(mass))


@parallel
def _exponentiate(all_scores: Any, moments: Any) -> None:
    for row in thread_rows(len(moments)):
        scores = all_scores[row]
        whole = len(scores) - len(scores) % LANES
        mass = first = second = 0.0  # the sums of the weights, times the scores' powers
        for begin in range(0, whole, _PARTIAL_SUM):
            masses = firsts = seconds = splat(0)
            for at in range(begin, min(begin + _PARTIAL_SUM, whole), LANES):
                place = offset(address(scores), at)
                finite = maximum(load(place), splat(UNDERFLOW))
                weights = exp(finite)
                store(place, weights)
                terms = weights * finite
                masses, firsts, seconds = masses + weights, firsts + terms, seconds + terms * finite
            mass += sum_lanes(masses)
            first += sum_lanes(firsts)
            second += sum_lanes(seconds)
        for token in range(whole, len(scores)):
            score = max(np.float64(scores[token]), UNDERFLOW)
            scores[token] = np.exp(score)
            mass += scores[token]
            first += scores[token] * score
            second += scores[token] * score * score
        mean = first / mass
        moments[row, 0], moments[row, 1] = np.log(mass), mean
        moments[row, 2] = second / mass - mean * mean
