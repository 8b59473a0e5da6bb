import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import logprobe


@pytest.fixture(scope="module")
def served(local):
    with logprobe.connect(local.url) as model:
        yield model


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
                kind = response.headers["content-type"]
                answer = response.status_code, {"content-type": kind}, response.content
            status, headers, body = answer
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        def do_GET(self):
            """Tells the model's revision, also as a proxy."""
            response = local.http.get("/info")
            self.send_response(200)
            self.end_headers()
            self.wfile.write(response.content)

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
