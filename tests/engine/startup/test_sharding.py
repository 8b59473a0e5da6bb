"""Two ranks over gloo, without Ray, against the unsharded eager model."""

import gc
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers.distributed.configuration_utils import DistributedConfig

from logprobe_workers.checkpoints.checkpoint import open_checkpoint
from logprobe_workers.checkpoints.packing.tensor import PackedTensor
from logprobe_workers.engine.runners.stored_weights import compute_in_float32
from logprobe_workers.engine.startup import shard
from logprobe_workers.engine.startup.hardware import cpu
from logprobe_workers.engine.startup.parts import Part
from logprobe_workers.engine.startup.shard import (
    check_shardable,
    failure_reason,
    join_group,
    load_beside,
    load_shard,
)
from logprobe_workers.engine.startup.weights import load_model
from logprobe_workers.messages.errors import StartupError
from logprobe_workers.messages.jobs import Sampling, Views
from logprobe_workers.messages.options import ModelOptions
from tests.engine.vision.support import SeeingBench, assert_echoes_match
from tests.support.adapters import assert_adapters_share_steps
from tests.support.bench import Bench, assert_reports_match, job
from tests.support.families import PACKED, family_model
from tests.support.gguf_files import Type, original_model, save_gguf, save_quantized_gguf
from tests.support.models import save_tiny_model
from tests.support.oracle import assert_close, token_logprobs
from tests.support.quantized import CHECKPOINTS, dequantized_model, save_quantized
from tests.support.rollouts import assert_routes_match
from tests.support.same_bits import Trial, awkward_model
from tests.support.seeing import Oracle, picture, save_seeing_model
from tests.support.server import ROOT
from tests.support.trainer import trained
from tests.support.updating import update, updater_of

# The key-value heads that a rank holds, of two. transformers' plans for Phi-3 and OLMo 2 gather
# all heads before attention.
FAMILIES = {"llama": 1, "qwen2": 1, "qwen3_moe": 1, "gemma2": 1, "gemma3": 1, "phi3": 2, "olmo2": 2}
QUANTIZED = ["FP8 in blocks of 128", "W4A16 experts", "MXFP4", "AWQ"]
SEEING = "qwen2_5_vl"
# These are spared the start-up comparison, which takes most of the time.
AS_GGUF = ["Llama 3.1", "gpt-oss"]
ONLY_LOADED = ["FP8 by tensor", "FP8 by channel", "W8A8", "W4A16", "NVFP4", "GPTQ with act-order"]
EVEN = {"vocab_size": 516, "num_experts": 6}  # two ranks must share them
CPU = cpu()
PROMPT = list(range(300, 340))


def assert_holds_half(model):
    for key, weight in model.named_parameters():
        if ".mlp." in key and key.endswith(("_proj", "_proj.weight")):
            if isinstance(local := weight.to_local(), PackedTensor):
                words = local.weights.words
                assert 2 * len(words) * local.weights.depth == weight.numel(), key
                assert words.untyped_storage().nbytes() == words.nbytes, key
            else:
                assert 2 * local.untyped_storage().nbytes() == weight.nbytes, key


def started(options, hardware=CPU):
    def load(*arguments):
        assert_holds_half(model := load_model(*arguments))
        return model

    with mock.patch.object(shard, "load_model", load):
        return load_shard(open_checkpoint(options, weights=True), options, hardware).runner


def assert_takes_images(folder, name):
    options = ModelOptions(model=str(folder), device="cpu", tensor_parallel_size=2)
    model = load_shard(open_checkpoint(options, weights=True), options, CPU)
    assert model.cannot_see_because is None
    assert {layer.keys.shape[1] for layer in model.runner.layers} == {1}
    oracle = Oracle(folder, name)
    seen = oracle.ask(picture(0), "Is it a wren?")
    sampling = Sampling(seed=0, allowed_ids=(300, 301))
    echo = job(seen.ids, max_tokens=3, top_k=2, sampling=sampling, images=(seen.images,))
    reports = SeeingBench(model, step_tokens=9).run(echo)
    assert_echoes_match(reports, name, seen, oracle=oracle)


