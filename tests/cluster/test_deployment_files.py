import re
import subprocess
import sys
from importlib.metadata import version

import pytest
import yaml
from ray._common.utils import import_attr
from ray.serve import Application
from ray.serve.schema import ServeDeploySchema

from logprobe_workers.messages.errors import StartupError
from serve_app.cluster import private_ray
from serve_app.cluster.deploying import check_gpus
from serve_app.cluster.quiet_ray import FAST_ENVIRONMENT
from serve_app.settings import KEY_VARIABLE, Settings
from tests.support.server import ROOT

RAY_SERVICE = yaml.safe_load((ROOT / "deploy/rayservice.yaml").read_text())["spec"]
CONFIGS = [
    (ROOT / "config.yaml").read_text(),
    (ROOT / "deploy/multi-gpu.yaml").read_text(),
    RAY_SERVICE["serveConfigV2"],
]
# Ray reads its authentication mode when it is imported, so this has a process of its own.
BUILD = """
import sys, yaml
from serve_app import build
from serve_app.cluster import private_ray, quiet_ray

assert "ray" not in sys.modules
print(build(yaml.safe_load(sys.argv[1])["applications"][0]["args"]))
"""


@pytest.mark.parametrize("text", CONFIGS, ids=["config", "multi-gpu", "rayservice"])
def test_every_serve_config_fits_ray_s_schema_and_builds(monkeypatch, text):
    monkeypatch.setattr(private_ray, "has_token_authentication", lambda: True)
    [application] = ServeDeploySchema.model_validate(yaml.safe_load(text)).applications
    assert isinstance(import_attr(application.import_path)(application.args), Application)


def test_no_config_builds_on_a_ray_without_token_authentication(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    command = [sys.executable, "-c", BUILD, CONFIGS[0]]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.stdout == ""
    assert "StartupError: This Ray has no token" in result.stderr
    assert "RAY_AUTH_MODE=token" in result.stderr.splitlines()[-1]


def test_the_manifest_has_what_a_start_beyond_loopback_needs():
    cluster = RAY_SERVICE["rayClusterConfig"]
    assert cluster["authOptions"] == {"mode": "token"}
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        [container] = group["template"]["spec"]["containers"]
        assert KEY_VARIABLE in [variable["name"] for variable in container["env"]]


def test_the_manifest_names_the_installed_ray():
    named = RAY_SERVICE["rayClusterConfig"]["rayVersion"]
    assert named.split(".")[:2] == version("ray").split(".")[:2]


def test_the_image_has_the_launcher_s_variables_and_copies_what_exists():
    text = (ROOT / "deploy/Dockerfile").read_text()
    assert dict(re.findall(r"(RAY_SERVE_\w+)=(\S+)", text)) == FAST_ENVIRONMENT
    for line in re.findall(r"^COPY (.+) \S+$", text, re.MULTILINE):
        assert all((ROOT / source).exists() for source in line.split())


def test_replica_bounds():
    assert Settings(models=[{"min_replicas": 3}]).models[0].most_replicas == 3
    assert Settings(models=[{"min_replicas": 0}]).models[0].most_replicas == 1
    with pytest.raises(ValueError, match="min_replicas is above max_replicas"):
        Settings(models=[{"min_replicas": 3, "max_replicas": 2}])


def test_replicas_that_could_never_be_placed_stop_the_start():
    settings = Settings(**yaml.safe_load(CONFIGS[1])["applications"][0]["args"])
    check_gpus(settings, 4)
    with pytest.raises(StartupError, match=r"need 3\.5 GPUs and there are 3"):
        check_gpus(settings, 3)
    with pytest.raises(StartupError, match=r"No GPU has a share of 0\.6 left"):
        check_gpus(Settings(models=[{"min_replicas": 3, "gpu_share": 0.6}]), 2)
    check_gpus(Settings(models=[{"min_replicas": 2}]), 0)  # `auto` takes the CPU


def test_an_upgrade_outlasts_a_request_and_the_model_is_pinned_and_kept():
    arguments = yaml.safe_load(CONFIGS[2])["applications"][0]["args"]
    settings = Settings(**arguments)
    assert RAY_SERVICE["rayClusterDeletionDelaySeconds"] > settings.request_timeout
    assert all(re.fullmatch("[0-9a-f]{40}", model.revision) for model in settings.models)
    cluster = RAY_SERVICE["rayClusterConfig"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = group["template"]["spec"]
        assert pod["terminationGracePeriodSeconds"] > settings.request_timeout
        assert {"readinessProbe", "livenessProbe", "volumeMounts"} <= set(pod["containers"][0])
