"""The trials of `logprobe score`, with their commands run in this process and without Ray."""

import json
import os
from contextlib import nullcontext
from copy import copy
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from loadtest import instant_model, scoring, scoring_faults, scoring_tables, text
from logprobe.cli import create_parser
from logprobe.command.checks import check_flags
from logprobe.corpus import job
from serve_app import in_process


@pytest.fixture
def score(local, monkeypatch):
    """Checks a command's flags, and runs it with the tiny model in place of its own."""
    monkeypatch.setattr(text, "sentences", lambda random, count: text.phrase(random))

    def run(*arguments):
        check_flags(flags := create_parser().parse_args(["score", *map(str, arguments)]))
        vars(flags).update(url=local.url, local=None, workers=None, step_tokens=None)
        return flags.run(flags)

    return run


def test_each_workload_scores_its_own_corpus(score, tiny_folder, tmp_path, monkeypatch):
    def measure(commands, folder):
        for command in commands:
            output = tmp_path / str(len(rows))
            assert score(*command, "-o", output) == 0
            rows.append(scoring.stored_rows(output))
        return scoring.Rates(len(commands), 0, 0, 0)

    rows = []
    monkeypatch.setattr(scoring, "measure", measure)
    monkeypatch.setattr(scoring, "_SHARDS", 2)
    monkeypatch.setattr(scoring, "_DOCUMENT_TOKENS", 8)
    monkeypatch.setattr(instant_model, "VOCABULARY", 100)
    for name, scale in {"ids": 0.001, "text": 0.001, "scaling": 0.03}.items():
        (folder := tmp_path / name).mkdir()
        options = SimpleNamespace(scale=scale, model=tiny_folder)
        figures = scoring._WORKLOADS[name](folder, Path(tiny_folder), options)
    assert (rows, figures["share"]) == ([6, 2, 1, 1, 2], 0.5)


def test_a_rate_leaves_out_the_start(tmp_path, monkeypatch):
    """After a start of 100 seconds, the run stores a row of 7 tokens every second."""
    now = 0

    def sleep(_):
        nonlocal now
        now = max(now, 100) + 1
        [output] = tmp_path.iterdir()
        pq.write_table(pa.table({"logprobe": [{"token_count": 7}]}), output / f"{now}.parquet")

    run = SimpleNamespace(pid=os.getpid(), returncode=0, poll=lambda: None if now < 110 else 0)
    process = SimpleNamespace(pid=run.pid, cpu_times=lambda: (now / 7, 0))
    monkeypatch.setattr(scoring, "time", SimpleNamespace(sleep=sleep, monotonic=lambda: now))
    monkeypatch.setattr(scoring, "started_score", lambda _: nullcontext(run))
    monkeypatch.setattr(scoring, "process_tree", lambda _: [process])
    assert scoring.measure([[]], tmp_path) == scoring.Rates(7, 49, 101, 110)


def test_the_trial_of_faults_counts_parts_and_sees_a_lost_row(score, tmp_path, monkeypatch):
    rows = scoring_faults._save_shards(data := tmp_path / "data", 1)
    ours, other = tmp_path / "ours", tmp_path / "other"
    with monkeypatch.context() as patch:
        patch.setattr(job.Job, "finish", lambda _, shard: job.Failure(shard.name, "Killed."))
        score(data, "-o", ours)
    assert (scoring.stored_rows(ours), list(ours.glob("*.parquet"))) == (rows, [])
    assert (score(data, "-o", ours), scoring.stored_rows(ours)) == (2, rows)
    scoring_faults._compare(ours, ours, rows)
    other.mkdir()
    (ours / "00.parquet").rename(other / "00.parquet")
    with pytest.raises(SystemExit, match="A row is lost"):
        scoring_faults._compare(ours, ours, rows)
    with pytest.raises(SystemExit, match="The tables differ"):
        scoring_faults._compare(ours, other, rows)


def test_the_tables_are_timed_on_rows_that_no_run_has_seen(local, tiny_folder, monkeypatch, capsys):
    files, run = [], scoring_tables.run_command

    def noting(command):
        files.append(Path(command[1]).read_text())
        return run(command)

    workers = copy(local.workers)
    workers.engine = copy(workers.engine)
    workers.engine.close = lambda: None
    monkeypatch.setattr(in_process, "load_workers", lambda options: workers)
    monkeypatch.setattr(scoring_tables, "run_command", noting)
    monkeypatch.setattr(scoring_tables, "_TURNS", 1)
    scoring_tables.main(["cost", "--model", tiny_folder, "--scale", "0.01"])
    assert {"word_rows_cost", "label_columns_cost"} <= json.loads(capsys.readouterr().out).keys()
    assert (len(set(files)), len({file[2:] for file in files})) == (6, 1)
