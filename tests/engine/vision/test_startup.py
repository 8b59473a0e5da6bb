"""Which models take images, and what the others say."""

import asyncio
import shutil
import weakref
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from logprobe_workers.checkpoints.checkpoint import open_checkpoint
from logprobe_workers.engine.runners.packed import PackedRunner
from logprobe_workers.engine.startup.hardware import cpu
from logprobe_workers.engine.startup.image_check import ImageComparison
from logprobe_workers.engine.startup.loading import (
    describe_model,
    fit_into_memory,
    load_engine,
    pools_for,
)
from logprobe_workers.engine.startup.resources import Memory
from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.options import ModelOptions
from tests.engine.vision.support import (
    SeeingBench,
    ask,
    assert_echoes_match,
    echo,
    is_text,
    load,
    loaded,
    numbers,
)
from tests.support.adapters import load_trained, save_adapter, stored_adapter
from tests.support.bench import Bench
from tests.support.quantized import dequantized_model, fp8, in_fp8, quantize_folder
from tests.support.seeing import Oracle, seeing_folder, seeing_oracle

WITHOUT_KERNELS = cpu(native=False)


def assert_serves_only_text(model, name, words):
    assert model.tower is None
    assert words in model.cannot_see_because
    seen = ask(name, "Snow is white.")
    assert_echoes_match(Bench(model.runner).run(echo(name, seen)), name, seen)


def run(engine, job):
    async def collect():
        return [report async for reports in engine.run(job) for report in reports]

    return asyncio.run(collect())


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("qwen2_5_vl", lambda feed: {"rope_positions": None}),
        ("qwen2_5_vl", lambda feed: {"rope_positions": None} if feed.counts.max() == 1 else {}),
        ("gemma3", lambda feed: {"last_visible": None}),
    ],
)
def test_a_runner_that_gets_an_image_wrong_serves_text(monkeypatch, name, fault):
    forward = PackedRunner.forward
    monkeypatch.setattr(
        PackedRunner, "forward", lambda self, feed: forward(self, replace(feed, **fault(feed)))
    )
    model = load(seeing_folder(name), WITHOUT_KERNELS)
    assert_serves_only_text(model, name, "differ from eager transformers'")


def test_start_up_runs_only_the_first_block_of_the_tower(monkeypatch):
    calls, run_eager = [], ImageComparison.run_eager

    def watched(comparison):
        for place, block in enumerate(comparison._tower.blocks):
            block.attn.register_forward_hook(lambda *_, place=place: calls.append(place))
        run_eager(comparison)

    monkeypatch.setattr(ImageComparison, "run_eager", watched)
    model, seen = load(seeing_folder("qwen3_vl"), WITHOUT_KERNELS), ask("qwen3_vl", (0,), "Snow?")
    assert calls == [0, 0]
    assert_echoes_match(SeeingBench(model).run(echo("qwen3_vl", seen)), "qwen3_vl", seen)


@pytest.mark.parametrize(
    ("dropped", "words"),
    [("visual.", "no weights for the vision tower"), ("merger.norm.bias", "lacks visual.merger")],
)
def test_a_tower_that_is_not_whole_is_never_filled_with_random_weights(tmp_path, dropped, words):
    shutil.copytree(seeing_folder("qwen3_5"), tmp_path, dirs_exist_ok=True)
    tensors = load_file(path := tmp_path / "model.safetensors")
    save_file({name: x.clone() for name, x in tensors.items() if dropped not in name}, path)
    assert_serves_only_text(load(tmp_path, WITHOUT_KERNELS), "qwen3_5", words)


def test_a_model_with_live_weights_refuses_images_with_the_reason():
    options = ModelOptions(
        model=seeing_folder("smolvlm"),
        device="cpu",
        threads=1,
        cache_slots=256,
        weight_updates=True,
    )
    engine = load_engine(options, WITHOUT_KERNELS)
    try:
        with pytest.raises(RequestError, match="no images, because --weight-updates"):
            run(engine, echo("smolvlm", ask("smolvlm", (0,), "Snow?")))
    finally:
        engine.close()


