"""Whatever a grammar lets a model write, the parser reads as calls that obey their schemas.

The chat templates and the response templates are those of real models, which TRL ships.
"""

import json
import re
from datetime import date, datetime, timedelta
from enum import Enum
from functools import cache
from ipaddress import IPv4Address
from pathlib import Path
from random import Random
from typing import Annotated, Any, Literal
from uuid import UUID

import jsonschema
import numpy as np
import pytest
from pydantic import AnyUrl, BaseModel, Field, PositiveInt, create_model
from trl import chat_template_utils as trl

from logprobe_workers.engine.grammar.compiler import GrammarCompiler
from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.jobs import Grammar
from logprobe_workers.messages.replies import ReplyStructure, Splitting
from logprobe_workers.text.chat.probes import Probes
from logprobe_workers.text.chat.template import ChatTemplate
from logprobe_workers.text.replies.regions import Scanner
from logprobe_workers.text.replies.reply_formats import find_format
from logprobe_workers.text.tokens.loading import read_vocabulary
from tests.support.models import sentencepiece_tokenizer
from tests.text.chat.test_turn_forms import real

SPECIAL = ["<|eot_id|>", "<arg_value>", "</arg_value>"]
FORMATS = {
    "qwen3": trl.qwen3_template,
    "qwen3_5_think": trl.qwen3_5_template,
    "glm4moe": trl.glm4moe_template,
    "glm4_7": trl.glm4moe_template,
    "llama3_1": trl.llama3_template,
}


class Colour(Enum):
    RED, BLUE = "red", "blue"


class Place(BaseModel):
    port: Literal["Hull", "Oslo"]
    near: "Place | None" = None


class Trip(BaseModel):
    to: Place
    via: Place | None = Field(None, description="On the way.")
    days: int = Field(ge=1, le=9)
    colour: Colour | None
    berth: Literal[1, 2] = 1
    name: str = Field("Ann", min_length=2, max_length=4)
    by_night: bool
    stops: list[Colour] = Field([], max_length=2)
    note: str | list[bool] = ""


SCHEMAS = {"plan": Trip.model_json_schema(), "plans": {"type": "object", "properties": {}}}
SCHEMAS["plans"]["additionalProperties"] = False


@cache
def parts():
    tokenizer = sentencepiece_tokenizer()
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    vocabulary = read_vocabulary(tokenizer.backend_tokenizer, len(tokenizer), [2])
    return tokenizer, vocabulary, GrammarCompiler(tokenizer, vocabulary)


@cache
def reply_format(name):
    tokenizer, vocabulary, _ = parts()
    probes = Probes(ChatTemplate(tokenizer, Path(), real(name)))
    return find_format(json.dumps(FORMATS[name]), tokenizer, real(name), probes, vocabulary)


def matcher(name, schemas, is_free=False):
    form = reply_format(name)
    tools = tuple((tool, json.dumps(schema)) for tool, schema in schemas.items())
    marks = form.call_opening, form.call_closing, form.call_syntax
    frame = ReplyStructure(
        form.thought if is_free else None, () if is_free else None, *marks, tools, True
    )
    return parts()[2].compile(Grammar("json", "", "tools", structure=frame))


def parsed(name, text, schemas, **more):
    tools = [{"name": tool, "parameters": schema, **more} for tool, schema in schemas.items()]
    scanner = Scanner(Splitting(reply_format(name).template, tools=json.dumps(tools)))
    scanner.feed(text, text)
    scanner.finish("", is_cut=False)
    return [(call.name, json.loads(call.arguments)) for run in scanner.runs for call in run.calls]


def walk(state, random):
    """A random text of the grammar, which prefers the bytes that end something."""
    pieces, text = parts()[1].pieces, b""
    while not state.is_accepting():
        bits = np.unpackbits(np.frombuffer(state.compute_bitmask(), np.uint8), bitorder="little")
        allowed = np.flatnonzero(bits).tolist()
        ending = b"</parameter>"
        hinted = next((ending[n:][:1] for n in range(11, 0, -1) if text.endswith(ending[:n])), b"<")
        ends = (hinted, b"</arg_value>", b'"') if len(allowed) > 99 else ()
        weights = [300 if pieces[token] in ends else 1 for token in allowed]
        [token] = random.choices(allowed, weights)
        assert state.consume_token(token), state.get_error()
        text += pieces[token]
    return text.decode()


