"""Every family against eager transformers, on the runner that it should get."""

import copy

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, Gemma3Config

from logprobe_workers.engine.pools import Pools
from logprobe_workers.engine.runners.plain import PlainRunner
from logprobe_workers.engine.startup.hardware import cpu
from logprobe_workers.messages.jobs import ChoicesJob, Question, Sampling
from tests.support.bench import Bench, assert_reports_match, cpu_runner, distinct_prefixes, job
from tests.support.families import (
    GEMMA,
    PACKED,
    PLAIN,
    RECURRENT,
    WINDOW,
    family_model,
    long_rope,
)
from tests.support.models import tiny_model
from tests.support.oracle import assert_scores_match, distributions

TRUNK, OTHER = np.random.default_rng(1).integers(3, 500, (2, 45)).tolist()
PROMPTS = [TRUNK, TRUNK[:3] + OTHER[:9], TRUNK[:33] + OTHER[:5], OTHER[:1]]


def assert_matches_eager(model, native=True):
    """Branches, chunks, generation, and then a branch from the cache. Returns the runner."""
    runner = cpu_runner(copy.deepcopy(model), WINDOW, native)
    bench = Bench(runner, step_tokens=7)
    echo = job(*PROMPTS, top_k=3)
    assert_reports_match(bench.run(echo), echo, model)
    if runner.kind == "packed":
        assert bench.stats.computed_tokens == distinct_prefixes(PROMPTS)
    sampled = job(
        TRUNK[:28],
        TRUNK[:40] + OTHER[:2],
        max_tokens=6,
        top_k=3,
        samples=2,
        sampling=Sampling(seed=1),
    )
    assert_reports_match(bench.run(sampled), sampled, model)
    return runner


def count_tokens(model):
    """A list that grows by the length of each input that the backbone gets."""
    lengths = []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: lengths.append(inputs[0].numel())
    )
    return lengths


@pytest.mark.parametrize("name", PACKED | RECURRENT)
@pytest.mark.parametrize("native", [True, False], ids=["traced", "PyTorch"])
def test_packed_families(name, native):
    model = family_model(name)
    runner = assert_matches_eager(model if native else model.bfloat16().float(), native)
    assert runner.kind == "packed", runner.reason
    assert "failed" not in runner.reason


@pytest.mark.parametrize("name", PLAIN)
def test_plain_families(name):
    runner = assert_matches_eager(family_model(name))
    assert runner.kind == "plain"
    assert PLAIN[name][2] in runner.reason


def test_gemma3_with_its_vision_tower():
    text = tiny_model("gemma3_text", **GEMMA).config.to_dict()
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    config = Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, initializer_range=0.3
    )
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    runner = assert_matches_eager(model)
    assert runner.kind == "packed", runner.reason


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("mistral", {"sliding_window": None}),
        ("qwen2_moe", {"sliding_window": 100}),
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("gemma3", {"query_pre_attn_scalar": 16}),
        ("granite", {"logits_scaling": 1.0}),
        ("cohere", {"logit_scale": 1.0}),
    ],
)
def test_a_missing_transform_would_show(name, change):
    kind, settings = PACKED[name]
    without = distributions(tiny_model(kind, **settings | change), TRUNK)
    assert np.abs(without - distributions(family_model(name), TRUNK)).max() > 0.05


@pytest.mark.parametrize("name", ["bloom", "falcon"])
def test_plain_generation_computes_each_token_once(name):
    model = family_model(name)
    bench = Bench(cpu_runner(model, WINDOW))
    lengths = count_tokens(model)
    bench.run(job(TRUNK[:10], OTHER[:7], max_tokens=20))
    assert sorted(lengths) == [1] * 38 + [7, 10]


def test_the_plain_runner_counts_what_it_computes_again():
    model = family_model("bloom")
    bench = Bench(cpu_runner(model, WINDOW))
    lengths = count_tokens(model)
    bench.run(job(TRUNK, top_k=1))
    assert [report.computed for report in bench.run(job(TRUNK, top_k=1))] == [0]
    assert [report.computed for report in bench.run(job(TRUNK + OTHER[:5]))] == [50]
    assert [report.computed for report in bench.run(job(TRUNK[:20], max_tokens=3))] == [20]
    assert bench.stats.computed_tokens == sum(lengths)


