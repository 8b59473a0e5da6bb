"""The CUDA backend's results, on a GPU or else under Triton's interpreter."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from logprobe_workers.engine.batch import Segment
from logprobe_workers.engine.kernels.interface import Layer
from logprobe_workers.engine.kernels.program import AttentionRule
from logprobe_workers.engine.pools import Pools
from logprobe_workers.engine.runners import graphs
from logprobe_workers.engine.runners.runner import UnsupportedModelError
from logprobe_workers.engine.startup.kernel_checks import attend, check_attention
from logprobe_workers.engine.startup.parts import with_parts
from logprobe_workers.engine.startup.resources import allocate
from logprobe_workers.engine.startup.selection import build_runner
from logprobe_workers.messages.jobs import Sampling, Views
from tests.support.adapters import assert_adapters_share_steps
from tests.support.attention import (
    assert_images_attend_both_ways,
    attention_error,
    nan_pool,
    segment,
)
from tests.support.bench import Bench, assert_reports_match, job
from tests.support.fake_gpu import fake_capture, fake_cublas, fake_gpu, only
from tests.support.families import PACKED, WINDOW
from tests.support.image_feeds import error_of, logits_after, tokens_of, unchecked_runner
from tests.support.models import tiny_model
from tests.support.oracle import TOLERANCE as LOGPROB_TOLERANCE
from tests.support.seeing import Seen, picture, seeing_oracle

pytest.importorskip("triton")

from logprobe_workers.engine.kernels.cuda import attention
from tests.support.triton_interpreter import HARDWARE, ON_GPU, interpreter_without_gpu  # noqa: F401

TUNED = with_parts(HARDWARE.backend, HARDWARE.parts)
UNSPLIT = replace(TUNED, attention=attention.TritonAttention)
DEVICE = TUNED.device
TOLERANCE = {torch.float32: 3e-6, torch.float16: 5e-3, torch.bfloat16: 5e-3}

# A chunk after its cached start, two branches from it, a fresh prompt and a lone token.
RAGGED = [
    segment(37, (0, 100)),
    segment(3, (0, 80), (100, 103)),
    segment(1, (0, 64), (110, 111)),
    segment(17, (120, 137)),
    segment(1, (140, 141)),
]
DECODING = [segment(1, (0, 129)), segment(1, (0, 63), (150, 151)), segment(1, (160, 161))]


def assert_matches(segments, shape, rule, dtype=torch.float32, backend=UNSPLIT):
    assert attention_error(backend, segments, shape, rule, dtype) <= TOLERANCE[dtype]


@pytest.fixture(params=[RAGGED, DECODING], ids=["ragged", "decoding"])
def segments(request):
    return request.param


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dim", [64, 80, 128, 256])
def test_head_sizes(segments, dim, dtype):
    assert_matches(segments, (4, 1, dim, dim), AttentionRule(dim**-0.5), dtype)


@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 3), (6, 2), (7, 1), (35, 1)])
def test_grouped_heads(segments, heads, kv_heads):
    assert_matches(segments[1:], (heads, kv_heads, 64, 64), AttentionRule(0.2))


@pytest.mark.parametrize("softcap", [None, 1.5])
@pytest.mark.parametrize("window", [None, 1, 4, 33])
def test_windows_and_caps(segments, window, softcap):
    assert_matches(segments, (2, 2, 64, 64), AttentionRule(0.3, window, softcap))


def test_a_window_that_hides_whole_key_tiles_from_a_row():
    assert_matches([segment(200, (0, 200))], (1, 1, 64, 64), AttentionRule(0.1, 4), torch.float16)


def test_a_latent_s_width(segments):
    assert_matches(segments[1:4], (16, 1, 576, 576), AttentionRule(0.04), torch.float16)


def test_values_narrower_than_keys(segments):
    assert_matches(segments, (2, 2, 96, 64), AttentionRule(0.1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("new", "window"), [(1, None), (7, None), (7, 4), (1, 70)])
def test_split_keys(monkeypatch, new, window, dtype):
    monkeypatch.setattr(attention, "SPAN", 64)
    segments = [segment(new, (0, 197)), *DECODING[1:]]
    assert_matches(segments, (2, 1, 48, 24), AttentionRule(0.2, window, 9.0), dtype, TUNED)


@pytest.mark.parametrize("backend", [UNSPLIT, TUNED], ids=["whole", "split"])
@pytest.mark.parametrize("window", [None, 4])
def test_sinks(segments, window, backend):
    rule = AttentionRule(0.2, window)
    assert attention_error(backend, segments[1:], (4, 2, 16, 16), rule, has_sinks=True) <= 3e-6


@pytest.mark.parametrize("size", [1 / 256, 256])
def test_numbers_far_from_one_lose_nothing(size):
    assert attention_error(TUNED, DECODING, (2, 1, 16, 16), AttentionRule(0.2), size=size) <= 3e-6


@pytest.mark.parametrize(
    ("dtype", "rule", "has_sinks"),
    [(torch.float32, AttentionRule(0.2), True), (torch.bfloat16, AttentionRule(0.2, 70, 9), False)],
)
def test_a_token_has_the_same_bits_in_every_step(monkeypatch, dtype, rule, has_sinks):
    monkeypatch.setattr(attention, "SPAN", 64)
    random, generator = np.random.default_rng(0), torch.manual_seed(0)
    new = [torch.randn(200, heads, 28, generator=generator).to(DEVICE) for heads in (3, 1, 1)]
    pools = [nan_pool(tensor, dtype, DEVICE) for tensor in new[1:]]
    layer = Layer(*pools, 3, rule, new[0][0, :, 0].clone() if has_sinks else None)
    slots = random.permutation(200)
    whole = attend(UNSPLIT, UNSPLIT.attention, layer, [Segment(slots, 0)], *new)
    for counts in ([1, 1], [5, 2], [1, 9, 3], [1, 40, 4], [1], [2], [7], [30]):
        starts = random.choice(range(0, 160, 40), len(counts), replace=False) + random.integers(40)
        step = [range(start, start + count) for start, count in zip(starts, counts, strict=True)]
        segments, rows = [Segment(slots[: x.stop], x.start) for x in step], np.concatenate(step)
        cached = replace(layer, keys=layer.keys.clone(), values=layer.values.clone())
        forgotten = slots[: max(min(starts) + 1 - (rule.window or 200), 0)]
        for pool in (cached.keys, cached.values):
            pool[forgotten] = torch.nan
        again = attend(TUNED, TUNED.attention, cached, segments, *(x[rows] for x in new))
        assert again.equal(whole[rows])


@pytest.mark.parametrize("window", [None, 7])
def test_an_image_attends_both_ways(window):
    assert_images_attend_both_ways(TUNED, window, TOLERANCE[torch.float32])


def test_split_keys_are_left_out_if_they_change_a_bit():
    class OneBitOff(attention.SplitKeyAttention):
        def __call__(self, layer, query, *others):
            result = super().__call__(layer, query, *others)
            return result.nextafter(result + 1) if len(query) < 9 else result

    pool = torch.empty(1, 1, 16, device=DEVICE)
    runner = SimpleNamespace(layers=[Layer(pool, pool, 1, AttentionRule(1, 9))])
    with pytest.raises(UnsupportedModelError, match="depends on the step"):
        check_attention(replace(TUNED, attention=OneBitOff), runner)


@pytest.fixture
def few_buckets(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(graphs, "BUCKETS", (4, 12))
        monkeypatch.setattr(attention, "_SPLITS", ((4, 2),))


def family_model(name):
    """The interpreter's time goes with the layers and the key-value heads."""
    kind, settings = PACKED[name]
    layers = 1 if name == "llama" else 2
    return tiny_model(kind, **settings | {"num_key_value_heads": 1, "num_hidden_layers": layers})


