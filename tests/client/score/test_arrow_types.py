"""Parquet's types on their way into a text, and through to each output."""

import csv
import io
import json
import subprocess
import sys
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from logprobe.files.readers.arrow_values import values_of
from logprobe.files.readers.records import cell_text
from tests.support.http import assert_same
from tests.support.server import ROOT

LAST, FIRST = datetime(9999, 12, 31, 23, 59, 59, 999999), datetime(1, 1, 1)
FINE = 1_600_000_000_123_456_789


@pytest.fixture
def parquet(tmp_path):
    def write(columns, **options):
        pq.write_table(pa.table(columns), tmp_path / "rows.parquet", **options)
        return tmp_path / "rows.parquet"

    return write


def spelled(array):
    return list(map(cell_text, values_of(array, pa.field("value", array.type))))


def csv_rows(outcome):
    return list(csv.DictReader(io.StringIO(outcome.out)))


def test_sparks_dates_pass_through(score, parquet, tmp_path):
    columns = {"text": ["a", "b"], "end": [LAST, FIRST], "deep": [[{"at": LAST}], None]}
    file = parquet(columns, use_deprecated_int96_timestamps=True, store_schema=False)
    expected = [LAST.isoformat(), FIRST.isoformat()]
    rows = score(file).rows
    assert [row["end"] for row in rows] == expected
    assert rows[0]["deep"] == [{"at": expected[0]}]
    assert [row["end"] for row in csv_rows(score(file, "--output-format", "csv"))] == expected
    score(file, "-o", tmp_path / "out", "--output-format", "parquet")
    assert pq.read_table(tmp_path / "out").drop_columns("logprobe").to_pydict() == columns


def test_int96_keeps_its_nanoseconds(score, parquet):
    columns = {"text": ["a"], "at": pa.array([FINE], pa.timestamp("ns"))}
    [row] = score(parquet(columns, use_deprecated_int96_timestamps=True)).rows
    assert row["at"] == "2020-09-13T12:26:40.123456789"
    both = score(parquet(columns | {"end": [LAST]}, use_deprecated_int96_timestamps=True))
    assert (both.status, "No Arrow type holds both" in both.err) == (2, True)


def test_nanoseconds_and_periods_need_no_pandas(local, tmp_path):
    frame = pd.DataFrame({"text": ["a"], "month": pd.period_range("2020-01", periods=1, freq="M")})
    frame["at"] = pd.to_datetime([FINE], utc=True).tz_convert("Europe/Paris")
    frame["took"] = pd.to_timedelta([1_000_000_001])
    frame.to_parquet(file := tmp_path / "rows.parquet")
    program = (
        "import sys\n"
        "class Absent:\n"
        "    def find_spec(name, *_):\n"
        "        if name == 'pandas': raise ModuleNotFoundError(name)\n"
        "sys.meta_path.insert(0, Absent)\n"
        "from logprobe.cli import main\n"
        "for form in ('jsonl', 'csv', 'parquet'):\n"
        f"    flags = ['-o', {str(tmp_path)!r} + '/' + form, '--output-format', form]\n"
        f"    assert main(['score', {str(file)!r}, '--url', {local.url!r}, *flags]) == 0\n"
    )
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True, timeout=120)
    expected = ["2020-01", "2020-09-13T14:26:40.123456789+02:00", "0:00:01.000000001"]
    [cells] = csv.DictReader(io.StringIO((tmp_path / "csv").read_text()))
    for row in (json.loads((tmp_path / "jsonl").read_text()), cells):
        assert [row["month"], row["at"], row["took"]] == expected
    assert pd.read_parquet(tmp_path / "parquet").drop(columns="logprobe").equals(frame)


@pytest.mark.parametrize(
    "frequency",
    ["Y", "Y-JUN", "Q", "Q-MAR", "M", "2M", "W", "W-MON", "W-THU", "W-SAT", "D", "h", "min", "ms"],
)
def test_a_period_is_spelled_as_pandas_does(frequency):
    periods = pd.Series(pd.PeriodIndex(["1969-02-03 04:05", "2020-12-31", None], freq=frequency))
    assert spelled(pa.array(periods)) == [*map(str, periods[:2]), None]


def test_times_are_spelled_as_python_does():
    moments = [datetime(1969, 12, 31, 23, 59, 59, 500), datetime(2020, 1, 2), date(2020, 1, 2)]
    for value in (*moments, time(1, 2, 3, 400)):
        assert spelled(pa.array([value, None])) == [value.isoformat(), None]
    lengths = [timedelta(days=2, microseconds=5), timedelta(seconds=-1.5), timedelta()]
    assert spelled(pa.array(lengths)) == list(map(str, lengths))
    assert spelled(pa.array([10**12], pa.timestamp("s"))) == ["33658-09-27T01:46:40"]


def test_values_at_any_depth():
    short = pa.float32()
    maps = pa.array([[], [(b"k", 4.1)], None, [(b"k", 1), (b"k", 2)]], pa.map_(pa.binary(), short))
    assert spelled(maps[1:]) == ['{"aw==":4.1}', None, '[["aw==",1.0],["aw==",2.0]]']
    pairs = pa.array([[0, 0], None, [4.1, None]], pa.list_(short, 2))
    assert spelled(pairs[1:]) == [None, "[4.1,null]"]
    structs = pa.array([None, {"a": [4.1]}], pa.struct([("a", pa.large_list(short))]))
    assert spelled(structs) == [None, '{"a":[4.1]}']


def test_numbers_are_scored_as_their_plain_digits(score, parquet, jsonl):
    columns = {
        "stars": pa.array([4.1], pa.float32()),
        "half": pa.array(np.float16([4.1])),
        "price": pa.array([Decimal(0)], pa.decimal128(38, 9)),
        "options": pa.array([[0.1, 4.1]], pa.list_(pa.float32())),
    }
    texts = {"stars": "4.1", "half": "4.1", "price": "0.000000000", "options": ["0.1", "4.1"]}
    flags = ("--template", "{stars} {half} {price} ", "--choices-field", "options")
    flags += ("--label-field", "stars")
    outcome = score(parquet(columns), *flags)
    assert outcome.status == 0
    assert_same(outcome.results, score(jsonl(texts), *flags).results)
    assert outcome.out.startswith('{"stars":4.1,"half":4.1,"price":0.000000000,')


def test_infinity_stays_in_a_csv(score, parquet):
    file = parquet({"text": ["a"], "most": [float("inf")]})
    assert csv_rows(score(file, "--output-format", "csv"))[0]["most"] == "inf"
