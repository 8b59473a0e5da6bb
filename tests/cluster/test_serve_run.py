"""Ray's own `serve run` serves config.yaml, and is not heard outside this machine."""

import secrets
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import yaml

from tests.cluster.load import SCORING, check_scores, random_ids
from tests.support.http import Api, free_port
from tests.support.server import ROOT, START_SECONDS, Server, recording_proxy, wait_until
from tests.support.serving import Scrape


def test_serve_run_serves_config_yaml(forks, tiny_folder, tmp_path):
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
