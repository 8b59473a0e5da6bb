"""A plugin that seeds every test and fixture from its name, whatever has run before it.

That covers the global generators of Python, numpy and torch, hypothesis, the order of sets, and
requests without a seed: from any client, to a server in this process or under the `forks` fixture.
Set `TEST_SEED` to see whether the tests also pass with other values.
"""

import itertools
import os
import random
import sys
import tempfile
import zlib
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from tests.support.forks import seeded_secrets

_turns = itertools.count()


def reseed(name):
    name += os.environ.get("TEST_SEED", "")
    number = zlib.crc32(name.encode())
    random.seed(number)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(number)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(number)
    with open(os.environ[seeded_secrets.VARIABLE], "r+") as file:  # in place, so it is never empty
        file.write(f"{next(_turns):010} {number:010}")


def pytest_configure(config):
    cleanup = ExitStack()
    config.add_cleanup(cleanup.close)
    file = cleanup.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
    os.environ[seeded_secrets.VARIABLE] = file.name
    reseed("collection")
    seeded_secrets.install()

    # For child processes. A lane's children hash otherwise than the lane, as a user's would.
    os.environ["PYTHONHASHSEED"] = "2" if hasattr(config, "workerinput") else "1"

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("seeded")
    # hypothesis would also draw the constants of whichever of our modules have been imported.
    patch = cleanup.enter_context(pytest.MonkeyPatch.context())
    patch.setattr(providers, "is_local_module_file", lambda _: False)


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef):
    reseed(fixturedef.argname)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    reseed(item.name)
