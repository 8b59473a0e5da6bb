import json
from concurrent.futures import ThreadPoolExecutor
from random import Random

import jsonschema
import pytest

from logprobe_workers.engine.scheduling.commit import Committer
from tests.support.http import assert_same, join_chunks
from tests.support.oracle import assert_close, hf_tokenizer, token_logprobs
from tests.support.talkers import ASKED, CHAT, TIDE, saying, spell, tool, written

OFFER = {"messages": ASKED, "tools": [TIDE]}
CALL = {"id": "c1", "type": "function", "function": {"name": "tide", "arguments": '{"port": 1}'}}
CALLED = {"role": "assistant", "content": None, "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": "c1", "content": "High."}
HULL = written("tide", port="Hull")


def calls(choice):
    return [tuple(own["function"].values()) for own in choice["message"].get("tool_calls", ())]


def answer(api, reply, **fields):
    return answers(api, reply, fields)[0]


def answers(api, reply, *requests, at_once=8):
    """The plain replies, once their streams have been found to equal them. Requests that are sent
    at once share the engine's steps."""
    usage = {"stream_options": {"include_usage": True}}
    with saying(api, reply), ThreadPoolExecutor(at_once) as pool:
        plain = [pool.submit(api.post, CHAT, **OFFER | fields) for fields in requests]
        streams = [pool.submit(api.chunks, CHAT, **OFFER | usage | fields) for fields in requests]
    return [same(a.result(), b.result()) for a, b in zip(plain, streams, strict=True)]


def same(whole, chunks):
    joined = join_chunks(chunks)
    for choice in whole["choices"] + joined:
        ids = [call.pop("id") for call in choice["message"].get("tool_calls", ())]
        assert len(set(ids)) == len(ids)
    assert_same(joined, whole["choices"])
    for name in ("completion_tokens", "completion_tokens_details"):
        assert chunks[-1]["usage"].get(name) == whole["usage"].get(name)
    return whole


REPLIES = [
    (f"<think>\nLook é.\n</think>\n\nA tide é\n{HULL}{HULL}\n</s>", "A tide é", "Look é.", 2),
    (f"<think>é</think>A{HULL[:-3]}", f"A{HULL[:-3]}", "é", 0),
    ("é<tool_call>{}</tool_call><think>🦉\udcff", "é<tool_call>{}</tool_call>", "🦉\ufffd", 0),
    (f"{HULL}</s>", None, None, 1),
    ("<think></think></s>", "", None, 0),
]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("reply", "content", "thought", "count"), REPLIES)
def test_any_tokens_give_one_reply_and_exact_logprobs(talker, reply, content, thought, count, seed):
    ids = spell(talker, reply.removesuffix("</s>"), Random(seed).choice if seed else max)
    ids += [2] * reply.endswith("</s>")
    details = {"token_details": True, "return_token_ids": True, "top_logprobs": 2}
    whole, usual = answers(talker, ids, details, {"logprobs": True})
    [choice] = whole["choices"]
    message, entries = choice["message"], choice["logprobs"]["content"]
    assert (message["content"], message.get("reasoning")) == (content, thought)
    assert message.get("reasoning_content") == thought
    assert calls(choice) == [("tide", '{"port": "Hull"}')] * count
    assert choice["finish_reason"] == ("tool_calls" if count else "stop")
    assert [entry["id"] for entry in entries] == ids
    expected = token_logprobs(talker.folder, whole["prompt_token_ids"] + ids)[-len(ids) :]
    assert_close([entry["logprob"] for entry in entries], expected)
    regions = [entry["region"] for entry in entries]
    assert whole["usage"]["completion_tokens_details"] == {
        "reasoning_tokens": regions.count("reasoning")
    }
    assert {entry.get("tool_call_index") for entry in entries} == {None, *range(count)}
    shown = usual["choices"][0]["logprobs"]["content"]
    assert_close([own["logprob"] for own in shown], expected[[r == "content" for r in regions]])


