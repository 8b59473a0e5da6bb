"""Runs that were left unfinished with markers of version 1 still resume. What those releases wrote
is spelled out here, and must not follow the source."""

import hashlib
import json

import orjson
import pyarrow as pa
import pyarrow.csv as pcsv
import pyarrow.parquet as pq
import pytest

from logprobe.command import file_run, migration
from tests.client.support import after
from tests.support.local import local_server
from tests.support.models import sentencepiece_tokenizer, tiny_model
from tests.support.oracle import assert_close
from tests.support.templates import TURN_TOKENS

TEXTS = ["yes", "wren", "owl"]
ROWS = b'{"id": 0, "text": "yes"}\n{"id": 1, "text": "wren"}\n{"id": 2, "text": "owl"}\n'
RESULT = (
    b'{"log_likelihood":-7.504976272583008,"token_count":1,'
    b'"perplexity":1817.0621500703724,"bits_per_byte":3.6091306834816144}'
)
WRITTEN = b'{"id":0,"text":"yes","logprobe":' + RESULT + b"}\n"
JOURNAL = b'{"line":1,"result":' + RESULT + b"}\n"
OF_F3FE81A = {
    "--window": 256,
    "--stride": 128,
    "the input": hashlib.sha256(ROWS).hexdigest(),
    "the model or the server's version": "fp_3c1f0a9d27be",
    "--format": "jsonl",
    "--encoding": "utf-8",
    "--delimiter": None,
    "--field": None,
    "--template": None,
    "--result-field": "logprobe",
}
OF_0B0543A = OF_F3FE81A | dict.fromkeys(
    (
        *("--start-token", "--quotes", "--output-format", "--context", "--tokens", "--words"),
        *("--messages-field", "--choices-field", "--label-field", "--label-type"),
    )
)


def read_results(output):
    return [json.loads(line)["logprobe"] for line in output.read_bytes().splitlines()]


@pytest.mark.parametrize(
    ("marker", "mark", "encoding", "name"),
    [
        (OF_F3FE81A, "", "utf-8", "out.jsonl"),
        (OF_F3FE81A, "\ufeff", "utf-8", "out.csv"),  # whose name did not choose
        (OF_F3FE81A, "\ufeff", "utf-16-le", "out.jsonl"),
        (OF_0B0543A, "", "utf-8", "out.parquet"),
    ],
)
def test_json_lines_resume(score, write, tiny_folder, marker, mark, encoding, name):
    rows = (mark + ROWS.decode()).encode(encoding)
    marker = marker | {"the input": hashlib.sha256(rows).hexdigest(), "--encoding": encoding}
    write(f"{name}.unfinished", json.dumps(marker))
    output = write(name, WRITTEN + b'{"id":1,"te')
    outcome = score(write("rows.jsonl", rows), "-o", output)
    assert outcome.status == 0, outcome.err
    assert "Resuming after row 1 of 3" in outcome.err
    assert output.read_bytes().startswith(WRITTEN[:-3] + b',"start_token":"<s>"}}\n')
    sums = [result["log_likelihood"] for result in read_results(output)]
    assert_close(sums, [after(tiny_folder, "", text).sum() for text in TEXTS])


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_tables_resume(score, write, tiny_folder, form):
    write("out.unfinished", json.dumps(OF_0B0543A | {"--output-format": form}))
    write("out.unfinished-rows", JOURNAL)
    outcome = score(
        write("rows.jsonl", ROWS), "-o", output := write("out", ""), "--output-format", form
    )
    assert "Resuming after row 1 of 3" in outcome.err
    table = pcsv.read_csv(output) if form == "csv" else pq.read_table(output).flatten()
    sums = table["logprobe.log_likelihood"].to_pylist()
    assert_close(sums, [after(tiny_folder, "", text).sum() for text in TEXTS])
    assert table["logprobe.start_token"].to_pylist() == ["<s>"] * 3


