"""Many inputs and a folder of outputs, in one process. Ray's part is in tests/cluster."""

import json
import threading
from contextlib import suppress

import datasets
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from logprobe.corpus import job, shards
from logprobe.corpus.outputs import Outputs
from logprobe.runs.row_scorer import RowScorer
from tests.client.score.test_binary_formats import zstd

TEXTS = [f"The wren {n}" for n in range(12)]


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def shard(first, end):
    return zstd(lines(*({"id": n, "text": TEXTS[n]} for n in range(first, end))))


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def results_in(folder):
    return pq.read_table(folder)["logprobe"].to_pylist()


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_MOST_ROWS", 2)
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "data").mkdir()
    for name, span in {"a": (0, 5), "b": (5, 7), "c": (7, 12)}.items():
        (folder / f"{name}.jsonl.zst").write_bytes(shard(*span))
    return folder


@pytest.fixture
def alone(score, write):
    """The results of all texts, from one file in one pass."""
    results = score(write("all.txt", "\n".join(TEXTS))).results
    return [result | {"error": None, "line": None} for result in results]


@pytest.mark.parametrize("given", ["data", "data/*.zst", "**/?.jsonl.zst", "URL", "URL/[a-c]*"])
def test_each_input_gets_its_output(score, data, tmp_path, alone, given):
    outcome = score(given.replace("URL", data.as_uri()), "data/a.jsonl.zst", "-o", "out")
    assert (outcome.status, files_in(tmp_path / "out")) == (0, [f"{n}.parquet" for n in "abc"])
    assert results_in("out") == alone
    assert outcome.err.splitlines()[-1] == score("all.txt").err.splitlines()[-1]
    total = sum(result["log_likelihood"] for result in alone)
    assert f"{-total / 0.6931471805599453 / len(''.join(TEXTS)):.4f} bits per byte" in outcome.err


@pytest.mark.parametrize("form", ["jsonl", "csv"])
def test_an_output_is_what_its_input_gives_alone(score_anywhere, data, tmp_path, form):
    flags = ("--output-format", form, "--choices", " a", " b")
    assert score_anywhere(data, "-o", "out", *flags).status == 0
    expected = score_anywhere(data / "c.jsonl.zst", *flags).out
    assert (tmp_path / f"out/c.{form}").read_bytes().decode() == expected


def test_inputs_and_outputs_may_lie_under_urls(score, data, alone, monkeypatch):
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    monkeypatch.setattr(MemoryFileSystem, "pseudo_dirs", [""])
    (memory := MemoryFileSystem()).put(f"{data}/", "/in/deep/", recursive=True)
    # One thread, since all readers of a file in memory share its position.
    outcome = score("fsspec+memory:///in/**/*.zst", "-o", "fsspec+memory:///out", "--concurrency=1")
    assert memory.find("/out") == [f"/out/{name}.parquet" for name in "abc"], outcome.err
    assert pq.read_table("/out", filesystem=memory)["logprobe"].to_pylist() == alone


def test_parts_that_end_together_write_their_output_once(score, data, alone, monkeypatch):
    stored, finishers = threading.Barrier(3, timeout=60), []
    write, finish = Outputs.write, job.Job.finish

    def write_together(self, target, content):
        write(self, target, content)
        if target.parent.parent == self.state:
            stored.wait()

    def leave_to_the_driver(self, shard):
        if threading.current_thread() is threading.main_thread():
            return finish(self, shard)
        return finishers.append(shard.name)

    monkeypatch.setattr(Outputs, "write", write_together)
    monkeypatch.setattr(job.Job, "finish", leave_to_the_driver)
    assert score("data/c*", "-o", "out", "--concurrency", 3).status == 0
    assert (finishers, results_in("out")) == (["c.parquet"], alone[7:])


