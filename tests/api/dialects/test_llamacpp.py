import json

import numpy as np
import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tests.api.dialects.support import PROMPT, assert_best, events, rows_for
from tests.support.http import assert_same
from tests.support.oracle import assert_close, eager_model

EOS = 2


def complete(api, prompt=PROMPT, **fields):
    usual = {"n_predict": 5, "seed": 3, "return_tokens": True}
    return api.post("/completion", prompt=prompt, **usual | fields)


def test_n_probs_are_the_raw_distribution(local, tiny_folder, tokenizer):
    ids, reply = tokenizer(PROMPT).input_ids, complete(local, n_probs=4, ignore_eos=True)
    entries = reply["completion_probabilities"]
    assert [entry["id"] for entry in entries] == reply["tokens"]
    for entry, row in zip(entries, rows_for(tiny_folder, ids, reply["tokens"]), strict=True):
        assert list(entry) == ["id", "token", "bytes", "logprob", "top_logprobs"]
        assert_close(entry["logprob"], row[entry["id"]])
        assert_best(entry["top_logprobs"], row, 4)
    spelled = b"".join(bytes(entry["bytes"]) for entry in entries)
    assert reply["content"] == spelled.decode(errors="replace")
    assert (reply["stop"], reply["stop_type"], reply["stopping_word"]) == (True, "limit", "")
    assert (reply["tokens_evaluated"], reply["tokens_predicted"]) == (len(ids), 5)


def test_tokens_and_probabilities_come_only_on_request(local):
    reply = local.post("/completion", prompt=PROMPT, n_predict=2, post_sampling_probs=True)
    assert reply["tokens"] == []
    assert "completion_probabilities" not in reply


TRUNCATION = [TopKLogitsWarper(40), TopPLogitsWarper(0.95), MinPLogitsWarper(0.05)]


@pytest.mark.parametrize(
    ("fields", "chain"),
    [
        ({}, [*TRUNCATION, TemperatureLogitsWarper(0.8)]),
        ({"temperature": 3}, [*TRUNCATION, TemperatureLogitsWarper(3.0)]),
        (
            {"temperature": 0.5, "samplers": ["temperature", "top_k", "top_p", "min_p"]},
            [TemperatureLogitsWarper(0.5), *TRUNCATION],
        ),
        ({"samplers": ["dry", "top_k", "xtc"], "top_k": 3}, [TopKLogitsWarper(3)]),
        ({"temperature": -1}, [TopKLogitsWarper(1)]),
        (
            {"repeat_penalty": 2, "repeat_last_n": 0, "top_k": 0, "top_p": 1},
            [MinPLogitsWarper(0.05), TemperatureLogitsWarper(0.8)],
        ),
    ],
)
def test_post_sampling_probs_follow_the_sampler_order(local, tiny_folder, tokenizer, fields, chain):
    reply = complete(local, n_probs=200, post_sampling_probs=True, **fields)
    rows = torch.tensor(rows_for(tiny_folder, tokenizer(PROMPT).input_ids, reply["tokens"]))
    for warper in chain:
        rows = warper(None, rows)
    for entry, row in zip(reply["completion_probabilities"], rows.softmax(-1).numpy(), strict=True):
        assert list(entry) == ["id", "token", "bytes", "prob", "top_probs"]
        kept = np.argsort(-row, kind="stable")[: np.count_nonzero(row)]
        assert [top["id"] for top in entry["top_probs"]] == kept.tolist()
        assert_close([top["prob"] for top in entry["top_probs"]], row[kept])
        assert_close(entry["prob"], row[entry["id"]])


@pytest.mark.parametrize("window", [None, -1, 64])
def test_repeat_penalty(local, tiny_folder, tokenizer, window):
    ids = tokenizer(PROMPT).input_ids
    fields = {"temperature": 0, "n_predict": 20}
    expected = eager_model(tiny_folder).generate(
        torch.tensor([ids]), max_new_tokens=20, do_sample=False, repetition_penalty=3.0
    )
    tokens = complete(local, repeat_penalty=3, repeat_last_n=window, **fields)["tokens"]
    assert tokens == expected[0, len(ids) :].tolist()
    assert tokens != complete(local, **fields)["tokens"]


