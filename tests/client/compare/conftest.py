import pytest

from logprobe.cli import main
from serve_app import in_process


@pytest.fixture
def command(capfd, monkeypatch):
    """Runs `logprobe compare` in this process, and returns its status and what it printed."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def run(*arguments):
        capfd.readouterr()
        return main(["compare", "--device", "cpu", *map(str, arguments)]), *capfd.readouterr()

    return run


@pytest.fixture
def shared_engine(local, monkeypatch):
    """Every model is the tiny one, already loaded, for tests of what surrounds the engine."""
    monkeypatch.setattr(in_process, "load_workers", lambda options: local.workers)
    monkeypatch.setattr(local.workers.engine, "close", lambda: None)
    monkeypatch.setattr("logprobe.comparing.models.gc.collect", lambda: None)
