"""Deploys the application on the embedded Ray, and explains a deployment that fails."""

import re
from typing import Any

import ray
from ray import serve

from logprobe_workers.messages.errors import StartupError
from logprobe_workers.messages.reports import EngineInfo
from serve_app.cluster import embedded_ray, private_ray
from serve_app.cluster.embedded_ray import RefusalError
from serve_app.cluster.graph import build_graph
from serve_app.cluster.listener import SharedPort
from serve_app.cluster.port import Port
from serve_app.config_file import ApplicationOptions
from serve_app.settings import Settings

_APPLICATION = "logprobe"


def deploy(settings: Settings, options: ApplicationOptions, port: Port) -> dict[str, EngineInfo]:
    """Returns each model's engine, by the model's name, once all are ready."""
    folder = embedded_ray.folder()
    assert folder is not None
    port.share_at(path := folder / "sockets" / "port")
    (weights := folder / "weights").mkdir(mode=0o700)
    shared = SharedPort(
        str(path), _APPLICATION, options.route_prefix, port.on_loopback, str(weights)
    )
    try:
        check_gpus(settings, ray.cluster_resources().get("GPU", 0))
        graph = build_graph(settings, 1, shared, options.overrides)
    except StartupError as error:
        raise RefusalError(str(error)) from error
    try:
        ingress: Any = serve.run(graph, name=_APPLICATION, route_prefix=None)
    except RuntimeError as error:
        raise _failure(error) from error
    # On Serve's own thread: a router on a loop that ends complains for as long as the server runs.
    private_ray.route_on_own_thread(ingress)
    engines: dict[str, EngineInfo] = ingress.describe.remote().result()
    ingress.shutdown()
    return engines


def _failure(error: RuntimeError) -> StartupError:
    """Finds a replica's error in Serve's status, which has only the text of its traceback."""
    application = serve.status().applications.get(_APPLICATION)
    statuses = application.deployments.values() if application else ()
    messages = [status.message for status in statuses]
    text = re.sub(r"\x1b\[[0-9;]*m", "", "\n".join([str(error), *messages])).strip()
    reasons: list[str] = re.findall(r"StartupError: (.+)", text)
    if reasons:
        return RefusalError(reasons[-1])
    return StartupError(f"Start-up failed: {text.splitlines()[-1]}")


def check_gpus(settings: Settings, present: float) -> None:
    """Raises unless the replicas fit on the GPUs, since Serve would wait for more for ever."""
    shares = [  # one for each process that needs a GPU
        1 if model.tensor_parallel_size > 1 else model.gpu_share
        for model in settings.models
        if model.uses_gpu(present > 0)
        for _ in range(max(model.min_replicas, 1) * model.tensor_parallel_size)
    ]
    needed = sum(shares)
    if needed and not present:
        raise StartupError("device is cuda, but there is no GPU.")
    if needed > present + 1e-6:
        raise StartupError(
            f"The replicas need {needed:g} GPUs and there are {present:g}; "
            "lower min_replicas, or let them share with gpu_share."
        )
    room = [1.0] * int(present)
    for share in sorted(shares, reverse=True):
        gpu = next((gpu for gpu, left in enumerate(room) if share <= left + 1e-6), None)
        if gpu is None:
            raise StartupError(
                f"No GPU has a share of {share:g} left; lower gpu_share or min_replicas."
            )
        room[gpu] -= share