def allows(state, text):
    state, table = state.deep_copy(), parts()[1].ids_by_piece
    pieces = re.findall("|".join([*map(re.escape, SPECIAL), "(?s:.)"]).encode(), text.encode())
    return state.consume_tokens([table[piece][0] for piece in pieces]) and state.is_accepting()


@pytest.mark.parametrize("name", FORMATS)
def test_every_call_of_a_grammar_obeys_its_schema(name):
    start, random, keys = matcher(name, SCHEMAS), Random(0), set()
    for _ in range(40):
        [(tool, arguments)] = parsed(
            name, text := walk(start.deep_copy(), random), SCHEMAS, strict=True
        )
        assert jsonschema.Draft202012Validator(SCHEMAS[tool]).is_valid(arguments), text
        keys |= {tool, *arguments}
    assert keys == {*SCHEMAS, *Trip.model_fields}


@pytest.mark.parametrize("name", FORMATS)
def test_a_model_may_write_freely_and_call_as_its_template_does(name):
    def written(**changes):
        function = {"name": "plan", "arguments": arguments | changes}
        call = {"role": "assistant", "content": "", "tool_calls": [{"function": function}]}
        turns = [{"role": "user", "content": "Go"}, call]
        text = parts()[0].apply_chat_template(turns, chat_template=real(name), tokenize=False)
        opening = reply_format(name).call_opening[0]
        return text[text.index(opening) :].split("<|im_end|>")[0]

    place = {"port": "Hull", "near": {"port": "Oslo"}}
    arguments = {"to": place, "via": None, "days": 3, "colour": "red", "berth": 2, "name": "é <"}
    arguments |= {"by_night": True, "stops": ["blue"], "note": "a <b>\n</b> 7"}
    free = matcher(name, SCHEMAS, is_free=True)
    assert parsed(name, written(), SCHEMAS) == [("plan", arguments)]
    for text in ("", "Just <words>.", written(), f"So: {written()}\n{written()} Done."):
        assert allows(free, text), text
    for wrong in ({"days": 0}, {"colour": "green"}, {"to": "Hull"}, {"name": "A"}, {"other": 1}):
        assert not allows(free, f"So: {written(**wrong)}"), wrong
    assert not allows(free, written()[:-12])


def test_a_thought_may_speak_of_a_call():
    free = matcher("qwen3", SCHEMAS, is_free=True)
    assert allows(free, "<think>Use <tool_call>?")
    assert allows(free, "<think>Use <tool_call>?</think>No.")
    assert not allows(free, "<think>Hm</think>Use <tool_call>?")


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"properties": {"a": {"type": "string", "format": "ipv6"}}}, "format"),
        ({"properties": {"a": {"type": ["string", "integer"], "minimum": 1}}}, "minimum"),
        ({"properties": {"a": {"enum": ["1", 2]}}}, "enum"),
        ({"properties": {"a": {"allOf": [{"type": "string"}, {"maxLength": 1}]}}}, "allOf"),
        ({"properties": {"a": {}}, "required": ["b"]}, "required"),
        ({"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, "anyOf"),
    ],
)
def test_what_a_bare_value_cannot_be_kept_to_is_refused(schema, keyword):
    with pytest.raises(
        RequestError, match=f"the tool 'f', no grammar can enforce this `{keyword}`"
    ):
        matcher("qwen3_5_think", {"f": schema})


