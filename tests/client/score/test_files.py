"""Files as people save them."""

import gzip
import io
import json
import lzma
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from logprobe.files.readers import json_arrays
from logprobe.files.readers.records import dump_json
from logprobe.files.readers.source import open_source
from tests.support.http import assert_same

SAMPLES = Path(__file__).with_name("samples")
CSV = (SAMPLES / "birds.csv").read_text(encoding="utf-8")

SAVED = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n\n"),
    "no last line end": str.rstrip,
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "DOS end mark": lambda text: text + "\x1a",
}
SEMICOLONS = """id;text;kind
1;The wren sings at dawn.;bird
2;"Thé au café, s'il vous plaît; merci.";drink
3;"She said ""yes"" twice.";speech
4;Snow is white and coal is black.;colour
"""
TABLES = {
    "semicolons": SEMICOLONS,
    "Excel's hint": "sep=;\n" + SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t").replace("\t merci", "; merci"),
    "title": 'The "best" text, 2024\n,,\n' + CSV,
    "title with an open quote": '"Birds\n' + CSV,
    "empty rows and columns": CSV.replace("\n", ",,\n,,,,\n"),
    "spaces after commas": SEMICOLONS.replace(";", ", ").replace(",  merci", "; merci"),
    "joined files": CSV.replace("3,", "\ufeffid,text,kind\n3,"),
}


@pytest.mark.parametrize("sample", ["birds.txt", "birds.jsonl", "birds.json", "birds.csv"])
def test_any_way_of_saving_gives_the_same_rows(score, write, sample):
    clean = score(SAMPLES / sample).rows
    assert [row["text"] for row in clean] == (SAMPLES / "birds.txt").read_text("utf-8").splitlines()
    for name, save in SAVED.items():
        outcome = score(write(sample, save((SAMPLES / sample).read_text("utf-8"))))
        assert outcome.status == 0, name
        assert_same(outcome.rows, clean, path=name)


@pytest.mark.parametrize("name", TABLES)
def test_untidy_tables_give_the_same_rows(score, write, name):
    clean = score(SAMPLES / "birds.csv").rows
    outcome = score(write("birds.csv", TABLES[name]))
    assert outcome.status == 0
    assert_same(outcome.rows, clean)


def test_another_encoding_is_named_not_guessed(score, write):
    file = write("birds.csv", CSV.encode("cp1252"))
    outcome = score(file)
    assert [result.get("line") for result in outcome.results] == [None, 3, None, None]
    assert "--encoding cp1252" in outcome.err
    assert score(file, "--encoding", "cp1252").rows[1]["text"].startswith("Thé au café")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("text", ["Привет", "The wren", "你好\n你好\n"])
def test_utf_16_without_a_mark_is_named_not_guessed(score, write, text, encoding):
    file = write("rows.txt", text.encode(encoding))
    refused = score(file)
    assert (refused.status, refused.out, "--encoding utf-16-le" in refused.err) == (2, "", True)
    assert [row["text"] for row in score(file, "--encoding", encoding).rows] == text.splitlines()


def test_a_few_control_characters_are_text(score, write):
    texts = ["x \x04\x06?!,. y", "\x1b[1mwren\x1b[0m", "a\0b"]
    outcome = score(write("rows.txt", "\n".join(texts)))
    assert [row.get("text") for row in outcome.rows] == [*texts[:2], None]
    assert "NUL" in outcome.results[2]["error"]


def test_a_byte_order_mark_outranks_the_flag(score, write):
    outcome = score(write("birds.csv", CSV.encode("utf-8-sig")), "--encoding", "cp1252")
    assert outcome.rows[1]["text"].startswith("Thé au café")


def test_bad_json_lines_are_reported_and_the_rest_go_on(score, write):
    lines = {
        '{"text": "yes"}': None,
        '{"text": "cut': "Not valid JSON",
        '["yes"]': "Not a JSON object",
        '{"body": "yes"}': "its fields: 'body'",
        '{"text": null}': "is missing",
        '{"text": true}': "is not text",
        '{"text": " "}': "is empty",
        '{"text": "a", "text": "b"}': "appears twice",
        r'{"text": "\ud800"}': "surrogate",
        '{"a": ' * 5000: "Not valid JSON",
        '{"Text": "no"}': None,
    }
    outcome = score(write("rows.jsonl", "\n\n".join(lines)))
    assert outcome.status == 1
    for place, (problem, result) in enumerate(zip(lines.values(), outcome.results, strict=True)):
        if problem is None:
            assert result["token_count"] > 0
        else:
            assert problem in result["error"]
            assert result["line"] == 2 * place + 1
            assert f"rows.jsonl, line {result['line']}: {result['error']}" in outcome.err


