"""A server beyond loopback has a key. Nothing here starts Ray, or listens beyond loopback."""

import asyncio
import pickle
import re

import pytest
import yaml

from logprobe.cli import main
from logprobe_workers.messages.errors import StartupError
from serve_app.cluster import launcher, port, private_ray, quiet_ray
from serve_app.cluster.ingress import Ingress
from serve_app.settings import KEY_VARIABLE, Settings, is_loopback
from tests.support.http import free_port


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "")


@pytest.fixture
def launch(tiny_folder, monkeypatch):
    """Returns the settings that `logprobe serve` would deploy, and what it would print."""

    def launch(*flags, on_loopback=False):
        runs = []
        monkeypatch.setattr(port, "is_loopback", lambda _: on_loopback)
        monkeypatch.setattr(quiet_ray, "prepare", lambda: None)
        monkeypatch.setattr(launcher, "_handle_stop_signals", lambda _: None)
        monkeypatch.setattr(launcher, "_run", lambda *arguments: runs.append(arguments))
        assert main(["serve", tiny_folder, "--port", str(free_port()), *map(str, flags)]) == 0
        [(settings, _, _, invitation)] = runs
        return settings, invitation

    return launch


def test_beyond_loopback_a_key_is_made_printed_once_and_kept_from_ray(launch, monkeypatch):
    settings, invitation = launch()
    [key] = re.findall(f"export {KEY_VARIABLE}=(\\w{{48}})\n", invitation)
    assert settings.key.get_secret_value() == key
    assert invitation.count(key) == 1
    assert f"Bearer ${KEY_VARIABLE}" in invitation
    assert key.encode() not in pickle.dumps(settings)
    monkeypatch.setenv(KEY_VARIABLE, "")
    assert key not in launch()[1]


def test_no_key_is_made_on_loopback_or_when_none_is_wanted(launch):
    for settings, invitation in launch(on_loopback=True), launch("--allow-keyless"):
        assert settings.key is None
        assert KEY_VARIABLE not in invitation


@pytest.mark.parametrize("flags", [(), ("--allow-keyless",)])
def test_a_given_key_is_kept_and_not_printed(launch, flags):
    settings, invitation = launch("--api-key", "s3cret", *flags)
    assert settings.key.get_secret_value() == "s3cret"
    assert "s3cret" not in invitation
    assert "export" not in invitation


GIVEN = {"runtime_env": {"env_vars": {KEY_VARIABLE: "s3cret"}}}


@pytest.mark.parametrize(
    "application", [GIVEN, {"deployments": [{"name": "ingress", "ray_actor_options": GIVEN}]}]
)
def test_no_key_is_made_that_a_runtime_env_would_replace(launch, tmp_path, application):
    (tmp_path / "c.yaml").write_text(yaml.safe_dump({"applications": [application]}))
    _, invitation = launch("--config", tmp_path / "c.yaml")
    assert "export" not in invitation
    assert "Bearer" in invitation


@pytest.mark.parametrize(
    ("host", "settings", "refusal"),
    [
        ("0.0.0.0", {}, f"{KEY_VARIABLE}.*allow_keyless"),
        ("0.0.0.0", {"api_key": "wren"}, "RAY_AUTH_MODE"),
        ("0.0.0.0", {"allow_keyless": True}, "RAY_AUTH_MODE"),
        ("127.0.0.1", {}, "RAY_AUTH_MODE"),
    ],
)
def test_an_ingress_under_serve_needs_a_key_and_then_a_token(monkeypatch, host, settings, refusal):
    monkeypatch.setattr(private_ray, "http_host", lambda: host)
    monkeypatch.setattr(private_ray, "has_token_authentication", lambda: False)
    ingress = type("Unfinalised", (), {})()  # Serve awaits the real one's `__del__`
    with pytest.raises(StartupError, match=refusal):
        asyncio.run(Ingress.__init__(ingress, Settings(**settings), {}))


def test_which_addresses_are_loopback():
    assert all(map(is_loopback, ["127.0.0.1", "127.1.2.3", "::1", "::ffff:127.0.0.1", "localhost"]))
    assert not any(map(is_loopback, ["0.0.0.0", "::", "", "10.0.0.1", "wren"]))
