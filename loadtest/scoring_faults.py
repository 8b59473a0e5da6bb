"""Score twelve zstd shards on a Ray cluster of two nodes on this machine, and kill a worker, a node
and the driver on the way. One shard has a bad row, one is broken and one is empty. The same command
must then finish, with the tables of a run in one process. The exit status says whether it did."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import Any

import psutil
import pyarrow.parquet as pq

from loadtest import flags, instant_model, text
from loadtest.processes import process_tree
from loadtest.scoring import save_zstd, started_score, stored_rows
from serve_app.cluster import embedded_ray, private_ray, quiet_ray

_SHARDS, _BAD_ROW, _BROKEN, _EMPTY = 12, 2, 5, 8
_PATIENCE_SECONDS = 900


def _save_shards(folder: Path, rows: int) -> int:
    """Returns how many rows can be read."""
    folder.mkdir()
    random = Random(0)
    for shard in range(_SHARDS):
        numbers = range(shard * rows, (shard + (shard != _EMPTY)) * rows)
        own = [{"id": number, "text": text.sentences(random, 40)} for number in numbers]
        if shard == _BAD_ROW:
            own[rows // 2]["text"] = ""
        save_zstd(path := folder / f"{shard:02}.jsonl.zst", own)
        if shard == _BROKEN:
            path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    return (_SHARDS - 2) * rows


def _wait_for(condition: Callable[[], object], run: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while run.poll() is None and time.monotonic() < deadline:
        with suppress(FileNotFoundError):  # a finished output's parts are removed
            if condition():
                return
        time.sleep(0.1)
    sys.exit("The run has ended or stalled before its faults. If it was too quick, raise --rows.")


def _processes(node: Any) -> list[psutil.Process]:
    return process_tree(node.all_processes["raylet"][0].process.pid)


def _scorers(node: Any) -> list[psutil.Process]:
    """Returns the node's actors that are at work on a part."""
    found = []
    for process in _processes(node):
        with suppress(psutil.NoSuchProcess):
            if "PartScorer" in " ".join(process.cmdline()):
                found.append(process)
    return found


def _disturb(cluster: Any, command: list[object], output: Path, rows: int) -> None:
    [second], head = cluster.worker_nodes, cluster.head_node
    with started_score(command) as run:

        def after(share: float, fault: str, node: Any) -> None:
            _wait_for(lambda: stored_rows(output) >= share * rows and _scorers(node), run)
            print(f"Killing {fault} at {stored_rows(output)} of {rows} rows.", flush=True)

        after(0.1, "a worker", head)
        _scorers(head)[0].kill()
        after(0.3, "a node", second)
        processes = _processes(second)
        cluster.remove_node(second, allow_graceful=False)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        after(0.6, "the driver", head)
        run.kill()


def _finish(command: list[object]) -> None:
    with started_score(command, stderr=subprocess.PIPE) as run:
        told = run.communicate()[1].decode()
    print(told, end="")
    if run.returncode != 2 or f"{_BROKEN:02}.jsonl.zst is a damaged" not in told:
        sys.exit("The run should have ended by naming the broken shard.")


def _compare(ours: Path, alone: Path, rows: int) -> None:
    names = [sorted(path.name for path in own.glob("*.parquet")) for own in (ours, alone)]
    table, expected = pq.read_table(ours), pq.read_table(alone)
    if names[0] != names[1] or not table.equals(expected):
        sys.exit("The tables differ from those of one process.")
    if not len(table) == len(table["id"].unique()) == rows:
        sys.exit("A row is lost or repeated.")
    print(f"All {rows} rows are there once, in {len(names[0])} tables, with one process's bits.")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = flags.create_parser("scoring_faults", __doc__)
    parser.add_argument("--rows", type=int, default=250, help="in a shard (250)")
    options = parser.parse_args(arguments)
    # Ray's socket paths must be short, and a folder of its own hides the cluster from `auto`.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as root:
        os.environ["RAY_TMPDIR"], folder = root, Path(root)
        rows = _save_shards(folder / "data", options.rows)
        instant_model.save(folder / "model", width=64, layers=2)
        command: list[object] = [folder / "data/*.zst", "--local", folder / "model", "--top-k", 2]
        quiet_ray.prepare()
        private_ray.start_fewer_processes(has_runtime_envs=False)
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        node: dict[str, Any] = {"num_cpus": 1, "object_store_memory": 128 << 20}
        try:
            cluster.add_node(include_dashboard=False, **node)
            cluster.add_node(**node)
            on_ray = [*command, "--workers", 2, "--ray-address", cluster.address]
            _disturb(cluster, [*on_ray, "-o", folder / "ours"], folder / "ours", rows)
            _finish([*on_ray, "-o", folder / "ours"])
        finally:
            cluster.shutdown()
            embedded_ray.stop()
        _finish([*command, "-o", folder / "alone"])
        _compare(folder / "ours", folder / "alone", rows)


if __name__ == "__main__":
    main()
