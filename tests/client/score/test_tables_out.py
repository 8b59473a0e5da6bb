"""Results as CSV and as Parquet."""

import csv
import io
import json
from collections import defaultdict
from datetime import UTC, datetime
from decimal import Decimal
from functools import reduce

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from logprobe.files.readers import parquet as parquet_input
from logprobe.files.readers.arrow_tables import table_batches
from logprobe.files.readers.source import open_source
from logprobe.files.writers import arrow_types
from logprobe.files.writers import parquet as parquet_output
from tests.support.http import assert_same


def test_csv_has_a_column_for_each_result(score, jsonl):
    file = jsonl({"text": ""}, {"id": 1.5, "text": 'Thé, "a"\nb', "deep": {"a": [1]}})
    expected = score(file, "--words").results[1]
    bad, good = csv.DictReader(io.StringIO(score(file, "--words", "--output-format", "csv").out))
    results = [f"logprobe.{name}" for name in (*expected, "error", "line")]
    assert list(good) == ["text", "id", "deep", *results]
    assert list(good.values())[:3] == ['Thé, "a"\nb', "1.5", '{"a":[1]}']
    assert_same(float(good["logprobe.log_likelihood"]), expected["log_likelihood"])
    assert_same(json.loads(good["logprobe.words"]), expected["words"])
    assert [cell for cell in bad.values() if cell] == ["The text is empty.", "1"]


def test_no_cell_is_a_formula(score, jsonl):
    formulas = ["=1+1", "+A1", "-1+A1", "@SUM(A1)", " =1", "\tx", "\rx"]
    file = jsonl(*({"text": text, "=name": "-1.5e3"} for text in formulas))
    out = score(file, "--choices", "=a", "--output-format", "csv").out
    rows = list(csv.DictReader(io.StringIO(out, newline="")))
    assert [row["text"][0] + row["text"][1:].strip() for row in rows] == [
        f"'{text.strip()}" for text in formulas
    ]
    for row in rows:
        assert row["'=name"] == "-1.5e3"
        assert row["logprobe.best_text"] == row["logprobe.choices.0.text"] == "'=a"
        assert float(row["logprobe.choices.0.logprob"]) < 0


def test_parquets_own_types_pass_through(score, tmp_path):
    columns = {
        "text": pa.array(["The owl", None]).dictionary_encode(),
        "o": pa.array([[" is", " hunts"]] * 2, pa.large_list(pa.string())),
        "gold": pa.array([1, 0], pa.int8()),
        "at": pa.array([datetime(2020, 1, 2, tzinfo=UTC), None], pa.timestamp("ns", "UTC")),
        "price": [Decimal("1.10"), None],
        "raw": [b"\xff", None],
        "share": [float("nan"), 0.5],
        "map": pa.array([[(1, "a")], None], pa.map_(pa.int8(), pa.string())),
    }
    pq.write_table(pa.table(columns), file := tmp_path / "rows.parquet")
    flags = (file, "--choices-field", "o", "--label-field", "gold")
    lines = score(*flags)
    assert lines.out.startswith(
        '{"text":"The owl","o":[" is"," hunts"],"gold":1,"at":"2020-01-02T00:00:00+00:00",'
        '"price":1.10,"raw":"/w==","share":null,"map":{"1":"a"},"logprobe":{'
    )
    assert score(*flags, "-o", tmp_path / "out", "--output-format", "parquet").status == 1
    table, given = pq.read_table(tmp_path / "out"), pq.read_table(file)
    assert table.drop_columns(["logprobe", "share"]).equals(given.drop_columns("share"))
    good, bad = table["logprobe"].to_pylist()
    assert_same(good, lines.results[0] | {"error": None, "line": None})
    assert {name: value for name, value in bad.items() if value is not None} == lines.results[1]
    assert table.schema.field("logprobe").type["warnings"].type.value_type == pa.string()


def test_parquet_loses_no_value_of_untyped_rows(score, jsonl, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_output, "BATCH_ROWS", 2)
    fields = {
        "late": ([None, None, 3], [None, None, 3]),
        "wider": ([1, 2, 0.5], [1.0, 2.0, 0.5]),
        "mixed": ([1, 2, "a"], ["1", "2", "a"]),
        "truth": ([1.5, True, None], ["1.5", "true", None]),
        "flag": ([True, None, False], [True, None, False]),
        "inexact": ([2**60 + 1, 1, 0.5], [str(2**60 + 1), "1", "0.5"]),
        "huge": ([10**30, 1, 1], [str(10**30), "1", "1"]),
        "empty": ([{}, {}, {}], ["{}"] * 3),
        "lists": ([[], [], ["a"]], [[], [], ["a"]]),
        "text": (["", "", "owl"], ["", "", "owl"]),
    }
    rows = [{name: given[row] for name, (given, _) in fields.items()} for row in range(3)]
    score(jsonl(*rows), "-o", tmp_path / "out", "--output-format", "parquet", "--tokens")
    table = pq.read_table(tmp_path / "out").to_pydict()
    assert table.pop("logprobe")[2]["tokens"][0]["text_offset"] == 0
    assert table == {name: kept for name, (_, kept) in fields.items()}


