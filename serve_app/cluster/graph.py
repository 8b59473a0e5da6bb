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
from logprobe_workers.deployments.tensor_parallel import deployment_options
from logprobe_workers.deployments.tokenizer_service import TokenizerService
from logprobe_workers.messages.errors import StartupError
from serve_app import __version__
from serve_app.cluster import exposure, private_ray
from serve_app.cluster.ingress import Ingress
from serve_app.cluster.listener import Loan
from serve_app.settings import ModelSettings, Settings

Options = dict[str, Any]

_REQUESTS_PER_TOKENIZER = 8
# In an update. Not for engines, whose new replica may need the old one's GPU.
_NEW_BEFORE_OLD = {"max_surge_percent": 100}
# Three checks must fail before a replica that does not answer is replaced.
_QUICK_CHECKS = {"health_check_period_s": 1, "health_check_timeout_s": 4}


def build_for_foreign_ray(settings: Settings) -> serve.Application:
    """Builds for a Ray that `logprobe serve` has not started, if that Ray is safe to run on."""
    exposure.require_ray_token()
    return build_graph(settings)


def build_graph(
    settings: Settings,
    start_attempts: int = 3,
    loan: Loan | None = None,
    overrides: Mapping[str, Options] | None = None,
) -> serve.Application:
    """After `start_attempts` failed replicas Serve gives up a deployment or an update.
    `overrides` are a Serve config's `deployments`, by name."""
    deployments = _Deployments(settings, start_attempts, overrides or {})
    # The builder may not see the models' files, so it only names the place for their pins.
    build = uuid.uuid4().hex
    workers = {}
    for place, model in enumerate(settings.models):
        pins = Pins(private_ray.ClusterStore(), f"{build}/{place}")
        tokenizer = _tokenizer(place, model, pins, deployments)
        workers[model.name] = tokenizer, _engine(place, model, pins, deployments), pins
    ingress = _ingress(settings, deployments).bind(settings, workers, loan)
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

    def make(self, kind: type, name: str, options: Options, concerns: object) -> serve.Deployment:
        """An update restarts its replicas only if `concerns` differ."""
        try:
            merged = _overridden(self._shared | options, self.unused_overrides.pop(name, {}))
            deployment: serve.Deployment = serve.deployment(kind).options(name=name, **merged)
        except (TypeError, ValueError) as error:
            raise StartupError(f"deployments: {name}: {' '.join(str(error).split())}") from error
        version = hashlib.sha256(repr((__version__, concerns)).encode()).hexdigest()[:16]
        private_ray.fix_version(deployment, version)
        return deployment


def _overridden(options: Options, override: Options) -> Options:
    """What an override leaves out of `autoscaling_config`, such as the policy, stays ours."""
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
    own = settings.model_dump(exclude={"models", "drain_timeout", "max_ingress_replicas"})
    own["api_key"] = settings.api_key and settings.api_key.get_secret_value()
    models = [
        (m.name, m.options(), m.min_replicas > 0, m.most_replicas, m.lora_modules)
        for m in settings.models
    ]
    concerns = own, models, settings.max_ingress_replicas > 1
    return deployments.make(
        serve.ingress()(Ingress), "ingress", options | _NEW_BEFORE_OLD, concerns
    )


def _tokenizer(
    place: int, model: ModelSettings, pins: Pins, deployments: _Deployments
) -> serve.Application:
    most, own = model.max_tokenizer_replicas, model.tokenizer_options()
    options = _scaling(1, most, [model], target_ongoing_requests=_REQUESTS_PER_TOKENIZER)
    options |= _router("PlainRouter") | _NEW_BEFORE_OLD | {"user_config": pins.scope}
    options["health_check_period_s"] = 2
    return deployments.make(TokenizerService, f"tokenizer-{place}", options, own).bind(own, pins)


def _engine(
    place: int, model: ModelSettings, pins: Pins, deployments: _Deployments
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
    options |= _router("TicketRouter" if model.most_replicas > 1 else "PlainRouter")
    # The builder may run on a node without a GPU, so the cluster is asked, not torch.
    on_gpu = model.uses_gpu(ray.is_initialized() and "GPU" in ray.cluster_resources())
    if model.tensor_parallel_size > 1:
        options |= deployment_options(model.tensor_parallel_size, on_gpu)
    elif on_gpu:
        options["ray_actor_options"] = {"num_gpus": model.gpu_share}
    own = model.engine_options(on_gpu)
    deployment = deployments.make(EngineReplica, f"engine-{place}", options, own)
    return deployment.bind(own, model.step_timeout, pins)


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
