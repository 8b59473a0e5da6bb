"""A run as a whole: its load on the server, its memory, the terminal, and resuming."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import termios
import threading
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import cache
from random import Random

import pyarrow as pa
import pyarrow.csv as pcsv
import pyarrow.parquet as pq
import pytest

from logprobe.transport import retries
from tests.support.http import assert_same, free_port
from tests.support.server import ROOT, wait_until

ROWS = "".join(f'{{"id": {n}, "text": "{"" if n == 2 else f"wren {n}"}"}}\n' for n in range(40))
FULL = {"error": {"message": "Full."}}


def start(url, *arguments, before=("-m", "logprobe"), **options):
    command = [sys.executable, *before, "score", "--url", url, *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, **options)


def scoring(relay):
    return list(filter(is_scoring, relay.requests))


def is_scoring(request):
    return request.body.get("format") == "safetensors"


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_batches_overlap_and_come_back_in_order(score, write, relay):
    together = threading.Barrier(4, timeout=60)

    def hold_until_four_are_here(request):
        if is_scoring(request):
            together.wait()

    relay.intercept = hold_until_four_are_here
    outcome = score(write("rows.jsonl", ROWS), "--batch-size", 5, url=relay.url)
    assert [row["id"] for row in outcome.rows] == list(range(40))
    assert (len(scoring(relay)), len(relay.requests)) == (8, 11)


def test_a_full_server_is_waited_for(score, write, relay, monkeypatch):
    pauses, sleep = [], retries.asyncio.sleep
    this_thread = threading.current_thread()

    def note_pause(seconds):
        if threading.current_thread() is not this_thread:
            return sleep(seconds)
        pauses.append(seconds)
        return sleep(0)

    monkeypatch.setattr(retries.asyncio, "sleep", note_pause)
    answers = [
        None,
        None,
        None,
        *[(429, {"Retry-After": "7"}, FULL)] * 9,
        (503, {}, FULL),
        None,
        None,
    ]
    relay.intercept = lambda _: answers.pop(0)
    outcome = score(write("rows.txt", "yes\nno"), url=relay.url)
    assert (outcome.status, len(outcome.rows)) == (0, 2)
    assert [pause for pause in pauses if pause] == [7] * 9 + [1]


def test_the_key_is_sent_and_a_refusal_is_explained(score, relay, monkeypatch):
    def guard(request):
        if request.headers["authorization"] != "Bearer wren":
            return 401, {}, {"error": {"message": "Wrong key."}}
        return None

    relay.intercept = guard
    assert "Wrong key. Give --api-key" in score("yes", url=relay.url).err
    assert score("yes", "--api-key", "wren", url=relay.url + "/v1/").status == 0
    monkeypatch.setenv("LOGPROBE_API_KEY", "wren")
    assert score("yes", url=relay.url).status == 0


def test_a_fault_of_our_own_does_not_say_that_the_run_is_complete(score, monkeypatch):
    monkeypatch.setattr("logprobe.command.score.ItemBuilder", None)
    outcome = score("yes")
    assert (outcome.status, "TypeError" in outcome.err) == (2, True)


def test_no_server(score):
    outcome = score("yes", url=f"127.0.0.1:{free_port()}")
    assert outcome.status == 2
    assert "Is `logprobe serve` running" in outcome.err


@pytest.mark.parametrize(("how", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_killed_run_resumes(score, write, relay, tmp_path, how, status):
    file, output, release = write("rows.jsonl", ROWS), tmp_path / "out.jsonl", threading.Event()

    def hold_the_third_batch(request):
        if "wren 10" in str(request.body):
            release.wait(120)

    relay.intercept = hold_the_third_batch
    with start(relay.url, file, "-o", output, "--batch-size", 5) as process:
        try:
            wait_until(lambda: output.exists() and output.read_text().count("\n") == 10)
            assert "Another run is writing" in score(file, "-o", output).err
            process.send_signal(how)
            assert process.wait(60) == status
        finally:
            process.kill()
            release.set()
    with output.open("a") as torn:
        torn.write('{"id":10,"text":"wr')
    resumed = score(file, "-o", output, "--batch-size", 100, url=relay.url)
    assert resumed.status == 1, "the bad row from before the interruption still counts"
    assert "Resuming after row 10 of 40" in resumed.err
    assert max(len(request.body["sequences"]) for request in scoring(relay)) == 30
    whole = score(file)
    assert resumed.err.splitlines()[-1].startswith("Scored 39 of 40 rows")
    for row, expected in zip(read_rows(output), whole.rows, strict=True):
        for result in (row["logprobe"], expected["logprobe"]):
            result.pop("perplexity", None)  # an exponential has no absolute tolerance
        assert_same(row, expected)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        ".out.jsonl.run.json",
        "out.jsonl",
        "rows.jsonl",
    ]


def test_only_the_same_run_is_resumed(score, write, relay, local, tmp_path, monkeypatch):
    file, output = write("rows.jsonl", ROWS), tmp_path / "out.jsonl"
    monkeypatch.setattr(retries, "RETRY_SECONDS", (0,))
    relay.intercept = lambda request: (503, {}, FULL) if "wren 35" in str(request.body) else None
    assert score(file, "-o", output, url=relay.url).status == 2
    kept = output.read_text()
    assert kept.count("\n") == 32

    def refusal(*arguments, **options):
        outcome = score(*arguments, "-o", output, **options)
        assert (outcome.status, output.read_text()) == (2, kept)
        return outcome.err

    def another_model(request):
        reply = local.send(request.path, **request.body)
        return (
            200,
            {"content-type": reply.headers["content-type"]},
            re.sub(rb"fp_\w{16}", b"fp_" + b"0" * 16, reply.content),
        )

    assert "differs in: the input" in refusal(write("other.jsonl", ROWS.replace("39", "93")))
    assert "differs in: --stride" in refusal(file, "--stride", 3)
    assert "differs in: --template" in refusal(file, "--template", "A {text}")
    assert "differs in: --tokens" in refusal(file, "--tokens")
    assert "differs in: --start-token" in refusal(file, "--start-token", "none")
    assert "differs in: --context" in refusal(file, "--context", "A")
    assert "differs in: --output-format" in refusal(file, "--output-format", "csv")
    assert "--choices" in refusal(file, "--choices", " a", " b")
    relay.intercept = another_model
    assert "differs in: the model" in refusal(file, url=relay.url)
    relay.intercept = lambda r: another_model(r) if is_scoring(r) else None
    assert "changed during the run" in refusal(file, url=relay.url)
    output.write_text(kept := kept.split("\n", 1)[1])
    assert "Line 1 of the output" in refusal(file)

    assert score(file, "-o", output, "--overwrite").status == 1
    assert [row["id"] for row in read_rows(output)] == list(range(40))
    kept = output.read_text()
    assert "is not an unfinished run" in refusal(file)
    assert "overwrite the input" in refusal(output, "--overwrite")


def test_standard_input_needs_no_heavy_imports(local):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with start(local.url, before=("-X", "importtime", "-m", "logprobe"), **pipes) as process:
        out, err = process.communicate(ROWS.encode("utf-16"), timeout=120)
    assert [json.loads(line)["id"] for line in out.splitlines()] == list(range(40))
    imported = {line.split("|")[-1].strip() for line in err.decode().splitlines()}
    assert "httpx" in imported
    assert not imported & {"ray", "torch", "transformers", "pyarrow"}


@pytest.fixture
def on_terminal(score, monkeypatch):
    """Runs the command with a terminal as its output, and returns what that shows."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", "")

    def run(*arguments):
        ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, 80))
        with open(theirs, "w", encoding="utf-8") as tty, redirect_stdout(tty), redirect_stderr(tty):
            score(*arguments)
        shown = b""
        with suppress(OSError):  # Linux's end of file on a terminal
            while data := os.read(ours, 4096):
                shown += data
        os.close(ours)
        return shown.decode()

    return run


