"""Two ranks over gloo beside one rank, through a real Serve server."""

import ipaddress

import psutil
import pytest

from tests.support.http import Api, assert_same
from tests.support.oracle import assert_close, token_logprobs
from tests.support.server import wait_until

PROMPT = list(range(300, 340))


@pytest.fixture(scope="module")
def split(server):
    return Api(server.url, "split")


def ranks(server):
    """The split model's live processes, rank 0 first. Ray titles a process after its actor."""
    found = []
    for title in ("engine-3", "ray::Follower"):
        for process in server.descendants():
            try:
                if title in " ".join(process.cmdline()):
                    found.append(process)
            except psutil.NoSuchProcess:
                continue
    return found


def assert_scores_exactly(api, prompt, folder):
    choice = api.complete(prompt, echo=True, max_tokens=0, logprobs=1)
    assert_close(choice["logprobs"]["token_logprobs"][1:], token_logprobs(folder, prompt))


def test_two_ranks_equal_one(split, tiny, tiny_folder):
    assert split.http.get("/v1/models/split").json()["runner_reason"].endswith("over 2 ranks")
    assert_scores_exactly(split, PROMPT, tiny_folder)
    fields = {"prompt": [PROMPT, PROMPT[:25] + PROMPT[:4]], "echo": True, "logprobs": 3}
    fields |= {"max_tokens": 8, "n": 2, "seed": 5}
    replies = [api.post("/v1/completions", **fields)["choices"] for api in (split, tiny)]
    assert_same(*replies)
    fields = {"max_tokens": 8, "temperature": 0, "logprobs": True, "top_logprobs": 2}
    assert_same(split.chat("Snow is", **fields), tiny.chat("Snow is", **fields))


def test_an_adapter_is_split_too(server, adapter):
    assert_scores_exactly(Api(server.url, "split-tuned"), PROMPT, adapter[1])


def test_the_ranks_talk_over_loopback(server):
    sockets = [[c for c in rank.net_connections() if c.raddr] for rank in ranks(server)]
    assert {c.laddr for c in sockets[0]} & {c.raddr for c in sockets[1]}
    for connection in sockets[0] + sockets[1]:
        assert is_loopback(connection.raddr.ip)
    listeners = [c for c in ranks(server)[1].net_connections() if c.status == psutil.CONN_LISTEN]
    assert listeners
    assert all(is_loopback(listener.laddr.ip) for listener in listeners)


def is_loopback(address):
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


def test_a_dead_rank_replaces_the_whole_replica(server, split, tiny_folder, adapter):
    leader, follower = ranks(server)
    follower.kill()
    wait_until(lambda: leader not in ranks(server), what="rank 0 to end")
    wait_until(lambda: split.send("/v1/completions", prompt=PROMPT, max_tokens=1).is_success, 300)
    assert_scores_exactly(split, PROMPT[::-1], tiny_folder)
    assert_scores_exactly(Api(server.url, "split-tuned"), PROMPT, adapter[1])
    assert len(ranks(server)) == 2
    assert not {leader, follower} & set(ranks(server))
