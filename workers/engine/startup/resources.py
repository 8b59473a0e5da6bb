"""Sizes the slot pool from the memory that is free."""

import psutil
import torch

from workers.engine.scheduling import score_cache
from workers.engine.startup.cpu import cgroup_numbers
from workers.messages.errors import StartupError
from workers.messages.options import ModelOptions

_MEMORY_FRACTION = {"cpu": 0.25, "cuda": 0.85}
_USUAL_CPU_BYTES = 2 << 30  # the CPU's memory is shared with everything else on the machine
_MOST_SLOTS = 2_000_000
_HOST_BYTES_PER_SLOT = 220 + score_cache.BYTES_PER_SLOT  # a tree node is mostly Python objects


def free_memory(device: torch.device, options: ModelOptions) -> int:
    """What one rank of one replica may still take."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        unused, total = torch.cuda.mem_get_info(device)
        # Replicas that share a GPU may start in any order, so each keeps to its part of the total.
        own_part = int(options.gpu_share * total) - torch.cuda.memory_reserved(device)
        return max(0, min(unused, own_part))
    free: int = psutil.virtual_memory().available
    if limit := cgroup_numbers("memory.max"):
        free = min(free, limit[0] - psutil.Process().memory_info().rss)
    return free // options.tensor_parallel_size


def slot_count(
    options: ModelOptions, device: torch.device, bytes_per_slot: int, window: int
) -> int:
    """How many slots to allocate. One whole window must fit, or a legal request could not run."""
    free = free_memory(device, options)
    slot_bytes = bytes_per_slot + (_HOST_BYTES_PER_SLOT if device.type == "cpu" else 0)
    if options.cache_slots is not None and options.cache_slots < window:
        raise StartupError(
            f"cache_slots ({options.cache_slots}) must be at least the context window ({window}); "
            "raise it or lower max_model_len."
        )
    fraction = options.memory_fraction or _MEMORY_FRACTION[device.type]
    wanted = min(int(fraction * free) // slot_bytes, _MOST_SLOTS)
    if device.type == "cpu" and options.memory_fraction is None:
        wanted = min(wanted, max(_USUAL_CPU_BYTES // slot_bytes, 4 * window))
    slots = options.cache_slots or max(window, wanted)
    if slots * slot_bytes > free:
        raise StartupError(
            f"Too little memory: a cache of {slots} tokens needs {slots * slot_bytes / 2**30:.1f} "
            f"GiB and {free / 2**30:.1f} GiB are free; lower "
            f"{'cache_slots' if options.cache_slots else 'max_model_len'}."
        )
    return slots
