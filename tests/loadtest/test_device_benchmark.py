"""The tools that run the engine without a server. Their counts are tested, not their times."""

import json
import subprocess
import sys
from pathlib import Path

import torch

from loadtest import device_benchmark, host_step, precision
from logprobe_workers.engine.startup.hardware import cpu

# What a bare GPU machine may lack.
WITHOUT_THE_SERVER = """
import sys
sys.modules.update(dict.fromkeys(["ray", "llguidance", "starlette", "serve_app", "pydantic"]))
from loadtest import device_benchmark
device_benchmark.CEILING_SIZES["cpu"] = 64
sys.exit(device_benchmark.main())
"""


def test_the_benchmark_needs_no_server_packages(capsys):
    result = subprocess.run(
        [
            sys.executable,
            "-c",
            WITHOUT_THE_SERVER,
            "--size",
            "tiny",
            "--repeats",
            "1",
            "--json",
            "--without",
            "sampler",
        ],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    results = json.loads(result.stdout)
    assert results["parity"]["passed"]
    unshared, few_shot, decoding, _, one_stream = results["workloads"].values()
    assert unshared["computed_tokens"] > 0.99 * unshared["tokens"]
    assert few_shot["computed_tokens"] < 0.1 * few_shot["tokens"]
    assert decoding["computed_tokens"] > decoding["tokens"] > one_stream["tokens"]
    [without] = results["without"].values()
    assert "sampler" in results["setup"]["runner"]
    assert "sampler" not in without["runner"]
    assert without["tokens_per_second"].keys() == results["workloads"].keys()
    device_benchmark._print_table(results)
    assert "no sampler" in capsys.readouterr().out


def test_busy_time_counts_overlapping_kernels_once():
    assert device_benchmark.covered([(5, 9), (0, 2), (6, 7), (1, 3), (8, 10)]) == 8


def test_the_host_benchmark_times_full_steps(capsys):
    threads = torch.get_num_threads()
    host_step.main(["--steps", "3", "--json"])
    torch.set_num_threads(threads)
    tokens = [row["tokens_per_step"] for row in json.loads(capsys.readouterr().out).values()]
    assert tokens[:4] == [1, 1, 256, 256]
    assert 8100 < tokens[4] <= 8192


def test_parity_fails_for_an_engine_with_other_numbers(monkeypatch):
    monkeypatch.setattr(device_benchmark, "matmul_ceiling", lambda *_: 1.0)
    model = device_benchmark.build_model("tiny", torch.device("cpu"), torch.bfloat16)
    benchmark = device_benchmark.Benchmark(
        model, cpu(native=False), device_benchmark.Load(512, 1, 1, 1, 1, 1), 1
    )
    assert benchmark.parity()["passed"]
    model.model.norm.weight.data *= 1.5  # the engine has a copy of its own
    assert not benchmark.parity()["passed"]


def test_precision_tells_the_two_halves_apart(tiny_folder, capsys):
    errors = {}
    for dtype in ("bfloat16", "float16"):
        precision.main([tiny_folder, "--dtype", dtype, "--passages", "2"])
        figures = json.loads(capsys.readouterr().out)
        assert figures["tokens"] == 2 * 255
        errors[dtype] = figures["mean_error"]
    assert 0 < 4 * errors["float16"] < errors["bfloat16"]  # it has three bits more
