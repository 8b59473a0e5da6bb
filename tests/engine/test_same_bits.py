"""A token's numbers follow from the tokens before it, and from nothing else."""

import zlib

import pytest
import torch

from logprobe_workers.engine.startup.hardware import cpu
from logprobe_workers.engine.startup.selection import build_runner
from tests.support.bench import Bench, assert_reports_match, job
from tests.support.families import PACKED, RECURRENT, WINDOW
from tests.support.packed import pack_model
from tests.support.same_bits import Trial, awkward_model, load_adapters

pytestmark = pytest.mark.skipif(not cpu().parts, reason="needs AVX2")

KINDS = ["llama", "gemma2", "qwen3_moe", "gpt_oss", "deepseek_v3", "qwen3_5", "granite4"]


def started(name, precision=torch.float32, hardware=None):
    return build_runner(awkward_model(name), WINDOW, (hardware or cpu()).in_precision(precision))


@pytest.mark.parametrize("name", PACKED | RECURRENT)
def test_every_way_gives_the_same_bits(name):
    runner = started(name)
    assert runner.varies_because is None, runner.reason
    Trial(runner, zlib.crc32(name.encode())).run()
    echo = job(range(300, 440), top_k=2)
    assert_reports_match(Bench(runner).run(echo), echo, awkward_model(name))


@pytest.mark.parametrize("name", KINDS)
def test_with_adapters_in_half_precision(name, tmp_path):
    runner = started(name, torch.float16 if KINDS.index(name) % 2 else torch.bfloat16)
    assert runner.varies_because is None, runner.reason
    Trial(runner, 1, adapters=load_adapters(runner, awkward_model(name), tmp_path)).run()


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "deepseek_v3"])
def test_packed_weights_give_the_bits_of_their_values_in_float32(name, tmp_path):
    model, widened = pack_model(awkward_model(name))
    runner = build_runner(model, WINDOW, cpu())
    assert runner.varies_because is None, runner.reason
    Trial(runner, 2, adapters=load_adapters(runner, widened, tmp_path)).run(["batched"])
    echo = job(range(300, 340), top_k=2)
    [report] = Bench(runner).run(echo)
    assert_reports_match([report], echo, widened)
    [expected] = Bench(build_runner(widened, WINDOW, cpu().without("amx"))).run(echo)
    assert report.scored["logprobs"].tolist() == expected.scored["logprobs"].tolist()


def test_pytorchs_layers_would_fail_and_are_not_said_to_pass():
    runner = started("qwen3_5", hardware=cpu().without("native-layers"))
    assert runner.varies_because == "PyTorch does the work of native-layers"
    with pytest.raises(AssertionError, match=r"^logprob: .*, but "):
        Trial(runner, 0, length=40).run(["batched"])