def test_a_table_keeps_the_stored_tokens_and_words(score, write):
    stored = json.loads(JOURNAL)
    result, logprob = stored["result"], stored["result"]["log_likelihood"]
    result["tokens"] = [
        {"token": "yes", "id": 7, "logprob": logprob, "text_offset": 0, "bytes": [121, 101, 115]}
    ]
    result["words"] = [{"text": "yes", "logprob": logprob, "corrected_logprob": -8.0}]
    marker = OF_0B0543A | {"--output-format": "parquet", "--tokens": True, "--words": True}
    write("out.parquet.unfinished", json.dumps(marker))
    write("out.parquet.unfinished-rows", json.dumps(stored, separators=(",", ":")) + "\n")
    output = write("out.parquet", "")
    assert score(write("rows.jsonl", ROWS), "-o", output, "--tokens", "--words").status == 0
    added = {"start_token": "<s>", "error": None, "line": None}
    added["words"] = [result["words"][0] | {"offset": 0, "token_count": 1}]
    assert pq.read_table(output)["logprobe"][0].as_py() == result | added


def test_rows_of_another_model_are_not_joined(score, write):
    marker = write("out.unfinished", json.dumps(OF_0B0543A))
    output = write("out", other := WRITTEN.replace(b"-7.50", b"-7.52"))
    outcome = score(write("rows.jsonl", ROWS), "-o", output)
    assert (outcome.status, "get other numbers" in outcome.err) == (2, True)
    assert (output.read_bytes(), json.loads(marker.read_bytes())) == (other, OF_0B0543A)


def test_a_run_is_migrated_once_and_keeps_its_start_token(score, write, tmp_path, monkeypatch):
    folder, tokenizer = str(tmp_path / "model"), sentencepiece_tokenizer()
    tokenizer.add_tokens(["<|turn|>", "<|endoftext|>"], special_tokens=True)
    tokenizer.bos_token, tokenizer.chat_template = "<|turn|>", TURN_TOKENS
    tokenizer.add_bos_token = False
    tokenizer.save_pretrained(folder)
    tiny_model().save_pretrained(folder)
    sums = [after(folder, "", text, [tokenizer.bos_token_id]).sum() for text in TEXTS]
    write("out.unfinished", json.dumps(OF_0B0543A))
    output = write("out", WRITTEN.replace(b"-7.504976272583008", str(sums[0]).encode()))
    file = write("rows.jsonl", ROWS)
    # As with long texts in half precision, the numbers of either start token would pass.
    monkeypatch.setattr(migration, "_FLOAT32_NOISE", 100)

    def interrupt(*_):
        raise KeyboardInterrupt

    with local_server(folder) as api:
        with monkeypatch.context() as patch:
            patch.setattr(file_run, "score_rows", interrupt)
            assert score(file, "-o", output, url=api.url).status == 130
        monkeypatch.delattr(file_run, "migrate")
        assert score(file, "-o", output, url=api.url).status == 0
        assert score(file, url=api.url).results[0]["start_token"] == "<|endoftext|>"
    assert_close([result["log_likelihood"] for result in read_results(output)], sums)
    assert read_results(output)[-1]["start_token"] == "<|turn|>"


def test_a_parquet_value_that_was_spelled_otherwise_is_still_its_row_s(score, write, tmp_path):
    table = pa.table({"id": pa.array([4.1, 1, 2], pa.float32()), "text": TEXTS})
    pq.write_table(table, file := tmp_path / "rows.parquet")
    stored = {"the input": hashlib.sha256(file.read_bytes()).hexdigest(), "--format": "parquet"}
    write("out.unfinished", json.dumps(OF_0B0543A | stored))
    output = write("out", WRITTEN.replace(b'0,"text":"yes"', b'4.099999904632568,"text":"no"'))
    assert "is another row's" in score(file, "-o", output).err
    output.write_bytes(output.read_bytes().replace(b'"no"', b'"yes"'))
    assert "Resuming after row 1 of 3" in score(file, "-o", output).err