def test_an_adapter_takes_images_unless_it_changes_the_tower(tmp_path):
    name, oracle = "smolvlm", Oracle(seeing_folder("smolvlm"), "smolvlm")
    asked = echo(name, seen := ask(name, (0,), "Snow?"))
    save_adapter(oracle.model, tmp_path, target_modules=["q_proj", "modality_projection.proj"])
    with_tower = stored_adapter(tmp_path)
    tensors = load_file(path := tmp_path / "adapter_model.safetensors")
    is_zero = {key: "lora_B" in key and "text_model" not in key for key in tensors}
    save_file({key: x * (not is_zero[key]) for key, x in tensors.items()}, path)
    options = ModelOptions(model=seeing_folder(name), device="cpu", threads=1, cache_slots=256)
    engine = load_engine(options)
    try:
        with pytest.raises(RequestError, match=r"changes the vision tower \(.*connector"):
            run(engine, replace(asked, adapter=with_tower))
        assert run(engine, replace(echo(name, ask(name, "Snow?")), adapter=with_tower))
        base, adapted = (
            run(engine, replace(asked, adapter=x)) for x in (None, stored_adapter(tmp_path))
        )
    finally:
        engine.close()
    oracle.model = load_trained(oracle.model, tmp_path)
    assert_echoes_match(adapted, name, seen, oracle=oracle)
    assert_echoes_match(base, name, seen)
    assert numbers(adapted) != numbers(base)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_5"])
def test_a_quantised_checkpoint_takes_images(tmp_path, name):
    shutil.copytree(seeing_folder(name), tmp_path, dirs_exist_ok=True)
    oracle = Oracle(tmp_path, name)
    torch.manual_seed(0)
    quantize_folder(tmp_path, in_fp8("weight_scale_inv", (8, 8)), fp8([8, 8]))
    oracle.model = dequantized_model(tmp_path, type(oracle.model))
    seen = ask(name, (0,), "Snow?")
    reports = SeeingBench(load(tmp_path)).run(echo(name, seen))
    assert_echoes_match(reports, name, seen, oracle=oracle)


def test_half_precision_takes_images():
    name, hardware = "gemma3", cpu().in_precision(torch.bfloat16)
    model, seen = load(seeing_folder(name), hardware, dtype="bfloat16"), ask(name, (0,), "Snow?")
    [report] = SeeingBench(model).run(echo(name, seen, max_tokens=0))
    exact = seeing_oracle(name).distributions(seen)[range(len(seen.ids) - 1), seen.ids[1:]]
    assert 0 < abs(report.scored["logprobs"] - exact)[is_text(seen)].max() < 0.1


def test_the_features_take_their_room_from_the_cache():
    model, options = loaded("qwen3_vl"), ModelOptions(model=seeing_folder("qwen3_vl"))
    checkpoint, free = open_checkpoint(options, weights=True), 64 << 20
    hardware = replace(WITHOUT_KERNELS, memory=Memory(lambda _: free, fraction=1))
    pools = pools_for(model.runner, checkpoint, options, hardware, model.tower)
    features = pools.feature_tokens * 3 * 48 * 4  # levels, hidden size and bytes
    assert features == pytest.approx(free / 32, rel=0.01)
    assert features + pools.slots * model.runner.costs.slot == pytest.approx(free, rel=0.001)


def test_a_tower_gives_way_to_a_window_that_fits_only_without_it(caplog):
    options = ModelOptions(model=seeing_folder("smolvlm"), max_model_len=256)
    model, checkpoint = load(options.model), open_checkpoint(options, weights=True)
    block, needed = weakref.ref(model.tower.blocks[0]), 400 * model.runner.costs.slot
    memory = Memory(lambda _: needed if block() is None else needed // 2, fraction=0.85)
    assert "number of threads" in describe_model(model, checkpoint).same_bits_reason
    pools = fit_into_memory(model, checkpoint, options, replace(cpu(), memory=memory))
    assert (pools.window, pools.feature_tokens) == (256, 0)
    assert "number of threads" not in describe_model(model, checkpoint).same_bits_reason
    assert_serves_only_text(model, "smolvlm", "does not fit beside the cache")
    assert f"takes no images, because {model.cannot_see_because}" in caplog.text


def test_the_tower_needs_no_convolution_whatever_the_process_has_set(monkeypatch):
    convolutions, seen = torch.backends.cudnn.conv, ask("qwen3_vl", (0,), "Snow?")
    usual, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        model = load(seeing_folder("qwen3_vl"), WITHOUT_KERNELS)
        with monkeypatch.context() as patch:
            patch.delattr(torch.nn.functional, "conv3d")
            reports = SeeingBench(model).run(echo("qwen3_vl", seen))
    finally:
        convolutions.fp32_precision = usual
    assert_echoes_match(reports, "qwen3_vl", seen)
