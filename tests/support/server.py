"""`logprobe serve` as users start it, in a process of its own."""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import yaml

from tests.support.http import free_port

ROOT = Path(__file__).parents[2]
START_SECONDS = 600  # a bound against hanging; a first start also downloads models


def wait_until(condition, seconds=120, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)
    return result


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def assert_all_ended(processes):
    assert not list(filter(is_alive, processes))


class Server:
    def __init__(self, command, port, log, environment=None):
        self.url = f"http://127.0.0.1:{port}"
        self.address = "127.0.0.1", port
        self._log = log
        with log.open("w") as output:
            self.process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=os.environ | {"PYTHONPATH": str(ROOT)} | (environment or {}),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, text):
        def seen():
            assert self.process.poll() is None, self.output
            return text in self.output

        wait_until(seen, START_SECONDS, repr(text))

    def printed_request(self):
        """The words of the command that the launcher invites its user to try."""
        return shlex.split(self.output.partition("Try:\n")[2].splitlines()[0])

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def stop(self):
        if self.process.poll() is not None:
            return
        descendants = self.descendants()
        self.process.send_signal(signal.SIGTERM)
        try:
            self.process.wait(120)
        finally:
            self.process.kill()
            for process in descendants:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


@contextmanager
def launched(*arguments, environment=None, port=None):
    port = port or free_port()
    command = [
        sys.executable,
        "-m",
        "logprobe",
        "serve",
        "--port",
        str(port),
        *map(str, arguments),
    ]
    # Not under pytest's folder: Ray's socket paths must be short.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        environment = {"RAY_TMPDIR": folder} | (environment or {})
        server = Server(command, port, Path(folder) / "output.txt", environment)
        server.ray_folder = Path(folder) / "ray"
        try:
            yield server
        finally:
            server.stop()


@contextmanager
def running(*arguments, environment=None):
    with launched(*arguments, environment=environment) as server:
        server.wait_for("Ready at")
        yield server


def write_config(path, **settings):
    application = {"name": "logprobe", "import_path": "serve_app:build", "args": settings}
    path.write_text(yaml.safe_dump({"applications": [application]}))
    return path
