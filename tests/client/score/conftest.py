import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from serve_app.cli import main
from tests.support.http import strict_json


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def rows(self):
        return [strict_json(line) for line in self.out.split("\n")[:-1]]

    @property
    def results(self):
        return [row["logprobe"] for row in self.rows]


@pytest.fixture
def score(local, capfd):
    """Runs `logprobe score` in this process, against the tiny model."""

    def run(*arguments, url=local.url):
        capfd.readouterr()
        status = main(["score", "--url", url, *map(str, arguments)])
        return Outcome(status, *capfd.readouterr())

    return run


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture
def relay(local):
    """Stands before the server. `relay.intercept(request)` may answer (status, headers, body)."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            server.requests.append(self)
            answer = server.intercept(self)
            if answer is None:
                response = local.http.post(self.path, json=self.body)
                answer = response.status_code, {}, response.json()
            status, headers, body = answer
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    class Relay(ThreadingHTTPServer):
        request_queue_size = 64

        def handle_error(self, *_):
            """Tests kill clients in the middle of a request."""

    with Relay(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.requests = []
        server.intercept = lambda request: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
