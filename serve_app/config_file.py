"""Reads logprobe's settings out of a Ray Serve config, for `logprobe serve --config`."""

from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from logprobe_workers.messages.errors import StartupError
from serve_app.settings import KEY_VARIABLE, Settings


class _Section(BaseModel):
    model_config = ConfigDict(extra="allow")

    def unread(self, *harmless: str) -> list[str]:
        return [name for name in self.model_extra or () if name not in harmless]


class _Arguments(_Section):
    models: list[dict[str, Any]] = [{}]


class _Scaling(_Section):
    min_replicas: int | None = Field(None, ge=0)
    max_replicas: int | None = Field(None, ge=1)


class _Deployment(_Section):
    name: str
    num_replicas: int | Literal["auto"] | None = None
    autoscaling_config: _Scaling | None = None
    ray_actor_options: dict[str, Any] | None = None
    user_config: None = None  # the deployments have their own

    def replicas(self, fewest: int, most: int) -> tuple[int, int]:
        if isinstance(self.num_replicas, int):
            return self.num_replicas, self.num_replicas
        scaling = self.autoscaling_config or _Scaling()
        fewest = fewest if scaling.min_replicas is None else scaling.min_replicas
        return fewest, scaling.max_replicas or max(fewest, most)


class ApplicationOptions(_Section):
    """What a config says of the application beside its `args`."""

    route_prefix: str = Field("/", pattern=r"^/([^{}]*[^/{}])?$")
    runtime_env: dict[str, Any] = {}
    deployments: list[_Deployment] = []

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data

    @property
    def overrides(self) -> dict[str, dict[str, Any]]:
        return {
            deployment.name: deployment.model_dump(exclude={"name"}, exclude_none=True)
            for deployment in self.deployments
        }

    def with_replica_counts(self, settings: Settings) -> Settings:
        """The settings with the overrides' replica counts, which routing and the GPU check read."""
        named = {deployment.name: deployment for deployment in self.deployments}
        models = list(settings.models)
        for index, model in enumerate(models):
            if engine := named.get(f"engine-{index}"):
                fewest, most = engine.replicas(model.min_replicas, model.most_replicas)
                counts = {"min_replicas": fewest, "max_replicas": most}
                models[index] = model.model_copy(update=counts)
        most = settings.max_ingress_replicas
        if ingress := named.get("ingress"):
            _, most = ingress.replicas(1, most)
        return settings.model_copy(update={"models": models, "max_ingress_replicas": most})

    @property
    def gives_key(self) -> bool:
        """Whether a `runtime_env` gives the ingress its API key."""
        actor = self.overrides.get("ingress", {}).get("ray_actor_options", {})
        environments = self.runtime_env, actor.get("runtime_env") or {}
        return any(KEY_VARIABLE in (env.get("env_vars") or ()) for env in environments)

    @property
    def has_runtime_envs(self) -> bool:
        actors = (entry.get("ray_actor_options") or {} for entry in self.overrides.values())
        return bool(self.runtime_env) or any("runtime_env" in actor for actor in actors)


class _Application(ApplicationOptions):
    args: _Arguments = _Arguments()


class _Address(_Section):
    host: str | None = None
    port: int | None = Field(default=None, ge=1, le=65535)


class Config(_Section):
    http_options: _Address = _Address()
    applications: list[_Application] = Field([_Application()], min_length=1, max_length=1)

    @property
    def application(self) -> _Application:
        return self.applications[0]

    @property
    def address(self) -> dict[str, Any]:
        return self.http_options.model_dump(include={"host", "port"}, exclude_none=True)

    @property
    def ignored(self) -> list[str]:
        """The keys that only Ray's own commands act on."""
        names = self.unread() + self.application.unread("name", "import_path")
        if (self.model_extra or {}).get("logging_config") == {"enable_access_log": False}:
            names.remove("logging_config")
        return names + [f"http_options.{name}" for name in self.http_options.unread()]


def read_config(path: Path) -> Config:
    try:
        config = Config.model_validate(yaml.safe_load(path.read_bytes()))
    except (OSError, yaml.YAMLError) as error:
        raise StartupError(f"Cannot read {path}: {error}") from error
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the top level"
        raise StartupError(f"{path} is no Serve config: {where}: {first['msg']}.") from error
    if "applications" not in config.model_fields_set:
        raise StartupError(f"{path} is no Serve config: applications: Field required.")
    return config
