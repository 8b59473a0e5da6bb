"""`logprobe.compare` against a direct calculation with eager transformers in float64."""

import asyncio
import copy
import gc
import json
import tracemalloc
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import logprobe
from logprobe.comparing.figures import quantile
from logprobe_workers.checkpoints.gguf.model import open_gguf
from logprobe_workers.text.tokens.gguf_tokenizer import build_tokenizer
from serve_app import in_process
from tests.support.adapters import save_trained
from tests.support.gguf_files import Type, save_gguf, save_quantized_gguf
from tests.support.models import CORPUS, save_tiny_model, sentencepiece_tokenizer, tiny_model
from tests.support.oracle import hf_tokenizer
from tests.support.quantized import INT8, compressed, dequantized_model, projections
from tests.support.quantized import quantize_folder as quantize

WINDOW, STRIDE, TOLERANCE = 16, 6, 1e-5
OPTIONS = {"window": WINDOW, "stride": STRIDE, "device": "cpu", "threads": 1, "progress": False}
GENTLE = {"initializer_range": 0.15}  # keeps float32's own error far within the tolerance


@projections
def rounded(name, weight):
    scales = weight.abs().amax(1, keepdim=True) / 7
    levels = (weight / scales).round()
    return {name: levels.to(torch.int8), f"{name}_scale": scales}, levels * scales


@torch.inference_mode()
def directly(model, folder, vocabulary=None):
    """Returns the scored tokens, their log-distributions, and each window's count of them."""
    model, tokens, rows = copy.deepcopy(model).double(), [], []
    for text in CORPUS:
        ids = hf_tokenizer(str(folder)).encode(text, add_special_tokens=False)
        ends = [*range(WINDOW - 1, len(ids), STRIDE), len(ids)]
        for start, end in zip([0, *ends], ends, strict=False):
            window = [1, *ids[max(0, end - WINDOW + 1) : end]]
            logits = model(torch.tensor([window]), use_cache=False).logits[0]
            rows.append(logits[start - end - 1 : -1, :vocabulary].log_softmax(-1).numpy())
        tokens += ids
    return np.array(tokens), np.concatenate(rows), np.array(list(map(len, rows)))


def kl(base, other):
    return (np.exp(base) * (base - other)).sum(-1)


def assert_figures_match(found, base_model, model, folder):
    (tokens, base, counts), (_, other, _) = (directly(x, folder) for x in (base_model, model))
    divergences = kl(base, other)
    sums = np.add.reduceat(divergences, counts.cumsum() - counts)
    spread = ((sums - divergences.mean() * counts) ** 2).sum() * len(sums) / (len(sums) - 1)
    base_logprobs, logprobs = (rows[np.arange(len(tokens)), tokens] for rows in (base, other))
    changes = np.exp(logprobs) - np.exp(base_logprobs)
    expected = {
        "mean_kl": divergences.mean(),
        "mean_kl_standard_error": np.sqrt(spread) / len(tokens),
        "median_kl": np.median(divergences),
        "p99_kl": np.quantile(divergences, 0.99),
        "max_kl": divergences.max(),
        "same_top_token": (base.argmax(-1) == other.argmax(-1)).mean(),
        "mean_prob_change": changes.mean(),
        "rms_prob_change": np.sqrt((changes**2).mean()),
    }
    assert expected["mean_kl"] > 1000 * TOLERANCE
    assert {x: getattr(found, x) for x in expected} == pytest.approx(expected, abs=TOLERANCE)
    perplexities = np.exp([-base_logprobs.mean(), -logprobs.mean()])
    assert [found.base_perplexity, found.perplexity] == pytest.approx(perplexities, rel=TOLERANCE)
    worst = np.sort(divergences)[::-1][:5]
    assert [place.kl for place in found.worst_places] == pytest.approx(worst, abs=TOLERANCE)


def assert_is_exactly_zero(found):
    assert found.max_kl == found.mean_kl == found.mean_kl_standard_error == 0
    assert found.rms_prob_change == 0
    assert (found.same_top_token, found.perplexity) == (1, found.base_perplexity)
    assert not found.worst_places


def watching_loads(monkeypatch):
    """Returns a list that gets, at each load, the kind of runner and the earlier layers alive."""
    loads, layers, load_workers = [], [], in_process.load_workers

    def load(options):
        alive = sum(layer() is not None for layer in layers)
        workers = load_workers(options)
        runner = workers.engine._core.runner
        holder = getattr(runner, "_model_layers", runner)
        layers.append(weakref.ref(holder._backbone))
        if executor := getattr(holder._backbone, "_executor", None):
            assert len(executor._panels) > 2
            heads = {getattr(node, "matrix", None) for node in holder._head._program.nodes}
            layers.extend(weakref.ref(x) for key, x in executor._panels.items() if key not in heads)
        elif isinstance(holder._backbone, torch.nn.Module):
            layers.extend(map(weakref.ref, holder._backbone.modules()))
        loads.append((type(holder).__name__, alive))
        return workers

    monkeypatch.setattr(in_process, "load_workers", load)
    return loads


