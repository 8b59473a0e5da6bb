"""The `logprobe` command."""

import argparse
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from logprobe.command.flags import add_compare_flags, add_score_flags, add_setting_flags
from logprobe.runs.options import flag_of
from logprobe_workers.messages.errors import StartupError
from logprobe_workers.messages.options import DEFAULT_MODEL
from serve_app import __version__
from serve_app.config_file import Config, read_config
from serve_app.settings import ModelSettings, Settings, migrated

_ADDRESS: dict[str, Any] = {"host": "127.0.0.1", "port": 8000}


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments[:1] == ["eval"]:  # its flags are the harness's, which parses them itself
        from logprobe.command.evaluate import evaluate

        return evaluate(arguments[1:])
    parsed = create_parser().parse_args(arguments)
    status: int = parsed.run(parsed)
    return status


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="logprobe", description="Exact logprobs over HTTP.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    # An abbreviation that works today would break when a flag is added.
    serve = commands.add_parser("serve", help="serve a model", allow_abbrev=False)
    serve.set_defaults(run=_serve)
    serve.argument_default = argparse.SUPPRESS  # only what was typed overrides a config
    serve.add_argument(
        "model", nargs="?", help=f"Hugging Face id, folder or GGUF ({DEFAULT_MODEL})"
    )
    serve.add_argument("--config", type=Path, help="read settings from a Serve config.yaml")
    serve.add_argument("--host", help=f"address to listen on ({_ADDRESS['host']})")
    serve.add_argument("--port", type=_port, help=f"port to listen on ({_ADDRESS['port']})")
    for title, schema in (("model", ModelSettings), ("server and limits", Settings)):
        names = (name for name in schema.model_fields if name not in ("model", "models"))
        add_setting_flags(serve.add_argument_group(title), schema, names)
    score = commands.add_parser("score", help="score a text or a file", allow_abbrev=False)
    score.set_defaults(run=_score)
    add_score_flags(score)
    summary = "measure how far models, such as quantisations, are from a base"
    compare = commands.add_parser("compare", help=summary, allow_abbrev=False)
    compare.set_defaults(run=_compare)
    add_compare_flags(compare)
    commands.add_parser("eval", help="run lm-evaluation-harness on a model or a server")
    return parser


def read_arguments(parsed: Namespace, config: Config | None = None) -> tuple[Settings, str, int]:
    """Returns settings, host and port. Flags override the config, model flags for every model."""
    given = vars(parsed)
    config = config or _config(parsed)
    stored = migrated(config.application.args.model_dump())

    def flags(schema: type[BaseModel]) -> dict[str, Any]:
        return {name: value for name, value in given.items() if name in schema.model_fields}

    models = [model | flags(ModelSettings) for model in stored.get("models", [{}])]
    try:
        settings = Settings.model_validate(stored | flags(Settings) | {"models": models})
    except ValidationError as error:
        first = error.errors()[0]
        names = [part for part in first["loc"] if isinstance(part, str)] or ["settings"]
        where = flag_of(names[-1]) if names[-1] in given else names[-1]
        raise StartupError(f"{where}: {first['msg'].removeprefix('Value error, ')}.") from error
    address = _ADDRESS | config.address | given
    return settings, address["host"], address["port"]


def _config(parsed: Namespace) -> Config:
    return read_config(parsed.config) if "config" in parsed else Config.model_validate({})


def _serve(parsed: Namespace) -> int:
    from serve_app.cluster.launcher import serve_until_stopped  # slow to import

    try:
        config = _config(parsed)  # only once, since it may be a pipe
        if ignored := ", ".join(config.ignored):
            print(f"Warning: `logprobe serve` ignores the config's {ignored}.", file=sys.stderr)
        serve_until_stopped(*read_arguments(parsed, config), config.application)
    except StartupError as error:
        print(f"logprobe: {error}", file=sys.stderr)
        return 1
    return 0


def _score(parsed: Namespace) -> int:
    from logprobe.command.score import score

    return score(parsed)


def _compare(parsed: Namespace) -> int:
    from logprobe.command.compare import run_compare

    return run_compare(parsed)


def _port(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 65535:
        raise argparse.ArgumentTypeError("must be a number from 1 to 65535")
    return int(text)
