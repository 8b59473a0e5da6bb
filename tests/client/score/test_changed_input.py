"""An input that is saved again while it is scored."""

import gzip
import io
import json
import os

import pyarrow as pa
import pyarrow.csv as pcsv
import pyarrow.parquet as pq
import pytest

from logprobe.errors import LogprobeError
from logprobe.files.readers import checksums
from logprobe.files.readers.source import open_source
from tests.support.http import assert_same
from tests.support.server import wait_until

ROWS = [{"text": "wren " * count + "owl " * (6 - count)} for count in range(6)]


def saved(rows, suffix):
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
        return file.getvalue()
    lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
    return gzip.compress(lines, mtime=0) if suffix.endswith("gz") else lines


def in_place(path, data):
    path.write_bytes(data)


def renamed_over(path, data):
    path.with_name("new").write_bytes(data)
    os.replace(path.with_name("new"), path)


def scores_in(path, form):
    if form == "jsonl":
        rows = map(json.loads, path.read_text().splitlines())
        return {row["text"]: row["logprobe"]["log_likelihood"] for row in rows}
    table = (pcsv.read_csv(path) if form == "csv" else pq.read_table(path).flatten()).to_pydict()
    return dict(zip(table["text"], table["logprobe.log_likelihood"], strict=True))


@pytest.mark.parametrize("save", [in_place, renamed_over])
@pytest.mark.parametrize(
    ("suffix", "form"),
    [
        ("jsonl", "jsonl"),
        ("jsonl", "csv"),
        ("jsonl", "parquet"),
        ("parquet", "parquet"),
        ("jsonl.gz", "csv"),
    ],
)
def test_a_changed_input_stops_the_run(score, write, relay, tmp_path, save, suffix, form):
    file, output = write(f"rows.{suffix}", saved(ROWS, suffix)), tmp_path / "out"
    expected = {row["text"]: row["logprobe"]["log_likelihood"] for row in score(file).rows}
    flags = (file, "-o", output, "--output-format", form, "--batch-size", 2)

    def save_in_another_order(request):
        if ROWS[-1]["text"] in str(request.body):
            stored = output if form == "jsonl" else tmp_path / "out.unfinished-rows"
            wait_until(stored.read_bytes, what="the first rows")
            save(file, saved(ROWS[::-1], suffix))

    relay.intercept = save_in_another_order
    stopped = score(*flags, url=relay.url)
    assert (stopped.status, "changed during the run" in stopped.err) == (2, True)
    assert form == "jsonl" or not output.read_bytes()
    assert "differs in: the input" in score(*flags).err
    save(file, saved(ROWS, suffix))
    assert score(*flags).status == 0
    assert_same(scores_in(output, form), expected)


def test_no_line_of_a_changed_part_is_read(write, monkeypatch):
    monkeypatch.setattr(checksums, "_BLOCK", 8)
    file, read = write("rows.txt", "wren\n" * 10_000), []
    with open_source(file, None) as source:
        lines = source.lines()
        next(lines)
        file.write_text("wren\n" * 5_000 + "owls\n" * 5_000)
        with pytest.raises(LogprobeError, match="changed during the run"):
            read.extend(line for _, line in lines)
    assert set(read) == {"wren\n"}


@pytest.mark.parametrize(
    "touch",
    [os.utime, os.unlink, lambda path: renamed_over(path, b"wren\n")],
    ids=["touched", "deleted", "saved unchanged"],
)
def test_the_same_content_is_no_change(write, touch):
    with open_source(file := write("rows.txt", "wren\n"), None) as source:
        touch(file)
        assert list(source.lines()) == [(1, "wren\n")]
