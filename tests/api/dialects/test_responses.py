import json
from itertools import groupby

import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from logprobe_workers.messages.errors import RequestError
from tests.api.dialects.test_tools import CALLED, HULL, RESULT, answer
from tests.support.http import assert_same
from tests.support.local import local_server
from tests.support.oracle import hf_tokenizer
from tests.support.talkers import ASKED, CHAT, RESPONSES, TAGGED, TIDE, flat, save_talker, saying

LOGPROBS = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
OFFER = {"input": ASKED[0]["content"], "tools": [flat(TIDE)]}
REPLY = f"<think>Look.</think>\nAn owl é{HULL}{HULL} hunts</s>"
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def events(api, **fields):
    response = api.send(RESPONSES, stream=True, **fields)
    assert response.status_code == 200, response.text
    found = []
    for number, block in enumerate(response.text.removesuffix("\n\n").split("\n\n")):
        name, data = block.split("\n")
        found.append(event := json.loads(data.removeprefix("data: ")))
        assert (name, event["sequence_number"]) == (f"event: {event['type']}", number)
        EVENT.validate_python(event)
    return found


def without_ids(items):
    return [{key: item[key] for key in item if key not in ("id", "call_id")} for item in items]


def test_the_items_come_as_generated_with_chat_s_logprobs(talker):
    with saying(talker, REPLY):
        reply = talker.post(RESPONSES, **OFFER, **LOGPROBS)
        bare = talker.post(RESPONSES, **OFFER, top_logprobs=2)
    Response.model_validate(reply)
    thought, before, first, second, after = reply["output"]
    assert thought["content"] == [{"type": "reasoning_text", "text": "Look."}]
    assert [own["content"][0]["text"] for own in (before, after)] == ["An owl é", "hunts"]
    assert (first["name"], first["arguments"]) == ("tide", '{"port": "Hull"}')
    assert first["call_id"] != second["call_id"]
    chat = answer(talker, REPLY, logprobs=True, top_logprobs=2)
    entries = [entry for own in (before, after) for entry in own["content"][0]["logprobs"]]
    assert_same(entries, chat["choices"][0]["logprobs"]["content"])
    assert bare["output"][1]["content"][0]["logprobs"] == []
    usage = reply["usage"]
    assert (reply["status"], usage["total_tokens"]) == ("completed", chat["usage"]["total_tokens"])
    assert usage["output_tokens_details"] == chat["usage"]["completion_tokens_details"]


@pytest.mark.parametrize("most", [None, 3, 14])
def test_the_stream_builds_the_plain_response(talker, most):
    fields = OFFER | LOGPROBS | {"max_output_tokens": most}
    with saying(talker, REPLY):
        plain, found = talker.post(RESPONSES, **fields), events(talker, **fields)
    last = found[-1]["response"]
    assert_same(without_ids(last["output"]), without_ids(plain["output"]))
    assert last["status"] == plain["status"] == ("incomplete" if most else "completed")
    assert last["incomplete_details"] == (most and {"reason": "max_output_tokens"})
    expected = ["created", "in_progress"]
    for place, item in enumerate(last["output"]):
        own = [event for event in found if event.get("output_index") == place]
        deltas, part = [event for event in own if "delta" in event], item.get("content", [{}])[0]
        name = part.get("type", "function_call_arguments")
        inner = [f"{name}.delta", f"{name}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if part else inner
        expected += ["output_item.added", *inner, "output_item.done"]
        assert "".join(e["delta"] for e in deltas) == part.get("text", item.get("arguments"))
        assert [x for e in deltas for x in e.get("logprobs", ())] == part.get("logprobs", [])
        assert own[-1]["item"] == item
    kinds = [kind.removeprefix("response.") for kind, _ in groupby(e["type"] for e in found)]
    assert kinds == [*expected, last["status"]]


def test_a_stream_that_fails_ends_with_what_it_has(talker, monkeypatch):
    run = talker.workers.run

    async def failing(job):
        async for reports in run(job):
            yield reports
            raise RequestError("Lost.", status=503)

    monkeypatch.setattr(talker.workers, "run", failing)
    with saying(talker, "A" * 999):
        last = events(talker, input="Hi")[-1]
    assert (last["type"], last["response"]["error"]["message"]) == ("response.failed", "Lost.")
    assert last["response"]["output"][0]["status"] == "incomplete"


def test_items_become_the_turns_of_a_chat(talker, monkeypatch):
    jobs, run = [], talker.workers.run
    monkeypatch.setattr(talker.workers, "run", lambda job: jobs.append(job) or run(job))
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": ASKED[0]["content"]}]},
        {"type": "reasoning", "summary": []},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Look."}]},
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "So"}],
        },
        {"type": "function_call", "call_id": "c1", "name": "tide", "arguments": '{"port": 1}'},
        {"type": "function_call_output", "call_id": "c1", "output": "High."},
    ]
    shared = {"seed": 1, "top_k": 3, "stop": "x", "chat_template_kwargs": {"opens": True}}
    quiet = {"store": True, "include": ["reasoning.encrypted_content"], "prompt_cache_x": 1}
    response = talker.send(
        RESPONSES,
        input=items,
        instructions="Be brief.",
        tools=[flat(TIDE)],
        tool_choice={"type": "function", "name": "tide"},
        reasoning={"effort": "low", "summary": "auto"},
        text={"verbosity": "low"},
        max_output_tokens=2,
        **shared | quiet,
    )
    assert (response.status_code, response.headers.get("x-ignored-fields")) == (200, None)
    turn = CALLED | {"content": "So", "reasoning": "Look."}
    talker.post(
        CHAT,
        messages=[{"role": "system", "content": "Be brief."}, *ASKED, turn, RESULT],
        tools=[TIDE],
        tool_choice={"type": "function", "function": {"name": "tide"}},
        reasoning_effort="low",
        max_tokens=2,
        **shared,
    )
    assert repr(jobs[0]) == repr(jobs[1])


