"""The `openai` client's tools, Responses and helpers, against the real server."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.models import SMOL
from tests.support.talkers import ASKED, TIDE, flat, written

pytestmark = pytest.mark.usefixtures("loopback_only")


class Tide(pydantic.BaseModel):
    port: Literal["Hull", "Oslo"]


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def saying(reply):
    return {"model": "talker", "extra_body": {"structured_outputs": {"choice": [reply]}}}


FIRST = saying(
    f"<think>Look.</think>So.{written('Tide', port='Hull')}{written('Tide', port='Oslo')}"
)
SECOND = saying("<think>Ah.</think>\n\nIt is.")
TOOL = openai.pydantic_function_tool(Tide)


@pytest.mark.parametrize("streams", [False, True])
def test_a_tool_loop_in_chat(client, streams):
    def turn(**fields):
        fields |= {"messages": messages, "tools": [TOOL], "logprobs": True}
        if not streams:
            raw = client.chat.completions.with_raw_response.parse(**fields)
            assert "x-ignored-fields" not in raw.headers
            return raw.parse().choices[0]
        with client.chat.completions.stream(**fields) as stream:
            return stream.get_final_completion().choices[0]

    messages = [*ASKED]
    first = turn(**FIRST)
    assert (first.finish_reason, first.message.content) == ("tool_calls", "So.")
    assert first.message.reasoning == "Look."
    assert "".join(entry.token for entry in first.logprobs.content) == "So."
    calls = first.message.tool_calls
    assert [call.function.parsed_arguments.port for call in calls] == ["Hull", "Oslo"]
    messages += [first.message]
    messages += [{"role": "tool", "tool_call_id": call.id, "content": "High."} for call in calls]
    second = turn(**SECOND)
    assert (second.finish_reason, second.message.content) == ("stop", "It is.")


@pytest.mark.parametrize("streams", [False, True])
def test_a_tool_loop_in_responses(client, streams):
    def turn(**fields):
        fields |= {"input": items, "tools": [TOOL], "include": ["message.output_text.logprobs"]}
        if not streams:
            return client.responses.parse(**fields)
        with client.responses.stream(**fields) as stream:
            return stream.get_final_response()

    items = [*ASKED]
    first = turn(**FIRST)
    thought, message, *calls = first.output
    assert (thought.content[0].text, first.output_text) == ("Look.", "So.")
    assert "".join(entry.token for entry in message.content[0].logprobs) == "So."
    assert [call.parsed_arguments.port for call in calls] == ["Hull", "Oslo"]
    items += first.output
    items += [{"type": "function_call_output", "call_id": c.call_id, "output": "a"} for c in calls]
    second = turn(**SECOND)
    assert (second.status, second.output_text) == ("completed", "It is.")
    assert second.usage.input_tokens > first.usage.input_tokens + 100


def test_parse_gives_an_object(client):
    asked = {"model": SMOL, "temperature": 0}
    reply = client.responses.parse(input="Name a port.", text_format=Tide, **asked)
    chat = client.chat.completions.parse(
        messages=[{"role": "user", "content": "Name a port."}], response_format=Tide, **asked
    )
    assert isinstance(reply.output_parsed, Tide)
    assert reply.output_text == chat.choices[0].message.content


def test_a_forced_call_ends_the_reply(client):
    [call] = client.responses.create(
        model="talker",
        input="Hi",
        tools=[flat(TIDE)],
        tool_choice="required",
        parallel_tool_calls=False,
        reasoning={"effort": "none"},
    ).output
    assert json.loads(call.arguments)["port"] in ("Hull", "Oslo")


@pytest.mark.parametrize("model", [SMOL, "talker"])
def test_a_first_message_as_open_webui_sends_it(client, model):
    """Always streamed, with tools and no `tool_choice`; some of them have no arguments."""
    clock = {"name": "clock", "description": "", "parameters": {"properties": {}, "type": "object"}}
    tools = [{"type": "function", "function": clock}, TIDE]
    chunks = client.chat.completions.create(
        model=model, messages=ASKED, tools=tools, stream=True, max_tokens=4, temperature=0
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