@pytest.mark.parametrize(
    "fields",
    [
        {"n_probs": 3},
        {"n_probs": 3, "post_sampling_probs": True},
        {"n_probs": 1, "logit_bias": [[EOS, 100]]},
        {"n_probs": 1, "logit_bias": [[3 + 0xC3, 100]]},  # a byte that completes no character
        {"n_probs": 2, "logit_bias": {"the": 100}, "stop": ["e the t"]},
    ],
)
def test_a_stream_joined_is_the_plain_reply(local, fields):
    plain = complete(local, **fields)
    *tokens, summary = events(
        local, "/completion", prompt=PROMPT, n_predict=5, seed=3, stream=True, **fields
    )
    assert {(event["stop"], len(event["tokens"])) for event in tokens} == {(False, 1)}
    assert (summary["content"], summary["tokens"]) == ("", [])
    joined = summary | {
        "content": "".join(event["content"] for event in tokens),
        "tokens": [event["tokens"][0] for event in tokens],
        "completion_probabilities": [event["completion_probabilities"][0] for event in tokens],
    }
    assert_same(joined | {"timings": None}, plain | {"timings": None})


def test_endings(local):
    word = complete(local, logit_bias=[["the", 100]], stop=["e the t"])
    assert (word["content"], word["stop_type"], word["stopping_word"]) == (" th", "word", "e the t")
    assert word["tokens_predicted"] == 3
    eos = complete(local, logit_bias={str(EOS): 100})
    assert (eos["content"], eos["tokens"], eos["stop_type"]) == ("", [EOS], "eos")
    ignored = complete(local, logit_bias=[[EOS, 100]], ignore_eos=True)
    assert (ignored["stop_type"], EOS in ignored["tokens"]) == ("limit", False)
    nothing = complete(local, n_predict=0, n_probs=1)
    assert (nothing["tokens_predicted"], nothing["completion_probabilities"]) == (0, [])
    unbounded = local.post("/completion", prompt=[300] * 250, ignore_eos=True)
    assert (unbounded["tokens_predicted"], unbounded["stop_type"]) == (6, "limit")
    assert local.post("/completion", prompt="a", max_tokens=2, seed=0)["tokens_predicted"] == 2


def test_false_bans_a_token(local):
    [entry] = complete(local, n_predict=1, n_probs=2)["completion_probabilities"]
    best, second = (top["id"] for top in entry["top_logprobs"])
    banned = complete(local, n_predict=1, temperature=0, logit_bias=[[best, False], [best, 50]])
    assert banned["tokens"] == [second]


def test_prompt_forms(local, tiny_folder, tokenizer):
    def ids(text):
        return tokenizer(text, add_special_tokens=False).input_ids

    forms = [
        (PROMPT, [1, *ids(PROMPT)]),
        ([300, 301], [300, 301]),
        ([300, "owl", "", 301, 302, "pear"], [300, *ids("owl"), 301, 302, *ids("pear")]),
        (["owl", 301], [1, *ids("owl"), 301]),
    ]
    prompts, fields = [prompt for prompt, _ in forms], {"n_predict": 1, "n_probs": 3}
    together = complete(local, prompts, **fields)
    assert [reply["index"] for reply in together] == [0, 1, 2, 3]
    for (prompt, expected), among_others in zip(forms, together, strict=True):
        for reply in (among_others, complete(local, prompt, **fields)):
            assert reply["tokens_evaluated"] == len(expected)
            [row] = rows_for(tiny_folder, expected, reply["tokens"])
            assert_best(reply["completion_probabilities"][0]["top_logprobs"], row, 3)
    streamed = events(local, "/completion", prompt=prompts, stream=True, **fields)
    assert [event["index"] for event in streamed if event["stop"]] == [0, 1, 2, 3]


def test_cache_prompt(local):
    prompt = list(range(270, 300))
    cold, warm, apart = (
        complete(local, prompt, cache_prompt=cache)["timings"] for cache in (True, True, False)
    )
    assert [timings["prompt_n"] + timings["cache_n"] for timings in (cold, warm, apart)] == [30] * 3
    assert (cold["cache_n"], apart["cache_n"]) == (0, 0)
    assert warm["cache_n"] >= 29


