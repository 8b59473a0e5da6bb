"""`logprobe serve` starts, fails and stops cleanly."""

import json
import socket
from dataclasses import replace
from pathlib import Path

import pytest

from logprobe.cli import create_parser, read_arguments
from logprobe_workers.messages.errors import StartupError
from logprobe_workers.messages.reports import EngineInfo
from serve_app import build
from serve_app.cluster import private_ray
from serve_app.cluster.graph import build_graph
from serve_app.cluster.listener import SharedPort
from serve_app.cluster.terminal import describe
from serve_app.config_file import ApplicationOptions
from serve_app.settings import Settings
from tests.support.http import Api, free_port
from tests.support.server import assert_all_ended, launched, write_config


def failure_line(server):
    assert server.process.wait(600) == 1
    lines = [line for line in server.output.splitlines() if line and not line.endswith("...")]
    assert len(lines) == 1, server.output
    return lines[0]


def test_sigterm_while_loading_leaves_nothing(forks, tiny_folder):
    with launched(tiny_folder) as server:
        server.wait_for("Loading")
        processes = server.descendants()
        server.process.terminate()
        assert server.process.wait(120) == 0
        assert_all_ended(processes)


def test_a_wrong_model_name():
    with launched("nobody/no-such-model", environment={"HF_HUB_OFFLINE": "1"}) as server:
        assert "'nobody/no-such-model' is not a folder" in failure_line(server)


def test_a_busy_port(tiny_folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with launched(tiny_folder, port=port) as server:
            assert f"Cannot listen on 127.0.0.1:{port}" in failure_line(server)


def test_a_refused_start_leaves_nothing_and_a_crash_says_where_its_logs_are(forks, tiny_folder):
    port = free_port()
    with launched(tiny_folder, "--cache-slots", 10**13, port=port) as server:
        server.wait_for("Loading")
        assert Api(server.url).http.get("/ready").status_code == 503  # leaves the port in TIME_WAIT
        assert failure_line(server).startswith("logprobe: Too little memory")
        assert list(server.ray_folder.iterdir()) == []
    with launched(tiny_folder, port=port) as server:
        server.wait_for("Ready at")
        [raylet] = [process for process in server.descendants() if process.name() == "raylet"]
        raylet.kill()
        assert server.process.wait(120) == 1
        assert Path(server.output.rpartition("logs are in ")[2].strip(), "raylet.out").exists()


@pytest.mark.parametrize(
    ("application", "named"),
    [
        ({"route_prefix": "llm"}, "route_prefix"),
        ({"deployments": [{"name": "engine-0", "user_config": 1}]}, "user_config"),
        ({"runtime_env": "conda"}, "runtime_env"),
    ],
)
def test_what_a_config_cannot_have_is_named(tmp_path, application, named):
    (path := tmp_path / "c.yaml").write_text(json.dumps({"applications": [application]}))
    with pytest.raises(StartupError, match=named):
        arguments("--config", path)


@pytest.mark.parametrize(
    ("override", "counts"),
    [
        ({"num_replicas": 3}, (3, 3)),
        ({"autoscaling_config": {"min_replicas": 0}}, (0, 1)),
        ({"autoscaling_config": {"min_replicas": 2}}, (2, 2)),
        ({"num_replicas": "auto", "autoscaling_config": {"max_replicas": 4}}, (1, 4)),
    ],
)
def test_replica_counts_under_deployments_become_settings(override, counts):
    options = ApplicationOptions(
        deployments=[{"name": name} | override for name in ("engine-0", "ingress")]
    )
    settings = options.with_replica_counts(Settings(models=[{}], max_ingress_replicas=1))
    [model] = settings.models
    assert (model.min_replicas, model.most_replicas) == counts
    assert settings.max_ingress_replicas == counts[1]


def engine_with(**override):
    settings = Settings(models=[{"device": "cuda", "gpu_share": 0.5}])
    graph = build_graph(settings, port=SharedPort("", "", "/"), overrides={"engine-0": override})
    [(_, engine, _)] = graph._bound_deployment.init_args[1].values()
    return engine._bound_deployment


def test_an_engine_keeps_its_gpu_under_other_actor_options():
    options = engine_with(ray_actor_options={"memory": 9}).ray_actor_options
    assert options == {"num_cpus": 0, "num_gpus": 0.5, "memory": 9}


@pytest.mark.parametrize(
    "scaling", [{"max_replica": 2}, {"upscale_delay_s": -1, "max_replicas": 2}]
)
def test_a_wrong_autoscaling_config_is_named(scaling):
    with pytest.raises(StartupError, match=f"engine-0: .*{next(iter(scaling))}"):
        engine_with(autoscaling_config=scaling)


def arguments(*words):
    return read_arguments(create_parser().parse_args(["serve", *map(str, words)]))


def test_flags_override_the_config(tmp_path):
    config = write_config(tmp_path / "c.yaml", max_n=4, max_prompts=9, models=[{"model": "m"}])
    settings, host, port = arguments("--config", config, "--max-n", 5, "--dtype", "float16")
    assert (settings.max_n, settings.max_prompts, host, port) == (5, 9, "127.0.0.1", 8000)
    assert (settings.models[0].model, settings.models[0].dtype) == ("m", "float16")


def test_a_bad_setting_is_named(tmp_path):
    with pytest.raises(StartupError, match=r"^--max-model-len: .*integer"):
        arguments("--max-model-len", "many")
    with pytest.raises(StartupError, match=r"^max_modle_len: "):
        arguments("--config", write_config(tmp_path / "c.yaml", models=[{"max_modle_len": 5}]))


@pytest.mark.parametrize("stored", [True, False])
def test_a_config_of_format_1_opens_under_both_commands(tmp_path, caplog, monkeypatch, stored):
    monkeypatch.setattr(private_ray, "has_token_authentication", lambda: True)
    args = {"special_tokens_as_text": stored, "max_n": 4}
    launchers, _, _ = arguments("--config", write_config(tmp_path / "c.yaml", **args))
    rays = build(args)._bound_deployment.init_args[0]
    assert launchers == rays == Settings(max_n=4)
    # Only `false` asked for something that the server does not do.
    assert caplog.text.count("special_tokens_as_text is ignored") == (0 if stored else 2)
    with pytest.raises(SystemExit):
        arguments("--special-tokens-as-text")


def test_a_list_flag_that_is_given_twice_keeps_both(tmp_path):
    config = write_config(tmp_path / "c.yaml", allowed_hosts=["stored"])
    flags = ["--allowed-hosts", "a", "b", "--without", "head", "--allowed-hosts", "c"]
    settings, _, _ = arguments("--config", config, *flags, "--without", "sampler")
    assert settings.allowed_hosts == ["a", "b", "c"]
    assert list(settings.models[0].without) == ["head", "sampler"]


def test_the_start_up_line_names_a_quantisation():
    plain = EngineInfo("float32", "cpu", "packed", "", slots=8, window=8, contents="")
    lines = describe({"a": plain, "b": replace(plain, quantization="Q4_K_M")}).splitlines()
    expected = ["a: float32", "b: Q4_K_M weights, computed in float32"]
    assert [line.partition(" on cpu")[0] for line in lines] == expected
