"""One cluster of four nodes. The tests leave it as they found it, except the last five."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import httpx
import psutil
import pytest

import logprobe
from tests.cluster.driver import driven_cluster
from tests.cluster.load import SCORING, Stream, check_scores, random_ids, scoring_load
from tests.support.adapters import save_adapter
from tests.support.http import Api, free_port
from tests.support.local import local_server
from tests.support.models import tiny_model
from tests.support.oracle import assert_close, token_logprobs
from tests.support.server import wait_until
from tests.support.serving import Scrape, open_request
from tests.support.trainer import GlooTrainer, assert_serves, trained

ROUTE = "/v1/completions"
PAIR, ELASTIC = "engine-0", "engine-1"


@pytest.fixture(scope="module")
def folder(tiny_folder, tmp_path_factory):
    return shutil.copytree(tiny_folder, tmp_path_factory.mktemp("cluster") / "model")


@pytest.fixture(scope="module")
def settings(folder):
    common = {"model": str(folder), "cache_slots": 16384, "threads": 1}
    pair = {"served_model_name": "pair", "min_replicas": 2, "step_timeout": 8}
    pair["weight_updates"] = True
    elastic = {"served_model_name": "elastic", "min_replicas": 0, "max_replicas": 2}
    elastic |= {"gpu_share": 0.5, "max_model_len": 255, "target_backlog_tokens": 4000}
    elastic |= {"upscale_delay": 0, "downscale_delay": 4}
    for seed, name in enumerate("ab"):
        save_adapter(tiny_model(), folder.parent / name, seed)
    pair["lora_modules"] = [f"tuned={folder.parent / 'a'}"]
    own = {"log_requests": "errors", "lora_root": str(folder.parent)}
    return {"models": [common | pair, common | elastic]} | own


@pytest.fixture(scope="module")
def port():
    return free_port()


@pytest.fixture(scope="module")
def cluster(forks, settings, port):
    with driven_cluster(port, gpus_by_node=[2, 2, 2]) as driver:
        driver.deploy(settings)
        yield driver


@pytest.fixture
def pair(cluster, port):
    api = Api(f"http://127.0.0.1:{port}", "pair")
    wait_for_replicas(api, 2)
    return api


@pytest.fixture
def elastic(cluster, port):
    return Api(f"http://127.0.0.1:{port}", "elastic")


def engines(api, name):
    return Scrape(api).by_replica(f"engine_{name}", model=api.model)


def wait_for_replicas(api, count):
    """The replicas' ids."""
    seen = []

    def is_reached():
        seen[:] = engines(api, "slots")
        return len(seen) == count

    wait_until(is_reached, 300, f"{count} replicas")
    return seen


def computed_by(api, work):
    before = engines(api, "computed_tokens_total")
    work()
    after = engines(api, "computed_tokens_total")
    return [after[replica] - before[replica] for replica in before]


def streams_on_both(api, seed):
    streams = [Stream(api, seed + place) for place in range(2)]
    assert list(engines(api, "requests").values()) == [1, 1]
    return streams


def wait_for_backlog_on_both(api):
    wait_until(lambda: min(engines(api, "backlog_tokens").values()) > 2000, what="a backlog")


def is_draining(cluster, deployment):
    return any(replica["state"] == "STOPPING" for replica in cluster.replicas(deployment).values())


def batch(seed, count=60):
    return [random_ids(seed + place, 200) for place in range(count)]


def test_each_model_has_its_own_settings(cluster, pair):
    cards = pair.http.get("/v1/models").json()["data"]
    windows = {card["id"]: card["max_model_len"] for card in cards}
    assert windows == {"pair": 256, "elastic": 255, "tuned": 256}
    assert [cluster.resources(name)["GPU"] for name in (PAIR, ELASTIC)] == [1, 0.5]
    assert pair.refusal(ROUTE, model=None, prompt=[5])["param"] == "model"


def test_two_replicas_land_on_different_gpus(pair):
    places = [sample.labels for sample in Scrape(pair).select("engine_info", model="pair")]
    assert all(place["gpus"].isdecimal() for place in places)
    assert len({(place["node"], place["gpus"]) for place in places}) == 2


