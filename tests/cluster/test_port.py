"""The shared socket and the replicas' listeners, in process, with an application that waits."""

import asyncio
import socket
import tempfile
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

import httpx
import pytest

from serve_app.api.planning.service import IngressState
from serve_app.cluster.listener import Listener, SharedPort
from serve_app.cluster.port import Port
from tests.support.http import free_port


class Replica:
    """Answers with its name. `/wait` does so when told, and `/flood` gives up on its reader."""

    def __init__(self, name, shared_port):
        self.name, self.state = name, IngressState()
        self.entered, self.told, self.returned = (asyncio.Event() for _ in range(3))
        self.listener = Listener(self.answer, shared_port, self.state, lambda: False)

    async def answer(self, scope, _, send):
        self.state.requests += 1
        self.entered.set()
        if scope["path"] == "/wait":
            await self.told.wait()
        await send({"type": "http.response.start", "status": 200})
        with suppress(TimeoutError):
            async with asyncio.timeout(0.5):
                while scope["path"] == "/flood":
                    await send({"type": "http.response.body", "body": b"." * 9999, "more_body": 1})
            await send({"type": "http.response.body", "body": self.name.encode()})
        self.state.requests -= 1
        self.returned.set()


@asynccontextmanager
async def shared(host="127.0.0.1"):
    number, replicas = free_port(), []
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        closing(Port(host, number, 600)) as port,
    ):
        port.share_at(path := Path(folder) / "path")

        async def start(name):
            replicas.append(Replica(name, SharedPort(str(path), "logprobe", "/")))
            await replicas[-1].listener.start()
            return replicas[-1]

        url = f"http://127.0.0.1:{number}"
        async with httpx.AsyncClient(base_url=url, timeout=60, trust_env=False) as client:
            yield port, start, client
        for replica in replicas:
            replica.told.set()
        assert await asyncio.to_thread(port.drain, 60)


def test_a_drain_that_runs_out_of_time_says_so():
    async def check():
        async with shared() as (port, start, client):
            replica = await start("a")
            reply = asyncio.create_task(client.get("/wait"))
            await replica.entered.wait()
            assert not await asyncio.to_thread(port.drain, 0.3)
            replica.told.set()
            assert (await reply).text == "a"

    asyncio.run(check())


def test_a_replica_that_leaves_finishes_its_requests_and_new_ones_wait_for_the_next():
    async def check():
        async with shared() as (_, start, client):
            old = await start("old")
            begun = asyncio.create_task(client.get("/wait"))
            await old.entered.wait()
            leaving = asyncio.create_task(old.listener.shut_down())
            later = asyncio.create_task(client.get("/"))
            old.told.set()
            assert ((await begun).text, (await begun).headers["connection"]) == ("old", "close")
            await leaving
            await start("new")
            assert (await later).text == "new"

    asyncio.run(check())


def test_a_dropped_reader_does_not_hold_up_a_drain():
    async def check():
        async with shared() as (port, start, client):
            replica = await start("a")
            with socket.create_connection(("127.0.0.1", client.base_url.port)) as reader:
                reader.sendall(b"GET /flood HTTP/1.1\r\nHost: test\r\n\r\n")
                await replica.returned.wait()
                assert await asyncio.to_thread(port.drain, 20)

    asyncio.run(check())


@pytest.mark.parametrize("host", ["::ffff:127.0.0.1"] * socket.has_dualstack_ipv6() + ["127.0.0.1"])
def test_ipv4_clients_reach_an_ipv6_socket_too(host):
    async def check():
        async with shared(host) as (_, start, client):
            assert (await client.get("/")).status_code == 503
            await start("a")
            assert (await client.get("/")).text == "a"

    asyncio.run(check())
