"""Turns the way in which a command ends into a message and an exit status."""

import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable

from logprobe.command.terminal import log
from logprobe.errors import LogprobeError
from logprobe.runs.options import flag_of

SOME_ROWS_BAD, FAILED, INTERRUPTED, PIPE_CLOSED = 1, 2, 130, 141


def exit_status(run: Callable[[], int], arguments: Iterable[str], advice: str = "") -> int:
    """Returns the status of `run`, or that of its failure. Where an error names one of the client's
    `arguments`, its flag is shown. `advice` follows an interruption."""
    try:
        status = run()
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`; Python would complain again when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except (LogprobeError, OSError) as error:
        named = re.compile(f"`({'|'.join(arguments)})`")
        log(f"logprobe: {named.sub(lambda name: flag_of(name[1]), str(error))}")
        return FAILED
    except KeyboardInterrupt:
        log(f"Interrupted. {advice}".strip())
        return INTERRUPTED
    except Exception:  # Python's own status for it would be 1, which says that the run is complete
        traceback.print_exc()
        return FAILED
    return status