def test_bad_table_rows_take_no_good_row_with_them(score, write):
    table = 'id,text\n1,"two\r\nlines"\n2,"open\n3,yes\n4,a,b\n5\n6,"no"\n7,"open again\n8,wren\n'
    outcome = score(write("rows.csv", table))
    assert [(row.get("text"), row["logprobe"].get("line")) for row in outcome.rows] == [
        *(("two\nlines", None), (None, 4), ("yes", None), (None, 6), (None, 7)),
        *(("no", None), (None, 9), ("wren", None)),
    ]


def test_a_rows_own_fields_are_kept_exactly(score, write):
    row = '{"perplexity":1.10,"id":123456789012345678901234567890,"deep":[{"a":1e400}],"text":"yes"'
    first = score(write("rows.jsonl", row + "}")).out
    assert first.startswith(row + ',"logprobe":{')
    again = write("scored.jsonl", first)
    refused = score(again)
    assert (refused.status, refused.out) == (2, "")
    assert "--result-field" in refused.err
    assert score(again, "--result-field", "second").out.startswith(first[:-2] + ',"second":{')


@pytest.mark.parametrize(
    ("name", "content", "flags", "cause"),
    [
        ("a.csv", "id,review\n1,yes\n", [], "begins 'id,review'. Name the text's column"),
        ("a.csv", "text,text\nyes,no\n", [], "two columns have the same name"),
        ("a.csv", "text\n", [], "has no rows"),
        ("a.csv", CSV, ["--delimiter", "ab"], "one character"),
        ("a.csv", CSV, ["--encoding", "klingon"], "not a known encoding"),
        ("a.csv", b"PK\x03\x04", [], "workbook"),
        ("a.txt.xz", lzma.compress(b"yes"), [], "compressed"),
        ("a.txt.gz", gzip.compress(b"yes", mtime=0)[:-6], [], "damaged gzip"),
        ("a.json", '{\n"rows": []\n}', [], "not JSON Lines"),
        ("a.json", '[\n{"text": "yes"},\n{"text": "no}]', [], "line 3: not a valid JSON array"),
        ("a.json", '[\n{"text": "yes"}\n', [], "Expecting ',', not the end of the file"),
        ("a.json", "[" * 100_000, [], "nested too deeply"),
        ("a.json", '// rows\n[\n{"text": "yes"}\n]', [], "a line before the JSON array"),
        ("a.json", "[ ]", [], "has no rows"),
        ("a.parquet", "text\nyes\n", [], "cannot be read as Parquet"),
        ("a.parquet", b"PAR1\x15 cut off", [], "cannot be read as Parquet"),
        ("a.parquet", b"PAR1\x15", ["--format", "txt"], "is a Parquet file"),
        ("a.csv", "logprobe.line,text\n1,a", ["--output-format", "csv"], "--result-field"),
        ("a.txt", "yes", ["--label-field", "n"], "needs --choices"),
        ("a.txt", "yes", ["--words", "--choices", "a"], "--words does not apply"),
        ("a.txt", "yes", ["--messages-field", "m", "--context", "a"], "--context does not apply"),
        ("a.txt", "yes", ["--template-file", "absent.txt"], "absent.txt"),
        ("a.txt", "yes", ["--dtype", "float32"], "needs --local"),
        ("a.txt", "yes", ["--field", "body"], "the only field is 'text'"),
        ("a.txt", "yes", ["--template", "plain"], "needs a field"),
        ("a.txt", "yes", ["--window", "257"], "the model's 256"),
        ("a.txt", "yes", ["--stride", "256"], "less than the window"),
        ("a.txt", "yes", ["--chat"], "needs --choices"),
        ("a.txt", "yes", ["--choices", "a", "a"], "duplicates"),
        ("a.txt", "yes", ["--model", "other"], "does not exist"),
    ],
)
def test_what_stops_a_run_is_named(score, write, name, content, flags, cause):
    outcome = score(write(name, content), *flags)
    assert (outcome.status, outcome.out) == (2, "")
    assert cause in outcome.err


def test_a_mistyped_file_name_is_not_scored_as_text(score):
    assert "no file 'my birds.csv'" in score("my birds.csv").err
    assert "perplexity" in score("--text", "my birds.csv").out
    assert "perplexity" in score("A sentence. " * 30).out


