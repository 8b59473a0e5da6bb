"""What a rollout carries, in each dialect."""

import base64
import io

import numpy as np
import pytest
import safetensors.numpy

from tests.api.dialects.support import PROMPT, rows_for
from tests.support.local import local_server
from tests.support.oracle import assert_close, distributions, eager_model
from tests.support.rollouts import masks_of, routers_choices, sampled_from

VLLM, IDS = "/inference/v1/generate", [1, 300, 301, 302, 303]
CUT = {"temperature": 0.7, "top_p": 0.8}
DRAWN = CUT | {"max_tokens": 4, "seed": 5, "ignore_eos": True}
PROCESSED = {"logprobs_mode": "processed_logprobs"}


@pytest.fixture(scope="module")
def flagged(tiny_folder):
    limits = {"max_reported_values": 300}
    with local_server(tiny_folder, return_sampling_mask=True, **PROCESSED, **limits) as api:
        yield api


def from_completions(api, **fields):
    choice = api.complete(IDS, logprobs=2, return_token_ids=True, **DRAWN | fields)
    return IDS, choice["token_ids"], choice["logprobs"]["token_logprobs"]


def from_a_stream(api, **fields):
    choice = api.complete_streamed(IDS, logprobs=2, return_token_ids=True, **DRAWN | fields)
    return IDS, choice["token_ids"], choice["logprobs"]["token_logprobs"]


def from_chat(api, **fields):
    fields |= {"messages": [{"role": "user", "content": PROMPT}], "return_token_ids": True}
    reply = api.post("/v1/chat/completions", logprobs=True, **DRAWN | fields)
    [choice] = reply["choices"]
    values = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    return reply["prompt_token_ids"], choice["token_ids"], values


def from_vllm(api, inside=False, **fields):
    given = DRAWN | {"logprobs": 0} | (fields if inside else {})
    [choice] = api.post(VLLM, token_ids=IDS, sampling_params=given, **{} if inside else fields)[
        "choices"
    ]
    return IDS, choice["token_ids"], [entry["logprob"] for entry in choice["logprobs"]["content"]]


def from_vllms_parameters(api, **fields):
    return from_vllm(api, inside=True, **fields)


def from_sglang(api, **fields):
    given = CUT | {"max_new_tokens": 4, "sampling_seed": 5, "ignore_eos": True}
    reply = api.post(
        "/generate", input_ids=IDS, sampling_params=given, return_logprob=True, **fields
    )
    return IDS, reply["output_ids"], [x for x, *_ in reply["meta_info"]["output_token_logprobs"]]


@pytest.mark.parametrize(
    "ask",
    [from_completions, from_a_stream, from_chat, from_vllm, from_vllms_parameters, from_sglang],
)
def test_the_request_or_else_the_flag_chooses_the_mode(local, flagged, tiny_folder, ask):
    prompt, ids, processed = ask(local, **PROCESSED)
    assert_close(processed, sampled_from(tiny_folder, prompt, ids, **CUT)[range(4), ids])
    assert ask(flagged) == (prompt, ids, processed)
    raw = ask(local)
    assert_close(raw[2], rows_for(tiny_folder, prompt, ids)[range(4), ids])
    assert ask(flagged, logprobs_mode="raw_logprobs") == raw


def test_prompt_values_stay_and_what_cannot_be_drawn_has_minus_infinity(local, flagged):
    fields = DRAWN | {"echo": True, "logprobs": 3, "top_k": 2, "top_p": 1, "prompt_logprobs": 1}
    raw, processed = (api.complete(IDS, **fields) for api in (local, flagged))
    assert processed["prompt_logprobs"] == raw["prompt_logprobs"]
    best = processed["logprobs"]["top_logprobs"]
    assert best[: len(IDS)] == raw["logprobs"]["top_logprobs"][: len(IDS)]
    for values in (sorted(position.values()) for position in best[len(IDS) :]):
        assert values[0] == -9999
        assert np.exp(values[1:]).sum() == pytest.approx(1, abs=1e-6)


def test_the_flag_leaves_other_dialects_raw_and_the_field_is_refused_there(local, flagged):
    fields = {"input": PROMPT, "temperature": 0, "max_output_tokens": 2}
    fields["include"] = ["message.output_text.logprobs"]
    raw, own = (api.post("/v1/responses", **fields)["output"][0] for api in (local, flagged))
    assert own["content"] == raw["content"]
    assert local.refusal("/v1/responses", **fields, **PROCESSED)["param"] == "logprobs_mode"
    error = local.refusal("/v1/completions", prompt=IDS, logprobs_mode="raw_logits")
    assert error["param"] == "logprobs_mode"


