"""The Serve application: one ingress, and for each model a tokenizer service and an engine."""

import hashlib
import uuid
import warnings
from collections.abc import Mapping
from typing import Any

import ray
from ray import serve
from ray.serve.config import AutoscalingConfig

from logprobe_workers.deployments.engine_replica import EngineReplica
from logprobe_workers.deployments.pinning import Pins
from logprobe_workers.deployments.tokenizer_service import TokenizerService
from logprobe_workers.messages.errors import StartupError
from serve_app import __version__
from serve_app.cluster import exposure, private_ray
from serve_app.cluster.gateway import PixelSource
from serve_app.cluster.ingress import Ingress
from serve_app.cluster.listener import SharedPort
from serve_app.settings import ModelSettings, Settings

Options = dict[str, Any]

_REQUESTS_PER_TOKENIZER = 8
# Ray refuses an empty bundle, and whole cores would keep a small machine from starting.
_CPUS_PER_RANK = 0.001
# An update starts new replicas first. Engines do not: a new one may need the old one's GPU.
_NEW_BEFORE_OLD = {"max_surge_percent": 100}
# Three checks must fail before a replica that does not answer is replaced.
_QUICK_CHECKS = {"health_check_period_s": 1, "health_check_timeout_s": 4}


def build_graph(
    settings: Settings,
    start_attempts: int = 3,
    port: SharedPort | None = None,
    overrides: Mapping[str, Options] | None = None,
) -> serve.Application:
    """Returns the application. Serve gives up a deployment or an update after `start_attempts`
    failed replicas. `overrides` are a Serve config's `deployments`, by name."""
    if port is None:  # `logprobe serve` has not started this Ray
        exposure.require_ray_token()
    deployments = _Deployments(settings, start_attempts, overrides or {})
    # The builder may not see the models' files, so it only names the place for their pins.
    build = uuid.uuid4().hex
    workers = {}
    for index, model in enumerate(settings.models):
        pins = Pins(private_ray.ClusterStore(), f"{build}/{index}")
        tokenizer = _tokenizer(index, model, pins, deployments)
        workers[model.name] = tokenizer, _engine(index, model, pins, deployments), pins
    ingress = _ingress(settings, deployments).bind(settings, workers, port)
    if unknown := [*deployments.unused_overrides]:
        raise StartupError(f"deployments: there is no {unknown[0]!r}.")
    return ingress


class _Deployments:
    def __init__(
        self, settings: Settings, start_attempts: int, overrides: Mapping[str, Options]
    ) -> None:
        self.unused_overrides = dict(overrides)
        self._shared = {
            # The ingress bounds the backlog, with a 429 of its own, and the engine batches what it
            # is sent. Serve's default of 5 would make a queue in front of each.
            "max_ongoing_requests": 4 * settings.max_backlog_requests + 1024,
            # No request outlives its deadline, so a replica that is leaving cuts none.
            "graceful_shutdown_timeout_s": settings.request_timeout + 10,
            "max_constructor_retry_count": start_attempts,
            "logging_config": {"enable_access_log": False},
        }

    def make(self, kind: type, name: str, options: Options, inputs: object) -> serve.Deployment:
        """Returns a deployment whose replicas an update restarts only if `inputs` differ."""
        try:
            merged = _overridden(self._shared | options, self.unused_overrides.pop(name, {}))
            deployment: serve.Deployment = serve.deployment(kind).options(name=name, **merged)
        except (TypeError, ValueError) as error:
            raise StartupError(f"deployments: {name}: {' '.join(str(error).split())}") from error
        version = hashlib.sha256(repr((__version__, inputs)).encode()).hexdigest()[:16]
        private_ray.fix_version(deployment, version)
        return deployment


def _overridden(options: Options, override: Options) -> Options:
    """Merges an override into the options. Keys that it omits from `autoscaling_config` stay."""
    merged = options | override
    # Serve reserves a core per replica by default, and three would never start on two cores.
    reserved = {"num_cpus": 0, "num_gpus": options.get("ray_actor_options", {}).get("num_gpus", 0)}
    merged["ray_actor_options"] = reserved | merged.get("ray_actor_options", {})
    scaling = merged["autoscaling_config"] = options["autoscaling_config"] | (
        override.get("autoscaling_config") or {}
    )
    if unknown := scaling.keys() - AutoscalingConfig.model_fields.keys():
        raise ValueError(f"autoscaling_config has no {min(unknown)!r}.")
    if scaling["min_replicas"] == scaling["max_replicas"]:
        merged.setdefault("num_replicas", scaling["max_replicas"])
    if merged.get("num_replicas") not in (None, "auto"):
        return merged | {"autoscaling_config": None}
    merged.pop("num_replicas", None)
    # A model that cannot load must fail the start.
    scaling.setdefault("initial_replicas", max(scaling["min_replicas"], 1))
    with warnings.catch_warnings():
        # The variables that are to replace `metrics_interval_s` are not ours to set on a cluster.
        warnings.simplefilter("ignore", DeprecationWarning)
        return merged | {"autoscaling_config": AutoscalingConfig(**scaling)}


