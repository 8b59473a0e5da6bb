import json

import pytest

from logprobe_workers.engine.grammar.schema import check_literals, prepared

LONG = 2**64 + 1


def test_closing_an_object_keeps_every_digit():
    schema = {"properties": {"é": {"minimum": -LONG, "maximum": LONG, "multipleOf": 0.1}}}
    assert prepared(json.dumps(schema)) == schema | {"additionalProperties": False}


@pytest.mark.parametrize("source", ['{"const": NaN}', '{"const": 1e400}', '"\\ud800"'])
def test_only_strict_json_is_a_schema(source):
    with pytest.raises(json.JSONDecodeError):
        prepared(source)


@pytest.mark.parametrize(
    ("schema", "is_refused"),
    [
        ({"const": LONG}, True),
        ({"allOf": [{"properties": {"title": {"enum": [1, {"title": [-(2**53) - 1]}]}}}]}, True),
        ({"enum": [2**53, 10**20, 0.1, True, str(LONG)]}, False),
        ({"properties": {"const": {"maximum": 2**63 - 1}}, "default": {"const": LONG}}, False),
    ],
)
def test_only_a_listed_integer_that_would_be_rounded_is_refused(schema, is_refused):
    if is_refused:
        with pytest.raises(ValueError, match="too many digits"):
            check_literals(schema)
    else:
        assert check_literals(schema) is None
