"""A client that does not read holds no memory, and no place among the running."""

import json
import socket

import pytest

from tests.support.http import assert_same, join_chunks
from tests.support.local import local_server
from tests.support.server import wait_until
from tests.support.serving import Scrape, open_request

ROUTE = "/v1/completions"
LARGE = {"prompt": [5, 6], "n": 4, "max_tokens": 250, "logprobs": 250, "ignore_eos": True}


def is_held(api):
    return (
        bool(api.workers.engine._core._admission.backpressured)
        and not api.workers.engine._core.has_work
    )


def shrink_buffers(api):
    """Makes the sockets of new connections fill up after a small part of a reply."""
    [listener] = api.server.servers[0].sockets
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 17)


def test_a_paused_stream_equals_the_plain_reply_though_its_cache_was_evicted(
    tiny_folder, monkeypatch
):
    monkeypatch.setattr("logprobe_workers.engine.loop._MOST_UNREAD_VALUES", 1 << 13)
    with local_server(tiny_folder, model_settings={"cache_slots": 4096}) as api:
        shrink_buffers(api)
        engine, fields = api.workers.engine, LARGE | {"seed": 3}
        with api.http.stream("POST", ROUTE, json=fields | {"stream": True}) as response:
            wait_until(lambda: api.server.is_blocked and is_held(api), what="the pause")
            api.post(ROUTE, prompt=[[start] * 250 for start in range(7, 30)], max_tokens=1)
            wait_until(lambda: api.server.is_blocked and is_held(api), what="the pause")
            assert engine.stats.generated_tokens < 4 * 250 * 0.8
            assert (engine.stats.pinned_slots, engine.stats.pauses) == (0, 0)
            events = response.read().split(b"\n\n")[:-2]
        streamed = join_chunks(json.loads(event.removeprefix(b"data: ")) for event in events)
        for ours, plain in zip(streamed, api.post(ROUTE, **fields)["choices"], strict=True):
            # Float noise may swap two of so many alternatives at the list's end.
            for choice in (ours, plain):
                rows = choice["logprobs"]["top_logprobs"]
                choice["logprobs"]["top_logprobs"] = [sorted(row.values())[-200:] for row in rows]
            assert_same(ours, plain)


@pytest.mark.parametrize("stream", [True, False])
def test_a_reader_that_stays_away_is_dropped_at_its_deadline(tiny_folder, stream):
    with local_server(tiny_folder, request_timeout=60, skips_time=True) as api:
        shrink_buffers(api)
        with open_request(api, ROUTE, **LARGE | {"max_tokens": 100}, stream=stream):
            wait_until(lambda: api.server.is_blocked, what="a full socket")
            wait_until(lambda: api.server.skip(60) or not api.state.requests, what="the drop")
            wait_until(lambda: Scrape(api).total("requests_total", route=ROUTE, status="499") == 1)
            assert api.state.requests == 0
            wait_until(lambda: api.workers.engine.stats.requests == 0)


def test_one_large_batch_does_not_pause_a_stream(tiny_folder):
    with local_server(tiny_folder) as api:
        held = []
        api.workers.engine._core.apply_backpressure = held.append
        prompt = list(range(5, 205))
        streamed = api.complete_streamed(prompt, echo=True, logprobs=250, max_tokens=2)
        assert len(streamed["logprobs"]["tokens"]) > 200
        assert held == []
