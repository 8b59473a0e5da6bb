"""Replaces `secrets.randbits`, from which a server takes the seed of a request that names none.

The values differ from call to call, as the real ones do, so a seed that is lost on its way still
shows. They follow from the name of the running test, which every process reads from one file.
"""

import os
import random
import secrets
import sys

VARIABLE = "RUNNING_TEST_FILE"


def install():
    path, streams = os.environ[VARIABLE], {}

    def randbits(count):
        with open(path) as file:
            turn, name = file.read().split(" ", 1)
        caller = sys._getframe(1).f_globals["__name__"]  # numpy must not use up the engine's values
        return streams.setdefault((turn, caller), random.Random(name)).getrandbits(count)

    secrets.randbits = randbits
