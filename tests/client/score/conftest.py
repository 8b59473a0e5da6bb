import json
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import partial

import pytest

from logprobe.cli import main
from logprobe.files.resuming.output import Output
from serve_app import in_process
from tests.support.http import strict_json


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def rows(self):
        return [strict_json(line) for line in self.out.split("\n")[:-1]]

    @property
    def results(self):
        return [row["logprobe"] for row in self.rows]


@pytest.fixture
def score(local, capfd):
    """Runs `logprobe score` in this process, against the tiny model."""

    def run(*arguments, url=local.url):
        capfd.readouterr()
        where = () if "--local" in arguments else ("--url", url)
        status = main(["score", *where, *map(str, arguments)])
        return Outcome(status, *capfd.readouterr())

    return run


@pytest.fixture
def borrowed_engine(local, monkeypatch):
    """Gives --local the shared engine, since loading one for every run would be slow."""
    engine = copy(local.workers.engine)
    engine.close = lambda: None
    workers = copy(local.workers)
    workers.engine = engine
    monkeypatch.setattr(in_process, "load_workers", lambda options: workers)


@pytest.fixture(params=["served", "in process"])
def score_anywhere(request, score, tiny_folder):
    if request.param == "served":
        return score
    request.getfixturevalue("borrowed_engine")
    return partial(score, "--local", tiny_folder)


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture
def interrupt_after_one_row(monkeypatch):
    """In its block, a run over one file is interrupted once it has stored a batch."""
    write = Output.write

    def write_once(self, scored):
        write(self, scored)
        raise KeyboardInterrupt

    @contextmanager
    def interrupting():
        with monkeypatch.context() as patch:
            patch.setattr(Output, "write", write_once)
            yield

    return interrupting


@pytest.fixture
def jsonl(write):
    return lambda *rows: write("rows.jsonl", "\n".join(map(json.dumps, rows)))