def test_a_migrated_run_keeps_its_byte_order(score, write, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    rows = "林檎".encode("utf-16-le")
    stored = {"the input": hashlib.sha256(rows).hexdigest(), "--output-format": "csv"}
    stored |= {"--format": "txt", "--encoding": "utf-16-le"}
    write("out.csv.unfinished", json.dumps(OF_0B0543A | stored))
    write("out.csv.unfinished-rows", b'{"line":1,"result":{"error":"Refused.","line":1}}\n')
    command = write("rows.txt", rows), "-o", write("out.csv", ""), "--encoding"
    with monkeypatch.context() as patch:
        patch.setattr(file_run, "write_table", interrupt)
        assert score(*command, "utf-16-le").status == 130
    assert "differs in: --encoding" in score(*command, "utf-16-be").err


def test_labels_that_were_taken_for_indexes_resume_as_such(score, write):
    file = write("rows.jsonl", b'{"text":"a","gold":1}\n' * 2)
    flags = (file, "--choices", " 1", " 2", "--label-field", "gold")
    output = write("out", score(*flags, "--label-type", "index").out.splitlines(keepends=True)[0])
    marker = OF_0B0543A | {"--window": None, "--stride": None, "--label-field": "gold"}
    marker |= {
        "--choices": [" 1", " 2"],
        "--chat": False,
        "--terminator": "",
        "--require-eos": False,
    }
    marker["the input"] = hashlib.sha256(file.read_bytes()).hexdigest()
    write("out.unfinished", json.dumps(marker))
    assert "Give --label-type" in score(*flags, "-o", output).err
    assert "differs in: --label-type" in score(*flags, "-o", output, "--label-type", "text").err
    assert "Resuming after row 1" in score(*flags, "-o", output, "--label-type", "index").err


def as_released(result, keys):
    """Returns today's result with only the keys that a release wrote."""
    kept = {key: result[key] for key in keys}
    if "words" in kept:
        names = "text", "logprob", "corrected_logprob"
        kept["words"] = [{name: word[name] for name in names} for word in kept["words"]]
    return kept


ANSWER = ("best_text", "best_index", "total_prob", "prompt_tail", "warnings", "choices")
CHOSEN = {
    "--window": None,
    "--stride": None,
    "--chat": False,
    "--terminator": "",
    "--require-eos": False,
}
WORDS = (*json.loads(RESULT), "words")
RELEASED_RUNS = [
    (
        OF_F3FE81A | CHOSEN | {"--choices": [" a", " is"]},
        ("--choices", " a", " is"),
        ANSWER,
        "jsonl",
    ),
    (OF_0B0543A | CHOSEN | {"--choices": [" a", " is"]}, ("--choices", " a", " is"), ANSWER, "csv"),
    (OF_0B0543A | CHOSEN | {"--choices-field": "o"}, ("--choices-field", "o"), ANSWER, "parquet"),
    (
        OF_0B0543A | {"--words": True, "--context": "Th"},
        ("--words", "--context", "Th"),
        WORDS,
        "csv",
    ),
    (
        OF_0B0543A | {"--words": True, "--start-token": "none"},
        ("--words", "--start-token", "none"),
        WORDS,
        "jsonl",
    ),
]


@pytest.mark.parametrize(("marker", "flags", "keys", "form"), RELEASED_RUNS)
def test_stored_rows_gain_todays_keys(score, jsonl, write, monkeypatch, marker, flags, keys, form):
    texts = ["", "e wren  sings 林檎 sings.", "pear tree", "yes it is", "The owl"]
    file = jsonl(*({"text": text, "o": [" a", " is"]} for text in texts))
    stored = score(file, *flags).rows[:3]
    for row in stored[1:]:
        row["logprobe"] = as_released(row["logprobe"], keys)
    marker = marker | {"the input": hashlib.sha256(file.read_bytes()).hexdigest()}
    output, name = write("out", ""), "out"
    if form != "jsonl":
        marker["--output-format"], name = form, "out.unfinished-rows"
        stored = [{"line": n, "result": row["logprobe"]} for n, row in enumerate(stored, 1)]
    write("out.unfinished", json.dumps(marker))
    write(name, b"".join(orjson.dumps(row) + b"\n" for row in stored) + b'{"')
    command = file, *flags, "--output-format", form, "-o"

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(file_run, "write_table", interrupt)
        assert "Resuming after row 3 of 5" in score(*command, output).err
    assert "Resuming after row 5 of 5" in score(*command, output).err
    assert list(output.parent.glob("out.*")) == []
    score(*command, fresh := output.with_name("fresh"))
    assert output.read_bytes() == fresh.read_bytes()
