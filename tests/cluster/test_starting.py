"""One `logprobe serve` with two tensor-parallel ranks, started in a user's project directory.

Its workers start as they do for users. Only the replacements in the last tests are forked.
"""

import ipaddress
import os
import pkgutil
import re
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import httpx
import huggingface_hub
import psutil
import pytest

import logprobe
from tests.support.adapters import save_adapter
from tests.support.forks import VARIABLE
from tests.support.http import Api, assert_same
from tests.support.models import tiny_model
from tests.support.oracle import assert_close, token_logprobs
from tests.support.server import (
    assert_all_ended,
    recording_proxy,
    running,
    wait_until,
)
from tests.support.serving import Scrape
from tests.support.trainer import GlooTrainer, trained

PROMPT = list(range(300, 340))
KEY = "wren-and-robin"
LOG_BYTES = 50_000


def is_loopback(address):
    parsed = ipaddress.ip_address(address.ip)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def commands_and_sockets(server):
    for process in [psutil.Process(server.process.pid), *server.descendants()]:
        with suppress(psutil.NoSuchProcess):
            yield " ".join(process.cmdline()), process.net_connections("inet")


@pytest.fixture(scope="module")
def project(tiny_folder, tmp_path_factory):
    """Has a model, and a module that must not be imported under the name of each installed one."""
    folder = tmp_path_factory.mktemp("project")
    trap = f"open({str(folder / 'imported')!r}, 'a').write(__name__)\nraise SystemExit(__file__)\n"
    for name in ("workers", "logprobe_workers", "serve_app", "logprobe"):
        (folder / name).mkdir()
        (folder / name / "__init__.py").write_text(trap)
    for module in pkgutil.iter_modules():
        (folder / f"{module.name}.py").write_text(trap)
    assert (folder / "tokenizers.py").exists()
    shutil.copytree(tiny_folder, folder / "model")
    (folder / "model/chat_template.jinja").rename(folder / "chat.jinja")
    return folder


@pytest.fixture(scope="module")
def merged(project):
    """The model with the project's adapter merged."""
    return save_adapter(tiny_model(), project / "adapters/tuned")


