"""torch is imported only inside functions here, or xdist's controller would load it too."""

import gc
import os
import signal
from contextlib import ExitStack
from pathlib import Path

# Before torch loads: threads that spin while they wait would starve the other lanes of tests.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# A server that is given a home of its own still finds the compiled kernels.
os.environ.setdefault("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
# Tests import Ray, and a stray call must not start one with its defaults, which are not quiet.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"

import pytest
from filelock import FileLock

from tests.support.forks import fork_server
from tests.support.loopback import loopback_only  # noqa: F401  # a fixture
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

pytest_plugins = ["tests.support.chance"]

RAY_FOLDERS = ["cluster", "e2e"]


def _folder(item):
    return item.path.relative_to(Path(__file__).parent).parts[0]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Hides the imports from the garbage collector, which would walk them again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000, 20, 100)  # the compilers make millions of short-lived objects
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Each folder that starts Ray stays on one lane, so that its servers start once. The rest goes
    file by file, the longest tests first. The cluster's tests mostly wait, so `make test` has
    three lanes for two cores."""
    first = [*RAY_FOLDERS, "engine", "loadtest"]
    items.sort(key=lambda item: [*first, _folder(item)].index(_folder(item)))
    for item in items:
        folder = _folder(item)
        group = folder if folder in RAY_FOLDERS else f"{folder}-{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(autouse=True)
def _one_thread_beside_ray(request):
    """A second thread only costs time where the cores are busy with servers."""
    if _folder(request.node) not in RAY_FOLDERS:
        yield
        return
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A tiny random Llama with a SentencePiece tokenizer, a window of 256 and a chat template."""
    from tests.support.models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def local(tiny_folder):
    """The tiny model behind the API, in this process."""
    from tests.support.local import local_server

    with local_server(tiny_folder) as api:
        yield api


@pytest.fixture(scope="session")
def mixture(tmp_path_factory):
    """A tiny mixture of experts behind the API, in this process. Its name is its folder."""
    from tests.support.families import EXPERTS, HEADS
    from tests.support.local import local_server
    from tests.support.models import save_tiny_model

    folder = save_tiny_model(tmp_path_factory.mktemp("mixture"), "qwen3_moe", **HEADS | EXPERTS)
    with local_server(folder, max_binary_bytes=100_000) as api:
        yield api


@pytest.fixture(scope="session")
def forks(tiny_folder, tmp_path_factory):
    """For every test that starts Ray: its workers are forked, with their imports done."""
    with ExitStack() as cleanup:
        # One lane at a time, so that the next finds the kernels compiled.
        with FileLock(tmp_path_factory.getbasetemp().parent / "forks.lock"):
            cleanup.enter_context(fork_server(tiny_folder))
        yield