@dataclass
class Run:
    result: logprobe.Comparison
    folder: object
    models: list
    loads: list


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A base against itself, a quantisation, an adapter and a model with fewer logits."""
    folder, base = tmp_path_factory.mktemp("compared"), tiny_model(**GENTLE)
    for name in ("base", "int4"):
        save_tiny_model(folder / name, **GENTLE)
    quantize(folder / "int4", rounded, compressed("int-quantized", INT8))
    adapted = save_trained(base, folder / "adapter", lora_alpha=1, modules_to_save=["lm_head"])
    unpadded = dequantized_model(folder / "int4")
    unpadded.resize_token_embeddings(len(tokenizer := sentencepiece_tokenizer()) + 3)
    unpadded.save_pretrained(folder / "unpadded")
    tokenizer.save_pretrained(folder / "unpadded")
    others = [folder / name for name in ("base", "int4", "adapter", "unpadded")]
    with pytest.MonkeyPatch.context() as patch:
        loads = watching_loads(patch)
        patch.setattr("logprobe.comparing.plan._BATCH_WINDOWS", 7)
        patch.setattr("serve_app.comparing.engine._ROWS_PER_CALL", 10)
        output = folder / "tokens.jsonl"
        result = logprobe.compare(folder / "base", others, text=CORPUS, output=output, **OPTIONS)
    return Run(result, folder, [base, dequantized_model(folder / "int4"), adapted, unpadded], loads)


def test_a_model_is_exactly_zero_from_itself(run):
    assert_is_exactly_zero(run.result.models[0])


@pytest.mark.parametrize("number", [1, 2], ids=["quantised", "adapter"])
def test_the_figures_are_those_of_float64(run, number):
    base, model = run.models[0], run.models[number]
    assert_figures_match(run.result.models[number], base, model, run.folder / "base")


def test_logits_that_only_one_model_has_are_left_out(run):
    size, folder = run.models[3].config.vocab_size, run.folder / "base"
    base, other = (directly(run.models[number], folder, size)[1] for number in (0, 3))
    assert size < run.models[0].config.vocab_size
    assert run.result.models[3].mean_kl == pytest.approx(kl(base, other).mean(), abs=TOLERANCE)


def test_a_top_token_that_the_base_lacks_is_named_by_its_id(run, tmp_path):
    size, padded = run.models[3].config.vocab_size, tiny_model(**GENTLE)
    padded.lm_head.weight.data[size:] *= 10
    padded.save_pretrained(tmp_path)
    sentencepiece_tokenizer().save_pretrained(tmp_path)
    result = logprobe.compare(run.folder / "unpadded", tmp_path, text=CORPUS, **OPTIONS)
    assert int(result.models[0].worst_places[0].top_token.removeprefix("token_id:")) >= size


def test_the_sizes_are_those_of_the_weights_files(run):
    files = "base/model", "int4/model", "adapter/adapter_model"
    base, int4, adapter = ((run.folder / f"{name}.safetensors").stat().st_size for name in files)
    assert run.result.base_size_bytes == base
    assert [model.size_bytes for model in run.result.models[:3]] == [base, int4, base + adapter]


def test_each_token_has_its_row_and_the_worst_place_is_among_them(run):
    rows = [json.loads(line) for line in (run.folder / "tokens.jsonl").read_bytes().splitlines()]
    found, folder = run.result.models[1], run.folder / "base"
    assert len(rows) == 4 * run.result.token_count
    rows = [row for row in rows if row["model"] == found.model]
    (tokens, base, counts), (_, other, _) = (directly(x, folder) for x in run.models[:2])
    assert run.result.window_count == len(counts)
    assert [row["id"] for row in rows] == tokens.tolist()
    assert [row["kl"] for row in rows] == pytest.approx(kl(base, other), abs=TOLERANCE)
    for prefix, expected in (("base_", base), ("", other)):
        assert [row[f"{prefix}top_id"] for row in rows] == expected.argmax(-1).tolist()
        logprobs = expected[np.arange(len(tokens)), tokens]
        assert [row[f"{prefix}logprob"] for row in rows] == pytest.approx(logprobs, abs=TOLERANCE)
    for place in found.worst_places:
        line = [row for row in rows if row["line"] == place.line]
        row = line[place.position]
        assert (row["position"], row["token"], row["kl"]) == (place.position, place.token, place.kl)
        before = "".join(row["token"] for row in line[: place.position])
        assert before.endswith(place.context.removeprefix("<s>"))
        assert place.prob == pytest.approx(np.exp(row["logprob"]))


def test_no_earlier_layers_are_alive_when_a_model_loads(run):
    assert [alive for _, alive in run.loads] == [0] * 5


@pytest.mark.parametrize(
    ("kind", "without", "holder"),
    [("bloom", [], "PlainRunner"), ("cohere", ["attention"], "EagerLayers")],
)
def test_runners_in_pytorch_do_the_same(tmp_path, monkeypatch, kind, without, holder):
    sizes = GENTLE | ({"num_key_value_heads": 2, "logit_scale": 0.7} if without else {})
    base, other = (save_tiny_model(tmp_path / str(n), kind, seed=n, **sizes) for n in (0, 1))
    loads = watching_loads(monkeypatch)

    async def in_a_notebook():
        return logprobe.compare(base, base, other, text=CORPUS, without=without, **OPTIONS)

    gc.collect()
    same, different = asyncio.run(in_a_notebook()).models
    assert loads == [(holder, 0)] * 3
    assert_is_exactly_zero(same)
    assert_figures_match(different, *(tiny_model(kind, n, **sizes) for n in (0, 1)), base)


@pytest.mark.parametrize("count", [1, 2, 7, 1000])
def test_quantiles_are_exact_without_holding_the_values(count):
    random = np.random.default_rng(count)
    values = random.choice([0.0, -0.0, 1e-300, 1, np.nextafter(1, 2), *random.random(40)], count)
    for share in (0, 0.5, 0.99, 1):
        found = quantile(lambda: np.array_split(values, 3), count, share)
        assert found == pytest.approx(np.quantile(values, share), rel=1e-15, abs=0)


@pytest.mark.usefixtures("shared_engine")
def test_memory_does_not_grow_from_batch_to_batch(tiny_folder, monkeypatch):
    held, score = [], in_process.ComparedEngine.score

    def noting_memory(engine, prompts, starts):
        if not tracemalloc.is_tracing():
            tracemalloc.start()
        arrays = [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
        held.append(sum(x.size for x in tracemalloc.take_snapshot().filter_traces(arrays).traces))
        return score(engine, prompts, starts)

    monkeypatch.setattr(in_process.ComparedEngine, "score", noting_memory)
    monkeypatch.setattr("logprobe.comparing.plan._BATCH_WINDOWS", 2)
    try:
        result = logprobe.compare(tiny_folder, tiny_folder, text=[CORPUS[0] * 3] * 24)
    finally:
        tracemalloc.stop()
    assert len(held) == 24
    batch_bytes = result.token_count // 12 * 32 * 4  # of its final hidden states
    assert batch_bytes < max(held) < 6 * batch_bytes


def test_gguf_files_are_models_too(tmp_path):
    base, quantised, folder = tiny_model(**GENTLE), tiny_model(**GENTLE), tmp_path / "base"
    split = save_gguf(tmp_path / "split.gguf", base, split_max_tensors=8)
    q4 = save_quantized_gguf(tmp_path / "q4.gguf", quantised, Type.Q4_0)
    base.save_pretrained(folder)
    build_tokenizer(open_gguf(q4, with_tokenizer=True)).save_pretrained(folder)
    whole, found = logprobe.compare(folder, split, q4, text=CORPUS, start_token=1, **OPTIONS).models
    assert whole.max_kl < 1e-9
    assert whole.size_bytes == sum(part.stat().st_size for part in tmp_path.glob("split-*"))
    assert found.size_bytes == q4.stat().st_size
    assert_figures_match(found, base, quantised, folder)


def test_the_base_may_have_a_packed_head_and_an_adapter(tmp_path, monkeypatch):
    base, folder = tiny_model(tie_word_embeddings=True, **GENTLE), tmp_path / "tokenizer"
    q4 = save_quantized_gguf(tmp_path / "q4.gguf", base, Type.Q4_0)
    build_tokenizer(open_gguf(q4, with_tokenizer=True)).save_pretrained(folder)
    adapted = save_trained(base, tmp_path / "adapter", lora_alpha=1)
    monkeypatch.setenv("HOME", str(tmp_path))
    models, options = (q4, "~/q4.gguf", "~/adapter"), OPTIONS | {"report": "~/report.html"}
    same, found = logprobe.compare(*models, text=CORPUS, start_token=1, **options).models
    assert "~/adapter" in (tmp_path / "report.html").read_text()
    assert_is_exactly_zero(same)
    assert_figures_match(found, base, adapted, folder)