def test_unlike_inputs_make_one_table(score, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved = datasets.Dataset.from_dict({"text": ["owl"], "id": ["x"], "share": [None]})
    saved.save_to_disk("data/saved")
    inputs = {
        "a.jsonl": lines({"text": "yes", "id": 1, "share": 1, "meta": {"a": 1}}),
        "a.txt": b"wren",
        "bad.jsonl": lines({"text": "", "share": 0.5, "meta": {"b": "c"}}),
        "empty.jsonl.zst": zstd(b""),
        "README.md": b"About",
        "saved/License.txt": b"Use it.",
        "_SUCCESS": b"",
    }
    for name, content in inputs.items():
        (tmp_path / "data" / name).write_bytes(content)
    pq.write_table(pa.table({"text": ["no"], "id": pa.array([7], pa.int8())}), "data/p.parquet")
    outcome = score("data", "-o", "data/out")
    assert outcome.status == 1
    for told in (
        "README.md",
        "saved/License.txt",
        "empty.jsonl.zst: It has no",
        "bad.jsonl, line 1",
    ):
        assert told in outcome.err
    stems = ["a.jsonl", "a.txt", "bad", "empty", "p", "saved/data-00000-of-00001"]
    assert files_in(tmp_path / "data/out") == [f"{stem}.parquet" for stem in stems]
    table = pq.read_table("data/out")
    assert table.drop_columns("logprobe").to_pydict() == {
        "text": ["yes", "wren", "", "no", "owl"],
        "id": ["1", None, None, "7", "x"],
        "share": [1.0, None, 0.5, None, None],
        "meta": [{"a": 1, "b": None}, None, {"a": None, "b": "c"}, None, None],
    }
    assert pandas.read_parquet("data/out").text.tolist() == table["text"].to_pylist()
    names = [f"data/out/{stem}.parquet" for stem in stems]
    loaded = datasets.Dataset.from_parquet(names, cache_dir=tmp_path / "cache")
    assert loaded.to_list() == table.to_pylist()


def test_an_interrupted_run_scores_only_the_rest(score, data, tmp_path, alone, monkeypatch):
    scored, real = [], RowScorer.score

    def until_row_nine(self, rows):
        if not scored.count("stopped") and rows[0].item.text == TEXTS[9]:
            scored.append("stopped")
            raise KeyboardInterrupt
        scored.extend(row.item.text for row in rows)
        return real(self, rows)

    def refusal(*arguments):
        outcome = score(*arguments, "-o", "out")
        assert (outcome.status, files_in(tmp_path / "out")) == (2, kept)
        return outcome.err

    monkeypatch.setattr(RowScorer, "score", until_row_nine)
    assert score(data, "-o", "out", "--concurrency", 1).status == 130
    kept = files_in(tmp_path / "out")
    assert results_in("out") == alone[:7], "an output appears whole or not at all"
    assert "differs in: --stride" in refusal(data, "--stride", 3)
    assert "differs in: --top-k" in refusal(data, "--top-k", 3)
    assert "differs in: the input of b.parquet" in refusal("data/[ac]*")
    (data / "a.jsonl.zst").write_bytes(shard(0, 4))
    assert "differs in: the input of a.parquet" in refusal(data)
    (data / "a.jsonl.zst").write_bytes(shard(0, 5))

    outcome = score(data, "-o", "out")
    assert "Resuming with 9 of 12 rows scored." in outcome.err
    assert outcome.err.splitlines()[-1].startswith("Scored 12 of 12 rows")
    assert sorted(scored) == sorted([*TEXTS, "stopped"])
    assert results_in("out") == alone
    kept = [f"{name}.parquet" for name in "abc"]
    assert "is not an unfinished run" in refusal(data)
    assert score(data, "-o", "out", "--overwrite", "--tokens").status == 0
    assert all(result["tokens"] for result in results_in("out"))


def test_a_run_that_ended_while_writing_scores_nothing_again(score, data, alone, monkeypatch):
    def half_a_table(source, records, flags, record, results, file, shared):
        file.write(b"PAR1")
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(job, "write_table", half_a_table)
        assert "No space left" in score(data, "-o", "out").err
    monkeypatch.delattr(RowScorer, "score")
    assert score(data, "-o", "out").status == 0
    assert results_in("out") == alone


def test_a_broken_input_is_named_and_can_be_mended(score, data, tmp_path, alone):
    (data / "b.jsonl.zst").write_bytes(shard(5, 7)[:-4])
    outcome = score("data", "-o", "out")
    assert (outcome.status, results_in("out")) == (2, alone[:5] + alone[7:])
    assert "data/b.jsonl.zst is a damaged zstd file" in outcome.err
    assert "1 of 3 inputs have no output" in outcome.err
    (data / "b.jsonl.zst").write_bytes(lines(*({"text": text, "new": 1} for text in TEXTS[5:7])))
    assert "Resuming with 10 of 12" in score("data", "-o", "out").err
    assert files_in(tmp_path / "out") == [f"{name}.parquet" for name in "abc"]
    assert results_in("out") == alone
    assert pq.read_table("out")["new"].to_pylist() == [None] * 5 + [1, 1] + [None] * 5


@pytest.mark.parametrize("broken", ["data/a.txt", "b.txt"])
def test_leaving_a_broken_input_out_renames_no_output(score, data, write, tmp_path, alone, broken):
    write(broken, b"\x1f\x8b")
    assert score(broken, "data/a.jsonl.zst", "-o", "out").status == 2
    [name] = (name for name in files_in(tmp_path / "out") if name.endswith(".parquet"))
    outcome = score("data/a.jsonl.zst", "-o", "out")
    assert "Resuming with 5 of 5" in outcome.err
    assert (outcome.status, files_in(tmp_path / "out")) == (0, [name])
    assert results_in("out") == alone[:5]


@pytest.mark.parametrize("is_mended", [False, True])
def test_an_input_that_fails_after_its_scoring_can_be_replaced(score, data, alone, is_mended):
    pq.write_table(pa.table({"text": TEXTS[:1], "id": [0.5]}), "a.parquet")
    pq.write_table(pa.table({"text": TEXTS[5:6], "id": [2**60 + 1]}), "b.parquet")
    assert "b.parquet does not fit" in score("?.parquet", "-o", "out").err
    pq.write_table(pa.table({"text": TEXTS[1:2], "id": [1]}), "b.parquet")
    assert score("?.parquet" if is_mended else "a.parquet", "-o", "out").status == 0
    assert results_in("out") == alone[: 1 + is_mended]


def test_the_same_bytes_in_another_format_are_another_input(score, data, write):
    file, _ = write("a.txt", lines({"text": "yes"})), write("b.txt", b"\x1f\x8b")
    assert score("?.*", "-o", "out").status == 2
    file.rename("a.jsonl")
    assert "differs in: the input of a.parquet" in score("?.*", "-o", "out").err


def test_no_two_inputs_share_an_output(score, data, tmp_path, alone, monkeypatch):
    names = ["_/a.txt", "a.parquet/0.txt", "a.txt"]
    for name, text in zip(names, TEXTS, strict=False):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert score(*names, "-o", "out").status == 0
    outputs = ["unnamed/a.parquet", "a.parquet/0.parquet", "a.txt.parquet"]
    assert [results_in(f"out/{name}")[0] for name in outputs] == alone[:3]

    monkeypatch.setattr(MemoryFileSystem, "store", {})
    monkeypatch.setattr(MemoryFileSystem, "pseudo_dirs", [""])
    MemoryFileSystem().pipe(str(file := tmp_path / "a.txt"), b"owl")
    assert "2 inputs would be written to" in score(file, f"fsspec+memory://{file}", "-o", "new").err


def test_an_input_that_is_a_link_is_not_overwritten(score, data, tmp_path):
    (link := tmp_path / "snapshot/a.parquet").parent.mkdir()
    pq.write_table(pa.table({"text": ["yes"]}), blob := tmp_path / "blob")
    link.symlink_to(blob)
    assert "lies in the output" in score("snapshot", "-o", "snapshot", "--overwrite").err
    assert link.resolve() == blob


def test_half_an_output_keeps_its_marker_until_it_is_replaced(score, data, write, tmp_path, alone):
    left = [write(f"out.parquet{end}", "half") for end in ("", ".unfinished", ".unfinished-rows")]
    command = "data/b.jsonl.zst", "-o", left[0].as_uri()  # a URL is scored in parts
    assert "resumes only so" in score(*command).err
    assert score(*command, "--overwrite", "--window", 10**6).status == 2
    assert all(path.read_text() == "half" for path in left)
    assert score(*command, "--overwrite").status == 0
    assert (list(tmp_path.glob("out*")), results_in("out.parquet")) == (left[:1], alone[5:7])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("data", "need a folder for their outputs"),
        ("data/*.zst", "need a folder for their outputs"),
        ("The wren", "There is no file 'The'"),
        ("data/*.csv -o out", "names no file"),
        ("data absent.txt -o out", "'absent.txt' names no file"),
        ("data -o data", "lies in the output"),
        ("data -o out.parquet", "--output is a folder"),
        ("data - -o out", "Standard input goes only to a file"),
        ("data -o out --workers 2", "--workers needs --local"),
        ("data -o out --ray-address auto", "needs --workers"),
        ("data --local m --workers 2", "--workers needs --output"),
        ("data -o out --local m --workers 2 --ray-address local", "HOST:PORT"),
    ],
)
def test_a_mistake_is_told_before_anything_is_written(score, data, tmp_path, arguments, cause):
    outcome = score(*arguments.split())
    assert (outcome.status, cause in outcome.err) == (2, True), outcome.err
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_a_row_that_kills_its_worker_becomes_a_bad_row(score, data, alone, monkeypatch):
    class Killed(BaseException):
        pass

    deaths, score_rows, score_part = [], RowScorer.score, job.Job.score

    def die(self, rows):
        is_chance = len(rows) == 1 and rows[0].item.text == TEXTS[2] and TEXTS[2] not in deaths
        if is_chance or TEXTS[3] in (row.item.text for row in rows):
            deaths.append(rows[-1].item.text)
            raise Killed
        return score_rows(self, rows)

    def as_ray_does(self, scorer, part):
        for attempt in range(10):
            with suppress(Killed):
                return score_part(self, scorer, part, attempt > 0)
        raise AssertionError("It is tried without end.")

    monkeypatch.setattr(RowScorer, "score", die)
    monkeypatch.setattr(job.Job, "score", as_ray_does)
    outcome = score(data, "-o", "out")
    assert (outcome.status, "line 4: Its worker died twice" in outcome.err) == (1, True)
    assert (results := results_in("out"))[:3] + results[4:] == alone[:3] + alone[4:]
    assert deaths == [TEXTS[n] for n in (3, 3, 2, 3, 3)]
