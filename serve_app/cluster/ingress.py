"""The ingress deployment: the HTTP API, wired to the other deployments' handles."""

import asyncio
import logging
from functools import partial

from prometheus_client.core import Metric
from ray import serve
from starlette.types import ASGIApp

from logprobe_workers.deployments.pinning import Pins
from logprobe_workers.messages.identity import digest_of
from logprobe_workers.messages.reports import EngineInfo
from logprobe_workers.messages.weights import WeightLog
from logprobe_workers.text.requests import TokenizerInfo
from serve_app import web
from serve_app.api.app import create_app
from serve_app.api.http.metrics import Metrics, engine_series
from serve_app.api.planning.adapter_registry import AdapterRegistry
from serve_app.api.planning.service import ServedModel, Service
from serve_app.api.planning.weight_registry import WeightRegistry
from serve_app.cluster import exposure, private_ray
from serve_app.cluster.folder_store import FolderStore
from serve_app.cluster.gateway import Gateway, Handle, broadcast
from serve_app.cluster.listener import Listener, SharedPort
from serve_app.cluster.scaling import IngressLoad
from serve_app.dispatch.announcements import Announcer
from serve_app.dispatch.placement import Placement
from serve_app.settings import ModelSettings, Settings, is_loopback


class Ingress:
    async def __init__(  # type: ignore[misc]  # Serve awaits constructors
        self,
        settings: Settings,
        workers: dict[str, tuple[Handle, Handle, Pins]],
        port: SharedPort | None = None,
    ) -> None:
        self._listener: Listener | None = None
        _log_to_stderr()
        # Only here are both the address and this node's environment known.
        on_loopback = port.on_loopback if port else is_loopback(private_ray.http_host())
        exposure.require_key(settings, on_loopback)
        exposure.require_ray_token()  # the builder may have run outside the cluster
        context = serve.get_replica_context()
        self._replica = context.replica_id.unique_id
        self._metrics = Metrics(self._replica, self._collect_all)
        self._peers = None
        if settings.max_ingress_replicas > 1:
            self._peers = serve.get_deployment_handle(context.deployment, context.app_name)
        self._gateways = {
            model.name: Gateway(
                model, *workers[model.name], self._metrics.retries.labels(model.name).inc
            )
            for model in settings.models
        }
        infos = await asyncio.gather(
            *(gateway.connect(self._announcer(name)) for name, gateway in self._gateways.items())
        )
        self._timeout = settings.request_timeout
        folder = port and port.weights_folder
        self._weight_store = FolderStore(folder) if folder else private_ray.ClusterStore()
        models = {
            model.name: await self._served(model, *pair, context.app_name)
            for model, pair in zip(settings.models, infos, strict=True)
        }
        self._service = Service(settings, models)
        self._app = create_app(self._service, web, self._metrics, on_loopback)
        self._load = IngressLoad(self._service.state)
        if port is not None:
            listener = Listener(self._app, port, self._service.state, self._is_overloaded)
            await listener.start()
            self._listener = listener

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app

    async def __del__(self) -> None:
        """Finishes the running requests. Serve awaits this before it stops a replica."""
        if self._listener is not None:
            await self._listener.shut_down()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {"load": self._load.measure()}

    async def learn(self, sender: str, model: str, placements: list[Placement]) -> None:
        if sender != self._replica and model in self._gateways:
            self._gateways[model].placer.learn(placements)

    async def describe(self) -> dict[str, EngineInfo]:
        return {name: model.engine for name, model in self._service.models.items()}

    async def own_metrics(self) -> list[Metric]:
        return self._metrics.own()

    async def adapters_in_use(self, model: str) -> list[str]:
        return self._service.models[model].registry.in_use

    async def _served(
        self, settings: ModelSettings, text: TokenizerInfo, engine: EngineInfo, app: str
    ) -> ServedModel:
        gateway, peers = self._gateways[settings.name], self._peers
        # Adapters stay through an update, unless it changes their base or those that it names.
        scope = repr((app, settings.name, engine.contents, engine.dtype, settings.lora_modules))
        elsewhere = (
            None if peers is None else partial(broadcast, peers, "adapters_in_use", settings.name)
        )
        registry = AdapterRegistry(
            private_ray.ClusterStore(), scope, elsewhere, lineage=repr((app, settings.name))
        )
        weights = None
        if settings.weight_updates:  # they too stay through an update that keeps their base
            base = digest_of(
                app, settings.name, engine.contents, engine.dtype, settings.update_dtype
            )
            log = WeightLog(self._weight_store, f"weights-{base[:16]}")
            weights = WeightRegistry(log, gateway, self._timeout)
        model = ServedModel(
            settings.name, text, engine, gateway, registry=registry, weights=weights
        )
        await model.load_configured(settings.adapter_folders)
        return model

    def _announcer(self, model: str) -> Announcer | None:
        if self._peers is None:
            return None
        return Announcer(partial(broadcast, self._peers, "learn", self._replica, model))

    def _is_overloaded(self) -> bool:
        return self._peers is not None and self._load.measure() > 1

    async def _collect_all(self) -> list[Metric]:
        states = await asyncio.gather(*(gateway.states() for gateway in self._gateways.values()))
        ingresses = await broadcast(self._peers, "own_metrics") if self._peers is not None else []
        families = [family for each in ingresses or [self._metrics.own()] for family in each]
        return families + engine_series(dict(zip(self._gateways, states, strict=True)))


def _log_to_stderr() -> None:
    """Sends our log to stderr, which Ray keeps in its log files and relays to the terminal."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    package = logging.getLogger("serve_app")
    package.handlers, package.propagate = [handler], False
    package.setLevel(logging.INFO)
