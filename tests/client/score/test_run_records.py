"""What an output records of its run, and the guard against formulas."""

import csv
import io
import json

import datasets
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import logprobe
from logprobe.runs import scorers


def record_of(output, name="logprobe"):
    if output.suffix == ".parquet":
        return json.loads(pq.read_schema(output).metadata[f"{name}.run".encode()])
    return json.loads(output.with_name(f".{output.name}.run.json").read_text())


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet"])
def test_every_output_says_what_was_run(score, write, local, tmp_path, form):
    command = write("a.txt", "The wren"), "--window", 8, "--context", "A", "--output-format", form
    (tmp_path / "deep").mkdir()
    told = score(*command, "-o", alone := tmp_path / f"out.{form}").err
    assert (f".out.{form}.run.json" in told) == (form != "parquet")
    score(write("deep/b.txt", "yes"), *command, "-o", folder := tmp_path / "out")
    with logprobe.connect(local.url) as model:
        expected = {"model": model.name, "revision": None, "fingerprint": model.fingerprint}
    expected |= {"start_token": "<s>", "window": 8, "stride": 4}
    record = record_of(alone)
    assert record.items() >= (expected | {"logprobe_version": logprobe.__version__}).items()
    assert record["options"]["--context"] == "A"
    assert record_of(folder / f"a.{form}") == record_of(folder / f"deep/b.{form}") == record

    kind = form.removesuffix("l")
    assert ds.dataset(folder, format=kind).count_rows() == 2
    files = datasets.data_files.resolve_pattern("**", str(folder))
    assert sorted(files) == [f"{folder}/a.{form}", f"{folder}/deep/b.{form}"]
    for given in (folder, f"{folder}/**/*"):
        again = score(given, "--result-field", "second", "-o", tmp_path / "again", "--overwrite")
        assert (again.status, again.err.startswith("Scored 2 of 2 rows")) == (0, True)


def test_a_record_is_of_the_run_that_wrote_the_results(score, write, tmp_path):
    file, first, second = write("a.txt", "yes"), tmp_path / "1.parquet", tmp_path / "2.parquet"
    score(file, "-o", first, "--output-format", "csv")
    score(file, "-o", first, "--overwrite", "--window", 8)
    assert list(tmp_path.glob(".*")) == []
    score(first, "-o", second, "--result-field", "second", "--chat", "--choices", "a")
    assert (record_of(second)["window"], record_of(second, "second")["window"]) == (8, 256)
    assert record_of(second, "second")["template_time"]
    assert record_of(second, "second")["start_token"] == "set by the template"

    score(file, "-o", other := tmp_path / "3.parquet", "--window", 9)
    score(first, other, "--result-field", "second", "-o", tmp_path / "out")
    assert list(pq.read_schema(tmp_path / "out/3.parquet").metadata) == [b"second.run"]


def test_minimal_pairs_record_what_went_before_them(score, jsonl, tmp_path):
    file, output = jsonl({"good": "yes", "bad": "no"}), tmp_path / "out.csv"
    score(file, "--choices-fields", "good", "bad", "-o", output)
    record = record_of(output)
    assert (record["start_token"], record["options"]["--choice-prefix"]) == ("<s>", " ")


def test_local_takes_the_engines_flags(score, write, tiny_folder, tmp_path, monkeypatch):
    options, load = {}, scorers.load_local
    monkeypatch.setattr(
        scorers, "load_local", lambda *given: options.update(given[1]) or load(*given)
    )
    template = write("chat.jinja", "{% for m in messages %}{{ m.content }} and{% endfor %}")
    flags = ("--max-model-len", 32, "--chat-template", template, "--revision", "v1", "--threads", 1)
    file, output = write("a.txt", "wren"), tmp_path / "out.jsonl"
    score(file, "--local", tiny_folder, *flags, "--chat", "--choices", " owl", "-o", output)
    assert (options["revision"], record_of(output)["window"]) == ("v1", 32)
    assert record_of(output)["options"]["--chat-template"] == str(template)
    plain = score(file, "--template", "{text} and", "--start-token", "none", "--choices", " owl")
    ours = json.loads(output.read_text())["logprobe"]
    assert ours["total_prob"] == pytest.approx(plain.results[0]["total_prob"], rel=1e-3)


@pytest.mark.parametrize("where", ["out.csv", "out/"])
def test_guarded_cells_are_counted_or_left_as_they_came(score, jsonl, tmp_path, where):
    texts = ["- Buy milk", "'=1", "plain"]
    flags = (jsonl(*({"text": text} for text in texts)), "--output-format", "csv")
    flags = (*flags, "--rows", "words", "-o", f"{tmp_path}/{where}", "--overwrite")

    def cells():
        [output] = tmp_path.rglob("*.csv")
        rows = list(csv.DictReader(io.StringIO(output.read_text())))
        again = score(output, "--result-field", "second").rows
        assert list(dict.fromkeys(row["text"] for row in again)) == texts
        return [row[name] for row in rows for name in ("text", "logprobe.text")]

    assert "Guarded 6 cells" in score(*flags).err
    guarded = cells()
    assert "Guarded" not in score(*flags, "--no-formula-guard").err
    assert cells()[:2] == ["- Buy milk", "-"]
    assert sum(ours == f"'{plain}" for ours, plain in zip(guarded, cells(), strict=True)) == 6
