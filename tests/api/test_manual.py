"""The manual's requests and programs run as written, against the default model."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.support.local import local_server
from tests.support.server import ROOT
from workers.options import DEFAULT_MODEL

PAGES = ["README.md", "docs/api.md", "docs/choices.md"]
EXAMPLES = [
    pytest.param(language, code, id=f"{page}-{place}")
    for page in PAGES
    for place, (language, code) in enumerate(
        re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    )
    if language == "python" or code.startswith("curl")
]


@pytest.fixture(scope="module")
def default_server():
    with local_server(DEFAULT_MODEL) as api:
        yield api


@pytest.mark.parametrize(("language", "code"), EXAMPLES)
def test_an_example_runs(default_server, language, code):
    code = code.replace("http://127.0.0.1:8000", default_server.url)
    if language == "sh" and not shutil.which("curl"):
        pytest.skip("curl is not installed")
    interpreter = "sh" if language == "sh" else sys.executable
    result = subprocess.run([interpreter, "-c", code], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert result.stdout
    if language == "sh":
        assert '"logprob' in result.stdout
        assert '"error"' not in result.stdout
