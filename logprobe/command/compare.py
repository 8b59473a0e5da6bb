"""Runs `logprobe compare`."""

import sys
from argparse import Namespace
from dataclasses import fields
from functools import partial

import orjson

from logprobe.command.checks import read_templates
from logprobe.command.exits import exit_status
from logprobe.command.terminal import log
from logprobe.comparing.inputs import Reading
from logprobe.comparing.run import compare
from logprobe.comparing.table import table_lines
from logprobe.errors import LogprobeError
from logprobe.files.items.templates import unescape
from logprobe.results.comparisons import Comparison

_PASSED_ON = (
    *("text", "window", "stride", "output", "report", "overwrite"),
    *("tokenizer", "dtype", "device", "trust_remote_code"),
    *(field.name for field in fields(Reading)),
)


def run_compare(flags: Namespace) -> int:
    return exit_status(partial(_show, flags), [*_PASSED_ON, "start_token"])


def _show(flags: Namespace) -> int:
    comparison = _compare(flags)
    for warning in comparison.warnings:
        log(warning)
    if flags.json:
        print(orjson.dumps(comparison.to_dict()).decode())
    else:
        print(*table_lines(comparison), sep="\n")
    return 0


def _compare(flags: Namespace) -> Comparison:
    read_templates(flags)
    given = {name: value for name in _PASSED_ON if (value := getattr(flags, name)) is not None}
    if flags.start_token is not None:
        given["start_token"] = unescape(flags.start_token)
    try:
        return compare(flags.base, flags.others, progress=sys.stderr.isatty(), **given)
    except LogprobeError as error:
        # The cache is as large as the longest window, and has no flag of its own here.
        raise LogprobeError(str(error).replace("lower cache_slots", "lower --window")) from error
