"""Hands a Ray worker's start over to the fork server (see `server.py`), if one is running.

Python imports this at start-up, since the tests put its folder on `PYTHONPATH`. The process that
Ray started then stands in for the forked one: each ends when the other does. Any other process,
the fork server among them, gets seeded values for requests without a seed.
"""

import json
import os
import socket
import sys

folder = os.environ.get("FORK_SERVER_FOLDER", "")
script = os.path.basename(next((word for word in sys.orig_argv[1:] if word != "-u"), ""))
if script in ("default_worker.py", "log_monitor.py") and os.path.isdir(folder):
    line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    line.connect(f"{folder}/socket")
    request = {
        "arguments": sys.argv,
        "environment": dict(os.environ),
        "directory": os.getcwd(),
        "pid": os.getpid(),
    }
    socket.send_fds(line, [json.dumps(request).encode()], [0, 1, 2])
    line.recv(1)
    os._exit(1)

import seeded_secrets  # noqa: E402

seeded_secrets.install()