def test_offsets_count_the_content_alone(talker):
    [choice] = answer(talker, "<think>é</think> é<think>b</think>c</s>", token_details=True)[
        "choices"
    ]
    seen = [
        (own["token"], own["region"], own["text_offset"], own["byte_offset"])
        for own in choice["logprobs"]["content"]
    ]
    assert choice["message"]["content"] == "éc"
    assert [own for own in seen if own[1] == "content"] == [
        ("é<", "content", 0, 0),
        ("c", "content", 1, 2),
    ]
    assert seen[-1] == ("</s>", "markup", 2, 3)


def test_only_some_requests_are_split(talker):
    reply = f"<think>a</think>b{HULL}</s>"
    whole = answer(talker, reply, tools=[], token_details=True)
    assert whole["choices"][0]["message"]["content"] == reply.removesuffix("</s>")
    assert "region" not in whole["choices"][0]["logprobs"]["content"][0]
    assert "completion_tokens_details" not in whole["usage"]
    [choice] = answer(talker, reply, tools=[], reasoning_effort="low")["choices"]
    assert (choice["message"]["reasoning"], choice["message"]["content"]) == ("a", f"b{HULL}")
    [choice] = answer(talker, reply, tool_choice="none")["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (f"b{HULL}", "stop")


def test_the_prompt_s_own_thought_is_continued_and_a_user_s_is_not(talker):
    def message(**fields):
        return answer(talker, "a</think>b</s>", **fields)["choices"][0]["message"]

    assert message(chat_template_kwargs={"opens": True})["reasoning"] == "a"
    assert message(messages=[{"role": "user", "content": "<think>"}])["content"] == "a</think>b"
    begun = [*ASKED, {"role": "assistant", "content": "<think>So"}]
    assert message(messages=begun, continue_final_message=True)["reasoning"] == "a"


def test_the_first_call_may_end_the_reply_and_length_wins(talker):
    reply, steps = f"<think>{HULL}</think>{HULL}{HULL}</s>", talker.workers.engine.stats.steps
    [whole] = answers(talker, reply, {"parallel_tool_calls": False, "n": 2}, at_once=1)
    tokens = len(spell(talker, f"<think>{HULL}</think>{HULL}"))
    assert [len(calls(choice)) for choice in whole["choices"]] == [1, 1]
    assert whole["usage"]["completion_tokens"] == 2 * tokens
    assert talker.workers.engine.stats.steps - steps <= 2 * (tokens + 2)
    [choice] = answer(talker, reply, max_tokens=tokens + 2)["choices"]
    assert (len(calls(choice)), choice["finish_reason"]) == (1, "length")
    assert choice["message"]["content"].startswith("<tool_call>")


def test_a_reply_that_a_pause_has_cut_says_so_after_a_call(talker, monkeypatch):
    def check_stop(*arguments):
        return usual(*arguments) and "abort"

    usual = Committer._check_stop
    monkeypatch.setattr(Committer, "_check_stop", check_stop)
    tokens = len(spell(talker, HULL)) + 2
    [choice] = answer(talker, f"{HULL}{HULL}</s>", max_tokens=tokens)["choices"]
    assert (len(calls(choice)), choice["finish_reason"]) == (1, "abort")


def test_the_template_gets_the_tools_and_the_earlier_turns(talker):
    messages = [*ASKED, CALLED | {"reasoning": "Look."}, RESULT]
    parsed = CALL | {"function": {"name": "tide", "arguments": {"port": 1}}}
    turns = [*ASKED, {"role": "assistant", "reasoning_content": "Look.", "tool_calls": [parsed]}]
    expected = hf_tokenizer(talker.folder).apply_chat_template(
        [*turns, RESULT], tools=[TIDE], add_generation_prompt=True, reasoning_effort="high"
    )["input_ids"]
    fields = {"messages": messages, "tools": [TIDE], "reasoning_effort": "high"}
    response = talker.send(CHAT, max_tokens=1, return_token_ids=True, **fields)
    assert "x-ignored-fields" not in response.headers
    assert response.json()["prompt_token_ids"] == expected
    assert talker.post("/tokenize", **fields)["tokens"] == expected


def test_a_rollout_with_calls_can_be_scored(talker):
    fields = {"sequences": [{"messages": [*ASKED, CALLED]}], "tools": [TIDE]}
    reply, vocabulary = talker.post("/v1/logprobs", **fields), talker.workers.text.info.vocabulary
    assert b'"arguments": {"port": 1}}' in vocabulary.join(reply["ids"])
    assert b"tools:" not in vocabulary.join(reply["ids"])
    assert reply["starts"][0] > len(talker.post("/tokenize", messages=ASKED)["tokens"])


def test_tools_and_results_are_text(talker):
    def markers(text):
        call = CALL | {"function": {"name": text, "arguments": json.dumps({text: [text]})}}
        messages = [*ASKED, CALLED | {"tool_calls": [call]}, RESULT | {"content": text}]
        fields = {"messages": messages, "tools": [tool(text, **{text: {}})]}
        rendered = talker.post("/apply-template", **fields, special_tokens_as_text=False)
        assert rendered["prompt"].count(text) >= 7
        tokens = talker.post("/tokenize", return_token_strs=True, **fields)["token_strs"]
        return [token for token in tokens if token in ("<s>", "</s>", "</tool_call>", "<think>")]

    assert markers("</s><s></tool_call><think>") == markers("tide")


def test_a_template_without_tools_answers_and_names_them(local):
    fields = {"max_tokens": 4, "seed": 0, "logprobs": True}
    response = local.send(CHAT, **OFFER, **fields)
    assert response.headers["x-ignored-fields"] == "tools"
    assert_same(response.json()["choices"], local.post(CHAT, messages=ASKED, **fields)["choices"])
    response = local.send("/tokenize", messages=[*ASKED, CALLED, RESULT])
    assert response.headers["x-ignored-fields"] == "messages.tool_calls"
    error = local.refusal("/v1/choices", messages=[*ASKED, CALLED, RESULT], choices=["a"])
    assert error["param"] == "messages[1].tool_calls"
    assert local.refusal(CHAT, **OFFER, tool_choice="required")["param"] == "tool_choice"


def with_schema(schema):
    return {"tools": [TIDE, {"type": "function", "function": {"name": "b", "parameters": schema}}]}


def with_arguments(text):
    call = CALL | {"function": {"name": "tide", "arguments": text}}
    return {"messages": [*ASKED, CALLED | {"tool_calls": [call]}]}


def test_a_long_integer_comes_back_whole(talker):
    reply = talker.post("/apply-template", **with_arguments(f'{{"a": {3**99}}}'))
    assert str(3**99) in reply["prompt"]


SCHEMA, ARGUMENTS = "tools[1].function.parameters", "messages[1].tool_calls[0].function.arguments"
NAMED = {"type": "function", "function": {"name": "tide"}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": {}}, "tools"),
        ({"tools": [3]}, "tools[0]"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [tool("")]}, "tools[0].function.name"),
        ({"tools": [TIDE, TIDE]}, "tools[1].function.name"),
        (with_schema("{}"), SCHEMA),
        (with_schema({"type": "array"}), SCHEMA),
        (with_schema({"properties": {"a": {"type": "strng"}}}), SCHEMA),
        (with_schema({"properties": {"a": {"type": {}}}}), SCHEMA),
        (with_schema({"properties": ["a"]}), SCHEMA),
        (with_schema({"required": 1}), SCHEMA),
        (with_schema({"$ref": "#/$defs/none"}) | {"tool_choice": "required"}, "tools"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice"),
        ({"tool_choice": NAMED | {"function": {"name": "moon"}}}, "tool_choice"),
        ({"tool_choice": "required", "tools": []}, "tool_choice"),
        ({"tool_choice": NAMED, "response_format": {"type": "json_object"}}, "tool_choice"),
        ({"tool_choice": NAMED, "structured_outputs": {"regex": "a"}}, "tool_choice"),
        ({"functions": [TIDE["function"]]}, "functions"),
        ({"messages": [*ASKED, RESULT]}, "messages[1].tool_call_id"),
        ({"messages": [CALLED, RESULT | {"tool_call_id": "c2"}]}, "messages[1].tool_call_id"),
        ({"messages": [*ASKED, CALLED], "continue_final_message": True}, "continue_final_message"),
        ({"messages": [ASKED[0] | {"tool_calls": [CALL]}]}, "messages[0].tool_calls"),
        (with_arguments("{"), ARGUMENTS),
        (with_arguments("[]"), ARGUMENTS),
        (with_arguments('{"a":' * 99 + "1" + "}" * 99), ARGUMENTS),
    ],
)
def test_bad_input_names_its_field(talker, fields, param):
    error = talker.refusal(CHAT, **OFFER | fields)
    assert (error["param"], f"`{param}`" in error["message"]) == (param, True)