def test_timings_give_generation_its_time(local):
    plain = complete(local)["timings"]
    assert plain["prompt_ms"] == 0
    assert plain["predicted_per_second"] * plain["predicted_ms"] == pytest.approx(5000)
    streamed = events(local, "/completion", prompt=PROMPT, n_predict=5, seed=3, stream=True)
    assert streamed[-1]["timings"]["prompt_ms"] > 0


def test_seeds(local):
    def samples(seed):
        fields = {"seed": seed, "n_predict": 12, "ignore_eos": True, "samplers": []}
        return {tuple(complete(local, **fields)["tokens"]) for _ in range(2)}

    assert [len(samples(seed)) for seed in (7, -1, 2**32 - 1)] == [1, 2, 2]


def test_json_schema(local):
    reply = complete(local, n_predict=40, json_schema={"enum": ["pea", "pear"]})
    assert json.loads(reply["content"]) in ("pea", "pear")


@pytest.mark.parametrize(
    ("name", "neutral", "active"),
    [
        ("mirostat", 0, 2),
        ("dry_multiplier", 0.0, 0.8),
        ("typical_p", 1.0, 0.9),
        ("xtc_probability", 0, 0.5),
        ("dynatemp_range", 0, 0.5),
        ("top_n_sigma", -1, 2),
        ("min_keep", 0, 5),
        ("grammar", "", 'root ::= "a"'),
    ],
)
def test_samplers_that_we_lack(local, name, neutral, active):
    fields = {"prompt": PROMPT, "n_predict": 1, "mirostat_tau": 5, "dry_base": 1.75}
    accepted = local.send("/completion", **fields, **{name: neutral})
    assert (accepted.status_code, accepted.headers.get("x-ignored-fields")) == (200, None)
    refused = local.send("/completion", **fields, **{name: active})
    assert refused.status_code == 400
    message = f"`{name}` is not supported."
    assert refused.json() == {
        "error": {"code": 400, "message": message, "type": "invalid_request_error"}
    }


@pytest.mark.parametrize(
    "fields",
    [
        *({"prompt": bad} for bad in (None, 5, [], [[]], [512], [1, 2.5], [1, True], [1, [2]])),
        *({"prompt": bad} for bad in ([2**63], {"prompt_string": "a"}, ["a"] * 4, [1, "a"] * 3)),
        *({"logit_bias": bad} for bad in (3, [[512, 1]], [[-1, 1]], [[1]], [[1, True]])),
        *({"logit_bias": bad} for bad in ([[1, 1e300]], [[2**63, 1], [-1, 1]], [["a", 1]] * 4)),
        {"n_probs": 5},
        {"stop": ["a", "b", "c"]},
        {"samplers": ["top_p", "top_k"]},
        {"json_schema": {"enum": ["a" * 30]}},
        {"json_schema": {"type": "wren"}},
        {"repeat_last_n": 2, "repeat_penalty": 1.1},
        {"prompt": "a", "n_predict": 50, "n_probs": 4},
    ],
)
def test_refusals_name_the_field(limited, fields):
    response = limited.send("/completion", **{"prompt": PROMPT, "n_predict": 1} | fields)
    assert response.status_code == response.json()["error"]["code"] == 400
    assert f"`{next(iter(fields))}`" in response.json()["error"]["message"]


def test_error_types(local):
    def kind(**fields):
        return local.send("/completion", **fields).json()["error"]["type"]

    assert kind(prompt=[300] * 257) == "exceed_context_size_error"
    assert kind(prompt=[300] * 250 + [PROMPT * 3]) == "exceed_context_size_error"
    assert kind(prompt="a", model="other") == "not_found_error"


def test_openai_routes_answer_without_the_prefix(local):
    fields = {"max_tokens": 2, "temperature": 0}
    bare = local.post("/completions", prompt=PROMPT, **fields)
    assert bare["choices"] == [local.complete(PROMPT, **fields)]
    bare = local.post("/chat/completions", messages=[{"role": "user", "content": "a"}], **fields)
    assert bare["choices"] == [local.chat("a", **fields)]
    assert local.http.get("/models").json() == local.http.get("/v1/models").json()
