"""gpt-oss's channels, and response templates from the tokenizer and the setting."""

import json
import re

import pytest

from logprobe_workers.messages.errors import StartupError
from logprobe_workers.messages.options import ModelOptions
from logprobe_workers.text.service import TextService
from tests.api.dialects.test_tools import CALLED, OFFER, RESULT, answer, calls, eager_for
from tests.support.local import local_server
from tests.support.server import ROOT
from tests.support.talkers import (
    ASKED,
    CHANNELS,
    CHAT,
    TAGGED,
    TIDE,
    save_talker,
    spell,
    strict,
    tool,
)

THOUGHT = "<|channel|>analysis<|message|> Owl<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
XML = TAGGED.replace("{{ c.function | tojson }}", "<function={{ c.function.name }}></function>")


@pytest.fixture(scope="module")
def channels(tmp_path_factory):
    with local_server(save_talker(tmp_path_factory.mktemp("channels"), CHANNELS)) as api:
        yield api


@pytest.mark.parametrize(
    ("reply", "content", "thought"),
    [
        (f"{THOUGHT}{FINAL}Yes<|return|>", "Yes", "Owl"),
        ("<|channel|>final <|constrain|>json<|message|>{}<|return|>", "{}", None),
        (f"{THOUGHT}<|channel|>fin", None, "Owl"),
        ("Yes to=me<|return|>", "Yes to=me", None),
        (
            "<|channel|>commentary to=functions.f<|message|>{<|call|>",
            "<|channel|>commentary to=functions.f<|message|>{",
            None,
        ),
    ],
)
def test_channels_are_always_split(channels, reply, content, thought):
    message = answer(channels, reply, tools=[])["choices"][0]["message"]
    assert (message["content"], message.get("reasoning")) == (content, thought)


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.tide <|constrain|>json",
        " to=functions.tide<|channel|>commentary json",
        "<|channel|>analysis to=functions.tide code",
    ],
)
def test_a_call_in_a_channel_ends_the_turn_and_its_name_is_in_its_region(channels, header):
    reply = f'{THOUGHT}{header}<|message|>{{"port":"Hull"}}<|call|>'
    [choice] = answer(channels, reply, token_details=True)["choices"]
    assert (calls(choice), choice["message"]["content"]) == ([("tide", '{"port":"Hull"}')], None)
    assert (choice["finish_reason"], choice["stop_reason"]) == ("tool_calls", None)
    own = [entry for entry in choice["logprobs"]["content"] if entry["region"] == "tool_call"]
    assert "".join(entry["token"] for entry in own) == 'tide{"port":"Hull"}'


def test_a_channel_s_token_that_is_spelled_out_is_text(channels):
    ids = spell(channels, FINAL) + spell(channels, "a<|end|>b", min) + spell(channels, "<|return|>")
    assert answer(channels, ids)["choices"][0]["message"]["content"] == "a<|end|>b"


def test_a_grammar_writes_the_channels(channels):
    fields = {"response_format": {"type": "json_object", "schema": {"const": {"a": 1}}}}
    fields |= {"n": 24, "seed": 0, "max_tokens": 99, "temperature": 3}
    bias = eager_for(channels, "<|end|>", "<|call|>")
    choices = channels.post(CHAT, messages=ASKED, logit_bias=bias, **fields)["choices"]
    messages = [choice["message"] for choice in choices if choice["finish_reason"] == "stop"]
    assert {json.dumps(json.loads(message["content"])) for message in messages} == {'{"a": 1}'}
    assert {"reasoning" in message for message in messages} == {True, False}


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_strict_call_in_a_channel_obeys_its_schema(channels, tool_choice):
    fields = {"tools": [strict(TIDE)], "tool_choice": tool_choice, "n": 24, "seed": 0}
    fields |= {"max_tokens": 99, "temperature": 3}
    bias = eager_for(channels, "<|end|>", "<|return|>")
    choices = channels.post(CHAT, messages=ASKED, logit_bias=bias, **fields)["choices"]
    finished = [choice for choice in choices if choice["finish_reason"] != "length"]
    made = {(name, json.loads(text)["port"]) for own in finished for name, text in calls(own)}
    assert made == {("tide", "Hull"), ("tide", "Oslo")}
    reasons = {choice["finish_reason"] for choice in finished}
    assert reasons == ({"tool_calls", "stop"} if tool_choice == "auto" else {"tool_calls"})


