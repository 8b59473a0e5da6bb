"""A row for each word or token, and the views of a token's distribution."""

import csv
import io
import json
import math

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.client.support import CHAT, ids_of, reply_logprobs, words
from tests.support.http import assert_same
from tests.support.models import CORPUS
from tests.support.oracle import assert_close, distributions

ROWS = [{"id": 7, "text": "The wren  sings 林檎."}, {"id": 8, "text": ""}, {"id": 9, "text": "yes"}]


def columns_of(path):
    """Returns each column's values, under the names that a CSV has."""
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pydict()
    if path.suffix == ".jsonl":
        rows = list(map(json.loads, path.read_text().splitlines()))
        rows = [row | {f"logprobe.{k}": v for k, v in row["logprobe"].items()} for row in rows]
        names = {name: None for row in rows for name in row if name != "logprobe"}
        return {name: [row.get(name) for row in rows] for name in names}

    def value(name, cell):
        return (
            None
            if not cell
            else cell
            if name.endswith(("text", "view", "error"))
            else json.loads(cell)
        )

    rows = list(csv.DictReader(io.StringIO(path.read_text())))
    return {name: [value(name, row[name]) for row in rows] for name in rows[0]}


@pytest.mark.parametrize("form", ["csv", "parquet", "jsonl"])
@pytest.mark.parametrize("where", ["rows.{}", "folder/"])
def test_each_word_has_a_row(score, jsonl, tiny_folder, tmp_path, form, where):
    flags = ("--rows", "words", "-o", f"{tmp_path}/out/{where.format(form)}")
    (tmp_path / "out").mkdir()
    outcome = score(jsonl(*ROWS), *flags, "--output-format", form)
    assert (outcome.status, "Scored 2 of 3 rows" in outcome.err) == (1, True)
    table = columns_of(next((tmp_path / "out").rglob(f"rows.{form}")))
    assert table.pop("id") == [7, 7, 7, 7, 8, 9]
    assert table.pop("text")[:4] == [ROWS[0]["text"]] * 4
    table = {name.removeprefix("logprobe."): values for name, values in table.items()}
    assert table.pop("line") == [1, 1, 1, 1, 2, 3]
    assert table.pop("error") == [None] * 4 + ["The text is empty.", None]
    assert [values.pop(4) for values in table.values()] == [None] * 7
    texts, plain, corrected = zip(
        *words(tiny_folder, ROWS[0]["text"]), *words(tiny_folder, "yes"), strict=True
    )
    ends = [len(ids_of(tiny_folder, ROWS[0]["text"][:end])) for end in (0, 3, 8, 15, 19)]
    expected = {
        "index": [0, 1, 2, 3, 0],
        "text": list(texts),
        "offset": [0, 4, 10, 16, 0],
        "token_count": [*np.diff(ends).tolist(), 1],
        "logprob": list(plain),
        "corrected_logprob": list(corrected),
        "surprisal_bits": [-value / math.log(2) for value in corrected],
    }
    assert list(table) == list(expected)
    assert_same(table, expected)


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_each_token_has_a_row_with_its_views(score, jsonl, tiny_folder, tmp_path, form):
    flags = ("--rows", "tokens", "--entropy", "--variance", "--rank", "--top-k", 1)
    score(jsonl(ROWS[0]), *flags, "-o", output := tmp_path / f"out.{form}")
    table, ids = columns_of(output), ids_of(tiny_folder, ROWS[0]["text"])
    rows = distributions(tiny_folder, [1, *ids])[:-1]
    own, mean = rows[np.arange(len(ids)), ids], (np.exp(rows) * rows).sum(1)
    assert table["logprobe.id"] == ids
    assert_close(table["logprobe.surprisal_bits"], -own / math.log(2))
    assert_close(table["logprobe.entropy"], -mean)
    assert_close(table["logprobe.variance"], (np.exp(rows) * rows**2).sum(1) - mean**2)
    assert table["logprobe.rank"] == (1 + (rows > own[:, None]).sum(1)).tolist()
    assert [best["id"] for [best] in table["logprobe.top_logprobs"]] == rows.argmax(1).tolist()


