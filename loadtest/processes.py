"""Starts `logprobe serve` or a peer for a tool, and samples the memory of a server's processes."""

import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
_START_SECONDS = 900  # a first start downloads the model
_STOP_SECONDS = 60


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def process_tree(pid: int) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        return [parent, *parent.children(recursive=True)]
    return []


@contextmanager
def started_server(arguments: Sequence[str]) -> Iterator[tuple[str, int]]:
    """Starts a server on loopback, whatever the flags say, and yields its URL and process id."""
    port = free_port()
    address = ("--host", "127.0.0.1", "--port", str(port))
    command = [sys.executable, "-m", "logprobe", "serve", *arguments, *address]
    with started_process(command, lambda output: "Ready at" in output) as pid:
        yield f"http://127.0.0.1:{port}", pid


@contextmanager
def started_process(command: Sequence[str], is_ready: Callable[[str], bool]) -> Iterator[int]:
    """Yields a server's process id once it is ready, and then ends it with all its descendants.
    `is_ready` gets what the server has printed so far."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or the server would outlive us
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not is_ready(output := Path(log.name).read_text(errors="replace")):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"The server did not start:\n{output}")
                time.sleep(0.2)
            yield process.pid
        finally:
            started = process_tree(process.pid) if process.poll() is None else []
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            for survivor in started:
                with suppress(psutil.NoSuchProcess):
                    survivor.kill()


@contextmanager
def memory_samples(pid: int, interval: float) -> Iterator[list[tuple[float, float]]]:
    """Yields a growing list of (seconds, MiB resident in the process and its descendants)."""
    samples: list[tuple[float, float]] = []
    began, stopped = time.monotonic(), threading.Event()
    processes, listed = process_tree(pid), 0.0

    def sample() -> None:
        nonlocal processes, listed
        seconds, size = time.monotonic() - began, 0
        if seconds - listed > 1:  # listing them costs far more than reading their sizes
            processes, listed = process_tree(pid), seconds
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                size += process.memory_info().rss
        samples.append((seconds, size / 2**20))

    def watch() -> None:
        while not stopped.wait(interval):
            sample()

    sample()
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield samples
    finally:
        stopped.set()
        watcher.join()
        sample()