def test_a_terminal_gets_tints_and_progress(on_terminal, write, tmp_path):
    shown = on_terminal("yes🦜\x1b[2J")
    assert "m🦜\x1b[0m" in shown
    assert "m\\x1b\x1b[0m" in shown
    assert "40/40" in on_terminal(write("rows.jsonl", ROWS), "-o", tmp_path / "out")


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_a_killed_table_resumes(score, write, relay, tmp_path, form):
    file, output, release = write("rows.jsonl", ROWS), tmp_path / "out", threading.Event()
    journal, flags = tmp_path / "out.unfinished-rows", ("--output-format", form)

    def hold_the_third_batch(request):
        if "wren 10" in str(request.body):
            release.wait(120)

    relay.intercept = hold_the_third_batch
    with start(relay.url, file, "-o", output, *flags, "--batch-size", 5) as process:
        try:
            wait_until(lambda: journal.exists() and journal.read_text().count("\n") == 10)
        finally:
            process.kill()
            release.set()
    assert "differs in: --output-format" in score(file, "-o", output).err
    with journal.open("a") as torn:
        torn.write('{"line":11,"res')
    output.write_text("PAR1,half a table")
    assert "Resuming after row 10 of 40" in score(file, "-o", output, *flags).err
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["out", "rows.jsonl"]
    table = pcsv.read_csv(output) if form == "csv" else pq.read_table(output).flatten()
    assert table["id"].to_pylist() == list(range(40))
    expected = [result.get("log_likelihood") for result in score(file).results]
    assert_same(table["logprobe.log_likelihood"].to_pylist(), expected)
    assert "is not an unfinished run" in score(file, "-o", output, *flags).err


