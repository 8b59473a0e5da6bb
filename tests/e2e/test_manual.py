"""The manual's requests and programs run as written, against what `make serve` serves."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.support.server import ROOT

PAGES = ["README.md", "docs/api.md", "docs/choices.md"]
EXAMPLES = [
    pytest.param(language, code, id=f"{page}-{place}")
    for page in PAGES
    for place, (language, code) in enumerate(
        re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    )
    if language == "python" or code.startswith("curl")
]


@pytest.mark.parametrize(("language", "code"), EXAMPLES)
def test_an_example_runs(single, language, code):
    code = code.replace("http://127.0.0.1:8000", single.url)
    if language == "sh" and not shutil.which("curl"):
        pytest.skip("curl is not installed")
    interpreter = "sh" if language == "sh" else sys.executable
    result = subprocess.run([interpreter, "-c", code], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert result.stdout
    if language == "sh":
        assert '"logprob' in result.stdout
        assert '"error"' not in result.stdout
