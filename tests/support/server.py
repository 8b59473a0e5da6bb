"""`logprobe serve` as users start it, in a process of its own."""

import os
import shlex
import signal
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import yaml

from logprobe_workers.machine import is_alive
from tests.support.forks import descendants
from tests.support.http import free_port

ROOT = Path(__file__).parents[2]
START_SECONDS = 600  # a bound against hanging; a first start also downloads models


def wait_until(condition, seconds=120, what="the condition", longest_pause=0.5):
    deadline, pause = time.monotonic() + seconds, 0.02
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
        pause = min(1.5 * pause, longest_pause)  # most conditions cost a server some work
    return result


def assert_all_ended(processes):
    assert not list(filter(is_alive, processes))


class Server:
    def __init__(self, command, port, log, environment=None, directory=ROOT):
        self.url = f"http://127.0.0.1:{port}"
        self.address = "127.0.0.1", port
        self._log = log
        with log.open("w") as output:
            self.process = subprocess.Popen(
                command,
                cwd=directory,
                env=os.environ | {"OMP_NUM_THREADS": "1"} | (environment or {}),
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

        wait_until(seen, START_SECONDS, repr(text), longest_pause=0.05)

    def printed_request(self):
        """The words of the command that the launcher invites its user to try."""
        return shlex.split(self.output.partition("Try:\n")[2].splitlines()[0])

    def descendants(self):
        return descendants(self.process.pid)

    def titled(self, title):
        """The descendants with this in their command line, which Ray sets to a worker's name."""
        found = []
        for process in self.descendants():
            with suppress(psutil.NoSuchProcess):
                found += [process] if title in " ".join(process.cmdline()) else []
        return found

    def stop(self):
        if self.process.poll() is not None:
            return
        processes = self.descendants()
        self.process.send_signal(signal.SIGTERM)
        try:
            self.process.wait(120)
        finally:
            self.process.kill()
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


@contextmanager
def launched(*arguments, environment=None, port=None, directory=ROOT):
    port = port or free_port()
    program = Path(sys.executable).with_name("logprobe")
    command = [program, "serve", "--port", str(port), *map(str, arguments)]
    # Not under pytest's folder: Ray's socket paths must be short.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        environment = {"RAY_TMPDIR": folder} | (environment or {})
        server = Server(command, port, Path(folder) / "output.txt", environment, directory)
        server.ray_folder = Path(folder) / "ray"
        try:
            yield server
        finally:
            server.stop()


@contextmanager
def running(*arguments, **options):
    with launched(*arguments, **options) as server:
        server.wait_for("Ready at")
        yield server


def write_config(path, deployments=(), **settings):
    application = {"name": "logprobe", "import_path": "serve_app:build", "args": settings}
    application["deployments"] = list(deployments)
    path.write_text(yaml.safe_dump({"applications": [application]}))
    return path


@contextmanager
def recording_proxy():
    """Yields the environment that sends web traffic to it, and the first line of all it hears."""
    heard = []

    class Record(socketserver.StreamRequestHandler):
        def handle(self):
            heard.append(self.rfile.readline())

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Record) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_address[1]}"
        variables = {"http_proxy": url, "https_proxy": url, "no_proxy": "127.0.0.1,localhost"}
        try:
            yield variables | {name.upper(): value for name, value in variables.items()}, heard
        finally:
            server.shutdown()