def with_graphs(capture):
    """Without attention's own check, which the model on all parts has passed."""
    hardware = only(fake_gpu(DEVICE, capture), "attention", "graphs")
    return replace(hardware, parts=tuple(replace(part, check=None) for part in hardware.parts))


def assert_serves(runner, name):
    """Steps that are replayed, padded and too large for a graph; scoring beside decoding."""
    prompt, bench = list(range(300, 340)), Bench(runner, step_tokens=36)
    views = Views(2, post_sampling=True)
    jobs = [
        job(prompt[:3], max_tokens=5, top_k=1, sampling=Sampling(0.8, top_p=0.9, seed=0)),
        job(prompt, prompt[:35] + prompt[:3], max_tokens=2, top_k=2, views=views),
    ]
    tasks = [bench.add(each) for each in jobs]
    bench.finish()
    for task, each in zip(tasks, jobs, strict=True):
        assert_reports_match(bench.reports(task), each, family_model(name))


@pytest.mark.filterwarnings("ignore:All-NaN")  # the padding
def test_a_model_on_all_parts(few_buckets, tmp_path, monkeypatch):
    if not ON_GPU:
        fake_cublas(monkeypatch)
    runner = build_runner(family_model("gemma2").to(DEVICE), WINDOW, HARDWARE)
    assert runner.varies_because is None
    names = "split-products, attention, split-keys, joined-projections, compiled-layers, graphs"
    assert runner.reason.endswith(f", with the tuned CUDA step ({names}, head, sampler, overlap)")
    assert_serves(runner, "gemma2")
    monkeypatch.setattr(runner, "allocate", lambda _: None)  # keeps the pools and their graphs
    # They were captured before any adapter was loaded, and must serve every step.
    monkeypatch.setattr(runner, "_run_without_graph", None)
    monkeypatch.setattr(runner._graphs, "record", None)
    assert_adapters_share_steps(
        runner, family_model("gemma2"), tmp_path, job([5, 6, 7], max_tokens=2, top_k=1)
    )


