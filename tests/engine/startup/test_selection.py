"""Models that look ordinary but are not, and models that cannot be served at all."""

import copy
import re

import pytest
import torch
from transformers import AutoConfig, AutoModelForMaskedLM, AutoModelForSequenceClassification

from logprobe_workers.engine.kernels.program import Matrix
from logprobe_workers.engine.runners.runner import UnsupportedModelError
from logprobe_workers.engine.runners.traced_layers import TracedLayers
from logprobe_workers.engine.startup.loading import load_engine
from logprobe_workers.engine.startup.tuning import ReloadError
from logprobe_workers.messages.errors import StartupError
from logprobe_workers.messages.options import ModelOptions
from tests.support.bench import Bench, assert_reports_match, cpu_runner, job
from tests.support.families import WINDOW
from tests.support.local import local_server
from tests.support.models import save_tiny_model, sentencepiece_tokenizer, tiny_model
from tests.support.oracle import assert_close, token_logprobs

PROMPT = list(range(300, 330))


def with_hook(hook):
    """A Llama whose config says nothing of what `hook` does to a layer's [1, tokens, hidden]."""
    model = tiny_model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: hook(output))
    return model


def refusal(folder):
    with pytest.raises(StartupError) as caught:
        load_engine(ModelOptions(model=str(folder), device="cpu"))
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_model_that_fails_the_comparison_is_served_plainly():
    model = with_hook(lambda output: output.cumsum(1))  # causal, but a packed row leaks into it
    runner = cpu_runner(copy.deepcopy(model), native=False)
    assert runner.kind == "plain"
    assert "its logprobs differ from eager transformers' by" in runner.reason
    assert "its own cache is not usable" in runner.reason
    echo = job(PROMPT, PROMPT[:9] + PROMPT[:5], max_tokens=4, top_k=2)
    assert_reports_match(Bench(runner, step_tokens=5).run(echo), echo, model)


def test_a_model_that_looks_ahead_is_refused():
    with pytest.raises(UnsupportedModelError, match="not causal"):
        cpu_runner(with_hook(lambda output: output.flip(1)), WINDOW)


def test_a_model_that_neither_runner_matches_is_refused():
    model = tiny_model()

    def read_the_ids(_, arguments, output):  # a head that needs more than hidden states
        if arguments:
            output.logits += 5 * torch.nn.functional.one_hot(arguments[0], 512)

    model.register_forward_hook(read_the_ids)
    with pytest.raises(
        UnsupportedModelError, match=r"differ .*, and on the plain runner .* differ"
    ):
        cpu_runner(model, native=False)


def test_a_model_that_overflows_is_refused_in_one_line(tmp_path):
    model = tiny_model()
    model.model.norm.weight.data.fill_(torch.inf)
    model.save_pretrained(tmp_path)
    sentencepiece_tokenizer().save_pretrained(tmp_path)
    assert refusal(tmp_path) == (f"Cannot serve '{tmp_path}' exactly: it produces NaN or infinity.")


@pytest.mark.parametrize(
    ("kind", "auto", "words"),
    [
        ("bert", AutoModelForMaskedLM, "is an encoder;"),
        ("roberta", AutoModelForMaskedLM, "is an encoder;"),
        ("gpt2", AutoModelForSequenceClassification, "is a GPT2ForSequenceClassification;"),
        ("t5", None, "is an encoder-decoder model;"),
        ("bart", None, "is an encoder-decoder model;"),
        ("clip", None, "transformers has no causal class;"),
        ("vit", None, "is not a language model"),
    ],
)
def test_other_kinds_of_model_are_refused_in_one_line(tmp_path, kind, auto, words):
    if auto is None:
        AutoConfig.for_model(kind).save_pretrained(tmp_path)
    else:
        auto.from_config(tiny_model(kind).config).save_pretrained(tmp_path)
    assert words in refusal(tmp_path)


def test_cpu_layers_that_break_the_model_are_left_out(tiny_folder, monkeypatch, caplog):
    monkeypatch.setattr(Matrix, "take", lambda matrix: 2 * torch.cat(matrix.parts, dim=1))
    with local_server(tiny_folder) as api:
        card = assert_serves(api, tiny_model(), "packed")
    assert "head, sampler); native-layers failed: its logprobs differ" in card["runner_reason"]
    assert "is loaded again" in caplog.text
    assert not card["same_bits"]
    assert card["same_bits_reason"] == "PyTorch does the work of native-layers"


def test_a_failure_while_the_weights_are_packed_keeps_its_reason(monkeypatch):
    monkeypatch.setattr(Matrix, "take", lambda _: 1 / 0)
    with pytest.raises(ReloadError, match="native-layers failed: ZeroDivisionError"):
        cpu_runner(tiny_model())


def test_an_operation_without_a_kernel_leaves_the_layers_to_pytorch():
    model = with_hook(torch.atan)
    runner = cpu_runner(copy.deepcopy(model))
    assert runner.reason.endswith("; native-layers failed: no kernel of ours does aten.atan")
    echo = job(PROMPT, max_tokens=2, top_k=2)
    assert_reports_match(Bench(runner).run(echo), echo, model)


def test_kernels_that_follow_the_batch_are_not_said_to_give_the_same_bits(monkeypatch):
    run = TracedLayers.run
    monkeypatch.setattr(
        TracedLayers, "run", lambda own, ids, *rest: run(own, ids, *rest) * (1 + 1e-7 * len(ids))
    )
    assert cpu_runner(tiny_model()).varies_because == "two ways of batching differ at start-up"


def test_weights_that_are_overwritten_in_place_do_not_reach_a_running_engine(tmp_path):
    with local_server(save_tiny_model(tmp_path)) as api:
        weights = tmp_path / "model.safetensors"
        with weights.open("r+b") as file:
            file.seek(start := 8 + int.from_bytes(file.read(8), "little"))
            file.write(bytes(weights.stat().st_size - start))
        card = assert_serves(api, tiny_model(), "packed")
    assert card["same_bits"]
    assert re.search(
        r"for (AVX2|AVX-512|AMX) and 1 tensor-parallel rank;", card["same_bits_reason"]
    )


def test_the_plain_runner_behind_the_api(tmp_path):
    with local_server(save_tiny_model(tmp_path, "bloom")) as api:
        card = assert_serves(api, tiny_model("bloom"), "plain")
        assert card["runner_reason"] == "it does not use transformers' attention interface"
        assert not card["same_bits"]
        assert card["same_bits_reason"].startswith("the plain runner")
        body = {"model": card["id"], "messages": [{"role": "user", "content": "Snow is"}]}
        body |= {"max_tokens": 3, "allowed_token_ids": PROMPT, "logprobs": True, "top_logprobs": 2}
        [choice] = api.http.post("/v1/chat/completions", json=body).json()["choices"]
        assert [len(entry["top_logprobs"]) for entry in choice["logprobs"]["content"]] == [2] * 3


def assert_serves(api, model, runner):
    [card] = api.http.get("/v1/models").json()["data"]
    assert card["runner"] == runner
    body = {"model": card["id"], "prompt": PROMPT, "echo": True, "max_tokens": 0, "logprobs": 1}
    [choice] = api.http.post("/v1/completions", json=body).json()["choices"]
    assert_close(choice["logprobs"]["token_logprobs"][1:], token_logprobs(model, PROMPT))
    return card
