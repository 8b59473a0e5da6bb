"""The Serve application: one ingress, and for each model a tokenizer service and an engine."""

import uuid
import warnings
from typing import Any

import ray
from ray import serve
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy

from serve_app.cluster import private_ray
from serve_app.cluster.ingress import Ingress
from serve_app.settings import ModelSettings, Settings
from workers.deployments.engine_replica import EngineReplica
from workers.deployments.pinning import Pins
from workers.deployments.tensor_parallel import deployment_options
from workers.deployments.tokenizer_service import TokenizerService

_REQUESTS_PER_INGRESS = 128
_REQUESTS_PER_TOKENIZER = 8
# In an update. Not for engines, whose new replica may need the old one's GPU.
_NEW_BEFORE_OLD = {"max_surge_percent": 100}


def build_graph(settings: Settings, start_attempts: int = 3) -> serve.Application:
    """After `start_attempts` failed replicas Serve gives up a deployment or an update."""
    common = _common_options(settings, start_attempts)
    # The builder may not see the models' files, so it only names the place for their pins.
    build = uuid.uuid4().hex
    workers = {}
    for place, model in enumerate(settings.models):
        pins = Pins(private_ray.ClusterStore(), f"{build}/{place}")
        tokenizer = _tokenizer(place, model, pins, common)
        workers[model.name] = tokenizer, _engine(place, model, pins, common), pins
    options = _scaling(1, settings.max_ingress_replicas, _REQUESTS_PER_INGRESS) | _NEW_BEFORE_OLD
    # Only clients can retry what a dead ingress held, so it stays off nodes that come and go.
    options["ray_actor_options"] = {"resources": {private_ray.HEAD_NODE_RESOURCE: 0.001}}
    return _deployment(serve.ingress()(Ingress), "ingress", common, options).bind(settings, workers)


def _tokenizer(
    place: int, model: ModelSettings, pins: Pins, common: dict[str, Any]
) -> serve.Application:
    options = _scaling(1, model.max_tokenizer_replicas, _REQUESTS_PER_TOKENIZER)
    options |= _router("PlainRouter") | _NEW_BEFORE_OLD | {"user_config": pins.scope}
    deployment = _deployment(TokenizerService, f"tokenizer-{place}", common, options)
    return deployment.bind(model.options(), pins)


def _engine(
    place: int, model: ModelSettings, pins: Pins, common: dict[str, Any]
) -> serve.Application:
    options = _scaling(
        model.min_replicas,
        model.most_replicas,
        model.target_requests,
        upscale_delay_s=model.upscale_delay,
        downscale_delay_s=model.downscale_delay,
        policy=AutoscalingPolicy(
            policy_function="serve_app.cluster.scaling:BacklogPolicy",
            policy_kwargs={"target_backlog_tokens": model.target_backlog_tokens},
        ),
    )
    options["health_check_period_s"] = 2  # three must fail before a dead engine is replaced
    options |= _router("TicketRouter" if model.most_replicas > 1 else "PlainRouter")
    # The builder may run on a node without a GPU, so the cluster is asked, not torch.
    on_gpu = model.uses_gpu(ray.is_initialized() and "GPU" in ray.cluster_resources())
    if model.tensor_parallel_size > 1:
        options |= deployment_options(model.tensor_parallel_size, on_gpu)
    elif on_gpu:
        options["ray_actor_options"] = {"num_gpus": model.gpu_share}
    for_replica = model.options() if on_gpu else model.options(device="cpu")
    deployment = _deployment(EngineReplica, f"engine-{place}", common, options)
    return deployment.bind(for_replica, model.step_timeout, pins)


def _router(name: str) -> dict[str, Any]:
    return {"request_router_config": {"request_router_class": f"serve_app.cluster.router:{name}"}}


def _scaling(fewest: int, most: int, target_requests: float, **more: Any) -> dict[str, Any]:
    if fewest == most:
        return {"num_replicas": most}
    with warnings.catch_warnings():
        # The variables that are to replace `metrics_interval_s` are not ours to set on a cluster.
        warnings.simplefilter("ignore", DeprecationWarning)
        config = AutoscalingConfig(
            min_replicas=fewest,
            initial_replicas=max(fewest, 1),  # a model that cannot load must fail the start
            max_replicas=most,
            target_ongoing_requests=target_requests,
            metrics_interval_s=1,
            look_back_period_s=5,
            **more,
        )
    return {"autoscaling_config": config}


def _common_options(settings: Settings, start_attempts: int) -> dict[str, Any]:
    return {
        # The ingress bounds the backlog, with a 429 of its own, and the engine batches what it is
        # sent. Serve's default of 5 would make a queue in front of each.
        "max_ongoing_requests": 4 * settings.max_backlog_requests + 1024,
        # No request outlives its deadline, so a replica that is leaving cuts none.
        "graceful_shutdown_timeout_s": settings.request_timeout + 10,
        "max_constructor_retry_count": start_attempts,
        "logging_config": {"enable_access_log": False},
    }


def _deployment(
    definition: type, name: str, common: dict[str, Any], options: dict[str, Any]
) -> serve.Deployment:
    # Serve reserves a core per replica by default, and three would never start on two cores.
    actor = {"num_cpus": 0, **options.get("ray_actor_options", {})}
    merged: dict[str, Any] = common | options | {"name": name, "ray_actor_options": actor}
    return serve.deployment(definition).options(**merged)
