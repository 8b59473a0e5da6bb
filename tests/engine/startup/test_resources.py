from dataclasses import replace
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from loadtest import memory_plan
from loadtest.memory_plan import GIB
from logprobe_workers.checkpoints.checkpoint import open_checkpoint
from logprobe_workers.engine.pools import Costs
from logprobe_workers.engine.startup.hardware import cpu
from logprobe_workers.engine.startup.loading import pools_for
from logprobe_workers.engine.startup.resources import DEVICE_MEMORY, plan_pools
from logprobe_workers.engine.startup.weights import load_model
from logprobe_workers.messages.errors import StartupError
from logprobe_workers.messages.options import ModelOptions
from tests.support.bench import cpu_runner
from tests.support.local import local_server
from tests.support.models import tiny_model

published = cache(memory_plan.published)


def taken(pools, costs):
    near = pools.sliding_slots or pools.slots
    return pools.slots * costs.slot + near * costs.sliding_slot + pools.states * costs.state


@pytest.mark.parametrize(("share", "unused", "slots"), [(1, 70, 70), (0.5, 70, 30), (0.5, 20, 20)])
def test_a_gpu_pool_keeps_to_its_share_and_to_what_is_unused(monkeypatch, share, unused, slots):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (unused << 30, 80 << 30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 10 << 30)
    options = ModelOptions(gpu_share=share, memory_fraction=0.5)
    assert plan_pools(options, DEVICE_MEMORY, Costs(1 << 19), 0, 64).slots == slots * 1024


# Keys and values are layers * heads * width * 2. The final hidden state is always float32, and so
# are the numbers of the experts that each layer chooses.
@pytest.mark.parametrize(
    ("name", "billions", "slot", "hidden", "sliding_slot"),
    [
        ("Llama 3.1 8B", 8.03, 32 * 8 * 128 * 2, 4096, 0),
        ("Gemma 3 27B", 27.43, 10 * 16 * 128 * 2, 5376, 52 * 16 * 128 * 2),
        ("Qwen3-Next 80B", 79.67, 12 * 2 * 256 * 2, 2048 + 48 * 10, 0),
        ("gpt-oss-20b", 20.91, 12 * 8 * 64 * 2, 2880 + 24 * 4, 12 * 8 * 64 * 2),
        ("DeepSeek-V2-Lite", 15.71, 27 * (512 + 64), 2048 + 27 * 6, 0),
    ],
)
def test_what_a_token_costs_a_published_model(name, billions, slot, hidden, sliding_slot):
    needs = published(name)
    assert round(needs.weights / 2e9, 2) == billions
    for size, costs in ((4, needs.costs), (2, needs.costs.in_half_precision())):
        assert (costs.slot, costs.sliding_slot) == (size * slot + 4 * hidden, size * sliding_slot)


@pytest.mark.parametrize(
    ("name", "gib", "window"),
    [
        ("Llama 3.1 8B", 24, 25_600),
        ("Llama 3.1 8B", 80, 131_072),
        ("Gemma 3 27B", 24, None),
        ("Gemma 3 27B", 80, 68_608),
        ("Qwen3-Next 80B", 24, None),
        ("Qwen3-Next 80B", 80, None),
        ("Qwen3-Next 80B", 180, 262_144),
        ("gpt-oss-20b", 24, None),
        ("gpt-oss-20b", 80, 131_072),
        ("DeepSeek-V2-Lite", 24, None),
        ("DeepSeek-V2-Lite", 80, 163_840),
    ],
)
def test_a_published_model_gets_the_longest_window_that_fits(name, gib, window):
    needs = published(name)
    if window is None:
        assert needs.weights > gib * GIB
        with pytest.raises(StartupError, match="Too little memory"):
            needs.pools(gib * GIB)
        return
    pools = needs.pools(gib * GIB)
    assert pools.slots >= pools.window == window
    assert taken(pools, needs.costs) <= 0.85 * (gib * GIB - needs.weights)


def test_a_window_that_was_asked_for_is_refused_with_the_longest():
    with pytest.raises(StartupError, match="the longest that fits is 25600"):
        published("Llama 3.1 8B").pools(24 * GIB, ModelOptions(max_model_len=100_000))


@given(
    st.tuples(st.integers(1, 1 << 18), st.sampled_from([(0, 0), (1 << 16, 0), (0, 1 << 24)])),
    st.integers(1 << 20, 1 << 37),
    st.integers(2, 1 << 18),
    st.floats(0.05, 1),
)
def test_the_memory_fraction_always_holds(sizes, free, window, fraction):
    costs, memory = Costs(sizes[0], *sizes[1]), replace(DEVICE_MEMORY, free=lambda _: free)
    span = 128 * bool(costs.sliding_slot)
    try:
        pools = plan_pools(ModelOptions(memory_fraction=fraction), memory, costs, span, window)
    except StartupError:
        return
    assert taken(pools, costs) <= fraction * free
    assert pools.window <= min(window, pools.slots)


def test_a_shortened_window_is_told_and_kept_to(tiny_folder, caplog):
    with local_server(tiny_folder, None, {"cache_slots": 40}) as api:
        assert api.http.get("/v1/models").json()["data"][0]["max_model_len"] == 40
        assert api.complete([7] * 39, max_tokens=5, ignore_eos=True)["finish_reason"] == "length"
        for path, more in [("/v1/completions", {}), ("/v1/choices", {"choices": ["a", "b"]})]:
            for prompt in ([7] * 41, "7" * 41):
                assert "is 40 tokens" in api.refusal(path, prompt=prompt, **more)["message"]
    assert "window is 40 tokens, the longest that fits" in caplog.text


@pytest.mark.parametrize("asked", [None, 250])
def test_what_fits_only_with_the_smaller_cache_is_told_with_the_flag(tiny_folder, caplog, asked):
    def plan(dtype):
        options = ModelOptions(model=tiny_folder, dtype=dtype, max_model_len=asked)
        memory = replace(DEVICE_MEMORY, free=lambda _: 100_000)
        runner = cpu_runner(tiny_model().to(getattr(torch, dtype)))
        checkpoint = open_checkpoint(options, weights=False)
        return pools_for(runner, checkpoint, options, replace(cpu(), memory=memory))

    assert plan("bfloat16").window == (asked or 256)
    advice = f" With --dtype bfloat16, which is not exact, {asked or 256} tokens fit."
    if asked:
        with pytest.raises(StartupError, match=rf"the longest that fits is 221\.{advice}"):
            plan("float32")
    else:
        assert plan("float32").window == 221
        assert advice in caplog.text


def test_the_size_check_counts_the_float32_that_updates_need(tmp_path):
    (model := tiny_model().bfloat16()).save_pretrained(tmp_path)
    free = 3 * sum(weight.numel() for weight in model.parameters())
    hardware = replace(cpu(native=False), memory=replace(DEVICE_MEMORY, free=lambda _: free))
    options = ModelOptions(model=str(tmp_path), weight_updates=True)
    checkpoint = open_checkpoint(options, weights=True)
    with pytest.raises(StartupError, match="with --update-dtype bfloat16 they fit"):
        load_model(checkpoint, options, hardware)
    load_model(checkpoint, options.model_copy(update={"update_dtype": "bfloat16"}), hardware)


def test_a_plan_counts_the_float32_that_updates_need(tiny_folder, monkeypatch):
    sizes = []
    monkeypatch.setattr(memory_plan, "row", lambda _, needs, __: sizes.append(needs.weights))
    memory_plan.main([tiny_folder, "--weight-updates"])
    assert sizes == [sum(weight.nbytes for weight in tiny_model().parameters())]
