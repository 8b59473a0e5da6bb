import os
import signal
from pathlib import Path

# Before torch loads: threads that spin while they wait would starve the other lane of tests.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Tests import Ray, and a stray call must not start one with its defaults, which are not quiet.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support.forks import fork_server
from tests.support.local import local_server
from tests.support.loopback import loopback_only  # noqa: F401  # a fixture
from tests.support.models import save_tiny_model
from tests.support.skips import (  # noqa: F401  # pytest finds hooks by their names here
    pytest_configure,
    pytest_make_collect_report,
    pytest_runtest_makereport,
    pytest_runtest_setup,
)

# Servers run in sessions of their own, so a terminated test run must still tear them down.
signal.signal(signal.SIGTERM, signal.default_int_handler)
# A shell ignores Ctrl+C for what it runs in the background, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


RAY_FOLDERS = ["cluster", "e2e"]


def _folder(item):
    return item.path.relative_to(Path(__file__).parent).parts[0]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The tests that start Ray take turns on one worker, where each server starts once. The other
    takes file after file, the longest folder first, and the two share what is left at the end."""
    first = ["cluster", "e2e", "engine"]
    items.sort(key=lambda item: [*first, _folder(item)].index(_folder(item)))
    for item in items:
        group = "ray" if _folder(item) in first[:2] else f"{_folder(item)}-{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(autouse=True)
def _one_thread_beside_ray(request):
    """A second thread only costs time where the cores are busy with servers."""
    if _folder(request.node) not in RAY_FOLDERS:
        yield
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A tiny random Llama with a SentencePiece tokenizer, a window of 256 and a chat template."""
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def local(tiny_folder):
    """The tiny model behind the API, in this process."""
    with local_server(tiny_folder) as api:
        yield api


@pytest.fixture(scope="session")
def forks(tiny_folder):
    """For every test that starts Ray: its workers are forked, with their imports done."""
    with fork_server(tiny_folder):
        yield
