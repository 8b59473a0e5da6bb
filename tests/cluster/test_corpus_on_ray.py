"""A corpus on Ray Data. `loadtest.scoring_faults` also kills a worker, a node and the driver."""

import json
import os
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

from logprobe.cli import main
from logprobe.runs.row_scorer import RowScorer
from tests.support.server import START_SECONDS, Server, recording_proxy, wait_until

pytestmark = pytest.mark.usefixtures("forks")

ROWS = [{"id": n, "text": "" if n == 37 else f"wren {n}", "note": "x" * 4000} for n in range(40)]
FROM_PYTHON = """
import json, subprocess, logprobe.data
with logprobe.data.quiet_ray():
    own = subprocess.Popen("cat", stdin=subprocess.PIPE)
    import ray.data
    rows = ray.data.from_items([json.loads(line) for line in open("rows.jsonl")])
    scored = logprobe.data.score(rows, "model", batch_size=16, top_k=2, cache_slots=512)
    json.dump(scored.take_all(), open("scored.json", "w"))
assert own.poll() is None, "the program's own child has been ended with Ray's"
"""


@pytest.fixture
def alone(tiny_folder, local, tmp_path, monkeypatch):
    """The table of a run in one pass, whose input and model lie in the current directory."""
    monkeypatch.chdir(tmp_path)
    Path("model").symlink_to(tiny_folder)
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    main(["score", "rows.jsonl", "--url", local.url, "--top-k", "2", "-o", "alone.parquet"])
    return pq.read_table("alone.parquet")


@contextmanager
def quietly_run(*arguments):
    """Runs Python. It must ask nothing of the web, and listen only on loopback."""
    # Not under pytest's folder: Ray's socket paths must be short.
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder,
        recording_proxy() as (proxies, heard),
    ):
        # Ray Data's statistics would query a Prometheus on localhost.
        environment = proxies | dict.fromkeys(("no_proxy", "NO_PROXY"), "127.0.0.1")
        environment |= {"RAY_TMPDIR": folder, "HF_HUB_OFFLINE": "1"}
        command = [sys.executable, *arguments]
        run = Server(command, 0, Path(folder, "output.txt"), environment, Path.cwd())
        hosts = set()

        def has_ended():
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                for process in run.descendants():
                    sockets = process.net_connections()
                    hosts.update(s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN)
            return run.process.poll() is not None

        try:
            wait_until(has_ended, START_SECONDS, "the run", longest_pause=1)
            yield run
        finally:
            run.stop()
        assert heard == []
        assert hosts <= {"127.0.0.1", "::ffff:127.0.0.1"}


def test_workers_resume_a_run_with_its_bits(alone, local, monkeypatch):
    score = RowScorer.score

    def until_row_20(self, rows):
        if rows[0].line > 20:
            raise KeyboardInterrupt
        return score(self, rows)

    monkeypatch.setattr(RowScorer, "score", until_row_20)
    command = ["score", "rows.jsonl", "--top-k", "2", "-o", "out/"]
    assert main([*command, "--url", local.url, "--concurrency", "1"]) == 130
    Path("out/.unfinished", "stray.new").write_text("half a part")
    with quietly_run("-m", "logprobe", *command, "--local", "model", "--workers", "2") as run:
        assert run.process.returncode == 1, run.output
        assert "Resuming with 24 of 40 rows scored." in run.output
        assert "rows.jsonl, line 38: The text is empty." in run.output
    assert os.listdir("out") == ["rows.parquet"]
    assert pq.read_table("out").equals(alone)
    assert os.stat("out/rows.parquet").st_mode == os.stat("alone.parquet").st_mode


def test_a_dataset_gets_the_columns_of_a_file(alone):
    with quietly_run("-c", FROM_PYTHON) as run:
        assert run.process.returncode == 0, run.output
    expected = alone.to_pylist()
    expected[37]["logprobe"]["line"] = None
    scored = json.loads(Path("scored.json").read_text())
    assert sorted(scored, key=lambda row: row["id"]) == expected
