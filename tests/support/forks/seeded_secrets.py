"""Replaces `secrets.randbits`, from which a server takes the seed of a request that names none.

The values differ from call to call, as the real ones do, so a seed that is lost on its way still
shows. They follow from the seed of the running test, which every process reads from one file.
"""

import os
import random
import secrets
import sys

VARIABLE = "TEST_SEED_FILE"


def install():
    path, streams = os.environ[VARIABLE], {}

    def randbits(count):
        with open(path) as file:
            turn, seed = map(int, file.read().split())
        caller = sys._getframe(1).f_globals["__name__"]  # numpy must not use up the engine's values
        return streams.setdefault((turn, caller), random.Random(str(seed))).getrandbits(count)

    secrets.randbits = randbits