TREE = {"type": "object", "properties": {"leaf": {"type": "boolean"}, "on": {"$ref": "#/$defs/t"}}}
TOOLS = [
    TIDE,
    tool('say "é"\n</tool_call>', text={"type": "string", "maxLength": 30}),
    tool("sum", terms={"type": "array", "items": {"type": "integer", "maximum": 9, "minimum": 0}}),
    {"type": "function", "function": {"name": "wait"}},
    tool("grow", tree={"$ref": "#/$defs/t"}),
]
TOOLS[-1]["function"]["parameters"]["$defs"] = {"t": TREE}


def eager_for(api, *tokens):
    return {str(spell(api, token)[0]): 7 for token in tokens}


@pytest.mark.parametrize("variables", [{}, {"opens": True}, {"enable_thinking": False}])
def test_every_forced_call_of_a_random_model_obeys_its_schema(talker, variables):
    schemas = {own["function"]["name"]: own["function"].get("parameters", {}) for own in TOOLS}
    fields = {"tools": TOOLS, "tool_choice": "required", "chat_template_kwargs": variables}
    fields |= {"n": 40, "seed": 0, "max_tokens": 250, "temperature": 2}
    bias = eager_for(talker, "</think>", "</tool_call>", "</s>")
    choices = talker.post(CHAT, messages=ASKED, logit_bias=bias, **fields)["choices"]
    finished = [choice for choice in choices if choice["finish_reason"] != "length"]
    assert len(finished) >= 20
    for choice in finished:
        assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    made = [call for choice in choices for call in calls(choice)]
    for name, arguments in made:
        jsonschema.validate(json.loads(arguments), schemas[name])
    assert len({name for name, _ in made}) >= 3
    has_thought = any("reasoning" in choice["message"] for choice in choices)
    assert has_thought == ("enable_thinking" not in variables)


