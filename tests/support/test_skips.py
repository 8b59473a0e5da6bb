import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests import conftest
from tests.support import skips
from tests.support.server import ROOT

FILES = {
    "conftest.py": "from tests.support.skips import *",
    "torch.py": "class cuda:\n    is_available = staticmethod(lambda: False)",
    "test_module.py": "import pytest\npytest.importorskip('no_such_module')",
    "test_functions.py": """
import pytest

@pytest.fixture
def missing(): pytest.skip("in a fixture")

@pytest.mark.skipif(True, reason="marked")
def test_mark(): pass

def test_fixture(missing): pass

def test_running(): pytest.importorskip("no_such_module")

@pytest.mark.gpu
def test_gpu(missing_unless_skipped): pass

@pytest.mark.xfail
def test_expected_failure(): assert False

def test_plain(): pass
""",
}
SKIPPING = {"test_module", "test_mark", "test_fixture", "test_running"}


@pytest.mark.parametrize(
    ("ci", "flags", "failing"),
    [
        ("true", [], SKIPPING),
        ("true", ["-p", "xdist.plugin", "-n", "1"], SKIPPING),
        ("", [], set()),
    ],
    ids=["CI", "CI under xdist", "elsewhere"],
)
def test_a_skip_fails_in_ci_alone(tmp_path, monkeypatch, ci, flags, failing):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("CI", ci)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    command = [sys.executable, "-m", "pytest", "--strict-markers", "--junitxml=report.xml"]
    command += ["--continue-on-collection-errors", *flags]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    cases = ElementTree.parse(tmp_path / "report.xml").iter("testcase")
    outcomes = {case.get("name"): {part.tag for part in case} for case in cases}
    assert len(outcomes) == 7, done.stdout
    assert {name for name, tags in outcomes.items() if tags & {"error", "failure"}} == failing
    assert (outcomes["test_gpu"], done.returncode) == ({"skipped"}, int(bool(failing)))


def test_this_suite_has_the_hooks():
    hooks = {name: hook for name, hook in vars(skips).items() if name.startswith("pytest_")}
    assert hooks.items() <= vars(conftest).items()
