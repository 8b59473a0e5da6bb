"""Files as people save them."""

import gzip
from pathlib import Path

import pytest

from tests.support.http import assert_same

SAMPLES = Path(__file__).with_name("samples")
CSV = (SAMPLES / "birds.csv").read_text(encoding="utf-8")

SAVED = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n\n"),
    "no last line end": str.rstrip,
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


@pytest.mark.parametrize("sample", ["birds.txt", "birds.jsonl", "birds.csv"])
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


def test_bad_json_lines_are_reported_and_the_rest_go_on(score, write):
    lines = {
        '{"text": "yes"}': None,
        '{"text": "cut': "Not valid JSON",
        '["yes"]': "Not a JSON object",
        '{"body": "yes"}': "its fields: 'body'",
        '{"text": null}': "is not text",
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
    own = '{"perplexity":1.10,"id":123456789012345678901234567890,"deep":[{"a":1e400}],"text":"yes"'
    first = score(write("rows.jsonl", own + "}")).out
    assert first.startswith(own + ',"logprobe":{')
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
        ("a.txt.gz", gzip.compress(b"yes", mtime=0), [], "compressed"),
        ("a.json", '[\n{"text": "yes"}\n]', [], "not JSON Lines"),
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