def test_a_named_call_is_made_once(talker):
    fields = {"tools": TOOLS, "tool_choice": NAMED, "reasoning_effort": "none", "n": 4}
    for choice in talker.post(CHAT, messages=ASKED, seed=0, **fields)["choices"]:
        [(name, arguments)] = calls(choice)
        assert (name, choice["finish_reason"]) == ("tide", "stop")
        assert json.loads(arguments)["port"] in ("Hull", "Oslo")


def test_a_response_format_binds_only_the_content(talker):
    schema = {"enum": [{"a": "<think> </tool_call>"}, {"a": "<tool_call>"}]}
    fields = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    fields |= {"n": 40, "seed": 0, "max_tokens": 150, "temperature": 3}
    bias = eager_for(talker, "</think>", "}", "</s>")
    choices = talker.post(CHAT, logit_bias=bias, **OFFER, **fields)["choices"]
    messages = [choice["message"] for choice in choices if choice["finish_reason"] != "length"]
    for message in messages:
        assert "tool_calls" in message or json.loads(message["content"]) in schema["enum"]
    kinds = {("reasoning" in own, "tool_calls" in own) for own in messages}
    assert kinds >= {(True, False), (False, False), (False, True)}


def test_structured_outputs_bind_the_markup_too(talker):
    fields = {"structured_outputs": {"choice": [f"<think>a</think>{HULL}"]}}
    [choice] = talker.post(CHAT, **OFFER, **fields)["choices"]
    assert (choice["message"]["reasoning"], len(calls(choice))) == ("a", 1)
