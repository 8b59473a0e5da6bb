"""Tool calls and tools in Parquet are scored as the same rows are in JSON Lines."""

import json
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from logprobe.errors import InputError
from logprobe.files.items.templates import value_of
from logprobe.files.readers.formats import open_records
from logprobe.files.readers.records import dump_json
from logprobe.files.readers.source import open_source
from logprobe.files.readers.tables import Dialect
from tests.client.score.test_conversations import api, expected, set_day  # noqa: F401  # fixtures
from tests.support.oracle import assert_close


def calling(name, arguments, **properties):
    call = {"id": "a", "type": "function", "function": {"name": name, "arguments": arguments}}
    chat = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": None}]
    chat[1]["tool_calls"] = [call]
    parameters = {"type": "object", "properties": properties or {"port": {"type": "string"}}}
    tool = {"type": "function", "function": {"name": name, "parameters": parameters}}
    return {"chat": chat, "tools": [tool]}


TIDE = calling("tide", {"port": "Hull"})
BELL = calling("bell", {"times": 2}, times={"type": "integer", "minimum": 1})
WAIT = calling("wait", {"times": 2.5}, times={"type": "number", "minimum": 0.5})


@pytest.fixture
def read(tmp_path):
    """What is scored of each row, as JSON, so that 2 and 2.0 and the keys' order differ."""

    def spelled(record):
        try:
            values = {name: value_of(record.scored, name, "") for name in ("chat", "tools")}
        except InputError as error:
            return str(error)
        parsed = {n: json.loads(v) if isinstance(v, str) else v for n, v in values.items()}
        return dump_json(parsed).decode()

    def scored(file):
        if not isinstance(file, type(tmp_path)):
            table = file if isinstance(file, pa.Table) else pa.Table.from_pylist(file)
            pq.write_table(table, file := tmp_path / "rows.parquet")
        with open_source(file, None) as source:
            return list(map(spelled, open_records(source, None, ["chat"], Dialect(), False, False)))

    return scored


def as_json(*rows):
    return [dump_json(row).decode() for row in rows]


def test_padding_is_not_scored(read):
    rows = [TIDE, BELL, calling("ring", {})]
    assert read(rows) == as_json(*rows)


def test_a_true_null_in_json_lines_stays(read, jsonl):
    row = calling("tide", {"port": None})
    assert read(jsonl(row)) == as_json(row)


def test_a_widened_integer_is_told_by_its_schema(read):
    assert read([BELL, WAIT]) == as_json(BELL, WAIT)
    floats = [calling("wait", {"times": 2.0}), calling("wait", {"times": 3.0})]
    assert read(floats) == as_json(*floats)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"times": 2}, "arguments.times may have been 2 or 2.0"),
        ({"day": datetime(2020, 1, 2)}, "arguments.day has a type that JSON lacks"),
        ({"note": None}, "arguments.note is null in some row"),
    ],
)
def test_what_cannot_be_told_is_a_bad_row(read, arguments, problem):
    assert problem in read([calling("tide", arguments), WAIT])[0]


def test_arrows_json_type_is_read_as_json(read):
    rows = [calling("tide", {"port": None, "times": 2}), WAIT]
    columns = {
        name: pa.array([list(map(json.dumps, row[name])) for row in rows]).cast(
            pa.list_(pa.json_())
        )
        for name in TIDE
    }
    assert read(pa.table(columns)) == as_json(*rows)


@pytest.mark.parametrize(
    "arguments",
    [
        [{"port": "Hull"}, {"times": 2}],
        [{"a": 1, "b": 2}, {"b": 2, "a": 1}],
        [{"a": None}, {"a": 1}],
        [{"a": 2}, {"a": 2.5}],
        [{"a": 2.0}, {"a": 2.5}],
        [{}, {"a": 1}],
        [{"a": 1}, {"a": 2}],
    ],
)
def test_our_parquet_holds_the_rows_that_were_scored(score, read, jsonl, tmp_path, arguments):
    rows = [calling("f", given, **{key: {} for key in given}) for given in arguments]
    output = tmp_path / "out.parquet"
    score(jsonl(*rows), "--messages-field", "chat", "-o", output, "--output-format", "parquet")
    assert read(output) == as_json(*rows)


def test_parquet_gets_the_numbers_of_json_lines(score, api, jsonl, tiny_folder, tmp_path):  # noqa: F811
    rows = [
        {"messages": [row["chat"][0], row["chat"][1] | {"content": "a"}], "tools": row["tools"]}
        for row in (TIDE, BELL, WAIT)
    ]
    sums = [expected(tiny_folder, row) for row in rows]
    pq.write_table(pa.Table.from_pylist(rows), theirs := tmp_path / "theirs.parquet")
    flags = ("--messages-field", "messages")
    score(jsonl(*rows), *flags, "-o", ours := tmp_path / "ours.parquet", url=api.url)
    for file in (ours, theirs):
        scored = score(file, *flags, "--result-field", "second", url=api.url).rows
        assert_close([row["second"]["log_likelihood"] for row in scored], sums)
    assert [row["tools"] for row in scored] == pq.read_table(theirs)["tools"].to_pylist()
