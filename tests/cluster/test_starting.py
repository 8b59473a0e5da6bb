"""The two ways to start on one machine: both serve, and neither is heard outside it."""

import ipaddress
import os
import re
import secrets
import signal
import socketserver
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from tests.cluster.load import SCORING, check_scores, random_ids
from tests.support.http import Api, free_port
from tests.support.server import ROOT, START_SECONDS, Server, assert_all_ended, running, wait_until
from tests.support.serving import Scrape

KEY = "wren-and-robin"
LOG_BYTES = 100_000


@contextmanager
def recording_proxy():
    """Yields the environment that sends web traffic to it, and the first line of all it hears."""
    heard = []

    class Record(socketserver.StreamRequestHandler):
        def handle(self):
            heard.append(self.rfile.readline())

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Record) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_address[1]}"
        variables = {"http_proxy": url, "https_proxy": url, "no_proxy": "127.0.0.1,localhost"}
        try:
            yield variables | {name.upper(): value for name, value in variables.items()}, heard
        finally:
            server.shutdown()


def is_loopback(address):
    parsed = ipaddress.ip_address(address.ip)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def commands_and_sockets(server):
    for process in [psutil.Process(server.process.pid), *server.descendants()]:
        with suppress(psutil.NoSuchProcess):
            yield " ".join(process.cmdline()), process.net_connections("inet")


