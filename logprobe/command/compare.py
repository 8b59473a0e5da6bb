"""Runs `logprobe compare`."""

import os
import re
import sys
import traceback
from argparse import Namespace
from dataclasses import fields

import orjson

from logprobe.command.checks import read_template
from logprobe.command.score import FAILED, INTERRUPTED, PIPE_CLOSED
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
_ARGUMENT = re.compile(f"`({'|'.join([*_PASSED_ON, 'start_token'])})`")


def run_compare(flags: Namespace) -> int:
    try:
        comparison = _compare(flags)
        for warning in comparison.warnings:
            log(warning)
        if flags.json:
            print(orjson.dumps(comparison.to_dict()).decode())
        else:
            print(*table_lines(comparison), sep="\n")
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`; Python would complain again when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except (LogprobeError, OSError) as error:
        as_flags = _ARGUMENT.sub(lambda name: f"--{name[1].replace('_', '-')}", str(error))
        # The cache is as large as the longest window, and has no flag of its own here.
        log(f"logprobe: {as_flags.replace('lower cache_slots', 'lower --window')}")
        return FAILED
    except KeyboardInterrupt:
        log("Interrupted.")
        return INTERRUPTED
    except Exception:
        traceback.print_exc()
        return FAILED
    return 0


def _compare(flags: Namespace) -> Comparison:
    for name in ("template", "context"):
        if path := getattr(flags, f"{name}_file"):
            setattr(flags, name, read_template(path))
    given = {name: value for name in _PASSED_ON if (value := getattr(flags, name)) is not None}
    if flags.start_token is not None:
        given["start_token"] = unescape(flags.start_token)
    return compare(flags.base, flags.others, progress=sys.stderr.isatty(), **given)
