"""Sizes the slot pool from the memory that is free."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from workers.engine.scheduling import score_cache
from workers.machine import cgroup_numbers
from workers.messages.errors import StartupError

if TYPE_CHECKING:  # the device benchmark runs without pydantic
    from workers.messages.options import ModelOptions

_MOST_SLOTS = 2_000_000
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
    own_part = int(options.gpu_share * total) - torch.cuda.memory_reserved(0)
    return max(0, min(unused, own_part))


def _free_on_host(options: "ModelOptions") -> int:
    import psutil  # which the device benchmark does without, on a GPU

    free: int = psutil.virtual_memory().available
    if limit := cgroup_numbers("memory.max"):
        free = min(free, limit[0] - psutil.Process().memory_info().rss)
    return free // options.tensor_parallel_size


DEVICE_MEMORY = Memory(_free_on_device, 0.85)
# The CPU's memory is shared with everything else on the machine.
HOST_MEMORY = Memory(_free_on_host, 0.25, 2 << 30, _HOST_BYTES_PER_SLOT)


def slot_count(options: "ModelOptions", memory: Memory, bytes_per_slot: int, window: int) -> int:
    """How many slots to allocate. One whole window must fit, or a legal request could not run."""
    free, slot_bytes = memory.free(options), bytes_per_slot + memory.extra_per_slot
    if options.cache_slots is not None and options.cache_slots < window:
        raise StartupError(
            f"cache_slots ({options.cache_slots}) must be at least the context window ({window}); "
            "raise it or lower max_model_len."
        )
    fraction = options.memory_fraction or memory.fraction
    wanted = min(int(fraction * free) // slot_bytes, _MOST_SLOTS)
    if memory.usual_bytes is not None and options.memory_fraction is None:
        wanted = min(wanted, max(memory.usual_bytes // slot_bytes, 4 * window))
    slots = options.cache_slots or max(window, wanted)
    if slots * slot_bytes > free:
        raise StartupError(
            f"Too little memory: a cache of {slots} tokens needs {slots * slot_bytes / 2**30:.1f} "
            f"GiB and {free / 2**30:.1f} GiB are free; lower "
            f"{'cache_slots' if options.cache_slots else 'max_model_len'}."
        )
    return slots
