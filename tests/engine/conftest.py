from functools import cache

import pytest
import torch

from logprobe_workers.checkpoints.checkpoint import open_checkpoint
from logprobe_workers.engine.startup.hardware import find_hardware
from logprobe_workers.engine.startup.loading import load_runner
from logprobe_workers.messages.options import ModelOptions
from logprobe_workers.text.tokens.loading import load_tokenizer
from tests.support.bench import cpu_runner
from tests.support.models import tiny_model


@pytest.fixture(autouse=True)
def one_thread(request):
    """A second thread doubles the CPU time of a tiny model. The kernels' own tests keep theirs."""
    threads = torch.get_num_threads()
    if request.path.parent.name not in ("kernels", "head", "startup"):
        torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="package")
def load_real():
    """name -> (runner, vocabulary), each loaded once."""

    @cache
    def load(name):
        options = ModelOptions(model=name, device="cpu")
        checkpoint = open_checkpoint(options, weights=True)
        runner = load_runner(checkpoint, options, find_hardware(options))
        return runner, load_tokenizer(checkpoint, options)[1]

    yield load
    load.cache_clear()


@pytest.fixture(scope="package")
def eager():
    return tiny_model()


@pytest.fixture(scope="package")
def runner():
    """The same weights as `eager`, on the packed path."""
    return cpu_runner(tiny_model(), 256)