def save_rows(path, count):
    random = Random(0)  # or Parquet would pack the notes into nothing
    rows = [{"text": f"wren {n}", "note": random.randbytes(1500).hex()} for n in range(count)]
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        path.write_text(
            json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows))
        )


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
@pytest.mark.parametrize(
    ("suffix", "form", "filling"),  # `filling` rows fill the buffers, of which Parquet has most
    [("jsonl", "jsonl", 600), ("json", "csv", 600), ("parquet", "parquet", 4_000)],
)
def test_memory_stays_flat(relay, local, tmp_path, monkeypatch, suffix, form, filling):
    """The relay repeats real answers, since the model's work is not what is measured."""

    @cache
    def answer_for(count):
        sequences = [{"prompt": "The wren sings at dawn."}] * count
        return local.send("/v1/logprobs", sequences=sequences, format="safetensors").content

    def answer(request):
        relay.requests.clear()
        if is_scoring(request):
            binary = {"content-type": "application/octet-stream"}
            return 200, binary, answer_for(len(request.body["sequences"]))
        return None

    relay.intercept = answer
    # Arrow's allocator and glibc's hold back freed pages, by an amount that varies between runs.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
    monkeypatch.setenv("ARROW_DEFAULT_MEMORY_POOL", "system")
    # A child's own `ru_maxrss` would start from this large process's.
    counts = (filling, filling + 3_000)
    measured = (
        "import sys; from logprobe.cli import main\n"
        f"for count in {counts}:\n"
        "    assert main([part.replace('COUNT', str(count)) for part in sys.argv[1:]]) == 0\n"
        "    print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    for count in counts:
        save_rows(tmp_path / f"{count}.{suffix}", count)
    flags = (tmp_path / f"COUNT.{suffix}", "-o", tmp_path / "COUNT", "--output-format", form)
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with start(relay.url, *flags, before=("-c", measured), **pipes) as process:
        out, err = process.communicate(timeout=200)
    for count in counts:
        assert f"Scored {count} of {count} rows" in err.decode()
        assert (tmp_path / str(count)).stat().st_size > 1000 * count
    peaks = list(map(int, out.split()))
    print(f"peak resident memory in KiB: {peaks}")
    assert peaks[1] - peaks[0] < 3 * 1024, "the 3,000 more rows are 9 MB"
