"""Stored turns in the templates of real models, which TRL ships. The oracle is transformers."""

from functools import cache
from importlib.metadata import distribution

import pytest

from logprobe_workers.messages.errors import RequestError
from serve_app.api.dialects.fields.messages import Message, ToolFields, to_conversation
from tests.support.templates import QUESTION, said
from tests.text.chat.test_rendering import renderer, tokenizer

PORT = {"type": "string", "description": "Where."}
PARAMETERS = {"type": "object", "properties": {"port": PORT}, "required": ["port"]}
BARE = {"name": "tide", "description": "Tides.", "parameters": PARAMETERS}
TOOL = {"type": "function", "function": BARE}


@cache
def real(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text("utf-8")


def ours(template, messages, tools=(), **fields):
    body = ToolFields(tools=list(tools), **fields)
    return renderer(template).render(
        to_conversation(body, list(map(Message.model_validate, messages)))
    )


def theirs(template, messages, tools=None, **options):
    options = options or {"add_generation_prompt": True}
    return tokenizer().apply_chat_template(
        messages, tools=tools, chat_template=template, tokenize=False, **options
    )


def calling(*names, arguments=None, ids=()):
    functions = [{"name": name, "arguments": arguments or {"port": "Hull"}} for name in names]
    calls = [{"type": "function", "function": function} for function in functions]
    for call, own in zip(calls, ids, strict=False):
        call["id"] = own
    return said("assistant", "", tool_calls=calls)


STORED = [QUESTION, calling("tide"), said("tool", "High.", name="tide")]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "llama3_1", "glm4moe"])
@pytest.mark.parametrize("tool", [TOOL, BARE, {"type": "function"} | BARE, {"function": BARE}])
def test_a_tool_reaches_the_template_as_it_was_stored(name, tool):
    assert ours(real(name), STORED, [tool]) == theirs(real(name), STORED, [tool])


PICKS_FUNCTIONS = (
    "{% for t in tools if t.type == 'function' %}{{ t.function | tojson }}{% endfor %}"
    "{{ messages[0].content }}"
)


@pytest.mark.parametrize("name", ["gemma4", "gptoss", None])
def test_a_tool_gets_its_wrapper_where_the_template_would_refuse_or_drop_it(name):
    template = real(name) if name else PICKS_FUNCTIONS
    assert ours(template, [QUESTION], [BARE]) == theirs(template, [QUESTION], [TOOL])


def test_calls_and_results_get_ids_where_the_template_insists():
    template = (
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
        "{{ c.function.name + c.id }};{% endfor %}{{ '=' + m.tool_call_id if m.role == 'tool' }};"
        "{% endfor %}"
    )
    results = [said("tool", "a", name="bell"), said("tool", "b"), said("tool", "c", name="tide")]
    ids = ["c00000001", "c00000002", "c00000003"]
    named = [own | {"tool_call_id": ids[at]} for own, at in zip(results, (1, 0, 2), strict=True)]
    assert ours(template, [QUESTION, calling("tide", "bell", "tide"), *results]) == theirs(
        template, [QUESTION, calling("tide", "bell", "tide", ids=ids), *named]
    )


@pytest.mark.parametrize("name", ["deepseekv3", "deepseekv3_v5"])
@pytest.mark.parametrize(
    ("sent", "text"), [('{"port":"é"}', '{"port":"é"}'), ({"port": "é"}, '{"port": "é"}')]
)
def test_deepseek_s_templates_get_the_arguments_as_text(name, sent, text):
    given, meant = ([QUESTION, calling("tide", arguments=own), STORED[-1]] for own in (sent, text))
    assert text in (prompt := ours(real(name), given))
    assert prompt == theirs(real(name), meant)


def test_a_template_that_prints_the_arguments_gets_json():
    template = (
        "{% for m in messages %}{{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments }}{% endfor %}"
        "{% endfor %}"
    )
    assert ours(template, STORED) == 'Name a birdtide{"port": "Hull"}High.'


SYSTEM, DEVELOPER, REPLY = (
    said("system", "Brief."),
    said("developer", "Latin."),
    said("assistant", "A"),
)
JOINED = said("system", "Brief.\n\nLatin.")


@pytest.mark.parametrize("name", ["qwen3_5_think", "gptoss", "gemma3", "mistral", "qwen3_vl"])
def test_instructions_are_joined_for_a_template_with_room_for_one(name):
    template, talk = real(name), [QUESTION, REPLY, QUESTION]
    expected = theirs(template, [JOINED, *talk])
    assert ours(template, [SYSTEM, DEVELOPER, *talk]) == expected
    assert ours(template, [SYSTEM, QUESTION, REPLY, DEVELOPER, QUESTION]) == expected


def test_instructions_stay_apart_and_in_place_where_there_is_room():
    messages = [SYSTEM, SYSTEM, QUESTION, REPLY, SYSTEM, QUESTION]
    assert ours(real("smollm2"), messages) == theirs(real("smollm2"), messages)


def test_an_error_names_its_message_by_the_place_that_it_was_sent_in():
    twice = calling("tide", "tide")
    with pytest.raises(RequestError) as caught:
        ours(real("gptoss"), [SYSTEM, DEVELOPER, QUESTION, twice], [TOOL])
    assert caught.value.param == "messages[3].tool_calls[1]"
