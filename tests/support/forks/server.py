"""Forks Ray's workers from a process that has already imported Ray, torch and transformers.

The tests start about a hundred workers, and the imports are nine tenths of what each would cost.
Ray reads some variables when it is imported, so a child of this server imports it for each set of
their values, and forks the workers that have those.

Its arguments are a folder, a model to warm up with, and a listening socket. Each worker records its
pid in the folder, under the pid of its stand-in (see `sitecustomize.py`).
"""

import gc
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path

READ_ON_IMPORT = ("RAY_SERVE_", "SERVE_", "RAY_ENABLE_", "RAY_AUTH_MODE", "RAY_ROTATION_")
LONGEST_REQUEST = 1 << 18


def warm_up(model):
    """Loads an engine once, and with it the compiled kernels and all that is imported lazily."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # CUDA's own check breaks later forks
    from logprobe_workers.messages.options import ModelOptions
    from serve_app.in_process import LocalWorkers

    options = ModelOptions(model=model, device="cpu", cache_slots=256, threads=1)
    LocalWorkers(options).engine.close()


def accept_requests(listener):
    """Yields each request with its descriptors, until standard input closes."""
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        line, _ = listener.accept()
        request, streams, _, _ = socket.recv_fds(line, LONGEST_REQUEST, 3)
        if request:
            yield request, [line.detach(), *streams]


def serve(listener):
    """Returns only in a new worker: its request and descriptors."""
    channels = {}
    for request, descriptors in accept_requests(listener):
        environment = json.loads(request)["environment"]
        key = frozenset(pair for pair in environment.items() if pair[0].startswith(READ_ON_IMPORT))
        if key not in channels:
            channels[key], theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            if not os.fork():
                for unused in (listener, *channels.values()):
                    unused.close()
                close_all(descriptors)
                return fork_workers(theirs, dict(key))
            theirs.close()
        socket.send_fds(channels[key], [request], descriptors)
        close_all(descriptors)
    os._exit(0)


def fork_workers(channel, variables):
    os.environ.update(variables)
    import serve_app.cluster.graph  # noqa: F401

    gc.freeze()
    while True:
        request, descriptors, _, _ = socket.recv_fds(channel, LONGEST_REQUEST, 4)
        if not request:
            os._exit(0)
        if not os.fork():
            channel.close()
            return json.loads(request), descriptors
        close_all(descriptors)


def close_all(descriptors):
    for descriptor in descriptors:
        os.close(descriptor)


def become_worker(folder, request, descriptors):
    line, *streams = descriptors
    os.set_inheritable(line, False)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    close_all(streams)
    os.setsid()
    os.chdir(request["directory"])
    os.environ.clear()
    os.environ.update(request["environment"])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    (folder / f"{request['pid']}").symlink_to(str(os.getpid()))  # a link appears whole

    def end_with_stand_in():
        with suppress(OSError):
            os.read(line, 1)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=end_with_stand_in, daemon=True).start()
    gc.set_threshold(50_000, 20, 100)
    gc.enable()
    sys.argv = request["arguments"]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    gc.disable()
    warm_up(sys.argv[2])
    print("Ready", flush=True)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # children leave no zombies
    become_worker(Path(sys.argv[1]), *serve(socket.socket(fileno=int(sys.argv[3]))))
