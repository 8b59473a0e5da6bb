"""The tools that run the engine without a server. Their counts are tested, not their times."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from loadtest import device_benchmark, host_step, precision
from loadtest.random_codes import FORMATS, pack_randomly
from logprobe_workers.engine.runners.traced_layers import TracedLayers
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
    whole = json.loads(result.stdout)
    assert list(whole["precisions"]) == ["float32", "bfloat16"]
    for results in reversed(whole["precisions"].values()):
        assert results["parity"]["passed"]
        assert results["same_bits"] == {"compared": 144, "differing": 0, "passed": True}
    unshared, few_shot, decoding, _, one_stream = results["workloads"].values()
    assert unshared["computed_tokens"] > 0.99 * unshared["tokens"]
    assert few_shot["computed_tokens"] < 0.1 * few_shot["tokens"]
    assert decoding["computed_tokens"] > decoding["tokens"] > one_stream["tokens"]
    [without] = results["without"].values()
    assert "sampler" in results["runner"]
    assert "sampler" not in without["runner"]
    assert without["tokens_per_second"].keys() == results["workloads"].keys()
    device_benchmark.print_table(whole)
    assert "no sampler" in capsys.readouterr().out


@pytest.mark.parametrize("name", FORMATS)
def test_the_loop_gets_the_values_of_the_engines_packed_weights(name):
    model = device_benchmark.build_model("tiny", torch.device("cpu"), "qwen3_moe")
    packed = pack_randomly(model, name)
    assert packed["lm_head.weight"] is packed["model.embed_tokens.weight"]
    assert all(x.dequantized().equal(model.get_parameter(k).float()) for k, x in packed.items())
    assert 0.01 < model.lm_head.weight.std() < 0.04


def test_busy_time_counts_overlapping_kernels_once():
    assert device_benchmark.covered([(5, 9), (0, 2), (6, 7), (1, 3), (8, 10)]) == 8


def test_the_host_benchmark_times_full_steps(capsys):
    threads = torch.get_num_threads()
    host_step.main(["--steps", "3", "--json"])
    torch.set_num_threads(threads)
    tokens = [row["tokens_per_step"] for row in json.loads(capsys.readouterr().out).values()]
    assert tokens[:4] == [1, 1, 256, 256]
    assert 8100 < tokens[4] <= 8192


@pytest.mark.parametrize("check", ["parity", "same_bits"])
def test_nothing_is_timed_for_an_engine_with_other_numbers(monkeypatch, capsys, check):
    """The fault begins after start-up, which would leave such kernels out."""
    allocate, run = device_benchmark.allocate, TracedLayers.run

    def faulty(layers, ids, *rest):
        return run(layers, ids, *rest) * (1.01 if check == "parity" else 1 + 1e-6 * (len(ids) == 1))

    def allocate_and_break(*arguments):
        allocate(*arguments)
        monkeypatch.setattr(TracedLayers, "run", faulty)

    monkeypatch.setattr(device_benchmark, "allocate", allocate_and_break)
    model = device_benchmark.build_model("tiny", torch.device("cpu"), "qwen3_moe")
    results = device_benchmark.measure(model, cpu(), ["float32"], 1, [])
    measured = results["precisions"]["float32"]
    assert [name for name in ("parity", "same_bits") if not measured[name]["passed"]] == [check]
    assert "workloads" not in measured
    device_benchmark.print_table(results)
    assert f"{check.replace('_', ' ')}: FAILED" in capsys.readouterr().out


def test_precision_gives_both_precisions_beside_transformers(tiny_folder, capsys):
    errors = {}
    for dtype in ("bfloat16", "float16"):
        precision.main([tiny_folder, "--dtype", dtype, "--passages", "2"])
        figures = json.loads(capsys.readouterr().out)
        assert figures["tokens"] == 2 * 255
        assert 0 < figures["float32"]["largest_difference"] < 2e-4
        errors[dtype] = figures[dtype]["logprobe"]["mean_error"]
        assert errors[dtype] < figures[dtype]["transformers"]["mean_error"]
    assert 0 < 4 * errors["float16"] < errors["bfloat16"]  # it has three bits more
