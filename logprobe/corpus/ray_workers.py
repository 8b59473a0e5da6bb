"""A corpus's work on Ray Data: tasks read the parts, and actors with an engine each score them.

Ray Data places them, holds the readers back, and repeats the work of a worker that dies. The rows
of these data sets are whole tasks and parts, pickled, so that an input's own types stay out of it.
"""

import logging
import os
import pickle
import threading
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, nullcontext
from functools import partial
from typing import Any

import pyarrow as pa
import ray
import ray.data

from logprobe.corpus.job import Job, Progress
from logprobe.corpus.shards import Failure, Shard, Survey, read_parts, survey
from logprobe.errors import LogprobeError
from logprobe.files.readers.locations import Location
from logprobe.files.resuming.marker import Pinned
from logprobe.runs.row_scorer import Description, RowScorer
from logprobe_workers.machine import available_cores, requested_threads

_QUEUED_BYTES = 8 << 20  # of parts that are read and not yet scored, for each worker
# With none, Ray would not spread the workers over the nodes. With whole cores, those of a lost node
# could not start again on the others.
_RESERVED_CPUS = 0.001


class RayWorkers:
    def __init__(self, flags: Namespace) -> None:
        self._flags, self._resources = place_engines(flags)
        gpus = ray.cluster_resources().get("GPU", 0)
        if flags.ray_address is None and flags.workers * self._resources["num_gpus"] > gpus:
            raise LogprobeError(f"Each of --workers needs a GPU, and this machine has {gpus:g}.")
        _configure(flags.workers)

    def describe(self, pinned: Pinned | None) -> Description:
        # The driver may have neither a GPU nor the memory. This process ends, and frees its own.
        task = ray.remote(max_calls=1, **self._resources)(_describe)
        described: Description = _raised(ray.get(task.remote(self._flags, pinned)))
        return described

    def survey(self, tasks: list[tuple[str, Location]]) -> Iterator[Survey | Failure]:
        return _collect(self._read(tasks, partial(survey, self._flags)))

    def score(
        self, job: Job, tasks: list[tuple[Shard, list[range]]]
    ) -> Iterator[Progress | Failure]:
        parts = self._read(tasks, partial(read_parts, self._flags))
        count = min(self._flags.workers, sum(len(spans) for _, spans in tasks))
        scored = parts.map_batches(
            _PartScorer,
            fn_constructor_args=(self._flags, job),
            batch_size=None,
            batch_format="pyarrow",
            compute=engine_pool(count),
            **self._resources,
        )
        return _collect(scored)

    def _read(self, tasks: list[Any], read: Callable[[Any], Iterable[object]]) -> Any:
        def read_inputs(batch: pa.Table) -> Iterator[pa.Table]:
            for task in _unpacked(batch):
                yield from map(_packed, read(task))

        return ray.data.from_arrow(list(map(_packed, tasks))).map_batches(
            read_inputs,
            batch_size=None,
            batch_format="pyarrow",
            compute=ray.data.TaskPoolStrategy(size=min(self._flags.workers, len(tasks))),
            # With the scorers' resources, Ray would fuse the two, and then split no input.
            num_cpus=2 * _RESERVED_CPUS,
        )


def place_engines(flags: Namespace) -> tuple[Namespace, dict[str, Any]]:
    """Returns the flags for a worker's engine, and the resources that it reserves."""
    cluster = ray.cluster_resources()
    on_gpus = flags.device == "cuda" or (flags.device != "cpu" and cluster.get("GPU", 0) > 0)
    nodes = [node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]]
    cores = sum(nodes) if len(nodes) > 1 else min(available_cores(), sum(nodes))
    threads = max(1, int(min(cores // flags.workers, min(filter(None, nodes), default=1))))
    changes = {
        "device": "cuda" if on_gpus else "cpu",
        "threads": flags.threads or requested_threads() or threads,
    }
    for name in ("local", "tokenizer", "chat_template"):  # a worker has another current directory
        if (given := getattr(flags, name)) and os.path.exists(given):
            changes[name] = os.path.abspath(given)
    return Namespace(**vars(flags) | changes), {
        "num_cpus": _RESERVED_CPUS,
        "num_gpus": int(on_gpus),
    }


def engine_pool(size: int) -> Any:
    """Each actor takes two batches at once, so that its engine has work while one is written."""
    return ray.data.ActorPoolStrategy(
        size=size,
        max_concurrent_calls_per_actor=2,
        max_tasks_in_flight_per_actor=2,
        enable_true_multi_threading=True,
    )


class _PartScorer:
    def __init__(self, flags: Namespace, job: Job) -> None:
        self._flags, self._job = flags, job
        self._scorer: RowScorer | None = None
        self._loading, self._scoring = threading.Lock(), threading.Lock()
        with warnings.catch_warnings(action="ignore"):  # Ray warns there of its own old API
            self._has_crashed = ray.get_runtime_context().was_current_actor_reconstructed

    def __call__(self, batch: pa.Table) -> Iterator[pa.Table]:
        try:
            # Not in the constructor: Ray Data gives up the whole run for an actor that dies there.
            with self._loading:
                self._scorer = self._scorer or RowScorer(self._flags, self._job.description.pinned)
            for part in _unpacked(batch):
                with self._scoring if self._has_crashed else nullcontext():
                    outcome = self._job.score(self._scorer, part, self._has_crashed)
                yield _packed(outcome)
        except (LogprobeError, OSError) as error:  # Ray would bury its message in a traceback
            yield _packed(error)


def _describe(flags: Namespace, pinned: Pinned | None) -> Description | Exception:
    try:
        with closing(RowScorer(flags, pinned)) as scorer:
            return scorer.description
    except (LogprobeError, OSError) as error:
        return error


def _configure(workers: int) -> None:
    context = ray.data.DataContext.get_current()
    context.target_max_block_size = 1  # each part is a block, and goes on at once
    context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
        object_store_memory=_QUEUED_BYTES * (workers + 1)
    )
    context.execution_no_progress_timeout_s = -1  # a large model on a CPU may take hours for a part
    context.max_consecutive_actor_init_deaths = 3 * workers
    context.enable_progress_bars = context.print_on_execution_start = False
    context.issue_detectors_config.detectors = []  # they advise on settings that are not the user's
    logging.getLogger("ray.data").setLevel(logging.ERROR)


def _collect(dataset: Any) -> Iterator[Any]:
    for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        yield from map(_raised, _unpacked(batch))


def _raised(value: Any) -> Any:
    if isinstance(value, Exception):
        raise value
    return value


def _packed(value: object) -> pa.Table:
    return pa.table({"pickled": pa.array([pickle.dumps(value)], pa.large_binary())})


def _unpacked(batch: pa.Table) -> list[Any]:
    return list(map(pickle.loads, batch["pickled"].to_pylist())) if batch.num_rows else []
