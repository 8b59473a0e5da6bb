"""`OMP_NUM_THREADS` sets the engine's threads, unless an option does or the variable is Ray's."""

import asyncio

import pytest
import torch

from logprobe_workers.engine.kernels.x86 import stages
from logprobe_workers.engine.startup import cpu
from logprobe_workers.engine.startup.loading import load_engine
from logprobe_workers.machine import requested_threads
from logprobe_workers.messages.options import ModelOptions
from serve_app.cluster import launcher
from serve_app.in_process import load_workers
from serve_app.settings import ModelSettings
from tests.support.bench import job
from tests.support.models import save_tiny_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def one_of_two_cores(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(cpu, "available_cores", lambda: 2)
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


def threads_in_a_step(engine, monkeypatch):
    """torch's, as the engine's own thread has them, and those that a native kernel runs on."""
    seen, kernel = set(), stages._run_stages

    def noting(threads, *arguments):
        seen.add((torch.get_num_threads(), threads))
        kernel(threads, *arguments)

    async def score():
        return [reports async for reports in engine.run(job([5, 6, 7], top_k=1))]

    monkeypatch.setattr(stages, "_run_stages", noting)
    try:
        asyncio.run(score())
    finally:
        engine.close()
    [threads] = seen
    return threads


@pytest.mark.parametrize(("option", "expected"), [(None, 1), (2, 2)])
def test_in_process(folder, monkeypatch, option, expected):
    options = ModelOptions(model=folder, device="cpu", cache_slots=256, threads=option)
    threads = threads_in_a_step(load_workers(options).engine, monkeypatch)
    assert threads == (expected, expected)


@pytest.mark.parametrize(("option", "expected"), [(None, 1), (2, 2)])
def test_the_launcher_tells_its_replicas(folder, option, expected):
    model = launcher._fetched(ModelSettings(model=folder, threads=option))
    assert model.engine_options(on_gpu=False).threads == expected


def test_a_replica_ignores_the_variable_since_ray_sets_it(folder, monkeypatch):
    engine = load_engine(ModelOptions(model=folder, device="cpu", cache_slots=256))
    assert threads_in_a_step(engine, monkeypatch)[0] == 2


@pytest.mark.parametrize(("value", "expected"), [(" 4,2", 4), ("", None), ("0", None), ("x", None)])
def test_the_variable_is_read_as_openmp_reads_it(monkeypatch, value, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert requested_threads() == expected
