"""`logprobe serve` starts, fails and stops cleanly."""

import socket

import pytest

from serve_app.cli import create_parser, read_arguments
from tests.support.server import assert_all_ended, launched, write_config
from workers.messages.errors import StartupError


def failure_line(server):
    assert server.process.wait(600) == 1
    lines = [line for line in server.output.splitlines() if line and not line.endswith("...")]
    assert len(lines) == 1, server.output
    return lines[0]


def test_sigterm_while_loading_leaves_nothing(tiny_folder):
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


def test_too_little_memory(tiny_folder):
    with launched(tiny_folder, "--cache-slots", 10**13) as server:
        assert failure_line(server).startswith("logprobe: Too little memory")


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
