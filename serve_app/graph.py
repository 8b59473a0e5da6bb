"""The Serve application: one ingress, and for each model a tokenizer service and an engine."""

import ray
from ray import serve

from serve_app.ingress import Ingress
from serve_app.settings import ModelSettings, Settings
from workers.engine_replica import EngineReplica
from workers.tokenizer_service import TokenizerService

_COMMON = {
    # Serve's default of 5 would queue requests outside the engine, which batches them itself.
    "max_ongoing_requests": 4096,
    "max_constructor_retry_count": 1,
    "logging_config": {"enable_access_log": False},
}


def build_graph(settings: Settings) -> serve.Application:
    workers = {
        model.name: (_tokenizer(place, model), _engine(place, model))
        for place, model in enumerate(settings.models)
    }
    return _bind(serve.ingress()(Ingress), "ingress", {}, settings, workers)


def _tokenizer(place: int, model: ModelSettings) -> serve.Application:
    return _bind(TokenizerService, f"tokenizer-{place}", {}, model.options())


def _engine(place: int, model: ModelSettings) -> serve.Application:
    # The builder may run on a node without a GPU, so the cluster is asked, not torch.
    cluster_has_gpu = ray.is_initialized() and ray.cluster_resources().get("GPU", 0) > 0
    on_gpu = model.device == "cuda" or (model.device == "auto" and cluster_has_gpu)
    options = model.options() if on_gpu else model.options(device="cpu")
    return _bind(EngineReplica, f"engine-{place}", {"num_gpus": int(on_gpu)}, options)


def _bind(
    definition: type, name: str, resources: dict[str, float], *arguments: object
) -> serve.Application:
    # Serve reserves a core per replica by default, and three would never start on two cores.
    deployment = serve.deployment(definition).options(
        name=name, ray_actor_options={"num_cpus": 0, **resources}, **_COMMON
    )
    return deployment.bind(*arguments)
