"""Runs `logprobe eval`, which is lm-evaluation-harness's command with our model as the default."""

import sys
from importlib.util import find_spec

from logprobe.command.exits import FAILED, INTERRUPTED
from logprobe.command.terminal import log
from logprobe.errors import LogprobeError


def evaluate(arguments: list[str]) -> int:
    if find_spec("lm_eval") is None:
        log("logprobe: `logprobe eval` needs the harness: pip install 'logprobe[eval]'.")
        return FAILED
    from lm_eval.__main__ import cli_evaluate

    import logprobe.harness  # noqa: F401  # which registers the model

    if arguments[:1] not in (["ls"], ["validate"]):  # of two --model flags, the later counts
        arguments = ["run", "--model", "logprobe", *arguments[arguments[:1] == ["run"] :]]
    given, sys.argv = sys.argv, ["logprobe eval", *arguments]  # it takes them in no other way
    try:
        cli_evaluate()
    except LogprobeError as error:
        log(f"logprobe: {error}")
        return FAILED
    except KeyboardInterrupt:
        log("Interrupted.")
        return INTERRUPTED
    finally:
        sys.argv = given
    return 0
