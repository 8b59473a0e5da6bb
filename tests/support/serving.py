"""What the tests of running a server share."""

import json
import socket
import threading
from contextlib import contextmanager
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import wait_until


class Scrape:
    """One reading of /metrics. Names are given without `logprobe_`."""

    def __init__(self, api):
        response = api.http.get("/metrics")
        assert response.status_code == 200, response.text
        families = list(text_string_to_metric_families(response.text))
        assert len({family.name for family in families}) == len(families)
        self.samples = [sample for family in families for sample in family.samples]

    def select(self, name, **labels):
        return [
            sample
            for sample in self.samples
            if sample.name == f"logprobe_{name}" and labels.items() <= sample.labels.items()
        ]

    def total(self, name, **labels):
        return sum(sample.value for sample in self.select(name, **labels))

    def by_replica(self, name, **labels):
        return {sample.labels["replica"]: sample.value for sample in self.select(name, **labels)}


@contextmanager
def open_request(api, path, headers=(), **fields):
    """A request whose reply nobody waits for. Leaving the block hangs up."""
    body = json.dumps({"model": api.model} | fields)
    lines = [f"POST {path} HTTP/1.1", "Host: localhost", f"Content-Length: {len(body)}", *headers]
    with socket.create_connection(("127.0.0.1", urlsplit(api.url).port), 120) as connection:
        connection.sendall("\r\n".join([*lines, "", body]).encode())
        yield connection


@contextmanager
def held_steps(engine, after=0):
    """Holds an in-process engine inside a step, once it has made `after` more. Yields a function
    that waits until it is held."""
    core, is_held, released = engine._core, threading.Event(), threading.Event()
    step, last = core.step, engine.stats.steps + after

    def held(flush):
        if core.stats().steps >= last:
            is_held.set()
            released.wait(120)
        return step(flush)

    core.step = held
    try:
        yield lambda: wait_until(is_held.is_set, what="the engine's step")
    finally:
        del core.step
        released.set()
