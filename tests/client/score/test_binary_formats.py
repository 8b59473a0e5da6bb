"""zstd, Arrow and workbooks give the rows of the plain file, or a message that names the cause."""

import io
import json
import zipfile
from datetime import date

import openpyxl
import pyarrow as pa
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from pyarrow import feather

ROWS = [{"id": 1, "text": "The wren\nsings."}, {"id": 2, "text": "Thé 🦜"}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
CELLS = [["id", "text"], *(list(row.values()) for row in ROWS)]


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def arrow(new=pa.ipc.new_stream):
    table, sink = pa.Table.from_pylist(ROWS), io.BytesIO()
    with new(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=1)
    return sink.getvalue()


def as_feather():
    feather.write_feather(pa.Table.from_pylist(ROWS), sink := io.BytesIO())
    return sink.getvalue()


def workbook(*sheets, change=lambda book: None):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for number, rows in enumerate(sheets, 1):
        sheet = book.create_sheet(f"S{number}")
        for row in rows:
            sheet.append(row)
    change(book)
    book.save(data := io.BytesIO())
    return data.getvalue()


def with_xml(data, old, new):
    with (
        zipfile.ZipFile(io.BytesIO(data)) as given,
        zipfile.ZipFile(out := io.BytesIO(), "w") as to,
    ):
        for name in given.namelist():
            to.writestr(name, given.read(name).replace(old, new))
        assert any(old in given.read(name) for name in given.namelist())
    return out.getvalue()


def hide_first(book):
    book.active, book["S1"].sheet_state = 1, "hidden"


SAME = {
    "rows.jsonl.zst": lambda: zstd(LINES),
    "two-frames.zst": lambda: zstd(LINES[:9]) + zstd(LINES[9:]),
    "stream.arrow": arrow,
    "file.bin": lambda: arrow(pa.ipc.new_file),
    "rows.feather": as_feather,
    "plain.xlsx": lambda: workbook(CELLS),
    "titled.xlsx": lambda: workbook([["Notes"]], [["text"], [], *CELLS[:2], [], *CELLS[::2]]),
    "hidden.xlsx": lambda: workbook([["text"], ["old"]], CELLS, change=hide_first),
    "short-dimension.xlsx": lambda: with_xml(workbook(CELLS), b'ref="A1:B3"', b'ref="A1:A1"'),
    "escapes.xlsx": lambda: with_xml(workbook(CELLS), b"wren", b"wren_x000D_"),
}


@pytest.mark.parametrize("name", SAME)
def test_the_rows_are_those_of_the_plain_file(score, write, name):
    outcome = score(write(name, SAME[name]()))
    assert (outcome.status, outcome.out) == (0, score(write("rows.jsonl", LINES)).out)


def test_a_url_is_read(score, write, monkeypatch):
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    MemoryFileSystem().pipe("/rows.jsonl.zst", zstd(LINES))
    plain = score(file := write("a b.jsonl", LINES)).out
    assert score(file.as_uri()).out == score("fsspec+memory:///rows.jsonl.zst").out == plain
    assert "There is no file" in score(file.with_name("absent").as_uri()).err


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.zst", lambda: zstd(LINES)[:-3], "damaged zstd"),
        ("a.arrow", lambda: arrow()[:-8], "may be cut off"),
        ("a.arrow", lambda: LINES, "cannot be read as Arrow"),
        ("a.xlsx", lambda: workbook(CELLS)[:-99], "cannot be read as an .xlsx workbook"),
        ("a.xlsx", lambda: workbook(CELLS, CELLS), "'S1' and 'S2'; name one with --sheet"),
        ("a.xlsx", lambda: workbook([["review"], ["text"]]), "no header with 'text'"),
        ("a.xlsx", lambda: workbook([["text", "text"]]), "two columns have the same name"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(score, write, name, content, cause):
    outcome = score(write(name, content()))
    assert (outcome.status, outcome.out, cause in outcome.err) == (2, "", True), outcome.err


def test_a_cell_whose_text_excel_has_changed_is_a_bad_row(score, write):
    def as_percent(book):
        book["S2"]["A5"].number_format = "0%"

    cells = [["text", "day"], [date(2020, 3, 1)], ["=A1"], ["#N/A"], [0.5], [12, date(2020, 3, 1)]]
    outcome = score(write("a.xlsx", workbook(CELLS, cells, change=as_percent)), "--sheet", "S2")
    causes = ["A2 is a date", "A3 is a formula", "A4 holds the error #N/A", "A5 holds 0.5"]
    *bad, good = outcome.rows
    for cause, row in zip(causes, bad, strict=True):
        assert cause in row["logprobe"]["error"]
    assert good.pop("logprobe") == score(write("a.txt", "12")).results[0]
    assert good == {"text": 12, "day": "2020-03-01T00:00:00"}


def test_a_merged_cell_is_not_taken_for_an_empty_one(score, write):
    cells = [["who", "text"], ["The wren", " sings"], [None, " hides"], [None, " owl"]]
    file = write("a.xlsx", workbook(cells, change=lambda book: book["S1"].merge_cells("A2:A3")))
    errors = [result.get("error") for result in score(file, "--context", "{who}").results]
    assert errors == [None, "The cell A3 is merged; split it.", None]
