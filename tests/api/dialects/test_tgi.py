import json

import pytest
import torch

from tests.api.dialects.support import PROMPT, assert_best, events, rows_for
from tests.support.http import assert_same
from tests.support.oracle import assert_close, eager_model, token_logprobs


def generate(api, inputs=PROMPT, **parameters):
    usual = {"details": True, "max_new_tokens": 5}
    return api.post("/generate", inputs=inputs, parameters=usual | parameters)


def ids_of(tokens):
    return [token["id"] for token in tokens]


def only(pattern):
    return {"grammar": {"type": "regex", "value": pattern}, "max_new_tokens": 30}


def test_details_are_the_raw_distribution(local, tiny_folder, tokenizer):
    ids = tokenizer(PROMPT).input_ids
    samplers = {"temperature": 0.3, "top_k": 2, "repetition_penalty": 2, "seed": 1}
    details = generate(local, decoder_input_details=True, top_n_tokens=3, **samplers)["details"]
    prefill, tokens = details["prefill"], details["tokens"]
    assert prefill[0] == {"id": 1, "text": "<s>", "logprob": None}
    assert ids_of(prefill) == ids
    assert "".join(token["text"] for token in prefill[1:]) == " " + PROMPT
    assert_close(
        [token["logprob"] for token in prefill[1:] + tokens],
        token_logprobs(tiny_folder, ids + ids_of(tokens)),
    )
    rows = rows_for(tiny_folder, ids, ids_of(tokens))
    for best, row in zip(details["top_tokens"], rows, strict=True):
        assert_best(best, row, 3)
    assert (details["generated_tokens"], details["seed"]) == (len(tokens), 1)


@pytest.mark.parametrize("penalty", [None, 3.0])
def test_the_default_is_greedy(local, tiny_folder, tokenizer, penalty):
    ids = tokenizer(PROMPT).input_ids
    expected = eager_model(tiny_folder).generate(
        torch.tensor([ids]), max_new_tokens=100, do_sample=False, repetition_penalty=penalty
    )
    details = generate(local, max_new_tokens=None, repetition_penalty=penalty, seed=4)["details"]
    assert ids_of(details["tokens"]) == expected[0, len(ids) :].tolist()
    assert (details["seed"], details["prefill"], "top_tokens" in details) == (None, [], False)


@pytest.mark.parametrize(
    "sampler", [{"do_sample": True}, {"temperature": 2}, {"top_k": 100}, {"top_p": 0.99}]
)
def test_any_sampler_draws_and_the_reported_seed_repeats_it(local, sampler):
    drawn = [generate(local, max_new_tokens=20, **sampler)["details"] for _ in range(3)]
    assert len({tuple(ids_of(details["tokens"])) for details in drawn}) > 1
    again = generate(local, max_new_tokens=20, seed=drawn[0]["seed"], **sampler)["details"]
    assert_same(again, drawn[0])


def test_endings(local):
    # After the owl this grammar leaves two tokens, of which end-of-text is one.
    drawn = (generate(local, temperature=100, seed=seed, **only(" the 🦉#?")) for seed in range(30))
    ended = next(reply for reply in drawn if "#" not in reply["generated_text"])
    assert (ended["generated_text"], ended["details"]["finish_reason"]) == (" the 🦉", "eos_token")
    *tokens, eos = ended["details"]["tokens"]
    assert (eos["text"], eos["special"]) == ("</s>", True)
    assert "".join(token["text"] for token in tokens) == " the 🦉"
    stopped = generate(local, stop=["e o"], return_full_text=True, **only(" the owl"))
    assert stopped["generated_text"] == PROMPT + " the o"
    assert stopped["details"]["finish_reason"] == "stop_sequence"
    scored = generate(local, max_new_tokens=0, details=False, decoder_input_details=True)["details"]
    assert (scored["finish_reason"], scored["tokens"]) == ("length", [])


@pytest.mark.parametrize("route", [("/generate_stream", None), ("/", True)])
@pytest.mark.parametrize(
    "fields",
    [
        {"do_sample": True, "seed": 2, "return_full_text": True},
        only(" the 🦉"),
        only(" the owl") | {"stop": ["the ow"]},
    ],
)
def test_a_stream_joined_is_the_plain_reply(local, tokenizer, route, fields):
    parameters = {"details": True, "max_new_tokens": 5, "top_n_tokens": 2} | fields
    plain = generate(local, **parameters)
    sent = events(local, route[0], inputs=PROMPT, parameters=parameters, stream=route[1])
    assert [event["index"] for event in sent] == list(range(1, len(sent) + 1))
    assert {(event["generated_text"], event["details"]) for event in sent[:-1]} == {(None, None)}
    details = sent[-1]["details"] | {
        "prefill": [],
        "tokens": [event["token"] for event in sent],
        "top_tokens": [event["top_tokens"] for event in sent],
    }
    assert details.pop("input_length") == len(tokenizer(PROMPT).input_ids)
    assert_same({"generated_text": sent[-1]["generated_text"], "details": details}, plain)


def test_the_root_answers_a_list(local):
    reply = generate(local, details=False)
    assert list(reply) == ["generated_text"]
    assert local.post("/", inputs=PROMPT, parameters={"max_new_tokens": 5}) == [reply]


def test_truncate_keeps_the_end(local, tokenizer):
    details = generate(local, PROMPT * 100, truncate=4, decoder_input_details=True)["details"]
    start, *ids = tokenizer(PROMPT * 100).input_ids
    assert ids_of(details["prefill"]) == [start, *ids[-3:]]


@pytest.mark.parametrize(
    "grammar",
    [
        {"type": "json", "value": {"const": "pea"}},
        {"type": "json", "value": '{"const": "pea"}'},
        {"type": "json_schema", "value": {"name": "plant", "schema": {"const": "pea"}}},
    ],
)
def test_json_grammars(local, grammar):
    reply = generate(local, grammar=grammar, max_new_tokens=40)
    assert json.loads(reply["generated_text"]) == "pea"


def test_neutral_and_unknown_parameters_are_accepted(local):
    parameters = {"typical_p": 1.0, "best_of": 1, "watermark": False, "max_new_tokens": 1, "hue": 1}
    response = local.send("/generate", inputs=PROMPT, parameters=parameters)
    assert (response.status_code, response.headers["x-ignored-fields"]) == (200, "parameters.hue")


@pytest.mark.parametrize(
    ("path", "parameters"),
    [
        ("/generate", {"typical_p": 0.9}),
        ("/generate", {"best_of": 2}),
        ("/generate", {"watermark": True}),
        ("/generate", {"adapter_id": "other"}),
        ("/generate", {"top_n_tokens": 5}),
        ("/generate", {"stop": ["a", "b", "c"]}),
        ("/generate", {"grammar": {"type": "regex", "value": "a" * 31}}),
        ("/generate", {"grammar": {"type": "regex", "value": "("}}),
        ("/", {"temperature": -1}),
        ("/", {"seed": -1}),
        ("/generate_stream", {"decoder_input_details": True}),
        ("/generate_stream", {"max_new_tokens": 0}),
    ],
)
def test_refusals_name_the_parameter(limited, path, parameters):
    response = limited.send(path, inputs=PROMPT, parameters={"max_new_tokens": 1} | parameters)
    error = response.json()
    assert (response.status_code, list(error)) == (400, ["error", "error_type"])
    assert error["error_type"] == "validation"
    assert f"{next(iter(parameters))}`" in error["error"]