@pytest.mark.parametrize("result_field", ["logprobe", "-first"])
def test_our_csv_is_scored_again_as_it_was(score, jsonl, tmp_path, result_field):
    texts = ["- Buy milk", "'- Buy milk", "''=1", "'Tis", "'-1", "\tx", "a\r\n2,b,,,,,,\rc"]
    file, output = jsonl(*({"=text": text} for text in texts)), tmp_path / "out.csv"
    flags = ("--field", "=text", f"--result-field={result_field}")
    score(file, *flags, "-o", output, "--output-format", "csv")
    rows = score(output, "--field", "=text", "--result-field", "second").rows
    assert [row["=text"] for row in rows] == texts
    first = [float(row[f"{result_field}.log_likelihood"]) for row in rows]
    assert_same([row["second"]["log_likelihood"] for row in rows], first)


def test_an_apostrophe_is_a_guard_only_in_our_csv(score, write):
    released = (
        "text,logprobe.log_likelihood,logprobe.token_count,logprobe.perplexity,"
        "logprobe.bits_per_byte,logprobe.error,logprobe.line\r\n"
        "'- Buy milk,-9.5,4,10.7,1.4,,\r\n'Tis,-9.5,4,10.7,1.4,,\r\n"
    )
    rows = score(write("out.csv", released), "--result-field", "second").rows
    assert [row["text"] for row in rows] == ["- Buy milk", "'Tis"]
    [row] = score(write("theirs.csv", "text,gcc.error,gcc.line\n'- Buy milk,,")).rows
    assert row["text"] == "'- Buy milk"


def test_our_parquet_keeps_the_digits_that_were_scored(score, write, tmp_path):
    file, output = write("rows.jsonl", '{"n": 3}\n{"n": 4.10}'), tmp_path / "out"
    score(file, "--template", "{n} stars", "-o", output, "--output-format", "parquet")
    assert pq.read_table(output)["n"].to_pylist() == ["3", "4.10"]


def test_parquet_is_written_in_batches_of_bounded_size(score, jsonl, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_output, "BATCH_BYTES", 1000)
    file, output = jsonl(*({"text": f"{n} " + "wren " * 40} for n in range(6))), tmp_path / "out"
    score(file, "--tokens", "-o", output, "--output-format", "parquet")
    assert pq.ParquetFile(output).num_row_groups == 6
    tokens = [result["tokens"] for result in pq.read_table(output)["logprobe"].to_pylist()]
    assert_same(tokens, [result["tokens"] for result in score(file, "--tokens").results])


def test_parquet_is_read_in_batches_of_bounded_size(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_input, "BATCH_BYTES", 4000)
    pq.write_table(pa.table({"text": [f"{n:1000}" for n in range(9)]}), file := tmp_path / "rows")
    with open_source(file, None) as source:
        sizes = [batch.num_rows for batch in table_batches(source, "parquet")]
    assert (sum(sizes), max(sizes)) == (9, 3)


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_keys_that_each_row_has_alone_get_no_columns(score, jsonl, tmp_path, form):
    rows = [{"text": "", "id": n, f"key {n}": n, "counts": {f"word {n}": n}} for n in range(200)]
    rows[0] |= {"text": "wren", "many": [{f"key {n}": n} for n in range(200)]}
    score(jsonl(*rows), "-o", output := tmp_path / "out", "--output-format", form)
    if form == "csv":
        written = list(csv.DictReader(io.StringIO(output.read_text())))
    else:
        written = pq.read_table(output).to_pylist()
    for row, given in zip(written, rows, strict=True):
        names = [name for name in row if not name.startswith("logprobe")]
        assert names == ["text", "id", "counts", "other_fields"]
        cells = {"text": row["text"], "id": int(row["id"]), "counts": json.loads(row["counts"])}
        assert cells | json.loads(row["other_fields"]) == given


def test_a_row_is_not_compared_with_all_earlier_keys(monkeypatch):
    walked = []

    class Members(defaultdict):
        def __iter__(self):
            walked.append(len(self))
            return super().__iter__()

    monkeypatch.setattr(arrow_types, "defaultdict", Members)
    shape = arrow_types.FieldType("counts", is_scored=False)
    for n in range(1000):
        shape.add({f"word {n}": "once"})
    assert shape.arrow_type(1000) is None
    assert sum(walked) <= 2000


def test_parquet_opens_whatever_the_rows_shape(score, jsonl, tmp_path):
    def nested(depth, wrap):
        return reduce(lambda inner, _: wrap(inner), range(depth), 1)

    typed = {"lists": nested(32, lambda inner: [inner]), "wide": {f"{n}": n for n in range(300)}}
    untyped = {
        "deep lists": nested(200, lambda inner: [inner]),
        "deep objects": nested(200, lambda inner: {"a": inner}),
        "other keys in each item": [{f"key {n}": n} for n in range(200)],
    }
    file, output = jsonl({"text": "wren"} | typed | untyped), tmp_path / "out"
    assert score(file, "-o", output, "--output-format", "parquet").status == 0
    [row] = pq.read_table(output).to_pylist()
    assert {name: row[name] for name in typed} == typed
    assert {name: json.loads(row[name]) for name in untyped} == untyped
