"""Conversations as people store and send them get the numbers of transformers' own rendering."""

import pytest

from tests.support.oracle import assert_close, hf_tokenizer, token_logprobs
from tests.support.talkers import ASKED, TIDE
from tests.support.templates import said

RATING = [*ASKED, said("assistant", "Rating:")]
FUNCTION = {"name": "tide", "arguments": {"port": "Hull"}}
WRAPPED = {"type": "function", "function": FUNCTION}


def rendered(api, messages, **options):
    return hf_tokenizer(api.folder).apply_chat_template(messages, tokenize=False, **options)


def logprob_after(api, text, ending):
    before, ids = (
        hf_tokenizer(api.folder).encode(own, add_special_tokens=False)
        for own in (text, text + ending)
    )
    assert ids[: len(before)] == before
    return token_logprobs(api.folder, ids)[len(before) - 1 :].sum()


def prompt(api, messages, **fields):
    response = api.send("/apply-template", messages=messages, **fields)
    assert (response.status_code, response.headers.get("x-ignored-fields")) == (200, None)
    return response.json()["prompt"]


def test_a_choice_continues_the_assistant_s_last_words(talker):
    called = [*ASKED, said("assistant", "So", tool_calls=[WRAPPED])]
    items = [{"messages": own} for own in (RATING, ASKED, called)]
    results = talker.post("/v1/choices", items=items, choices=[" owl"])["data"]
    texts = [rendered(talker, RATING, continue_final_message=True)] + [
        rendered(talker, own, add_generation_prompt=True, enable_thinking=False)
        for own in (ASKED, called)
    ]
    assert_close(
        [result["choices"][0]["logprob"] for result in results],
        [logprob_after(talker, text, " owl") for text in texts],
    )


@pytest.mark.parametrize(
    ("fields", "is_prompted"),
    [
        ({"add_generation_prompt": True}, True),
        ({"continue_final_message": False}, True),
        ({"add_generation_prompt": False}, False),
    ],
)
def test_the_request_may_close_the_assistant_s_last_turn(talker, fields, is_prompted):
    [result] = talker.post("/v1/choices", messages=RATING, choices=[" owl"], **fields)["data"]
    text = rendered(talker, RATING, add_generation_prompt=is_prompted, enable_thinking=False)
    assert_close(result["choices"][0]["logprob"], logprob_after(talker, text, " owl"))


@pytest.mark.parametrize(
    ("call", "result"),
    [
        (WRAPPED, {"name": "tide"}),
        (WRAPPED, {}),
        (WRAPPED, {"tool_call_id": "c1"}),
        (WRAPPED | {"id": "c1"}, {"name": "tide"}),
        ({"function": FUNCTION, "id": None}, {"name": "tide"}),
        (FUNCTION, {"name": "tide"}),
        (FUNCTION | {"arguments": '{"port": "Hull"}'}, {"name": "tide"}),
    ],
)
def test_a_stored_call_and_its_result_are_scored(talker, call, result):
    def turns(call):
        called = {"role": "assistant", "tool_calls": [call]}
        return [*ASKED, called, said("tool", "High.", **result), said("assistant", "Yes")]

    response = talker.send("/v1/logprobs", sequences=[{"messages": turns(call)}], tools=[TIDE])
    assert (response.status_code, response.headers.get("x-ignored-fields")) == (200, None)
    ids = hf_tokenizer(talker.folder).apply_chat_template(turns(WRAPPED), tools=[TIDE])["input_ids"]
    [start], reply = response.json()["starts"], response.json()
    assert reply["ids"] == ids[start:]
    assert_close(reply["logprobs"], token_logprobs(talker.folder, ids)[start - 1 :])


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"content": None, "refusal": "I cannot."}, {"content": "I cannot."}),
        ({"content": "A wren.", "refusal": "No more."}, {"content": "A wren.\nNo more."}),
        ({"content": "Yes", "thinking": "Hm"}, {"content": "Yes", "reasoning_content": "Hm"}),
    ],
)
def test_no_text_of_the_assistant_is_dropped(talker, given, meant):
    sent, expected = ([*ASKED, {"role": "assistant"} | own, *ASKED] for own in (given, meant))
    assert prompt(talker, sent) == rendered(talker, expected, add_generation_prompt=True)


def test_a_start_token_begins_a_prompt_and_no_conversation(talker):
    fields = {"choices": [[301]], "start_token_id": 7}
    [result] = talker.post("/v1/choices", prompt=[300], **fields)["data"]
    assert_close(result["choices"][0]["logprob"], token_logprobs(talker.folder, [7, 300, 301])[-1])
    for wrong in ({"messages": ASKED}, {"prompt": "a", "start_token_id": 512}):
        assert talker.refusal("/v1/choices", **fields | wrong)["param"] == "start_token_id"