def in_tags(name, **texts):
    """A call of `f` with these texts as its arguments."""
    if name == "glm4_7":
        pairs = (
            f"<arg_key>{k}</arg_key><arg_value>{text}</arg_value>" for k, text in texts.items()
        )
        return f"<tool_call>f{''.join(pairs)}</tool_call>"
    pairs = (f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function=f>\n{''.join(pairs)}</function>\n</tool_call>"


# For each type: the texts that a bare value may have, and some that it may not.
BARE = {
    "date": (date, ["2024-02-29", "1999-12-31"], ["2023-02-29", "2024-04-31", "soon"]),
    "moment": (datetime | None, ["2024-01-30T23:59:59.5+01:00", "null"], ["2024-01-30"]),
    "span": (timedelta, ["P1DT2H", "PT30S", "P2W"], ["P", "PT", "1 day"]),
    "id": (UUID, [str(UUID(int=2**99))], ["0" * 32]),
    "host": (IPv4Address, ["10.0.255.1"], ["10.0.256.1", "10.0.01.1"]),
    "link": (AnyUrl, ["https://a.b:80/c%20d?e=f#g", "mailto:a@b.c"], ["a.b", "http://a b"]),
    "mail": (Annotated[str, Field(json_schema_extra={"format": "email"})], ["a+b@c.d"], ["a@"]),
    "code": (Annotated[str, Field(pattern=r"^\d{2}/a$")], ["07/a"], ["107/a", "07/ab", "٠٧/a"]),
    "found": (Annotated[str, Field(pattern="a b|c ")], ["1 a b 2", "c 1"], ["ab", "c "]),
    "size": (Literal["auto"] | PositiveInt, ["auto", "7"], ["big", "0"]),
    "pick": (Literal["a", 2], ["a", "2"], ["3"]),
}


@pytest.mark.parametrize("name", ["qwen3_5_think", "glm4_7"])
def test_a_bare_value_keeps_to_its_format_its_pattern_and_its_union(name):
    model = create_model("F", **{key: (kind, None) for key, (kind, *_) in BARE.items()})
    schemas = {"f": model.model_json_schema()}
    grammar = matcher(name, schemas)
    for key, (_, right, wrong) in BARE.items():
        calls = {text: in_tags(name, **{key: text}) for text in right + wrong}
        assert [text for text, call in calls.items() if allows(grammar, call)] == right
        for text in right:
            [(_, arguments)] = parsed(name, calls[text], schemas, strict=True)
            assert model.model_validate(arguments).model_fields_set == {key}


@pytest.mark.parametrize("tag", ["</parameter>", "</tool_call>"])
def test_a_strict_call_that_a_tag_in_a_nested_string_cuts_short_is_no_call(tag):
    schemas = {"f": {"properties": {"a": {"type": "array"}}, "required": ["a"]}}
    call = in_tags("qwen3_5_think", a=json.dumps([tag]))
    assert parsed("qwen3_5_think", call, schemas, strict=True) == []
    whole = call.replace(f'"{tag}"', '"</b>"')
    assert parsed("qwen3_5_think", whole, schemas, strict=True) == [("f", {"a": ["</b>"]})]


PLACE: dict[str, Any] = {"$ref": "#/$defs/Place"}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (PLACE, '{"port": "Hull"}', {"port": "Hull"}),
        ({"allOf": [PLACE], "description": "Where."}, '{"port": "Hull"}', {"port": "Hull"}),
        ({"anyOf": [PLACE, {"type": "null"}]}, '{"port": "Hull"}', {"port": "Hull"}),
        ({"anyOf": [PLACE, {"type": "null"}]}, "null", None),
        (PLACE | {"nullable": True}, "None", None),
        ({"oneOf": [{"$ref": "#/$defs/Loop"}, {"enum": [1, 2]}]}, "2", 2),
        ({"type": ["boolean", "integer"]}, "1", 1),  # which only `repr` tells from True
        ({"items": PLACE}, "[]", []),
        ({"$ref": "#/$defs/Code"}, "007", "007"),
        ({"$ref": "#/$defs/None"}, "{}", "{}"),
    ],
)
@pytest.mark.parametrize("name", ["qwen3_5_think", "glm4_7"])
def test_an_argument_between_tags_gets_the_type_of_its_schema(name, schema, text, value):
    table = {"Place": {"type": "object"}, "Code": {"type": "string"}}
    table["Loop"] = {"$ref": "#/$defs/Loop"}
    schemas = {"f": {"properties": {"a": schema}, "$defs": table}}
    assert repr(parsed(name, in_tags(name, a=text), schemas)) == repr([("f", {"a": value})])
