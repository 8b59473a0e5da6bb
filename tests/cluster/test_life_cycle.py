"""One `logprobe serve --config` with two engines, from its start to the next on the same port."""

import itertools
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psutil
import pytest
import yaml

from tests.cluster.load import SCORING, check_scores, random_ids
from tests.support.adapters import save_adapter
from tests.support.http import Api, free_port
from tests.support.models import tiny_model
from tests.support.oracle import assert_close, token_logprobs
from tests.support.server import assert_all_ended, is_alive, launched, wait_until
from tests.support.serving import Scrape, open_request

ROUTE, PREFIX = "/v1/completions", "/llm"
LARGE = {"prompt": [5, 6], "max_tokens": 250, "logprobs": 250, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def config(tiny_folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("life") / "config.yaml"
    model = {"model": tiny_folder, "device": "cpu", "cache_slots": 40_000, "threads": 1}
    model |= {"min_replicas": 2, "max_tokenizer_replicas": 2, "upscale_delay": 0}
    application = {
        "route_prefix": PREFIX,
        "runtime_env": {"env_vars": {"WREN": "sings"}},
        "args": {"models": [model], "max_ingress_replicas": 2, "max_reported_values": 10**7},
        "deployments": [
            {"name": "tokenizer-0", "autoscaling_config": {"target_ongoing_requests": 2}}
        ],
    }
    application["args"]["lora_root"] = str(path.parent)
    path.write_text(yaml.safe_dump({"applications": [application], "grpc_options": {"port": 1}}))
    return path


@pytest.fixture(scope="module")
def port():
    return free_port()


@pytest.fixture(scope="module")
def server(forks, config, port):
    with launched("--config", config, port=port) as server:
        server.wait_for("Loading")
        server.early = httpx.get(f"{server.url}{PREFIX}/ready", trust_env=False)
        server.wait_for("Ready at")
        yield server


@pytest.fixture
def api(server):
    return Api(server.url + PREFIX)


def test_the_config_is_honoured_or_named(server, api):
    assert server.early.status_code == 503
    assert any(worker.environ().get("WREN") == "sings" for worker in server.descendants())
    bare = Api(server.url).http
    assert bare.get("/health").status_code == 404
    assert api.http.get("/health", headers={"host": "evil.example"}).status_code == 403
    assert bare.get("/-/routes").json() == {PREFIX: "logprobe"}
    assert server.printed_request()[1] == f"{server.url}{PREFIX}{ROUTE}"
    assert "ignores the config's grpc_options.\n" in server.output


@pytest.fixture(scope="module")
def check_adapter(server, config):
    """It is loaded while serving, and its files are gone before any later process starts."""
    merged, seeds = save_adapter(tiny_model(), config.parent / "tuned"), itertools.count(1000)
    loading = {"lora_name": "tuned", "lora_path": "tuned"}
    Api(server.url + PREFIX).send("/v1/load_lora_adapter", **loading).raise_for_status()
    shutil.rmtree(config.parent / "tuned")

    def check():
        prompts = [random_ids(next(seeds), 200) for _ in range(12)]  # enough for both engines
        sequences = [{"ids": prompt} for prompt in prompts]
        reply = Api(server.url + PREFIX, "tuned").post("/v1/logprobs", sequences=sequences)
        assert_close(reply["logprobs"], [x for own in prompts for x in token_logprobs(merged, own)])

    return check


def test_an_adapter_is_loaded_while_serving(check_adapter):
    check_adapter()


def test_a_stream_that_is_not_read_stops_its_engine(api):
    def generated():
        return Scrape(api).total("engine_generated_tokens_total")

    def is_paused():
        scrape = Scrape(api)
        return generated() > before and not scrape.total("engine_pinned_slots")

    before = generated()
    with open_request(api, PREFIX + ROUTE, **LARGE, n=128):
        wait_until(lambda: is_paused() and is_paused(), what="the pause")
        assert generated() - before < 128 * 250 / 2
        assert Scrape(api).total("engine_requests") == 1
    wait_until(lambda: not Scrape(api).total("engine_requests"))


def test_load_adds_an_ingress_and_a_tokenizer(server, api):
    [tokenizer] = server.titled(":tokenizer-0")
    with ThreadPoolExecutor(6) as pool:
        tokenizer.suspend()  # its calls pile up, as under load
        try:
            calls = [pool.submit(api.post, "/tokenize", prompt="The wren") for _ in range(6)]
            wait_until(lambda: len(server.titled(":tokenizer-0")) == 2, what="a tokenizer")
        finally:
            tokenizer.resume()
    assert all(call.result()["tokens"] for call in calls)
    assert is_alive(tokenizer), "the second is no replacement"
    with ExitStack() as uploads:  # requests count from before their bodies are read
        for _ in range(150):
            connection = uploads.enter_context(socket.create_connection(server.address))
            connection.sendall(
                f"POST {PREFIX}{ROUTE} HTTP/1.1\r\nContent-Length: 9\r\n\r\n".encode()
            )
        wait_until(lambda: len(Scrape(api).select("backlog_requests")) == 2, what="an ingress")


def test_both_ingresses_send_a_prefix_to_one_engine(server, api, tiny_folder):
    headers, seeds = [random_ids(seed, 200) for seed in range(6)], itertools.count(100)

    def score(header):
        prompt = header + random_ids(next(seeds), 5)
        check_scores(tiny_folder, [prompt], api.post(ROUTE, prompt=prompt, **SCORING))

    before = Scrape(api).total("engine_computed_tokens_total")
    for order, asleep in zip((1, -1), server.titled(":ingress"), strict=True):
        asleep.suspend()
        try:
            api.http.close()
            api = Api(api.url)  # a new connection, which only the other can take
            for header in headers[::order]:
                score(header)
        finally:
            asleep.resume()
        Scrape(api)  # both have answered, so the sleeper has heard the news
    assert Scrape(api).total("engine_computed_tokens_total") - before <= 6 * (200 + 2 * 5)


def test_a_frozen_engine_is_replaced_and_its_work_moves(server, api, tiny_folder):
    frozen = server.titled(":engine-0")[0]
    frozen.suspend()
    assert api.http.get("/ready").status_code == 200
    prompts = [random_ids(seed, 200) for seed in range(200, 230)]
    check_scores(tiny_folder, prompts, api.post(ROUTE, prompt=prompts, **SCORING))
    wait_until(lambda: Scrape(api).total("replicas") == 2, what="the replacement")
    wait_until(lambda: not is_alive(frozen), 30, "Ray to kill the frozen one")


def test_the_adapter_reaches_later_replicas_and_outlives_the_first(server, api, check_adapter):
    def computed():
        return Scrape(Api(api.url)).by_replica("engine_computed_tokens_total")

    before = computed()
    first = min(server.titled(":ingress"), key=psutil.Process.create_time)
    first.kill()
    wait_until(lambda: not is_alive(first))
    check_adapter()
    after = computed()
    assert [after[name] > before[name] for name in before] == [True, True]


def test_sigterm_lets_running_work_finish_and_takes_no_more(server, api):
    processes = server.descendants()
    with api.http.stream("POST", ROUTE, json=LARGE | {"n": 16}) as stream:
        server.process.terminate()
        wait_until(lambda: all(api.http.get("/ready").status_code == 503 for _ in range(9)))
        assert api.refusal(ROUTE, 503, prompt="The")["code"] == "shutting_down"
        assert server.process.poll() is None
        assert stream.read().count(b'"finish_reason":"length"') == 16
    assert server.process.wait(120) == 0
    assert_all_ended(processes)
    assert "cut off" not in server.output


def test_the_port_is_free_at_once_and_a_killed_launcher_leaves_no_process(server, config, port):
    server.stop()
    with launched("--config", config, "--min-replicas", 1, port=port) as again:
        again.wait_for("Ready at")
        assert Api(again.url + PREFIX).complete("The", max_tokens=1)["finish_reason"]
        processes = again.descendants()
        again.process.kill()
        wait_until(lambda: not any(map(is_alive, processes)), 60, "every process to end")
