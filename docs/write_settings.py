"""Writes settings.md from the code. Run `python -m docs.write_settings` in the repository."""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from logprobe.cli import create_parser
from serve_app.settings import KEY_VARIABLE, ModelSettings, Settings

PAGE = Path(__file__).with_name("settings.md")

VARIABLES = {
    KEY_VARIABLE: "the server's key, unless `api_key` is set; also the key that `logprobe score` "
    "sends",
    "OMP_NUM_THREADS": "the default of `threads` under `logprobe serve` and `logprobe.load`",
    "XDG_CACHE_HOME": "compiled code and the digests of weights are kept in its folder `logprobe` "
    "(default: `~/.cache`)",
    "TRITON_CACHE_DIR": "another folder for the code that Triton compiles",
    "THP_MEM_ALLOC_ENABLE": "`0` keeps torch from asking Linux for huge pages",
    "TRANSFORMERS_NO_ADVISORY_WARNINGS": "an empty value lets tokenizer replicas print advice",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": "from 1 GiB up, replicas are called over gRPC, "
    "which is faster; `logprobe serve` sets it so",
    "RAY_ADDRESS": "the cluster that `logprobe score --ray-address auto` joins",
    "NO_COLOR": "any value turns off the colours of `logprobe score`",
    "TERM": "`dumb` turns them off too",
}

_TEXT = """\
# Settings

<!-- Generated: change the code, then run `python -m docs.write_settings`. -->

This page lists the settings of `logprobe serve`. Each is a flag, and also a key in a Serve config
such as [config.yaml](../config.yaml) or [this one](deployment.md):

```sh
# Not run as written: the tests serve a tiny model with these settings, without Ray.
logprobe serve --config config.yaml --served-model-name small --max-replicas 2
```

A flag overrides the config, and a model's flag does so for every model in it. A flag that is off by
default takes no value, and a list is given as several words.

## The launcher

{launcher}

## Each model

These keys go in the model's entry under `args.models`.

{model}

## The whole server

These keys go directly under `args`. A request over a limit gets an [error](errors.md).

{server}

## Environment variables

{variables}

Hugging Face's libraries and Ray also read their own, such as `HF_HOME`, `HF_TOKEN` and
`RAY_TMPDIR`. `logprobe serve` overwrites those of Ray's that keep it on this machine, which are
`QUIET_ENVIRONMENT` in [quiet_ray.py](../serve_app/cluster/quiet_ray.py), and `no_grpc_proxy`.
"""
_HEADINGS = ("flag and config key", "default", "meaning")
_ADDRESS_KEYS = {"host": "http_options.host", "port": "http_options.port"}

Row = tuple[str, ...]


def render() -> str:
    flags = _serve_flags()
    settings = {*ModelSettings.model_fields, *Settings.model_fields, "help"}
    launcher = [_launcher_row(flag) for name, flag in flags.items() if name not in settings]
    variables: list[Row] = [(f"`{name}`", meaning) for name, meaning in VARIABLES.items()]
    return _TEXT.format(
        launcher=_table(_HEADINGS, launcher),
        model=_table(_HEADINGS, list(_setting_rows(ModelSettings, flags))),
        server=_table(_HEADINGS, list(_setting_rows(Settings, flags))),
        variables=_table(("variable", "meaning"), variables),
    )


def _serve_flags() -> dict[str, argparse.Action]:
    [commands] = [a for a in create_parser()._actions if isinstance(a, argparse._SubParsersAction)]
    return {action.dest: action for action in commands.choices["serve"]._actions}


def _launcher_row(flag: argparse.Action) -> Row:
    meaning, _, default = (flag.help or "").removesuffix(")").partition(" (")
    return (
        _names(flag, _ADDRESS_KEYS.get(flag.dest)),
        f"`{default}`" if default else "none",
        meaning,
    )


def _setting_rows(schema: type[BaseModel], flags: dict[str, argparse.Action]) -> Iterator[Row]:
    for name, field in schema.model_fields.items():
        if name == "models":
            continue
        meaning, _, told = (field.description or "").partition(" (default: ")
        default = re.sub(r"\$(\w+)", r"`$\1`", told.removesuffix(")")) or _default(name, field)
        if choices := flags[name].choices:
            meaning += ". Values: " + ", ".join(f"`{choice}`" for choice in choices)
        yield _names(flags[name], name), default, meaning


def _default(name: str, field: FieldInfo) -> str:
    if field.default_factory is not None:  # its value may differ between machines
        raise ValueError(f"The description of {name} must end with '(default: ...)'.")
    match field.default:
        case None | []:
            return "none"
        case bool(is_on):
            return "on" if is_on else "off"
        case int() | float():
            return f"{field.default:,}"
    return f"`{field.default}`"


def _names(flag: argparse.Action, key: str | None) -> str:
    spelled = f"`{flag.option_strings[0]}`" if flag.option_strings else "the first argument"
    return f"{spelled}<br>`{key}`" if key else spelled


def _table(headings: Row, rows: list[Row]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
