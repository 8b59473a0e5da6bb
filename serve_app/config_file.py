"""Reads logprobe's settings out of a Ray Serve config, for `logprobe serve --config`."""

from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from workers.messages.errors import StartupError


class _Arguments(BaseModel):
    model_config = ConfigDict(extra="allow")

    models: list[dict[str, Any]] = [{}]


class _Application(BaseModel):
    args: _Arguments = _Arguments()


class _Address(BaseModel):
    host: str | None = None
    port: int | None = Field(default=None, ge=1, le=65535)


class _Config(BaseModel):
    http_options: _Address = _Address()
    applications: list[_Application] = Field(min_length=1, max_length=1)


def read_config(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The application's `args`, and whichever of host and port the file gives."""
    try:
        config = _Config.model_validate(yaml.safe_load(path.read_bytes()))
    except (OSError, yaml.YAMLError) as error:
        raise StartupError(f"Cannot read {path}: {error}") from error
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the top level"
        raise StartupError(f"{path} is no Serve config: {where}: {first['msg']}.") from error
    arguments = config.applications[0].args.model_dump()
    return arguments, config.http_options.model_dump(exclude_none=True)