@pytest.fixture(scope="module")
def embedded(tiny_folder, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with recording_proxy() as (proxy, heard):
        environment = proxy | {"HOME": str(home), "LOGPROBE_API_KEY": KEY}
        # The launcher must be quiet by itself, whatever surrounds the tests.
        environment |= {"RAY_USAGE_STATS_ENABLED": "1", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
        environment |= {"HF_HUB_OFFLINE": "0", "RAY_AUTH_TOKEN": ""}
        environment["RAY_ROTATION_MAX_BYTES"] = str(LOG_BYTES)
        flags = ["--device", "cpu", "--cache-slots", 1024, "--served-model-name", "it's tiny"]
        with running(tiny_folder, *flags, environment=environment) as server:
            server.home, server.heard, server.api = home, heard, Api(server.url)
            server.api.http.headers["authorization"] = f"Bearer {KEY}"
            yield server


def test_the_terminal_shows_request_ids_and_nothing_else(embedded):
    answered = embedded.api.send("/v1/completions", prompt="kingfisher")
    refused = Api(embedded.url).send("/v1/completions", prompt="kingfisher")
    assert (answered.status_code, refused.status_code) == (200, 401)
    assert Scrape(embedded.api).total("engine_computed_tokens_total") > 0
    wait_until(lambda: refused.headers["x-request-id"] in embedded.output, what="the log line")
    _, _, *lines = embedded.output.partition("Ready at")[2].splitlines()
    assert [line.rpartition(" id=")[2] for line in lines] == [
        response.headers["x-request-id"] for response in (answered, refused)
    ]
    assert "kingfisher" not in embedded.output
    assert KEY not in embedded.output
    for file in filter(Path.is_file, embedded.ray_folder.rglob("*")):
        assert not re.search(f"kingfisher|{KEY}".encode(), file.read_bytes()), file


def test_the_printed_request_works(embedded):
    _, url, _, header, _, body = embedded.printed_request()
    headers = dict([header.replace("$LOGPROBE_API_KEY", KEY).split(": ")])
    reply = httpx.post(url, content=body, headers=headers, trust_env=False).json()
    assert reply["model"] == "it's tiny"
    assert len(reply["choices"][0]["logprobs"]["tokens"]) == 1


def test_a_request_id_may_hold_any_byte(embedded):
    response = embedded.api.http.post(
        "/tokenize", json={"prompt": "a"}, headers={"x-request-id": b"th\xe9"}
    )
    assert response.status_code == 200
    assert (b"x-request-id", b"th\xe9") in response.headers.raw
    assert Api(embedded.url).http.get("/-/healthz").text == "success"


def test_ready_tells_that_the_only_engine_is_gone(embedded):
    def status(path):
        return Api(embedded.url).http.get(path).status_code

    assert status("/ready") == 200
    [place] = Scrape(embedded.api).select("engine_info")
    psutil.Process(int(place.labels["pid"])).kill()
    wait_until(lambda: status("/ready") == 503)
    assert status("/health") == 200
    wait_until(lambda: status("/ready") == 200, what="the replacement")
    assert Scrape(embedded.api).select("engine_info")[0].labels["pid"] != place.labels["pid"]


def test_no_log_outgrows_its_bound(embedded):
    for _ in range(1000):
        embedded.api.http.get("/absent", headers={"x-request-id": "a" * 128})
    last = embedded.api.http.get("/absent").headers["x-request-id"]
    wait_until(lambda: last in embedded.output, what="the log line")
    logs = list((embedded.ray_folder / "session_latest/logs").rglob("*.*"))
    assert any(log.name.startswith("worker") and ".1" in log.name for log in logs)
    assert max(log.stat().st_size for log in logs if log.is_file()) <= LOG_BYTES + 10_000


def test_the_embedded_ray_stays_on_this_machine(embedded):
    exposed = []
    for command, sockets in commands_and_sockets(embedded):
        assert "dashboard/" not in command.partition(" --")[0]  # neither its head nor its agent
        assert all(is_loopback(socket.raddr) for socket in sockets if socket.raddr), command
        listening = [socket.laddr for socket in sockets if socket.status == psutil.CONN_LISTEN]
        exposed += [command for address in listening if not is_loopback(address)]
    assert len(exposed) == len(set(exposed)) <= 3
    assert all(command.startswith("ray::ServeReplica") for command in exposed), exposed
    [raylet] = [process for process in embedded.descendants() if process.name() == "raylet"]
    assert raylet.environ()["RAY_AUTH_MODE"] == "token"
    assert len(raylet.environ()["RAY_AUTH_TOKEN"]) == 64


def test_other_users_cannot_read_ray_s_logs(embedded):
    logs = filter(Path.is_file, (embedded.ray_folder / "session_latest/logs").rglob("*"))
    assert {log.stat().st_mode & 0o077 for log in logs} == {0}


def test_replicas_are_not_nicer_than_their_launcher(embedded):
    assert {process.nice() for process in embedded.descendants()} == {os.nice(0)}


def test_ctrl_c_leaves_nothing_and_nothing_was_heard(embedded):
    processes = embedded.descendants()
    assert len(processes) >= 5
    os.killpg(embedded.process.pid, signal.SIGINT)  # a terminal signals the whole group
    assert embedded.process.wait(120) == 0
    assert_all_ended(processes)
    assert "Traceback" not in embedded.output
    assert embedded.heard == []
    assert list(embedded.home.iterdir()) == list(embedded.ray_folder.iterdir()) == []


def test_serve_run_serves_config_yaml(tiny_folder, tmp_path):
    """Also the only test of Ray's default handles, with routers on a thread of their own."""
    config, port = yaml.safe_load((ROOT / "config.yaml").read_text()), free_port()
    config["http_options"]["port"] = port
    arguments = config["applications"][0]["args"]
    arguments["max_ingress_replicas"] = 2
    arguments["models"][0] |= {"model": tiny_folder, "cache_slots": 8192, "max_replicas": 2}
    config["applications"][0]["deployments"] = [
        {
            "name": "ingress",
            "ray_actor_options": {"num_cpus": 0},
            "autoscaling_config": {"min_replicas": 2, "max_replicas": 2},
        }
    ]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}\n")
    command = [Path(sys.executable).with_name("serve"), "run", "--address", "local"]
    with recording_proxy() as (proxy, heard):
        environment = proxy | {  # as in docs/deployment.md
            "HOME": str(tmp_path),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",  # for a busy machine
        }
        server = Server([*command, tmp_path / "config.yaml"], port, tmp_path / "log", environment)
        try:
            api = Api(server.url)

            def has_two_ingresses():
                assert server.process.poll() is None, server.output
                with suppress(httpx.TransportError):
                    is_up = api.http.get("/health").status_code == 200
                    return is_up and len(Scrape(api).select("backlog_requests")) == 2

            wait_until(has_two_ingresses, START_SECONDS, "the ingress replicas")
            prompts = ["The wren sings", *(random_ids(seed, 200) for seed in range(15))]
            with ThreadPoolExecutor() as pool:
                replies = pool.map(
                    lambda _: api.post("/v1/completions", prompt=prompts, **SCORING), range(6)
                )
            for reply in replies:
                check_scores(tiny_folder, prompts, reply)
            for name, value in {"host": "evil.example", "origin": "https://evil.example"}.items():
                assert api.http.get("/v1/models", headers={name: value}).status_code == 403
            streamed = api.complete_streamed("The", max_tokens=9, ignore_eos=True, logprobs=0)
            assert len(streamed["logprobs"]["tokens"]) == 9
            counted = {"route": "/v1/completions", "status": "200"}
            wait_until(lambda: Scrape(api).total("requests_total", **counted) == 7)
        finally:
            server.stop()
    assert heard == []
