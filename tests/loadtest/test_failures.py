"""The load test is worth only what its checks catch."""

import itertools
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from loadtest import faults, run, wire
from tests.support.oracle import token_logprobs

ENTRY = {"logprob": -1.0, "top_logprobs": [{}] * 5}
TOKEN, FINISH, USAGE, ERROR = (
    b"data: " + json.dumps(chunk).encode()
    for chunk in (
        {"choices": [{"logprobs": {"content": [ENTRY]}, "finish_reason": None}]},
        {"choices": [{"logprobs": None, "finish_reason": "length"}]},
        {"choices": [], "usage": {"completion_tokens": 1}},
        {"error": {"message": "lost"}},
    )
)
DONE = b"data: [DONE]"
WHOLE = [TOKEN, FINISH, USAGE, DONE]
IDLE = {"slots": 9, "free_slots": 4, "cached_slots": 5, "pinned_slots": 0, "requests": 0}
METRICS = "".join(
    f'logprobe_engine_{name}{{model="m",replica="r"}} {value}\n' for name, value in IDLE.items()
)


def follow(lines):
    stream = wire.ChatStream(alternatives=5)
    return sum(map(stream.read, lines)), stream.close()


@pytest.mark.parametrize("kept", range(len(WHOLE)))
def test_a_stream_cut_anywhere_is_cut(kept):
    assert follow(WHOLE) == (1, 1)
    with pytest.raises(wire.CutStreamError):
        follow(WHOLE[:kept])


@pytest.mark.parametrize(
    "lines",
    [
        [TOKEN[:-1], *WHOLE[1:]],
        [TOKEN.replace(b"-1.0", b"NaN"), *WHOLE[1:]],
        [TOKEN.replace(b"-1.0", b"0.5"), *WHOLE[1:]],
        [TOKEN.replace(b"{}, ", b"", 1), *WHOLE[1:]],
        [b"Internal Server Error", *WHOLE],
        [TOKEN, *WHOLE],
        [FINISH, TOKEN, USAGE, DONE],
        [TOKEN, FINISH, DONE],
        [*WHOLE, DONE],
        WHOLE[1:],
    ],
)
def test_malformed_streams(lines):
    with pytest.raises(wire.MalformedReplyError):
        follow(lines)


@pytest.mark.parametrize("values", [[None, -1.0], [None, -1.0, None], [None, -1.0, 0.1]])
def test_malformed_scores(values):
    def check(values):
        reply = {"choices": [{"index": 0, "logprobs": {"token_logprobs": values}}]}
        wire.check_scores(json.dumps(reply).encode(), [[7, 8]])

    check([None, -1.0, -2.0])
    with pytest.raises(wire.MalformedReplyError):
        check(values)


@pytest.mark.parametrize("change", [{"free_slots": 3}, {"pinned_slots": 1}, {"requests": 1}])
def test_a_leak_is_not_accounted_for(change):
    assert run.engine_levels(METRICS) == {"m r": IDLE}
    assert run.is_accounted_for(IDLE)
    assert not run.is_accounted_for(IDLE | change)


@pytest.mark.parametrize("url", ["http://example.invalid", "http://a.invalid\\@127.0.0.1", "8000"])
def test_the_runner_takes_only_loopback(url, capsys):
    with pytest.raises(SystemExit):
        run.parse_arguments(["--url", url])
    assert "must be on this machine" in capsys.readouterr().err


@contextmanager
def scripted_server(mishaps):
    """Answers chat with each of `mishaps` once, then properly; it refuses all else with 429."""
    script = itertools.chain(mishaps, itertools.repeat((WHOLE, True)))

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.answer(200, [METRICS.encode()])

        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            if self.path == "/tokenize":
                self.answer(200, [b'{"tokens": [1, 2]}'])
            elif self.path == "/v1/chat/completions":
                lines, closes = next(script)
                self.answer(200, [line + b"\n\n" for line in lines], closes)
            else:
                self.answer(429, [b"{}"])

        def answer(self, status, parts, closes=True):
            self.send_response(status)
            self.send_header("transfer-encoding", "chunked")
            self.send_header("retry-after", "0")
            self.end_headers()
            for part in [*parts, b""] if closes else parts:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(part), part))
            self.close_connection = not closes

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256  # at the default of 5, users who arrive together are reset

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def load(mishaps, report, capfd, *flags):
    with scripted_server(mishaps) as url:
        usual = ["--url", url, "--model", "m", "--users", "3", "--report", str(report)]
        return run.main([*usual, "--requests", "5", *flags]), capfd.readouterr()


def test_locust_counts_cut_and_malformed_streams_as_failures(tmp_path, capfd):
    mishaps = [
        ([TOKEN], True),
        ([TOKEN], False),
        ([b"data: {"], True),
        ([TOKEN, ERROR, DONE], True),
    ]
    status, output = load(mishaps, tmp_path / "report.html", capfd)
    assert status == 1
    assert "failures: CutStreamError: 2, MalformedReplyError: 1, StreamedError: 1\n" in output.out
    assert "cut streams: 2\n" in output.out
    assert re.search(r"Aggregated +\d+ +4\(", output.out + output.err)  # in locust's own table


def test_a_429_is_counted_apart_and_is_no_failure(tmp_path, capfd):
    # A real server may send all tokens of a short reply in one chunk.
    two_chunks = [TOKEN, TOKEN, FINISH, USAGE.replace(b"1", b"2"), DONE], True
    report = tmp_path / "report.html"
    status, output = load([two_chunks], report, capfd, "--rates", "50", "50", "50")
    assert status == 0
    assert re.search(r"statuses: 200: \d+, 429: \d+\n", output.out)
    assert "failures: none" in output.out
    assert "scoring: refused with 429" in report.read_text()
    assert '"chat: time between tokens"' in report.read_text()


def test_no_request_is_cut_off_by_the_end_of_the_run(tmp_path, capfd):
    """Users who never rest are the likeliest to be stopped just as they wake."""
    status, output = load([], tmp_path / "report.html", capfd, "--users", "60", "--requests", "60")
    assert "unfinished: 0\n" in output.out
    assert status == 0, output.out


def test_the_check_tells_a_wrong_answer(tiny_folder):
    ids = [5, 6, 7, 8]
    right = list(map(float, token_logprobs(tiny_folder, ids)))
    assert faults.largest_error(tiny_folder, [(ids, right), (ids, right[-1:])]) < faults.TOLERANCE
    assert faults.largest_error(tiny_folder, [(ids, right), (ids, right[:1])]) > 0.01