def test_a_call_that_the_template_would_drop_is_refused(channels):
    twice = CALLED | {"tool_calls": CALLED["tool_calls"] * 2}
    assert channels.post("/tokenize", messages=[*ASKED, CALLED | {"content": "So"}, RESULT])
    error = channels.refusal("/tokenize", messages=[*ASKED, twice, RESULT])
    assert error["param"] == "messages[1].tool_calls[1]"


def test_what_a_strict_template_would_refuse_is_put_right(tmp_path):
    picky = (
        "{% for t in tools or [] %}{{ '//' + t.function.description }}{% endfor %}"
        "{% for m in messages %}{{ m.reasoning }}"
        "{{ raise_exception('one text') if m.tool_calls and m.content and m.reasoning }}"
        "{% endfor %}{{ raise_exception('low') if reasoning_effort | default('low') != 'low' }}"
    )
    messages = [*ASKED, CALLED | {"content": "So", "reasoning": "Hm"}, RESULT]
    with local_server(save_talker(tmp_path, picky + CHANNELS)) as api:
        prompt = api.post("/apply-template", **OFFER | {"messages": messages})["prompt"]
        assert prompt.startswith("//Hm\n\nSo")
        assert api.post("/apply-template", messages=ASKED, reasoning_effort="none")
        error = api.refusal(CHAT, messages=ASKED, reasoning_effort="high")
        assert error["param"] == "reasoning_effort"


def test_a_thought_that_the_prompt_opens_needs_no_foresight(tmp_path):
    thought = {"open_pattern": r"(?:<think>)?(?=[\s\S]*?</think>)", "close_pattern": r"</think>\s*"}
    own = {"start_anchor_pattern": r"assistant:\n(?:<think>)?", "fields": {"thinking": thought}}
    with local_server(save_talker(tmp_path, response_template=own)) as api:
        fields = {"tools": [], "reasoning_effort": "low", "chat_template_kwargs": {"opens": True}}
        message = answer(api, "Cut short", **fields)["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("Cut short", None)


def documented():
    [text] = re.findall(r"```json\n(.*?)```", (ROOT / "docs/tools.md").read_text(), re.DOTALL)
    return text


def test_an_unknown_format_points_to_the_setting(tmp_path):
    with local_server(save_talker(tmp_path, XML)) as api:
        assert "--response-template" in api.refusal(CHAT, **OFFER)["message"]
        assert api.post(CHAT, **OFFER, tool_choice="none", max_tokens=1)


@pytest.mark.parametrize("source", ["tokenizer", "file"])
def test_the_manual_s_template_reads_calls_in_xml(tmp_path, source):
    own = {"response_template": json.loads(documented())} if source == "tokenizer" else {}
    (path := tmp_path / "format").write_text(documented().replace("\n", "\r\n"), "utf-8-sig")
    settings = {} if own else {"response_template": str(path)}
    reply = "<think>a</think><tool_call>\n<function=f>\n<parameter=n>\n3\n</parameter>\n"
    reply += "</function>\n</tool_call></s>"
    with local_server(save_talker(tmp_path, XML, **own), None, settings, strict_openai=True) as api:
        [choice] = answer(api, reply, tools=[tool("f", n={"type": "integer"})])["choices"]
        assert calls(choice) == [("f", '{"n": 3}')]
        assert "reasoning" not in choice["message"]
        content = answer(api, "<think>a</think>b</s>", tools=[])["choices"][0]["message"]["content"]
        assert content == ("<think>a</think>b" if own else "b")


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("nowhere.json", "neither a file"),
        ("{", "not usable"),
        ('{"fields": {"content": {}}}', "start_anchor"),
        ('{"start_anchor": "a", "fields": {"notes": {"open": "b"}}}', "'notes' is none of"),
        ('{"start_anchor": "a", "fields": {"thinking": {}}}', "no `open`"),
        ('{"start_anchor": "a", "fields": {"thinking": {"open_pattern": "("}}}', "regex"),
        ('{"start_anchor": "a", "fields": {"thinking": 3}}', "not usable"),
    ],
)
def test_a_bad_setting_fails_the_start(tiny_folder, setting, words):
    with pytest.raises(StartupError, match=words):
        TextService(ModelOptions(model=tiny_folder, response_template=setting))


def test_a_tokenizer_s_bad_template_is_passed_over_and_its_one_for_tools_is_used(tmp_path):
    named = {"default": "{{ messages }}", "tool_use": TAGGED}
    folder = save_talker(tmp_path, named, response_template={"fields": 3})
    info = TextService(ModelOptions(model=folder, response_template="auto")).info
    assert info.shows_tools
    assert info.reply_format.is_always_used
    assert info.reply_format.call_closing == ("</tool_call>",)