def test_every_format_gives_the_same_rows(score, write):
    clean = score(SAMPLES / "birds.jsonl").rows
    rows = [{name: row[name] for name in ("id", "text", "kind")} for row in clean]
    pq.write_table(pa.Table.from_pylist(rows), parquet := io.BytesIO(), row_group_size=3)
    for name, content in {
        "birds.parquet": parquet.getvalue(),
        "parquet by its content": gzip.compress(parquet.getvalue()),
        "birds.JSONL.gz": gzip.compress((SAMPLES / "birds.jsonl").read_bytes()),
        "on one line.json": json.dumps(rows),
        "indented.jsonl": json.dumps(rows, indent=2),
        "joined": json.dumps(rows[:1]) + "\n" + json.dumps(rows[1:]),
    }.items():
        assert_same(score(write(name, content)).rows, clean, path=name)
    texts = score(write("texts.json", json.dumps([row["text"] for row in rows])))
    assert_same(texts.results, [row["logprobe"] for row in clean])


VALUES = st.recursive(
    st.none() | st.integers() | st.floats(-1e30, 1e30) | st.text('a"\\\n],🦜'),
    st.lists,
    max_leaves=4,
)


@given(st.lists(VALUES | st.fixed_dictionaries({"a": VALUES})), st.integers(1, 9), st.booleans())
def test_an_array_is_read_in_blocks_of_any_size(tmp_path, elements, block, is_indented):
    (tmp_path / "a.json").write_text(json.dumps(elements, indent=1 if is_indented else None))
    with pytest.MonkeyPatch.context() as patch, open_source(tmp_path / "a.json", None) as source:
        patch.setattr(json_arrays, "_BLOCK", block)
        read = [
            json.loads(dump_json(record.fields)) for record in json_arrays.array_records(source)
        ]
    as_row = {dict: lambda value: value, str: lambda value: {"text": value}}
    assert read == [as_row.get(type(value), lambda _: {})(value) for value in elements]


@pytest.mark.parametrize(
    "flags",
    [["--field", "text"], ["--template", "{text}"], ["--delimiter", ","], ["--field", "kind"]],
)
def test_a_table_that_is_piped_in(score, monkeypatch, flags):
    with (SAMPLES / "birds.csv").open() as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        assert_same(score(*flags).rows, score(SAMPLES / "birds.csv", *flags).rows)


def test_lines_stay_lines_although_their_field_is_named(score, write):
    rows = score(write("lines", "Well, yes\ntext\nno"), "--field", "text").rows
    assert [row["text"] for row in rows] == ["Well, yes", "text", "no"]
    lines = ["Call, text, or write.", "Red, white, and blue."]
    for name, texts in (("a.txt", lines), ("b.txt", lines[::-1]), ("c", ["Well.", *lines])):
        rows = score(write(name, "\n".join(texts)), "--template", "R: {text}").rows
        assert [row["text"] for row in rows] == texts
    [row] = score(write("from Excel.txt", "id\ttext\n1\tyes"), "--field", "text").rows
    assert (row["id"], row["text"]) == ("1", "yes")


@pytest.mark.parametrize("row", ["{}", "1\t{}", "{}\tbird", "1\t{}\tbird"])
def test_quotes_do_not_join_rows_in_silence(score, write, row):
    texts = ['"Yes, he said.', "The wren sings.", 'She said no."', "Snow."]
    file = write("rows.tsv", "\n".join(map(row.format, ["text", *texts])))
    stopped = score(file)
    assert (stopped.status, stopped.out) == (2, "")
    assert "line 2: a quote makes one cell of lines 2 to 4" in stopped.err
    assert [read["text"] for read in score(file, "--quotes", "none").rows] == texts
    assert len(score(file, "--quotes", "csv").rows) == 2


def test_nor_do_they_where_a_row_leaves_out_its_last_cell(score, write):
    stopped = score(write("rows.tsv", 'id\ttext\tnote\n1\t"The wren\n2\tsings\ty\n3\tdawn"\tz\n'))
    assert (stopped.status, "a quote makes one cell" in stopped.err) == (2, True)
    [row] = score(write("rows.tsv", 'id\ttext\tnote\n1\t"two\nlines"\tz\n')).rows
    assert row["text"] == "two\nlines"


def test_a_cell_between_tabs_may_have_several_lines(score, write):
    plain = score(write("rows.tsv", 'id\ttext\n1\t"two\nlines"\n'))
    assert (plain.rows[0]["text"], "quote" in plain.err) == ("two\nlines", False)
