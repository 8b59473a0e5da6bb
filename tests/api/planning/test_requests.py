"""What every dialect gets from the one way to a job: paths in errors, extra ids and usage."""

import uuid

import pytest

from tests.support.http import assert_same, join_chunks

ASKED = [{"role": "user", "content": "yes"}]
VLLM, SGLANG = "/inference/v1/generate", "/generate"


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/v1/completions", {"prompt": ["a", [512]]}, "prompt[1]"),
        ("/v1/completions", {"prompt": ["a", "a", 1.5]}, "prompt[2]"),
        ("/v1/completions", {"prompt": [[5], [5] * 256]}, "prompt[1]"),
        ("/v1/responses", {"input": "a", "tools": [{"type": "x"}]}, "tools[0].type"),
        (
            "/v1/choices",
            {"choices": ["a"], "items": [{"messages": [*ASKED, {"role": "", "content": "a"}]}]},
            "items[0].messages[1].role",
        ),
        ("/v1/choices", {"choices": [[512]], "items": [{"prompt": "a"}]}, "choices"),
        (
            "/v1/logprobs",
            {"sequences": [{"ids": [5]}, {"prompt": "a", "continuation": [512]}]},
            "sequences[1].continuation",
        ),
        (
            VLLM,
            {"token_ids": [5], "sampling_params": {"structured_outputs": {"regex": "("}}},
            "sampling_params.structured_outputs",
        ),
        (
            SGLANG,
            {"text": "a", "sampling_params": {"stop_token_ids": [512]}},
            "sampling_params.stop_token_ids",
        ),
        (
            SGLANG,
            {"text": "a", "sampling_params": {"min_new_tokens": 3, "max_new_tokens": 2}},
            "sampling_params.min_new_tokens",
        ),
    ],
)
def test_an_error_has_the_whole_path_of_its_field(local, path, body, param):
    error = local.refusal(path, **body)
    assert (error["param"], f"`{param}`" in error["message"]) == (param, True)


def test_an_error_of_responses_keeps_a_user_s_words(local):
    tool = {"type": "function", "name": "`messages`"}
    assert "'`messages`'" in local.refusal("/v1/responses", input="a", tools=[tool] * 2)["message"]


def test_responses_and_decisions_count_the_cache_alike(local):
    question = {"type": "predicate", "instructions": "Is it?"}
    for path, fields in [
        ("/v1/responses", {"max_output_tokens": 1}),
        ("/v1/decisions", {"questions": [question]}),
    ]:
        fields |= {"input": "The owl hunts", "cache_salt": uuid.uuid4().hex}
        first, second = (local.post(path, **fields)["usage"] for _ in range(2))
        for usage in (first, second):
            assert sum(usage["input_tokens_details"].values()) == usage["input_tokens"]
        written = [usage["input_tokens_details"]["cache_write_tokens"] for usage in (first, second)]
        assert written[0] > written[1]


def test_both_kinds_of_extra_ids_reach_every_sample_of_a_stream(local):
    lists = [[5], [6, 7], [], [8]]
    shared = {"prompt": [300, 301, 302, 303], "echo": True, "max_tokens": 1, "n": 3, "seed": 1}
    both = shared | {"logprob_token_ids": lists, "watch_tokens": [9, 6]}
    plain = local.post("/v1/completions", **both)["choices"]
    assert_same(join_chunks(local.chunks("/v1/completions", **both)), plain)
    alone = local.complete(**shared, watch_tokens=[9, 6, 7, 8])["logprobs"]["content"]
    for choice in plain:
        echoed = choice["logprobs"]["content"][1:4]
        for entry, ids, other in zip(echoed, lists[1:], alone[1:4], strict=True):
            values = {token["id"]: token["logprob"] for token in other["watched"]}
            assert_same(entry["watched"], other["watched"][:2])
            assert_same([top["logprob"] for top in entry["top_logprobs"]], [values[t] for t in ids])
