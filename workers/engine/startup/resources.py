"""Sizes the pools and the context window from the memory that is free, and allocates the pools."""

import logging
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import psutil
import torch

from logprobe_workers.engine.pools import Costs, Pools, table_rows
from logprobe_workers.engine.runners.runner import GraphError, ModelRunner
from logprobe_workers.engine.scheduling import score_cache
from logprobe_workers.engine.startup.failures import one_line
from logprobe_workers.machine import cgroup_numbers
from logprobe_workers.messages.errors import StartupError

if TYPE_CHECKING:  # the device benchmark runs without pydantic
    from logprobe_workers.messages.options import ModelOptions

logger = logging.getLogger(__name__)

_MOST_SLOTS = 2_000_000
_MOST_FOR_A_WINDOW = 0.85  # of the free memory, unless the options name a fraction
# The window is in the fingerprint, which a little more memory should not change.
_WINDOW_STEP = 1024
_SLOTS_PER_SLIDING_SLOT = 4
_WINDOWS_KEPT = 16  # in the sliding-window pool at least, where memory allows
_FEWEST_STATES = 6
_HOST_BYTES_PER_SLOT = 48 + score_cache.BYTES_PER_SLOT  # the tree's, and the tables'


@dataclass(frozen=True)
class Memory:
    free: Callable[["ModelOptions"], int]  # what one rank of one replica may still take
    fraction: float  # of that for the cache, unless the options say otherwise
    usual_bytes: int | None = None  # a further bound on that default
    extra_per_slot: int = 0


def _free_on_device(options: "ModelOptions") -> int:
    torch.cuda.empty_cache()
    unused, total = torch.cuda.mem_get_info(0)
    # Replicas that share a GPU may start in any order, so each keeps to its part of the total.
    allowed = int(options.gpu_share * total) - torch.cuda.memory_reserved(0)
    return max(0, min(unused, allowed))


def _free_on_host(options: "ModelOptions") -> int:
    free: int = psutil.virtual_memory().available
    if limit := cgroup_numbers("memory.max"):
        free = min(free, limit[0] - psutil.Process().memory_info().rss)
    return free // options.tensor_parallel_size


DEVICE_MEMORY = Memory(_free_on_device, 0.85)
# The CPU's memory is shared with everything else on the machine.
HOST_MEMORY = Memory(_free_on_host, 0.25, 2 << 30, _HOST_BYTES_PER_SLOT)


def plan_pools(
    options: "ModelOptions", memory: Memory, costs: Costs, sliding_window: int, window: int
) -> Pools:
    """Returns the pools' sizes. One whole context window must fit, or a valid request could not
    run; unless the options set it, `window` is shortened until it does."""
    free = memory.free(options)
    budget = int((options.memory_fraction or memory.fraction) * free)
    most = budget if options.memory_fraction else int(_MOST_FOR_A_WINDOW * free)
    most = free if options.cache_slots else most
    costs = replace(costs, slot=costs.slot + memory.extra_per_slot)
    if memory.usual_bytes is not None and options.memory_fraction is None:
        four_windows = 4 * window * (costs.slot + costs.sliding_slot)
        budget = min(budget, max(memory.usual_bytes, four_windows))
    states = _state_count(options.max_sequences, costs.state, budget)
    budget, most = (size - (states + 2) * costs.state for size in (budget, most))
    affordable = most // 2 // max(1, costs.sliding_slot)
    fewest_sliding = max(2 * sliding_window, min(_WINDOWS_KEPT * sliding_window, affordable))

    def sliding_slots(slots: int) -> int:
        return min(slots, max(slots // _SLOTS_PER_SLIDING_SLOT, fewest_sliding))

    def least_bytes(slots: int) -> int:
        return slots * costs.slot + min(slots, fewest_sliding) * costs.sliding_slot

    longest = _most_within(most, least_bytes)
    if (options.cache_slots or 2) > longest:
        raise StartupError(
            f"Too little memory: {free / 2**30:.1f} GiB are free, which hold a cache of "
            f"{longest} tokens" + ("; lower cache_slots." if options.cache_slots else ".")
        )
    window = _fitting_window(options, window, options.cache_slots or longest, free)
    usual = _most_within(budget, lambda n: n * costs.slot + sliding_slots(n) * costs.sliding_slot)
    slots = options.cache_slots or max(window, usual)
    left = (most if options.cache_slots else budget) - slots * costs.slot
    sliding = min(sliding_slots(slots), max(fewest_sliding, left // max(1, costs.sliding_slot)))
    rows = table_rows(options.max_sequences, window)
    return Pools(slots, rows, window, sliding if sliding_window and sliding < slots else 0, states)


def allocate(runner: ModelRunner, pools: Pools) -> None:
    """Allocates the pools. That records the CUDA graphs again, which are dropped if it fails."""
    try:
        runner.allocate(pools)
    except GraphError as error:
        failure = one_line(error.__cause__ or error)
        logger.warning("The engine runs without graphs: %s.", failure)
        runner.backend = replace(runner.backend, graphs=None)
        runner.reason = f"{runner.reason.replace(', graphs', '')}; graphs failed: {failure}"


def _state_count(max_sequences: int, state_bytes: int, budget: int) -> int:
    """Two for each running sequence and some for snapshots, within a third of the budget."""
    if not state_bytes:
        return 0
    return max(_FEWEST_STATES, min(2 * max_sequences + 64, budget // 3 // state_bytes))


def _most_within(size: int, bytes_for: Callable[[int], int]) -> int:
    return max(0, bisect_right(range(_MOST_SLOTS + 1), size, key=bytes_for) - 1)


def _fitting_window(options: "ModelOptions", window: int, longest: int, free: int) -> int:
    if window <= longest:
        return window
    if options.cache_slots is None and longest > _WINDOW_STEP:
        longest -= longest % _WINDOW_STEP
    if options.max_model_len is None:
        return longest
    if options.cache_slots is not None:
        raise StartupError(
            f"cache_slots ({longest}) must be at least the context window ({window}); "
            "raise it or lower max_model_len."
        )
    raise StartupError(
        f"Too little memory for a max_model_len of {window}: with {free / 2**30:.1f} GiB free, "
        f"the longest that fits is {longest}."
    )
