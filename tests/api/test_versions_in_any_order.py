"""Updates, pauses, hang-ups, evictions and killed replicas in a seeded order, against two engines
and two ingresses in this process. Every token must have the numbers of the version it names."""

import asyncio
import random
from collections import Counter
from contextlib import aclosing

import httpx
import pytest
from safetensors.torch import save

from logprobe_workers.engine.core import EngineCore
from logprobe_workers.engine.startup.loading import load_engine
from logprobe_workers.messages.errors import ENGINE_STOPPED, RequestError
from logprobe_workers.messages.weights import WeightLog
from serve_app import web
from serve_app.api.app import create_app
from serve_app.api.planning.service import ServedModel, Service
from serve_app.api.planning.weight_registry import WeightRegistry
from serve_app.cluster.folder_store import FolderStore
from serve_app.dispatch.dispatcher import Dispatcher, ReplicaLostError
from serve_app.dispatch.placement import Placer
from serve_app.in_process import LocalWorkers
from serve_app.settings import Settings
from tests.support.models import tiny_model
from tests.support.oracle import assert_close, token_logprobs
from tests.support.trainer import trained

SLOTS = 96  # so few that sequences evict and preempt each other
ACTIONS = {"ask": 10, "run": 12, "update": 5, "spoil": 1, "pause": 1, "resume": 3, "hang_up": 1}


class MeteredCore(EngineCore):
    """Makes only the steps that the test grants, so that requests stay under way."""

    granted = 0

    @property
    def has_work(self):
        return self.granted > 0 and super().has_work

    def step(self, flush=True):
        progress = super().step(flush)
        self.granted -= 1
        return progress


class Replicas(LocalWorkers):
    def __init__(self, options, choose):
        super().__init__(options)
        self._options, self._choose = options, choose
        self.engines = [self.engine, load_engine(options)]
        self.run = Dispatcher(self._send, 1, Placer(SLOTS), lambda: None).run
        self.deaf = None  # the one that misses commands

    def kill(self, place):
        self.engines[place].close()
        self.engines[place] = load_engine(self._options)

    def grant(self, steps):
        for engine in self.engines:
            engine.call(lambda _, core=engine._core: setattr(core, "granted", steps))

    async def command_one(self, command):
        return await self._choose(self.engines).command(command)

    async def command_all(self, command):
        for engine in self.engines:
            if engine is not self.deaf:
                await engine.command(command)
        return []

    async def _send(self, job, hint):
        try:
            async with aclosing(self._choose(self.engines).run(job)) as batches:
                async for reports in batches:
                    yield reports
        except RequestError as error:
            raise (
                ReplicaLostError(refused=True) if error.code == ENGINE_STOPPED else error
            ) from None