def test_a_conversations_tokens_name_their_message(score, jsonl, tiny_folder, tmp_path):
    output = tmp_path / "out.parquet"
    score(jsonl({"chat": CHAT}), "--messages-field", "chat", "--rows", "tokens", "-o", output)
    table, turns = columns_of(output), [reply_logprobs(tiny_folder, CHAT[:end]) for end in (3, 5)]
    assert table["logprobe.message"] == [2] * len(turns[0]) + [4] * len(turns[1])
    assert_close(table["logprobe.logprob"], np.concatenate(turns))
    assert table["chat"] == [CHAT] * sum(map(len, turns))


@pytest.mark.parametrize("form", ["csv", "parquet", "jsonl"])
def test_a_long_cell_is_not_repeated(score, tmp_path, form):
    kinds = [("id", pa.int8()), ("view", pa.string_view())]
    schema = pa.schema([*kinds, pa.field("text", pa.string(), nullable=False)])
    texts = [" ".join(["sings"] * 200), "yes no"]
    pq.write_table(pa.table([[1, 2], texts, texts], schema), file := tmp_path / "rows.parquet")
    outcome = score(file, "--rows", "words", "-o", output := tmp_path / f"out.{form}")
    assert "as in 'view', stands only in the first of its rows" in outcome.err
    table = columns_of(output)
    assert table["id"] == table["logprobe.line"] == [1] * 200 + [2, 2]
    assert table["text"] == table["view"] == [texts[0], *[None] * 199, "yes no", "yes no"]


def test_min_k_follows_its_papers_and_views_come_with_tokens(score, write, tiny_folder, tmp_path):
    file, ids = write("rows.txt", CORPUS[0]), ids_of(tiny_folder, CORPUS[0])
    rows = distributions(tiny_folder, [1, *ids])[:-1]
    own, mean = rows[np.arange(len(ids)), ids], (np.exp(rows) * rows).sum(1)
    scaled = (own - mean) / np.sqrt((np.exp(rows) * rows**2).sum(1) - mean**2)
    expected = [np.sort(values)[: int(0.2 * len(ids))].mean() for values in (own, scaled)]
    [result] = score(file, "--min-k", 0.2).results
    assert_close([result["min_k"], result["min_k_plus_plus"]], expected)
    assert "tokens" not in result
    flags = (file, "--min-k", 0.2, "--rank", "--entropy", "--variance", "--words")
    [result] = score(*flags).results
    assert_close([token["entropy"] for token in result["tokens"]], -mean)
    score(*flags, "-o", tmp_path / "out.parquet")
    assert_same(
        columns_of(tmp_path / "out.parquet")["logprobe"], [result | {"error": None, "line": None}]
    )
    shown = score(CORPUS[0], "--min-k", 0.2, "--rank").out.splitlines()
    assert shown[0].split() == ["logprob", "rank", "token"]
    assert int(shown[1].split()[1]) == result["tokens"][0]["rank"]
    assert f"Min-K%++ {result['min_k_plus_plus']:.4f}" in shown[-1]


@pytest.mark.parametrize("form", ["jsonl", "csv"])
def test_word_rows_resume(score, jsonl, tmp_path, interrupt_after_one_row, form):
    command = jsonl(*ROWS), "--rows", "words", "--output-format", form
    output = tmp_path / "out"
    with interrupt_after_one_row():
        assert score(*command, "--batch-size", 1, "-o", output).status == 130
    assert "differs in: --rows" in score(command[0], "--words", *command[3:], "-o", output).err
    assert "Resuming after row 1 of 3" in score(*command, "-o", output).err
    assert output.read_bytes().decode() == score(*command).out


def test_repeated_cells_keep_parquets_types(score, tmp_path):
    frame = pandas.DataFrame({"text": ["yes no", "wren"], "kind": pandas.Categorical(["a", "b"])})
    frame["day"] = pandas.period_range("2020-01-01", periods=2)
    table = pa.Table.from_pandas(frame).append_column(
        "note", pa.array(["x", None], pa.string_view())
    )
    pq.write_table(table, file := tmp_path / "rows.parquet")
    outcome = score(file, "--rows", "words", "-o", output := tmp_path / "out.parquet")
    assert outcome.status == 0, outcome.err
    given, written = map(pandas.read_parquet, (file, output))
    assert written[given.columns].equals(given.iloc[[0, 0, 1]].reset_index(drop=True))
    assert written["logprobe.text"].tolist() == ["yes", "no", "wren"]
