"""The manual's requests and programs run as written, against the default model."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.http import assert_same
from tests.support.local import local_server
from tests.support.server import ROOT
from workers.messages.options import DEFAULT_MODEL

NAMES = ["api", "choices", "compatibility", "score", "teaching"]
PAGES = ["README.md", *(f"docs/{name}.md" for name in NAMES)]


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def examples(page):
    return [
        (language, code)
        for language, code in blocks(page)
        if language == "python" or (language == "sh" and re.search("curl|logprobe score", code))
    ]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    if not shutil.which("curl"):
        pytest.skip("curl is not installed")
    environment = os.environ | {"HF_HUB_OFFLINE": "0"}  # or its client refuses loopback too
    with local_server(DEFAULT_MODEL) as server:

        def run(language, code):
            code = re.sub(r"(http://)?(127\.0\.0\.1|localhost):8000", server.url, code)
            code = code.replace(
                "logprobe score", f"{sys.executable} -m serve_app score --url {server.url}"
            )
            command = ["sh", "-ec"] if language == "sh" else [sys.executable, "-c"]
            folder = tmp_path_factory.mktemp("example")
            result = subprocess.run(
                [*command, code],
                cwd=folder,
                env=environment,
                capture_output=True,
                text=True,
                timeout=300,
            )
            assert result.returncode == 0, code + result.stderr
            return result.stdout

        yield run


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(run, page):
    assert examples(page)
    for language, code in examples(page):
        output = run(language, code)
        assert output, code
        assert '"error"' not in output, output


def test_the_readmes_reply_is_real(run):
    [shown] = [code for language, code in blocks("README.md") if language == "json"]
    [choice] = json.loads(run(*examples("README.md")[0]))["choices"]
    assert_same(choice, json.loads(shown))


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