def run_rank(rank, folder):
    """Both ranks run the same jobs on engines of their own, and so make the same steps."""
    join_group(rank, folder / "store", ModelOptions(device="cpu", tensor_parallel_size=2), CPU)
    for name, heads in FAMILIES.items():
        print(name, flush=True)
        options = ModelOptions(model=str(folder / name), device="cpu", tensor_parallel_size=2)
        runner = started(options.model_copy(update={"weight_updates": True}))
        assert runner.varies_because is None, runner.reason
        assert {layer.keys.shape[1] for layer in runner.layers} == {heads}
        echo = job(PROMPT, PROMPT[:30] + PROMPT[:5], max_tokens=3, top_k=3)
        assert_reports_match(Bench(runner, step_tokens=16).run(echo), echo, family_model(name))
        assert_adapters_share_steps(runner, family_model(name), folder / f"{name}-{rank}")
        if name == "qwen3_moe":  # each rank has its own numbers for its share of the experts
            routed = job(PROMPT, max_tokens=3, views=Views(routed_experts=True))
            assert_routes_match(Bench(runner).run(routed), routed, family_model(name))
        later = trained(family_model(name), 1)
        update(updater_of(runner, later.config), dict(later.named_parameters()))
        assert_reports_match(Bench(runner).run(echo), echo, later)

    for name in ("llama", "qwen3_moe"):
        options = options.model_copy(update={"model": str(folder / f"awkward {name}")})
        Trial(started(options), 0, length=40, threads=(1,)).run(["batched", "echoed"])
        runner = started(options, CPU.without("native-layers"))  # its weights have 16 bits
        assert_adapters_share_steps(
            runner, awkward_model(name, **EVEN), folder / f"eager {name}-{rank}"
        )

    for name in QUANTIZED:
        print(name, flush=True)
        options = options.model_copy(update={"model": str(folder / name)})
        runner = started(options)
        # Only the second half of its o_proj starts inside a block.
        assert runner.reason.endswith("widened (cut between ranks)") == (name == "AWQ")
        assert ("; on rank 1, " in runner.reason) == (name == "AWQ")
        echo = job(PROMPT, top_k=3)
        assert_reports_match(Bench(runner).run(echo), echo, dequantized_model(folder / name))

    model = original_model("Llama", hidden_size=64)  # its head is its embedding
    path = save_quantized_gguf(folder / f"{rank}.gguf", model, Type.Q4_0)
    runner = started(options.model_copy(update={"model": str(path)}))
    assert runner.varies_because is None
    assert "widened" not in runner.reason
    assert_reports_match(Bench(runner).run(echo), echo, model)

    assert_takes_images(folder / SEEING, SEEING)

    for name in AS_GGUF:
        options = options.model_copy(update={"model": str(folder / f"{name}.gguf")})
        checkpoint = open_checkpoint(options, weights=True)
        sharding = DistributedConfig(tp_size=2, ep_size=2 if name == "gpt-oss" else None)
        assert_holds_half(model := load_model(checkpoint, options, CPU, sharding))
        assert_close(token_logprobs(model, PROMPT), token_logprobs(original_model(name), PROMPT))

    for name in ONLY_LOADED:
        print(name, flush=True)
        options = options.model_copy(update={"model": str(folder / name)})
        checkpoint = open_checkpoint(options, weights=True)
        model = load_model(checkpoint, options, CPU, DistributedConfig(tp_size=2))
        expected = token_logprobs(dequantized_model(folder / name), PROMPT)
        assert_holds_half(model)
        assert isinstance(model.model.layers[0].mlp.up_proj.weight.to_local(), PackedTensor)
        compute_in_float32(model)
        assert_close(token_logprobs(model, PROMPT), expected)

    options = options.model_copy(update={"model": str(folder / "llama"), "dtype": "bfloat16"})
    runner = started(options, CPU.in_precision(torch.bfloat16))
    assert (runner.kind, runner.layers[0].keys.dtype) == ("packed", torch.bfloat16)
    [report] = Bench(runner).run(job(PROMPT, top_k=1))
    errors = report.scored["logprobs"] - token_logprobs(family_model("llama"), PROMPT)
    assert 0 < abs(errors).mean() < 0.1

    def exhaust_memory(*_):
        raise torch.OutOfMemoryError("out of memory")

    # A rank that is out of memory must not go on to vote, while the others are in a layer.
    exhausted = replace(CPU, parts=(Part("head", check_last=exhaust_memory),))
    with pytest.raises(StartupError, match="Too little memory to run"):
        load_shard(open_checkpoint(options, weights=True), options, exhausted)


def test_two_ranks_match_eager_transformers(tmp_path):
    for name in FAMILIES:
        family_model(name).save_pretrained(tmp_path / name)
    for name in ("llama", "qwen3_moe"):
        awkward_model(name, **EVEN).bfloat16().save_pretrained(tmp_path / f"awkward {name}")
    for name in QUANTIZED + ONLY_LOADED:
        save_quantized(tmp_path / name, CHECKPOINTS[name])
    for name in AS_GGUF:
        save_gguf(tmp_path / f"{name}.gguf", original_model(name))
    save_seeing_model(tmp_path / SEEING, SEEING, vocab_size=EVEN["vocab_size"])
    command = [sys.executable, "-m", "tests.engine.startup.test_sharding", tmp_path]
    subprocess.run(
        command, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}, timeout=600, check=True
    )


@pytest.mark.parametrize(
    ("name", "size", "words"),
    [("gpt2", 2, "no tensor-parallel plan"), ("llama", 4, "does not divide the 2 key-value heads")],
)
def test_what_cannot_be_sharded_is_refused(tmp_path, name, size, words):
    options = ModelOptions(
        model=save_tiny_model(tmp_path, PACKED[name][0]), tensor_parallel_size=size
    )
    with pytest.raises(StartupError, match=words):
        check_shardable(open_checkpoint(options, weights=True), options, CPU)


@pytest.fixture
def waiting_rank():
    """Rank 0, in a collective that the other ranks never join."""
    released = threading.Event()
    yield released.wait
    released.set()


def finished(result=None, error=None):
    future = Future()
    future.set_exception(error) if error else future.set_result(result)
    return future


def test_another_ranks_failure_ends_the_start_with_its_reason(waiting_rank):
    failed = finished(failure_reason(torch.OutOfMemoryError("CUDA is out of memory.\nAdvice")))
    with pytest.raises(StartupError) as caught:
        load_beside(waiting_rank, [Future(), failed])
    expected = "Tensor-parallel rank 2 failed. OutOfMemoryError: CUDA is out of memory."
    assert str(caught.value) == expected


def test_another_ranks_death_ends_the_start(waiting_rank):
    with pytest.raises(StartupError, match="rank 1 died while loading"):
        load_beside(waiting_rank, [finished(error=ConnectionError()), finished()])


def test_the_first_ranks_failure_waits_for_no_other():
    def fail():
        raise StartupError("No weights.")

    with pytest.raises(StartupError, match=r"^No weights"):
        load_beside(fail, [Future()])


if __name__ == "__main__":
    # A fork spares the second rank the imports. If one rank ends, the other's collectives fail.
    gc.freeze()
    folder = Path(sys.argv[1])
    second = multiprocessing.get_context("fork").Process(
        target=run_rank, args=(1, folder), daemon=True
    )
    second.start()
    run_rank(0, folder)
    second.join()
    sys.exit(second.exitcode)
