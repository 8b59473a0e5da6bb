"""Results as CSV and as Parquet."""

import csv
import io
import json
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq

from serve_app.client.score import parquet_output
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
    own = {
        "text": pa.array(["The owl", None]).dictionary_encode(),
        "o": pa.array([[" is", " hunts"]] * 2, pa.large_list(pa.string())),
        "gold": pa.array([1, 0], pa.int8()),
        "at": pa.array([datetime(2020, 1, 2, tzinfo=UTC), None], pa.timestamp("ns", "UTC")),
        "price": [Decimal("1.10"), None],
        "raw": [b"\xff", None],
        "share": [float("nan"), 0.5],
        "map": pa.array([[(1, "a")], None], pa.map_(pa.int8(), pa.string())),
    }
    pq.write_table(pa.table(own), file := tmp_path / "rows.parquet")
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