def test_masks_come_when_they_are_asked_for_and_something_is_cut(local, flagged, tiny_folder):
    def choices(api, changes=None, **fields):
        given = DRAWN | {"n": 2, "top_k": 30} | (changes or {})
        return api.post(VLLM, token_ids=IDS, sampling_params=given, **fields)["choices"]

    for choice in (asked := choices(local, return_sampling_mask=True)):
        rows = sampled_from(tiny_folder, IDS, choice["token_ids"], top_k=30, **CUT)
        assert choice["sampling_mask"] == masks_of(rows)
    assert choices(flagged) == asked
    assert choices(flagged, {"max_tokens": 0})[0]["sampling_mask"] == []
    uncut = choices(flagged, {"top_p": 1, "top_k": -1})
    for choice in choices(local) + choices(flagged, return_sampling_mask=False) + uncut:
        assert choice["sampling_mask"] is None
    wide = DRAWN | {"top_p": 1, "top_k": 100}
    error = flagged.refusal(VLLM, token_ids=IDS, sampling_params=wide)
    assert (error["param"], "300 ids" in error["message"]) == ("return_sampling_mask", True)


@pytest.mark.parametrize(("start", "tokens"), [(0, 4), (2, 0), (len(IDS), 4)])
def test_routed_experts_in_both_encodings(mixture, start, tokens):
    given = DRAWN | {"max_tokens": tokens, "n": 2, "routed_experts_prompt_start": start}
    reply = mixture.post(VLLM, token_ids=IDS, sampling_params=given, return_routed_experts=True)
    for choice in reply["choices"]:
        routed = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
        expected = routers_choices(mixture.model, IDS + choice["token_ids"])[start:]
        assert (routed.dtype, np.sort(routed).tolist()) == (np.uint16, expected.tolist())
    prompts, given = [IDS, IDS[::-1]], {"max_new_tokens": tokens, "sampling_seed": 1}
    fields = {"return_routed_experts": True, "routed_experts_start_len": start}
    replies = mixture.post("/generate", input_ids=prompts, sampling_params=given, **fields)
    for prompt, reply in zip(prompts, replies, strict=True):
        routed = np.frombuffer(base64.b64decode(reply["meta_info"]["routed_experts"]), np.int32)
        expected = routers_choices(mixture.model, prompt + reply["output_ids"])[start:]
        assert np.sort(routed.reshape(-1, 2, 2)).tolist() == expected.tolist()


def test_routed_experts_are_refused_where_they_cannot_be_had(local, mixture):
    asked = {"input_ids": IDS, "return_routed_experts": True}
    for error in (
        local.refusal("/generate", **asked),
        local.refusal(VLLM, token_ids=IDS, return_routed_experts=True),
    ):
        assert error["param"] == "return_routed_experts"
        assert "mixture of experts" in error["message"]
    error = mixture.refusal("/generate", **asked, routed_experts_start_len=len(IDS) + 1)
    assert error["param"] == "routed_experts_start_len"
    error = mixture.refusal("/generate", **asked | {"input_ids": [IDS] * 100})
    assert "211200 bytes of values" in error["message"]  # 100 of [132, 2, 2]


def test_hidden_states_give_all_logits(mixture, flagged):
    fields = {"sequences": [{"ids": IDS, "start": 2}, {"ids": [7]}, {"ids": [7, 8]}]}
    fields["hidden_states"] = True
    file = mixture.send("/v1/logprobs", format="safetensors", **fields).content
    states = safetensors.numpy.load(file)["hidden_states"]
    assert (states.dtype, states.shape) == (np.float32, (4, 32))
    assert mixture.post("/v1/logprobs", **fields)["hidden_states"] == states.tolist()
    logits = states.astype(float) @ eager_model(mixture.model).lm_head.weight.detach().numpy().T
    expected = [*distributions(mixture.model, IDS)[1:-1], *distributions(mixture.model, [7])]
    assert_close(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True), expected)
    error = flagged.refusal("/v1/logprobs", sequences=[{"ids": IDS * 3}], hidden_states=True)
    assert "462 values" in error["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompts": [{}]}, "prompts[0]"),
        (
            {"prompts": [{"prompt": "a"}, {"messages": [{"role": "user", "content": "a"}]}]},
            "prompts[1]",
        ),
        ({"prompts": [{"prompt": [10**6]}]}, "prompts[0].prompt"),
        ({"prompts": [{"prompt": "a", "top_p": 0.5}]}, "prompts[0].top_p"),
        (
            {"prompts": [{"prompt": "a"}], "response_format": {"type": "json_object"}},
            "response_format",
        ),
    ],
)
def test_the_route_for_rollouts_names_what_it_refuses(local, fields, param):
    assert local.refusal("/v1/rollouts", **fields)["param"] == param