@pytest.fixture(scope="module")
def embedded(forks, project, merged, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with recording_proxy() as (proxy, heard):
        environment = proxy | {"HOME": str(home), "LOGPROBE_API_KEY": KEY}
        # The launcher must be quiet by itself, whatever surrounds the tests.
        environment |= {"RAY_USAGE_STATS_ENABLED": "1", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
        environment |= {"HF_HUB_OFFLINE": "0", "RAY_AUTH_TOKEN": ""}
        environment |= {"RAY_ROTATION_MAX_BYTES": str(LOG_BYTES), VARIABLE: str(project / "forks")}
        flags = ["--device", "cpu", "--cache-slots", 1024, "--served-model-name", "it's tiny"]
        flags += ["--tensor-parallel-size", 2, "--step-tokens", 16, "--chat-template", "chat.jinja"]
        flags += ["--lora-modules", "tuned=adapters/tuned", "--lora-root", "adapters"]
        flags += ["--weight-updates"]
        with running("model", *flags, environment=environment, directory=project) as server:
            server.home, server.heard, server.api = home, heard, with_key(server, "it's tiny")
            yield server


@pytest.fixture(scope="module")
def forked_replacements(project):
    (project / "forks").symlink_to(os.environ.get(VARIABLE, "nowhere"))


def with_key(server, model):
    api = Api(server.url, model)
    api.http.headers["authorization"] = f"Bearer {KEY}"
    return api


def ranks(server):
    """The engine's live processes, rank 0 first. Ray titles a process after its actor."""
    return [*server.titled(":engine-0"), *server.titled("ray::Follower")]


def assert_scores_exactly(api, prompt, model):
    choice = api.complete(prompt, echo=True, max_tokens=0, logprobs=1)
    assert_close(choice["logprobs"]["token_logprobs"][1:], token_logprobs(model, prompt))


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


def test_no_log_outgrows_its_bound(embedded):
    for _ in range(400):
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


def test_two_ranks_equal_one(embedded, local, tiny_folder):
    split = embedded.api
    assert split.http.get("/v1/models/it's tiny").json()["runner_reason"].endswith("over 2 ranks")
    assert_scores_exactly(split, PROMPT, tiny_folder)
    fields = {"prompt": [PROMPT, PROMPT[:25] + PROMPT[:4]], "echo": True, "logprobs": 3}
    fields |= {"max_tokens": 8, "n": 2, "seed": 5}
    replies = [api.post("/v1/completions", **fields)["choices"] for api in (split, local)]
    assert all(choice.pop("weight_versions") for choice in replies[0])
    assert_same(*replies)
    fields = {"max_tokens": 8, "temperature": 0, "logprobs": True, "top_logprobs": 2}
    choice = split.chat("Snow is", **fields)
    assert choice.pop("weight_versions")
    assert_same(choice, local.chat("Snow is", **fields))


def test_an_adapter_is_split_too(embedded, merged):
    embedded.api.send("/v1/load_lora_adapter", lora_name="later", lora_path="tuned")
    for name in ("tuned", "later"):
        assert_scores_exactly(with_key(embedded, name), PROMPT, merged)


def test_nothing_is_imported_from_the_current_directory(embedded, project):
    choice = embedded.api.complete("Snow is", structured_outputs={"regex": "(yes|no)"})
    assert choice["text"] in ("yes", "no")
    assert not (project / "imported").exists()


def test_a_client_that_names_no_model_gets_the_only_one(
    embedded, tiny_folder, loopback_only, monkeypatch
):
    # Offline, the client refuses loopback too. `loopback_only` still bars every other host.
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    with huggingface_hub.InferenceClient(embedded.url, token=KEY) as client:
        fields = {"details": True, "decoder_input_details": True, "max_new_tokens": 1}
        prefill = client.text_generation("Snow is white", **fields).details.prefill
    expected = token_logprobs(tiny_folder, [token.id for token in prefill])
    assert_close([token.logprob for token in prefill[1:]], expected)


def test_the_ranks_talk_over_loopback(embedded):
    sockets = [[c for c in rank.net_connections() if c.raddr] for rank in ranks(embedded)]
    assert {c.laddr for c in sockets[0]} & {c.raddr for c in sockets[1]}
    for connection in sockets[0] + sockets[1]:
        assert is_loopback(connection.raddr)
    listeners = [c for c in ranks(embedded)[1].net_connections() if c.status == psutil.CONN_LISTEN]
    assert listeners
    assert all(is_loopback(listener.laddr) for listener in listeners)


def test_a_gloo_trainer_updates_both_ranks(embedded):
    trainer = GlooTrainer(embedded.api)
    for model in (trained(tiny_model(), 1), tiny_model()):
        assert trainer.send(model.state_dict()).json()["success"]
        assert_scores_exactly(embedded.api, PROMPT, model)
    for rank in ranks(embedded):
        addresses = [c.laddr for c in rank.net_connections() if c.status == psutil.CONN_LISTEN]
        assert sum(not is_loopback(address) for address in addresses) <= 1  # Serve's own
    trainer.close()


def test_a_dead_rank_replaces_the_whole_replica(embedded, forked_replacements, merged):
    split, (leader, follower) = embedded.api, ranks(embedded)
    client = logprobe.connect(embedded.url, api_key=KEY)
    client.update_weights(later := trained(tiny_model(), 2))
    follower.kill()
    wait_until(lambda: leader not in ranks(embedded), what="rank 0 to end")
    wait_until(lambda: split.send("/v1/completions", prompt=PROMPT, max_tokens=1).is_success, 300)
    assert_scores_exactly(split, PROMPT[::-1], later)
    with client:
        client.update_weights(tiny_model())
    assert_scores_exactly(with_key(embedded, "tuned"), PROMPT, merged)
    assert len(ranks(embedded)) == 2
    assert not {leader, follower} & set(ranks(embedded))


def test_ready_tells_that_the_only_engine_is_gone(embedded, forked_replacements):
    def status(path):
        return Api(embedded.url).http.get(path).status_code

    assert status("/ready") == 200
    [place] = Scrape(embedded.api).select("engine_info")
    psutil.Process(int(place.labels["pid"])).kill()
    wait_until(lambda: status("/ready") == 503)
    assert status("/health") == 200
    wait_until(lambda: status("/ready") == 200, what="the replacement")
    assert Scrape(embedded.api).select("engine_info")[0].labels["pid"] != place.labels["pid"]


def test_ctrl_c_leaves_nothing_and_nothing_was_heard(embedded):
    processes = embedded.descendants()
    assert len(processes) >= 5
    os.killpg(embedded.process.pid, signal.SIGINT)  # a terminal signals the whole group
    assert embedded.process.wait(120) == 0
    assert_all_ended(processes)
    assert "Traceback" not in embedded.output
    assert embedded.heard == []
    assert list(embedded.home.iterdir()) == list(embedded.ray_folder.iterdir()) == []