def test_latent_attention_is_cached_once_for_all_heads():
    runner = cpu_runner(family_model("deepseek_v2"), WINDOW)
    # The hidden state, and for each of two layers its latent and its two routed experts.
    assert runner.costs.slot == 4 * (32 + 2 * (12 + 4 + 2))


def test_sinks_would_show():
    model = family_model("gpt_oss")
    expected = distributions(model, TRUNK)
    for layer in model.model.layers:
        layer.self_attn.sinks.data.fill_(-1e4)
    assert np.abs(distributions(model, TRUNK) - expected).max() > 0.05


def test_plain_caches_keep_to_the_pool_and_survive_eviction():
    model = family_model("bloom")
    runner = cpu_runner(copy.deepcopy(model), WINDOW)
    bench = Bench(runner, slots=100)
    sampled = job(TRUNK, OTHER[:30], max_tokens=12, top_k=1, samples=4, sampling=Sampling(seed=2))
    task = bench.add(sampled)
    while bench.core.has_work:
        bench.step()
        assert sum(cache.get_seq_length() for cache in runner._caches.values()) <= 100
    assert_reports_match(bench.reports(task), sampled, model)


class TestLongRope:
    """Beyond 30 tokens all positions change, so a sequence's numbers are those of its own pass."""

    @pytest.fixture
    def model(self):
        return tiny_model("phi3", **long_rope(30))

    def test_a_short_window_is_packed(self, model):
        runner, echo = cpu_runner(copy.deepcopy(model), 30), job(TRUNK[:29], max_tokens=1, top_k=2)
        assert runner.kind == "packed"
        assert_reports_match(Bench(runner).run(echo), echo, model)

    def test_prompts_share_on_each_side(self, model):
        runner = cpu_runner(copy.deepcopy(model), WINDOW)
        assert runner.kind == "packed", runner.reason
        short, long = distributions(model, TRUNK[:30]), distributions(model, TRUNK)
        assert np.abs(short - long[:30]).max() > 0.05
        echo = job(TRUNK, TRUNK[:30], TRUNK[:31], TRUNK[:9], TRUNK + OTHER[:5], top_k=2)
        bench = Bench(runner, step_tokens=7)
        for _ in range(2):
            assert_reports_match(bench.run(echo), echo, model)
        assert bench.stats.computed_tokens == 30 + 50

    def test_the_plain_runner_shares_nothing(self, model):
        runner = PlainRunner(copy.deepcopy(model), WINDOW, cpu(native=False).backend)
        runner.allocate(Pools(8, 8, WINDOW))
        echo = job(TRUNK, TRUNK[:30], TRUNK[:31], top_k=2)
        assert_reports_match(Bench(runner).run(echo), echo, model)

    @pytest.mark.parametrize("slots", [512, 56], ids=["roomy", "preempting"])
    def test_generation_across_the_switch(self, model, slots):
        bench = Bench(cpu_runner(copy.deepcopy(model), WINDOW), slots=slots)
        prompts = [TRUNK[:26], OTHER[:28]]
        reports = bench.run(job(*prompts, max_tokens=9, top_k=2))
        for prompt, report in zip(prompts, reports, strict=True):
            ids = [*prompt, *report.generated["ids"]]
            rows = [distributions(model, ids[:end])[-1] for end in range(len(prompt), len(ids))]
            assert_scores_match(report.generated, np.array(rows))
            assert_scores_match(report.scored, distributions(model, prompt)[:-1])
        assert (bench.stats.pauses > 0) == (slots == 56)

    def test_a_choice_is_scored_in_one_pass_with_its_context(self, model):
        choices = [OTHER[:2], OTHER[:3]]
        question = Question(np.array(TRUNK[:28]), tuple(map(np.array, choices)))
        reports = Bench(cpu_runner(copy.deepcopy(model), WINDOW)).run(ChoicesJob((question,)))
        for choice, report in zip(choices, reports, strict=True):
            assert_scores_match(report.scored, distributions(model, TRUNK[:28] + choice)[27:-1])


@pytest.mark.parametrize("name", ["llama", "gemma2", "bloom", "mamba", "qwen3_5", "gpt_oss"])
def test_half_precision_logits_are_not_rounded_to_it(name):
    runner = cpu_runner(family_model(name).bfloat16(), WINDOW)
    assert runner.kind == ("plain" if name in PLAIN else "packed")
    with torch.inference_mode():
        logits = runner.logits(torch.arange(8))  # the start-up comparison filled these slots
    assert (logits != logits.bfloat16().float()).float().mean() > 0.9