def _ingress(settings: Settings, deployments: _Deployments) -> serve.Deployment:
    policy = {"policy_function": "serve_app.cluster.scaling:ingress_policy"}
    options = _scaling(1, settings.max_ingress_replicas, settings.models, policy=policy)
    # Only clients can retry what a dead ingress held, so it stays off nodes that come and go.
    options["ray_actor_options"] = {"resources": {private_ray.HEAD_NODE_RESOURCE: 0.001}}
    options["health_check_period_s"] = 2
    server = settings.model_dump(exclude={"models", "drain_timeout", "max_ingress_replicas"})
    server["api_key"] = settings.api_key and settings.api_key.get_secret_value()
    models = [
        (m.name, m.options(), m.min_replicas > 0, m.most_replicas, m.lora_modules)
        for m in settings.models
    ]
    inputs = server, models, settings.max_ingress_replicas > 1
    return deployments.make(serve.ingress()(Ingress), "ingress", options | _NEW_BEFORE_OLD, inputs)


def _tokenizer(
    index: int, model: ModelSettings, pins: Pins, deployments: _Deployments
) -> serve.Application:
    most, inputs = model.max_tokenizer_replicas, model.tokenizer_options()
    options = _scaling(1, most, [model], target_ongoing_requests=_REQUESTS_PER_TOKENIZER)
    options |= _router("PlainRouter") | _NEW_BEFORE_OLD | {"user_config": pins.scope}
    options["health_check_period_s"] = 2
    deployment = deployments.make(TokenizerService, _tokenizer_name(index), options, inputs)
    return deployment.bind(inputs, pins)


def _engine(
    index: int, model: ModelSettings, pins: Pins, deployments: _Deployments
) -> serve.Application:
    options = _scaling(
        model.min_replicas,
        model.most_replicas,
        [model],
        target_ongoing_requests=model.target_requests,
        policy={
            "policy_function": "serve_app.cluster.scaling:BacklogPolicy",
            "policy_kwargs": {"target_backlog_tokens": model.target_backlog_tokens},
        },
    )
    options |= _QUICK_CHECKS | {"user_config": (pins.scope, model.step_timeout)}
    options |= _router("PrefixRouter" if model.most_replicas > 1 else "PlainRouter")
    # The builder may run on a node without a GPU, so the cluster is asked, not torch.
    on_gpu = model.uses_gpu(ray.is_initialized() and "GPU" in ray.cluster_resources())
    if model.tensor_parallel_size > 1:
        # Each rank gets a bundle, all on one node. The replica is rank 0.
        bundle = {"CPU": _CPUS_PER_RANK} | ({"GPU": 1} if on_gpu else {})
        options |= {
            "ray_actor_options": {"num_cpus": _CPUS_PER_RANK, "num_gpus": int(on_gpu)},
            "placement_group_bundles": [dict(bundle) for _ in range(model.tensor_parallel_size)],
            "placement_group_strategy": "STRICT_PACK",
        }
    elif on_gpu:
        options["ray_actor_options"] = {"num_gpus": model.gpu_share}
    inputs = model.engine_options(on_gpu)
    # Updated weights belong to the model's name, so a replica cannot take them to another.
    kept_for = (inputs, model.name) if model.weight_updates else inputs
    deployment = deployments.make(EngineReplica, f"engine-{index}", options, kept_for)
    return deployment.bind(inputs, model.step_timeout, pins, PixelSource(_tokenizer_name(index)))


def _tokenizer_name(index: int) -> str:
    return f"tokenizer-{index}"


def _router(name: str) -> Options:
    return {"request_router_config": {"request_router_class": f"serve_app.cluster.router:{name}"}}


def _scaling(fewest: int, most: int, models: list[ModelSettings], **more: Any) -> Options:
    scaling = {
        "min_replicas": fewest,
        "max_replicas": most,
        "upscale_delay_s": min(model.upscale_delay for model in models),
        "downscale_delay_s": max(model.downscale_delay for model in models),
        "metrics_interval_s": 1,
        "look_back_period_s": 5,
    }
    return {"autoscaling_config": scaling | more}
