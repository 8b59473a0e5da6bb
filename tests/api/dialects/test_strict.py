"""`strict` is a promise: the reply obeys the schema, or the request is refused."""

import json

import jsonschema
import pytest

from tests.api.dialects.test_reply_formats import documented
from tests.api.dialects.test_tools import OFFER, answer, calls, eager_for
from tests.support.local import local_server
from tests.support.oracle import assert_close, token_logprobs
from tests.support.talkers import (
    ASKED,
    CHAT,
    RESPONSES,
    TAGGED,
    TIDE,
    flat,
    save_talker,
    strict,
    tool,
)

SET = {"type": "array", "uniqueItems": True}
RINGS = strict(tool("ring", colours=SET))
IN_XML = TAGGED.replace(
    "{{ c.function | tojson }}",
    "<function={{ c.function.name }}>{% for key, value in c.function.arguments.items() %}"
    "<parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function>",
)
SAMPLES = {"n": 16, "seed": 0, "max_tokens": 160, "reasoning_effort": "none"}


@pytest.fixture(scope="module")
def xml(tmp_path_factory):
    folder = tmp_path_factory.mktemp("xml")
    with local_server(
        save_talker(folder, IN_XML, response_template=json.loads(documented()))
    ) as api:
        api.folder = str(folder)
        yield api


def as_format(schema, **more):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema, **more}}}


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, as_format(SET, strict=True), "response_format"),
        (CHAT, as_format(SET, strict=True) | {"tools": [TIDE]}, "response_format"),
        (CHAT, {"response_format": {"type": "json_object", "schema": SET}}, "response_format"),
        (CHAT, {"structured_outputs": {"json": json.dumps(SET)}}, "structured_outputs"),
        (CHAT, {"tools": [TIDE, RINGS]}, "tools[1]"),
        (CHAT, {"tools": [RINGS], "tool_choice": "required"}, "tools[0]"),
        (RESPONSES, {"tools": [flat(RINGS)]}, "tools[0]"),
        (
            RESPONSES,
            {"text": {"format": {"type": "json_schema", "schema": SET, "strict": True}}},
            "text.format",
        ),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_keyword_that_no_grammar_enforces_is_named(talker, path, fields, param, stream):
    asked = {"messages": ASKED} if path == CHAT else {"input": ASKED}
    error = talker.refusal(path, **asked, **fields, stream=stream)
    assert error["param"] == param
    assert error["message"].startswith(f"`{param}` has `uniqueItems`")


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/completion", {"prompt": "a", "json_schema": SET}),
        ("/generate", {"inputs": "a", "parameters": {"grammar": {"type": "json", "value": SET}}}),
    ],
)
def test_the_schemas_of_other_servers_are_strict(talker, path, fields):
    response = talker.send(path, **fields)
    assert (response.status_code, "`uniqueItems`" in response.text) == (400, True)


def test_without_a_promise_such_a_keyword_is_served(talker):
    for path, fields in [
        (CHAT, {"messages": ASKED, "tools": [RINGS], "tool_choice": "none"}),
        (CHAT, {"messages": ASKED, "tools": [tool("ring", colours=SET), strict(TIDE)]}),
        (RESPONSES, {"input": "a", "text": {"format": {"type": "json_schema", "schema": SET}}}),
    ]:
        assert talker.post(path, max_tokens=1, max_output_tokens=1, **fields)


@pytest.mark.parametrize("server", ["talker", "xml"])
def test_once_a_call_opens_it_obeys_its_schema_with_the_model_s_own_logprobs(request, server):
    api = request.getfixturevalue(server)
    fields = {"logit_bias": eager_for(api, "<tool_call>", "</s>"), "return_token_ids": True}
    fields |= {"messages": ASKED, "tools": [strict(TIDE)], "logprobs": True, "temperature": 2}
    reply = api.post(CHAT, **fields, **SAMPLES)
    finished = [choice for choice in reply["choices"] if choice["finish_reason"] != "length"]
    assert {choice["finish_reason"] for choice in finished} == {"stop", "tool_calls"}
    for choice in finished:
        assert "<tool_call>" not in (choice["message"]["content"] or "")
        for _, arguments in calls(choice):
            jsonschema.validate(json.loads(arguments), TIDE["function"]["parameters"])
        ids = choice["token_ids"]
        expected = token_logprobs(api.folder, reply["prompt_token_ids"] + ids)[-len(ids) :]
        assert_close([entry["logprob"] for entry in choice["logprobs"]["content"]], expected)
    assert any(choice["message"]["content"] and calls(choice) for choice in finished)


def test_a_call_in_xml_can_be_forced(xml):
    fields = {"tool_choice": "required", "parallel_tool_calls": False}
    choices = xml.post(CHAT, **OFFER, **fields, **SAMPLES)["choices"]
    made = {call for choice in choices for call in calls(choice) or [None]}
    assert made == {("tide", '{"port": "Hull"}'), ("tide", '{"port": "Oslo"}')}


def test_a_response_format_leaves_only_its_content_or_whole_calls_in_xml(xml):
    fields = {"tools": [strict(TIDE)], "parallel_tool_calls": False} | as_format({"const": 7})
    choices = xml.post(CHAT, messages=ASKED, temperature=9, **fields, **SAMPLES)["choices"]
    assert {(own["message"]["content"], len(calls(own))) for own in choices} == {
        ("7", 0),
        (None, 1),
    }


def test_an_argument_in_xml_whose_schema_is_a_reference_is_an_object(xml):
    plan = tool("plan", to={"$ref": "#/$defs/Place"})
    plan["function"]["parameters"]["$defs"] = {"Place": TIDE["function"]["parameters"]}
    reply = '<tool_call><function=plan><parameter=to>{"port": "Hull"}</parameter></function>'
    [choice] = answer(xml, reply + "</tool_call></s>", tools=[plan])["choices"]
    assert calls(choice) == [("plan", '{"to": {"port": "Hull"}}')]


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"regex": "a"}},
        *(
            {"messages": [*ASKED, {"role": "assistant", "content": begun}]}
            | {"continue_final_message": True}
            for begun in ("So <tool_", '<tool_call>{"name"')
        ),
    ],
)
def test_a_strict_tool_is_refused_where_its_grammar_could_not_hold(talker, fields):
    assert talker.refusal(CHAT, **OFFER | {"tools": [strict(TIDE)]} | fields)["param"] == "tools"


def test_promises_are_refused_for_calls_that_no_grammar_can_write(tmp_path):
    own = {"open": "<tool_call>", "close": "</tool_call>", "content": "kv-lines"}
    form = {"start_anchor": "assistant:", "fields": {"content": {}, "tool_calls": own}}
    with local_server(save_talker(tmp_path, response_template=form)) as api:
        for fields, param in [
            ({"tools": [strict(TIDE)]}, "tools"),
            ({"tool_choice": "required"}, "tool_choice"),
            (as_format({"const": 7}, strict=True), "response_format"),
        ]:
            error = api.refusal(CHAT, **OFFER | fields)
            assert (error["param"], "no grammar is known" in error["message"]) == (param, True)
        assert api.post(CHAT, **OFFER, **as_format({"const": 7}), max_tokens=1)


def test_a_model_that_makes_no_calls_still_answers_a_strict_tool(local):
    response = local.send(CHAT, messages=ASKED, tools=[strict(TIDE)], max_tokens=1)
    assert (response.status_code, response.headers["x-ignored-fields"]) == (200, "tools")
