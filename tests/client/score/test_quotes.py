"""Stray quotes stop a run, and cells of several lines do not."""

import pandas as pd
import pytest

STRAY = {
    "numbered": 'id,text\n1,"Yes\n2,The wren sings.\n3,no"\n4,Snow.\n',
    "two rows": 'id,text\n1,"Yes\n2,no"\n',
    "named": 'id,text\na,"Yes\n\nb,no"\n',
    "text first": 'text,kind\n"Yes,a\nThe wren,b\nno",c\n',
    "label last": 'text,label\n"Yes, 1\nThe wren, 0\nno", 1\n',
    "pandas' index": ',text\n0,"Yes\n1,no"\n2,"a ""b"""\n',
    "semicolons": 'id;text;kind\n1;"Yes;a\n2;no";b\n',
    "one column": 'text\n"Yes\nThe wren\nno"\n',
    "texts with a leading space": 'who,text\nThe wren,"sings\nThe owl, hunts"\n',
    "in a table that is otherwise well quoted": 'id,text\n1,"a ""b"", c"\n2,"Yes\n3,no"\n',
    "a number in one row only": 'id,text\n1,"Yes\nx,no"\n',
}
PROSE = ["Dear Ann,\nhello", "Hello, you\nyes, no", "two\n\nlines", "Red, white\nand, blue\nend"]


@pytest.mark.parametrize("name", STRAY)
def test_a_stray_quote_stops_the_run(score, write, tmp_path, name):
    file = write("rows.csv", STRAY[name])
    stopped = score(file, "-o", tmp_path / "out")
    assert (stopped.status, (tmp_path / "out").exists()) == (2, False)
    assert "--quotes none" in stopped.err
    lines = [line for line in STRAY[name].splitlines()[1:] if line]
    assert len(score(file, "--quotes", "none").rows) == len(lines)
    assert sum("\n" in row["text"] for row in score(file, "--quotes", "csv").rows) == 1


def test_a_stray_quote_in_the_header_takes_no_rows(score, write):
    stopped = score(write("rows.csv", 'text,"note\nwren,a\nowl,b"\nsnow,c\n'))
    assert (stopped.status, "lines 1 to 3" in stopped.err) == (2, True)


@pytest.mark.parametrize(
    "columns",
    [
        {"id": range(5), "text": [*PROSE, "wren"]},
        {"text": [*PROSE, "wren"], "label": [0, 1, 0, 1, 0]},
        {"id": list("abcde"), "text": [*PROSE, "Yes, it is."]},
        {"id": range(2), "text": ["It costs\nover 1,000 pounds", 'a "wren"']},
        {"text": [*PROSE, 'She said "yes".']},
        {"id": list("ab"), "text": PROSE[::2], "kind": list("cd")},
    ],
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_cells_of_several_lines_need_no_flag(score, write, columns, line_end):
    table = pd.DataFrame(columns).to_csv(index=False, lineterminator=line_end)
    outcome = score(write("rows.csv", table))
    assert (outcome.status, "quote" in outcome.err) == (0, False)
    assert [row["text"] for row in outcome.rows] == columns["text"]


def test_nor_do_they_beside_pandas_unnamed_index(score, write):
    outcome = score(write("rows.csv", pd.DataFrame({"text": PROSE}).to_csv()))
    assert [row["text"] for row in outcome.rows] == PROSE


@pytest.mark.parametrize("other", ['She said "no".', '"No," she said.'])
def test_a_text_between_tabs_does_not_lose_its_own_quotes(score, write, other):
    file = write("rows.tsv", f'id\ttext\n1\t"Yes."\n2\t{other}\n')
    stopped = score(file)
    assert (stopped.status, stopped.out, "--quotes none" in stopped.err) == (2, "", True)
    assert [row["text"] for row in score(file, "--quotes", "none").rows] == ['"Yes."', other]
    assert score(file, "--quotes", "csv").rows[0]["text"] == "Yes."
