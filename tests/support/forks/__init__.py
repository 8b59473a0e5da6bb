"""A fork server that makes Ray's workers start in a moment."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

HERE = Path(__file__).parent
VARIABLE = "FORK_SERVER_FOLDER"


@contextmanager
def fork_server(model):
    """While it runs, every Ray that the tests start gets its workers from it. Linux only."""
    if sys.platform != "linux":
        yield
        return
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,  # a socket's path must be short
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
    ):
        listener.bind(f"{folder}/socket")
        listener.listen(256)
        command = [sys.executable, "-P", HERE / "server.py", folder, model, str(listener.fileno())]
        path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        with (
            mock.patch.dict(os.environ, {VARIABLE: folder, "PYTHONPATH": path}),
            subprocess.Popen(command, pass_fds=[listener.fileno()], **pipes) as process,
        ):
            listener.close()
            # Ray gives a worker a minute to start, and compiling the kernels may take longer.
            assert process.stdout.readline(), "The fork server has failed to start."
            yield


def descendants(pid):
    """A process's descendants, with the forked workers that some of them stand in for."""
    found = psutil.Process(pid).children(recursive=True)
    for stand_in in found.copy():
        with suppress(KeyError, FileNotFoundError, psutil.NoSuchProcess):
            worker = psutil.Process(int(os.readlink(f"{os.environ[VARIABLE]}/{stand_in.pid}")))
            found += [worker, *worker.children(recursive=True)]
    return found
