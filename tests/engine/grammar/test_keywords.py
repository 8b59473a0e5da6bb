"""What llguidance lets through, once a schema is prepared, against jsonschema."""

import json
from datetime import date
from decimal import Decimal
from random import Random

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer

from logprobe_workers.engine.grammar.lark import json_grammar
from logprobe_workers.engine.grammar.schema import prepared
from logprobe_workers.messages.errors import RequestError

BYTES = LLTokenizer("byte")


def compiled(schema):
    return LLMatcher(BYTES, json_grammar(prepared(json.dumps(schema), "field")), log_level=0)


def accepted(schema, *texts):
    matcher = compiled(schema)
    assert not matcher.is_error(), matcher.get_error()

    def accepts(text):
        state = matcher.deep_copy()
        return state.consume_tokens(list(text.encode())) and state.is_accepting()

    return list(filter(accepts, texts))


def valid(schema, *texts):
    validator = jsonschema.Draft202012Validator(schema)
    return [text for text in texts if validator.is_valid(json.loads(text))]


def around(bound, *places):
    exact = Decimal(repr(bound))
    steps = [Decimal(1).scaleb(-place) for place in places]
    near = (round(exact / step) * step + n * step for step in steps for n in range(-2, 3))
    return {format(number.normalize() + 0, "f") for number in near}


def drawn_schema(random):
    def bound():
        scale, places = random.choice([0.2, 2, 2, 200]), random.randint(0, 3)
        return random.choice([0, 1, -1, *[round(random.uniform(-scale, scale), places)] * 3])

    least, most = sorted([bound(), bound()])
    sides = [
        {random.choice(["minimum", "exclusiveMinimum"]): least},
        {random.choice(["maximum", "exclusiveMaximum"]): most},
    ]
    forms = [sides[0], sides[1], {"allOf": sides}, *[sides[0] | sides[1]] * 3]
    return (
        {"type": random.choice(["number", "number", "integer"])} | random.choice(forms),
        least,
        most,
    )


def test_a_number_keeps_its_bounds_and_may_be_any_within_them():
    random, checked = Random(0), 0
    for _ in range(150):
        schema, least, most = drawn_schema(random)
        places = range(5) if schema["type"] == "number" else [0]
        texts = sorted({"0", *around(least, *places), *around(most, *places)})
        if not (expected := valid(schema, *texts)):
            assert compiled(schema).is_error(), schema
            continue
        close = {"-0", "-0.0", "0.0", *around(least, 17, 20), *around(most, 17, 20)} - {*texts}
        found = accepted(schema, *texts, *close)
        assert valid(schema, *found) == found, schema
        assert found[: len(expected)] == expected, schema
        checked += 1
    assert checked > 100


def test_zero_is_not_above_zero():
    schema = {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 0.5}
    texts = ["0", "0.0", "0.0001", "0.4", "0.499", "0.49999999999999999999", "0.5"]
    assert accepted(schema, *texts) == ["0.0001", "0.4", "0.499"]
    fourth_draft = {"type": "number", "minimum": 0, "exclusiveMinimum": True, "maximum": 0.5}
    assert accepted(fourth_draft, "0", "0.1", "0.5") == ["0.1", "0.5"]


@pytest.mark.parametrize("kind", ["integer", "number"])
@pytest.mark.parametrize(
    ("bounds", "inside"),
    [
        ({"minimum": -(2**63), "maximum": 2**63 - 1}, [0, -(2**62), 2**62]),
        ({"minimum": 0, "maximum": 2**64 - 1}, [0, 2**62]),
        ({"minimum": 1 - 2**53, "maximum": 2**53 - 1}, [1 - 2**53, 2**53 - 1]),
        ({"exclusiveMinimum": 2**53 - 1}, [2**54]),
        ({"exclusiveMaximum": 2**60 + 1}, [0, 2**59]),
        ({"exclusiveMaximum": -(10**18)}, [-(2**62)]),
        ({"minimum": 10**18 + 1}, [2**62]),
        ({"minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308}, [-7, 2**62]),
    ],
)
def test_wide_bounds_are_served_and_kept(kind, bounds, inside):
    schema, inside = {"type": kind} | bounds, list(map(str, inside))
    assert accepted(schema, *inside) == inside
    near = [str(int(bound) + step) for bound in bounds.values() for step in (-99, -1, 0, 1, 99)]
    assert valid(schema, *accepted(schema, *near)) == accepted(schema, *near)


def test_an_integer_s_format_bounds_it():
    texts = list(map(str, [-(2**31) - 1, -(2**31), 2**31 - 1, 2**31]))
    assert accepted({"type": "integer", "format": "int32"}, *texts) == texts[1:3]


def test_a_date_is_one_of_the_calendar():
    def exists(text):
        try:
            return bool(date.fromisoformat(json.loads(text)))
        except ValueError:
            return False

    years = [0, 4, 10, 1900, 1996, 2000, 2023, 2024, 2100]
    texts = [
        f'"{y:04}-{m:02}-{d:02}"' for y in years for m in (1, 2, 4, 12) for d in (1, 28, 29, 31)
    ]
    assert accepted({"type": "string", "format": "date"}, *texts) == list(filter(exists, texts))
    times = ['"2024-02-29T23:59:59Z"', '"2023-02-29T23:59:59Z"', '"2024-02-29T12:00:60Z"']
    assert accepted({"type": "string", "format": "date-time"}, *times) == times[:1]


def test_an_escape_makes_no_other_key():
    schema = {"properties": {"a": {"type": "string"}}, "additionalProperties": True}
    texts = ['{"a":"\\n"}', '{"b":1}', '{"\\u0061":1}']
    assert accepted(schema, *texts) == valid(schema, *texts) == texts[:2]


GAPS = {
    **dict.fromkeys(("contains", "propertyNames", "not", "if", "then", "else"), True),
    **dict.fromkeys(
        ("dependencies", "dependentRequired", "dependentSchemas", "contentSchema"), True
    ),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), False),
    **dict.fromkeys(("minContains", "maxContains", "minProperties"), 2),
    **dict.fromkeys(("$dynamicRef", "$recursiveRef"), "#"),
    "uniqueItems": True,
    "format": "regex",
    "contentEncoding": "base64",
    "contentMediaType": "application/json",
    "x-guidance": {"lenient": True},
}


@pytest.mark.parametrize("keyword", GAPS)
def test_a_keyword_that_no_grammar_enforces_is_refused_or_passed_over(keyword):
    inner = {keyword: GAPS[keyword]}
    for schema in (
        {"properties": {"a": {"anyOf": [{"items": inner}]}}},
        {"$ref": "#/components/a~1b", "components": {"a/b": inner}},
    ):
        with pytest.raises(RequestError) as caught:
            compiled(schema)
        assert f"`field` has `{keyword}" in caught.value.message
        assert not LLMatcher(BYTES, json_grammar(prepared(json.dumps(schema)))).is_error()


def test_what_only_looks_like_such_a_keyword_is_served():
    properties = {
        "not": {"type": "array", "uniqueItems": False},
        "format": {"type": "string", "format": "password", "default": {"if": 1}},
        "ratio": {"type": "number", "format": "double"},
        "record": {"type": "object", "propertyNames": {"type": "string"}},
    }
    text = '{"not":[1,1],"format":"a","ratio":2.5}'
    assert accepted({"properties": properties, "minProperties": 0}, text) == [text]