class Trial:
    def __init__(self, folder, store, seed):
        self.random = random.Random(seed)
        entry = {"model": folder, "weight_updates": True, "device": "cpu", "threads": 1}
        settings = Settings(models=[entry | {"cache_slots": SLOTS, "step_tokens": 16}])
        self.replicas = Replicas(settings.models[0].options(), random.Random(seed).choice)
        self.ingresses = [self._ingress(settings, store) for _ in range(2)]
        self.models, self.by_fingerprint = {"0": tiny_model()}, {self.first_fingerprint: "0"}
        self.requests, self.uploads = [], 0

    def _ingress(self, settings, store):
        replicas, name = self.replicas, settings.models[0].name
        weights = WeightRegistry(WeightLog(store, "model"), replicas, timeout=600)
        model = ServedModel(
            name, replicas.text.info, replicas.engine.info, replicas, weights=weights
        )
        self.first_fingerprint = model.fingerprint
        transport = httpx.ASGITransport(create_app(Service(settings, {name: model}), web))
        return httpx.AsyncClient(transport=transport, base_url="http://localhost", verify=False)

    def post(self, path, **request):
        return self.random.choice(self.ingresses).post(path, **request)

    async def ask(self):
        shared = [300 + self.random.randrange(2)] * self.random.randint(2, 20)
        prompts = [shared + [self.random.randrange(3, 500)] * n for n in (1, 9)]
        body = {"prompt": prompts, "echo": True, "logprobs": 0, "return_token_ids": True}
        body |= {"max_tokens": self.random.choice([0, 1, 12, 20]), "ignore_eos": True, "seed": 1}
        request = asyncio.ensure_future(self.post("/v1/completions", json=body))
        self.requests.append((request, len(self.models) - 1))
        await asyncio.wait([request], timeout=0.005)  # any order is a fair one

    async def run(self):
        self.replicas.grant(self.random.randint(1, 6))
        await asyncio.sleep(0.01)

    async def update(self, is_spoilt=False):
        part = self.random.choice(["", "", "k_proj", "norm", "lm_head"])
        self.uploads += 1
        later = trained(self.models[str(len(self.models) - 1)], self.uploads, part)
        tensors = {name: tensor for name, tensor in later.state_dict().items() if part in name}
        if is_spoilt:
            tensors["model.norm.weight"] = later.model.norm.weight.data / 0
        self.replicas.deaf = self.random.choice([None, *self.replicas.engines])
        await self.post(f"/v1/weights/{self.uploads}/0", content=save(tensors))
        reply = await self.post("/v1/weights", json={"update": str(self.uploads), "buckets": 1})
        self.replicas.deaf = None
        assert reply.status_code == (400 if is_spoilt else 200), reply.text
        if not is_spoilt:
            self.models[reply.json()["version"]] = later
            self.by_fingerprint[reply.json()["system_fingerprint"]] = reply.json()["version"]

    async def spoil(self):
        await self.update(is_spoilt=True)

    async def pause(self):
        mode = self.random.choice(["abort", "wait", "keep"])
        (await self.post("/pause", params={"mode": mode})).raise_for_status()

    async def resume(self):
        self.replicas.deaf = self.random.choice([None, *self.replicas.engines])
        (await self.post("/resume")).raise_for_status()
        self.replicas.deaf = None

    async def hang_up(self):
        if self.requests:
            request, _ = self.requests.pop(self.random.randrange(len(self.requests)))
            request.cancel()
            await asyncio.wait([request])

    async def kill(self):
        self.replicas.kill(self.random.randrange(2))

    async def cross(self):
        """Whatever the timing was so far, one generation runs across an update."""
        await self.finish()
        self.replicas.grant(3)
        body = {"prompt": [5, 6], "echo": True, "logprobs": 0, "return_token_ids": True}
        request = self.post("/v1/completions", json=body | {"ignore_eos": True, "seed": 1})
        self.requests.append((asyncio.ensure_future(request), 0))
        while all(engine._core.granted for engine in self.replicas.engines):  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        await self.update()
        await self.post("/pause", params={"mode": "keep"})
        # Its engine must find the end of the pause by itself, since no other job comes.
        [self.replicas.deaf] = [x for x in self.replicas.engines if x.stats.requests]
        await self.post("/resume")
        self.replicas.grant(10**9)
        await self.requests[-1][0]

    async def finish(self):
        await self.resume()
        self.replicas.grant(10**9)
        await asyncio.wait([request for request, _ in self.requests])
        while any(engine.stats.requests for engine in self.replicas.engines):  # noqa: ASYNC110
            await asyncio.sleep(0.001)  # for those that were hung up on

    def check(self, reply, oldest, seen):
        """`oldest` is the version whose update had returned when the request was sent."""
        for choice in reply["choices"]:
            spans, prompt = choice["weight_versions"], choice["prompt_token_ids"]
            drawn = [span["version"] for span in spans for _ in range(span["start"], span["end"])]
            first = drawn[0] if drawn else self.by_fingerprint[reply["system_fingerprint"]]
            names, ids = [first] * (len(prompt) - 1) + drawn, prompt + choice["token_ids"]
            assert names == sorted(names, key=int)
            assert int(first) >= oldest
            oracle = {name: token_logprobs(self.models[name], ids) for name in set(names)}
            expected = [oracle[name][place] for place, name in enumerate(names)]
            assert_close(choice["logprobs"]["token_logprobs"][1:], expected)
            seen.update(choices=1, crossed=len(spans) > 1)


@pytest.mark.parametrize("seed", range(2))
def test_every_token_has_the_numbers_of_its_version(tiny_folder, tmp_path, monkeypatch, seed):
    monkeypatch.setattr("logprobe_workers.engine.startup.loading.EngineCore", MeteredCore)
    trial, seen = Trial(tiny_folder, store := FolderStore(str(tmp_path)), seed), Counter()
    actions = trial.random.choices(list(ACTIONS), list(ACTIONS.values()), k=120) + ["kill"] * 2
    trial.random.shuffle(actions)

    async def play():
        for action in [*actions, "cross"]:
            await getattr(trial, action)()

    try:
        asyncio.run(asyncio.wait_for(play(), 300))
    finally:
        for engine in trial.replicas.engines:
            engine.close()
    for request, oldest in trial.requests:
        trial.check(request.result().raise_for_status().json(), oldest, seen)
    assert seen["choices"] > 40
    assert seen["crossed"] > 0
    # Old versions are freed.
    assert len(store.keys("model/contents/")) <= len(tiny_model().state_dict())
    assert not store.keys("model/buckets/") + store.keys("model/open/")