@pytest.mark.filterwarnings("ignore:All-NaN")  # the padding
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_text_after_an_image_is_replayed_with_the_same_bits(monkeypatch, name):
    monkeypatch.setattr(graphs, "BUCKETS", (2,))
    processor = seeing_oracle(name).processor
    text = f"I{processor.image_token}"
    inputs = processor(images=[picture(0, 16, 16)], text=text, return_tensors="pt")
    tokens = tokens_of(name, Seen(inputs["input_ids"][0].numpy(), (), dict(inputs)), [5])
    runner, end = unchecked_runner(name, HARDWARE), len(tokens.ids)
    [logits] = logits_after(runner, [[(tokens, 0, end)]], tokens)
    assert error_of(logits, tokens) <= LOGPROB_TOLERANCE
    monkeypatch.setattr(runner, "_run_without_graph", None)
    last = replace(tokens, slots=np.array([*tokens.slots[:-1], end]))
    [decoded] = logits_after(runner, [[(last, end - 1, end)]], replace(last, slots=[end]))
    assert decoded.equal(logits[-1:])


def test_a_step_is_replayed_whenever_it_fits_a_bucket(few_buckets):
    replays = []

    def counting(work):
        replay = fake_capture(work)
        return lambda: replays.append(1) or replay()

    hardware = with_graphs(counting)
    bench = Bench(build_runner(family_model("llama").to(DEVICE), WINDOW, hardware), step_tokens=9)
    replays.clear()
    mixed = job(list(range(30)), [7, 8], [9] * 9, max_tokens=3, top_k=1)
    assert_reports_match(bench.run(mixed), mixed, family_model("llama"))
    assert len(replays) == bench.stats.steps


def test_a_graph_that_ignores_its_inputs_is_left_out(few_buckets):
    def frozen(work):
        result = work()
        return lambda: result

    hardware = with_graphs(frozen)
    runner = build_runner(family_model("llama").to(DEVICE), WINDOW, hardware)
    assert "(attention); graphs failed: the graph for" in runner.reason
    assert_serves(runner, "llama")


def test_graphs_that_do_not_fit_beside_the_real_pool_are_left_out(few_buckets):
    is_full = False

    def capture(work):
        if is_full:
            raise torch.OutOfMemoryError("full")
        return fake_capture(work)

    hardware = with_graphs(capture)
    runner, is_full = build_runner(family_model("llama").to(DEVICE), WINDOW, hardware), True
    allocate(runner, Pools(512, 64, WINDOW))
    assert runner.reason.endswith("(attention); graphs failed: OutOfMemoryError: full")
    assert_serves(runner, "llama")