def test_a_text_format_holds(local):
    form = {"type": "json_schema", "name": "a", "strict": True, "schema": {"const": {"a": [1]}}}
    [item] = local.post(RESPONSES, input="Hi", text={"format": form})["output"]
    assert json.loads(item["content"][0]["text"]) == {"a": [1]}


RESULT_ITEM = {"type": "function_call_output", "call_id": "c", "output": ""}
BAD_CALL = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{"}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "not supported"),
        ({"conversation": "c"}, "conversation", "not supported"),
        ({"prompt": {"id": "p"}}, "prompt", "not supported"),
        ({"background": True}, "background", "not supported"),
        ({"truncation": "auto"}, "truncation", "not supported"),
        ({"token_details": True}, "token_details", "not supported"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "`tools[0].type`"),
        ({"tools": [{"type": "function"}]}, "tools[0].name", "`tools[0].name`"),
        ({"tool_choice": {"type": "function", "name": "moon"}}, "tool_choice", "moon"),
        ({"tool_choice": {"type": "mcp"}}, "tool_choice", "required"),
        ({"input": []}, "input", "empty"),
        ({"input": [{"type": "item_reference"}]}, "input[0].type", "item_reference"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "input[0].content[0].type",
            "input_file",
        ),
        ({"input": [*ASKED, BAD_CALL]}, "input[1].arguments", "JSON object"),
        ({"input": [*ASKED, RESULT_ITEM], "instructions": "a"}, "input[1]", "`input[1]`"),
        ({"input": "owl " * 3000}, "input", "`input` has"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "required"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 3}}}}, "text.format", ""),
        ({"min_tokens": 3, "max_output_tokens": 2}, "min_tokens", "max_output_tokens"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_bad_input_names_its_field(talker, fields, param, words, stream):
    error = talker.refusal(RESPONSES, **OFFER | fields, stream=stream)
    assert (error["param"], words in error["message"]) == (param, True)


def test_nothing_is_kept(talker):
    assert talker.http.get(f"{RESPONSES}/resp_1").status_code == 404
    talker.refusal(f"{RESPONSES}/input_tokens", 404, input="Hi")


def prompt_of(api, monkeypatch, **fields):
    jobs, run = [], api.workers.run
    monkeypatch.setattr(api.workers, "run", lambda job: jobs.append(job) or run(job))
    api.post(RESPONSES, max_output_tokens=1, **fields)
    return jobs[0].prompts[0].tolist()


def rendered(folder, messages, **options):
    options |= {"add_generation_prompt": True}
    return hf_tokenizer(folder).apply_chat_template(messages, **options)["input_ids"]


def test_adjacent_messages_of_the_assistant_are_two_turns(talker, monkeypatch):
    said = [{"role": "assistant", "content": text} for text in ("A wren", "sings")]
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]}
    sent = [*ASKED, *said, thought, said[0], *ASKED]
    meant = [*ASKED, *said, said[0] | {"reasoning_content": "Hm"}, *ASKED]
    assert prompt_of(talker, monkeypatch, input=sent) == rendered(talker.folder, meant)


def test_a_text_after_a_call_stays_in_the_turn_that_the_result_answers(talker, monkeypatch):
    before, after = ({"role": "assistant", "content": text} for text in ("A wren", "sings"))
    sent = [*ASKED, before, BAD_CALL | {"arguments": "{}"}, after, RESULT_ITEM]
    calls = [{"function": {"name": "f", "arguments": {}}}]
    meant = [*ASKED, before | {"content": "A wren\n\nsings", "tool_calls": calls}]
    meant.append({"role": "tool", "tool_call_id": "c", "content": ""})
    assert prompt_of(talker, monkeypatch, input=sent) == rendered(talker.folder, meant)


def test_instructions_and_a_developer_message_share_the_one_system_message(tmp_path, monkeypatch):
    strict = "{{ raise_exception('One!') if 'system' in messages[1:] | map(attribute='role') }}"
    folder = save_talker(tmp_path, strict + TAGGED)
    sent = [{"role": "developer", "content": "Use Latin."}, *ASKED]
    meant = [{"role": "system", "content": "Be brief.\n\nUse Latin."}, *ASKED]
    with local_server(folder) as api:
        prompt = prompt_of(api, monkeypatch, instructions="Be brief.", input=sent)
    assert prompt == rendered(folder, meant)