def test_interleaved_headers_are_each_computed_on_one_replica(pair, tiny_folder):
    opening = random_ids(0, 20)
    headers = [opening + random_ids(seed, 200) for seed in range(1, 5)]
    # In this order, taking turns would bring every header to both replicas.
    prompts = [headers[(at + at // 4) % 4] + random_ids(10 + at, 6) for at in range(48)]

    def score_all(api):
        with ThreadPoolExecutor(8) as pool:
            replies = list(pool.map(lambda ids: api.post(ROUTE, prompt=ids, **SCORING), prompts))
        for prompt, reply in zip(prompts, replies, strict=True):
            check_scores(tiny_folder, [prompt], reply)

    with local_server(tiny_folder) as single:
        score_all(single)
        alone = single.workers.engine.stats.computed_tokens
    computed = computed_by(pair, lambda: score_all(pair))
    print(f"tokens computed: {computed} by two replicas, {alone} by one")
    assert sum(computed) <= 1.3 * alone
    assert min(computed) >= 0.2 * alone


def test_one_batch_uses_both_replicas_and_finds_its_cache_again(pair, tiny_folder):
    headers = [random_ids(100 + seed, 150) for seed in range(6)]
    prompts = [headers[at % 6] + random_ids(200 + at, 30) for at in range(90)]

    def score():
        check_scores(tiny_folder, prompts, pair.post(ROUTE, prompt=prompts, **SCORING))

    computed = computed_by(pair, score)
    assert sum(computed) <= 6 * 150 + 90 * 30
    assert min(computed) >= 0.4 * sum(computed)
    assert sum(computed_by(pair, score)) <= len(prompts)


@pytest.mark.parametrize("model", ["pair", "tuned"])
def test_both_replicas_give_the_same_bits_generated_or_echoed(pair, model):
    def ask(prompts, **fields):
        body = {"model": model, "prompt": prompts, "logprobs": 3, "return_token_ids": True}
        return pair.post(ROUTE, **body | fields)["choices"]

    def numbers(choice):
        return [choice["logprobs"][key][-12:] for key in ("token_logprobs", "top_logprobs")]

    prompts, sampled = batch(3000, 12), {"max_tokens": 12, "ignore_eos": True, "seed": 5}
    together = []
    assert min(computed_by(pair, lambda: together.extend(ask(prompts, **sampled)))) > 0
    sequences = [a + b["token_ids"] for a, b in zip(prompts, together, strict=True)]
    with ThreadPoolExecutor(4) as pool:

        def again(number):
            salt = {"cache_salt": f"{model} {number}"}  # a cold cache, on either replica
            [alone] = ask([prompts[number % 2]], **sampled, **salt)
            assert alone["token_ids"] == together[number % 2]["token_ids"]
            assert numbers(alone) == numbers(together[number % 2])

        assert min(computed_by(pair, lambda: list(pool.map(again, range(16))))) > 0
    for salt in ({}, {"cache_salt": "echo"}):
        echoed = ask(sequences[::-1], echo=True, max_tokens=0, **salt)[::-1]
        assert list(map(numbers, echoed)) == list(map(numbers, together))
    assert pair.http.get(f"/v1/models/{model}").json()["same_bits"]


@pytest.mark.parametrize(
    ("stream", "headers"),
    [(True, []), (False, []), (False, ["x-request-disconnect-disabled: ?1"])],
)
def test_a_hang_up_frees_the_work_of_every_part(cluster, pair, stream, headers):
    replicas = wait_for_replicas(pair, 2)
    cluster.slow_down(PAIR, replicas)
    fields = {"prompt": [random_ids(seed, 4) for seed in range(12)], "max_tokens": 250}
    with open_request(pair, ROUTE, headers, **fields, ignore_eos=True, stream=stream):
        wait_until(lambda: min(engines(pair, "requests").values()) == 1)
        steps = engines(pair, "steps_total")
    wait_until(lambda: not any(engines(pair, "requests").values()))
    cluster.speed_up(PAIR, replicas)
    assert all(now - steps[replica] <= 5 for replica, now in engines(pair, "steps_total").items())
    assert not any(engines(pair, "pinned_slots").values())


def test_a_gloo_trainer_updates_both_replicas(pair):
    def assert_both_serve(model):
        def score():
            reply = pair.post(ROUTE, prompt=prompts, **SCORING)
            for prompt, choice in zip(prompts, reply["choices"], strict=True):
                assert_close(
                    choice["logprobs"]["token_logprobs"][1:], token_logprobs(model, prompt)
                )

        assert min(computed_by(pair, score)) > 0

    prompts, trainer = batch(5000, 12), GlooTrainer(pair)
    for model in (trained(tiny_model(), 1), tiny_model()):
        assert trainer.send(model.state_dict()).json()["success"]
        assert not any(engines(pair, "cached_slots").values())  # neither waits for its next job
        assert_both_serve(model)
    trainer.close()


def test_scaling_from_zero_to_two_and_back_fails_no_request(cluster, elastic, tiny_folder):
    wait_until(lambda: not cluster.replicas(ELASTIC), 300, "the idle model to be freed")
    for _ in range(30):
        assert Scrape(elastic).select("replicas", model="elastic")[0].value == 0
        assert elastic.http.get("/health").status_code == 200
    assert cluster.target(ELASTIC) == 0

    with scoring_load(elastic, tiny_folder, clients=1), ThreadPoolExecutor() as pool:
        first = wait_for_replicas(elastic, 1)
        cluster.slow_down(ELASTIC, first, 3)
        # Far fewer requests than the target, so only their tokens can call for a replica.
        prompts = batch(1000, 150)
        large = pool.submit(elastic.post, ROUTE, prompt=prompts, **SCORING)
        both = wait_for_replicas(elastic, 2)
        cluster.slow_down(ELASTIC, set(both) - set(first))
        on_second = Stream(elastic, 1)
        cluster.speed_up(ELASTIC, first)
        reply = large.result()
        cluster.slow_down(ELASTIC, first)
        on_first = Stream(elastic, 2)
        assert min(engines(elastic, "requests").values()) >= 1

        wait_for_replicas(elastic, 1)
        assert is_draining(cluster, ELASTIC)
        cluster.speed_up(ELASTIC, both)
        assert [on_first.ending(), on_second.ending()] == ["length", "length"]
    check_scores(tiny_folder, prompts, reply)


def test_a_killed_engine_loses_only_its_streams(cluster, pair, tiny_folder):
    victim, survivor = replicas = wait_for_replicas(pair, 2)
    retries = Scrape(pair).total("retries_total")
    cluster.slow_down(PAIR, replicas)
    streams, prompts = streams_on_both(pair, 10), batch(2000)
    with scoring_load(pair, tiny_folder), ThreadPoolExecutor() as pool:
        large = pool.submit(pair.post, ROUTE, prompt=prompts, **SCORING)
        wait_for_backlog_on_both(pair)
        steps = engines(pair, "steps_total")[victim]
        wait_until(lambda: engines(pair, "steps_total")[victim] > steps + 1)  # some reports are in
        psutil.Process(cluster.replicas(PAIR)[victim]["pid"]).kill()
        cluster.speed_up(PAIR, [survivor])
        check_scores(tiny_folder, prompts, large.result())
    assert sorted(stream.ending() for stream in streams) == ["length", "replica_lost"]
    assert Scrape(pair).total("retries_total") > retries


def test_requests_wait_for_a_killed_tokenizer_s_replacement(cluster, pair, tiny_folder):
    [(victim, replica)] = cluster.replicas("tokenizer-0").items()
    with scoring_load(pair, tiny_folder):
        stream = Stream(pair, 20)
        psutil.Process(replica["pid"]).kill()
        assert stream.ending() == "length"
    assert victim not in cluster.replicas("tokenizer-0")


def test_a_stuck_engine_is_replaced_and_its_work_moves(cluster, pair, tiny_folder):
    victim, _ = wait_for_replicas(pair, 2)
    cluster.slow_down(PAIR, [victim], 3600)
    prompts = batch(3000, 20)
    check_scores(tiny_folder, prompts, pair.post(ROUTE, prompt=prompts, **SCORING))
    wait_until(lambda: victim not in cluster.replicas(PAIR), what="the stuck replica to go")


@pytest.mark.parametrize("fault", ["kill_node", "freeze_node"])
def test_a_lost_node_loses_only_its_streams(cluster, pair, tiny_folder, fault):
    nodes = {name: replica["node_id"] for name, replica in cluster.replicas(PAIR).items()}
    replicas = wait_for_replicas(pair, 2)
    node = nodes[replicas[0]]
    survivors = [replica for replica in replicas if nodes[replica] != node]
    cluster.slow_down(PAIR, replicas)
    streams, prompts = streams_on_both(pair, 30), batch(4000 + 100 * len(fault))
    with scoring_load(pair, tiny_folder), ThreadPoolExecutor() as pool:
        large = pool.submit(pair.post, ROUTE, prompt=prompts, **SCORING)
        wait_for_backlog_on_both(pair)
        getattr(cluster, fault)(node)
        cluster.speed_up(PAIR, survivors)
        check_scores(tiny_folder, prompts, large.result())
    endings = sorted(stream.ending() for stream in streams)
    assert endings == ["length"] * len(survivors) + ["replica_lost"] * (2 - len(survivors))


def test_an_update_restarts_only_what_it_concerns(cluster, pair, settings, tiny_folder):
    def running():
        return {name: set(cluster.replicas(name)) for name in ("ingress", "tokenizer-0", PAIR)}

    def tuned():
        return pair.post("/v1/logprobs", model="tuned", sequences=[{"ids": [1, 300]}])["logprobs"]

    configured, replacing = tuned(), {"lora_name": "tuned", "lora_path": "b", "load_inplace": True}
    pair.send("/v1/load_lora_adapter", **replacing).raise_for_status()
    replaced = tuned()
    before, [first, _] = running(), settings["models"]
    changed = first | {"max_replicas": 3, "step_timeout": 30, "target_requests": 99}
    with scoring_load(pair, tiny_folder):
        cluster.deploy(settings | {"models": [changed], "max_n": 3})
        wait_until(lambda: not running()["ingress"] & before["ingress"], what="the new ingress")
    assert [name for name, now in running().items() if now != before[name]] == ["ingress"]
    assert pair.refusal(ROUTE, prompt=[5], n=4)["param"] == "n"
    assert tuned() == pytest.approx(replaced, abs=2e-4)
    assert tuned() != pytest.approx(configured, abs=0.01)
    pair.send("/v1/unload_lora_adapter", lora_name="tuned").raise_for_status()


def test_an_update_drains_streams_and_fails_no_request(cluster, pair, settings, tiny_folder):
    old = wait_for_replicas(pair, 2)
    cluster.slow_down(PAIR, old)
    streams = streams_on_both(pair, 40)
    smaller = settings["models"][0] | {"cache_slots": 8192, "min_replicas": 1, "gpu_share": 0.5}
    with scoring_load(pair, tiny_folder):
        # A new ingress waits for its build's first engine, and that for the old ones to drain. So
        # the ingress is replaced first, and then both drain at once.
        for name, model in (("ingress", settings["models"][0]), (PAIR, smaller)):
            cluster.deploy(settings | {"models": [model]}, False)
            wait_until(partial(is_draining, cluster, name), 300, f"{name} to drain")
        cluster.speed_up(PAIR, old)
        assert [stream.ending() for stream in streams] == ["length", "length"]
        wait_until(lambda: list(engines(pair, "slots").values()) == [8192], 300, "the new engine")
    assert [card["id"] for card in pair.http.get("/v1/models").json()["data"]] == ["pair"]


def test_changed_files_are_refused_even_after_every_replica_is_lost(cluster, port, folder):
    api, path = Api(f"http://127.0.0.1:{port}", "pair"), folder / "generation_config.json"
    with logprobe.connect(api.url) as client:  # the replacements must find these weights too
        client.update_weights(later := trained(tiny_model(), 2))
    before, text = api.post(ROUTE, prompt="The", seed=1), path.read_text()
    path.write_text('{"eos_token_id": 5}')
    for name in ("ingress", "tokenizer-0", PAIR):
        for replica in cluster.replicas(name).values():
            with suppress(psutil.NoSuchProcess):
                psutil.Process(replica["pid"]).kill()
    refusal = "changed after the server started"
    wait_until(lambda: refusal in cluster.message(PAIR), 300, "the engine's refusal")
    path.write_text(text)

    def is_up():
        with suppress(httpx.TransportError):
            return api.http.get("/health").status_code == 200

    wait_until(is_up, 300, "the replacements")
    after = api.post(ROUTE, prompt="The", seed=1)
    for field in ("choices", "system_fingerprint"):
        assert after[field] == before[field]
    assert_serves(api, later)
