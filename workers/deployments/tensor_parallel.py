"""A replica whose weights are split over several processes. Importing this loads no torch."""

from typing import TYPE_CHECKING, Any

from logprobe_workers.deployments.imports import lasting_imports
from logprobe_workers.messages.options import ModelOptions

if TYPE_CHECKING:
    from logprobe_workers.engine.loop import Engine

# Ray refuses an empty bundle, and whole cores would keep a small machine from starting.
_TOKEN_CPU = 0.001


def deployment_options(size: int, on_gpu: bool) -> dict[str, Any]:
    """Serve options that give each rank a bundle, all on one node. The replica is rank 0."""
    bundle = {"CPU": _TOKEN_CPU} | ({"GPU": 1} if on_gpu else {})
    return {
        "ray_actor_options": {"num_cpus": _TOKEN_CPU, "num_gpus": int(on_gpu)},
        "placement_group_bundles": [dict(bundle) for _ in range(size)],
        "placement_group_strategy": "STRICT_PACK",
    }


def load_sharded_engine(options: ModelOptions) -> "Engine":
    """Start the other ranks in this replica's placement group, and load the model on all."""
    with lasting_imports():
        from logprobe_workers.deployments.ranks import load_engine

    return load_engine(options)
