"""What every dialect gets from the one way to a job: paths in errors, extra ids and usage."""

import asyncio
import uuid
from dataclasses import replace
from pkgutil import resolve_name

import pytest

from logprobe_workers.messages.reports import Scores
from tests.support.http import assert_same, join_chunks

ASKED = [{"role": "user", "content": "yes"}]
VLLM, SGLANG = "/inference/v1/generate", "/generate"


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/v1/completions", {"prompt": ["a", [512]]}, "prompt[1]"),
        ("/v1/completions", {"prompt": ["a", "a", 1.5]}, "prompt[2]"),
        ("/v1/completions", {"prompt": [[5], [5] * 256]}, "prompt[1]"),
        ("/v1/completions", {"prompt": [None, "a"]}, "prompt[0]"),
        ("/v1/choices", {"choices": ["a"], "items": [{"prompt": "a"}, "a"]}, "items[1]"),
        (
            "/v1/responses",
            {"input": [{"role": "user", "content": [{"type": "input_text"}]}]},
            "input[0].content[0].text",
        ),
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


def change_reports(api, monkeypatch, change):
    run = api.workers.run

    async def changed(job):
        async for reports in run(job):
            yield list(map(change, reports))

    monkeypatch.setattr(api.workers, "run", changed)


def test_a_token_equals_its_twin_among_extra_ids_in_every_sample(local, monkeypatch):
    def add_noise(report):
        noisy = {"logprobs": report.scored["logprobs"] - 1e-5 * report.index}
        return replace(report, scored=Scores(report.scored.columns | noisy))

    change_reports(local, monkeypatch, add_noise)
    fields = {"echo": True, "token_details": True, "max_tokens": 0, "n": 2}
    reply = local.post("/v1/completions", prompt=[5, 6], logprob_token_ids=[[], [6]], **fields)
    for choice in reply["choices"]:
        entry = choice["logprobs"]["content"][1]
        assert entry["logprob"] == entry["top_logprobs"][0]["logprob"]


def test_a_prompt_that_each_sample_computes_does_not_hide_a_cached_one(local, monkeypatch):
    change_reports(local, monkeypatch, lambda r: replace(r, computed=3 if r.index < 2 else 0))
    reply = local.post("/v1/completions", prompt=[[5] * 3, [6] * 4], n=2, max_tokens=1)
    assert reply["usage"]["prompt_tokens_details"] == {"cached_tokens": 4}


def calls_on_the_loop(monkeypatch, name):
    """Returns a list that gets, for each call of a function, whether it held up the event loop."""
    function, calls = resolve_name(name := f"serve_app.api.{name}"), []

    def noted(*arguments):
        calls.append(asyncio._get_running_loop() is not None)
        return function(*arguments)

    monkeypatch.setattr(name, noted)
    return calls


MANY_LISTS = {"echo": True, "max_tokens": 0, "logprob_token_ids": [list(range(500))] * 128}


@pytest.mark.parametrize(
    ("function", "path", "body"),
    [
        (
            "planning.running._with_alternatives",
            "/v1/completions",
            {"prompt": [5] * 128, "n": 2} | MANY_LISTS,
        ),
        (
            "planning.choices.check_question_ids",
            "/v1/choices",
            {"items": [{"prompt": "a", "choices": [[512]] * 1000}] * 6},
        ),
        (
            "dialects.llamacpp.to_request",
            "/completion",
            {"prompt": "a", "logit_bias": [[token, 1] for token in range(60_000)]},
        ),
        (
            "dialects.logprobs.to_request",
            "/v1/logprobs",
            {"sequences": [{"messages": ASKED * 6000}]},
        ),
    ],
)
def test_large_work_is_done_once_and_off_the_event_loop(local, monkeypatch, function, path, body):
    calls = calls_on_the_loop(monkeypatch, function)
    assert local.send(path, **body).status_code in (200, 400)
    assert calls == [False]


def test_lists_that_prompts_share_are_not_checked_for_each(local, monkeypatch):
    calls = calls_on_the_loop(monkeypatch, "planning.generation.check_ids")
    error = local.refusal("/v1/completions", prompt=[[5] * 128] * 300, **MANY_LISTS)
    assert "The reply could hold" in error["message"]
    assert len(calls) < 10


def test_a_split_reply_waits_for_no_thread_once_its_template_is_compiled(local, monkeypatch):
    local.post("/v1/responses", input="a", max_output_tokens=1)
    calls = calls_on_the_loop(monkeypatch, "planning.turns.compile_template")
    local.post("/v1/responses", input="a", max_output_tokens=1)
    assert not calls


@pytest.mark.parametrize("field", ["prompt", "continuation"])
def test_ids_beyond_the_window_never_reach_the_tokenizer(local, field):
    calls, sequence = local.workers.tokenizer_calls, {"prompt": "a", field: [5] * 257}
    error = local.refusal("/v1/logprobs", sequences=[sequence])
    assert (error["param"], error["code"]) == (f"sequences[0].{field}", "context_length_exceeded")
    assert local.workers.tokenizer_calls == calls
