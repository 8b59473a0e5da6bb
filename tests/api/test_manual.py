"""Every block of commands in the manual runs as written, unless its first line says otherwise."""

import ast
import io
import json
import re
import shutil
import subprocess
import sys
from contextlib import chdir, redirect_stdout
from functools import partial
from unittest.mock import patch

import pytest

from logprobe_workers.messages.options import DEFAULT_MODEL
from tests.docs.pages import PAGES, blocks
from tests.support.http import assert_same
from tests.support.local import local_server
from tests.support.loopback import loopback_only  # noqa: F401  # a fixture
from tests.support.talkers import save_talker

pytestmark = pytest.mark.usefixtures("loopback_only")

TOOLS, IMAGES = "docs/tools.md", "docs/images.md"  # their examples need other models


def examples(page):
    return [
        (language, code)
        for language, code in blocks(page)
        if language not in ("json", "yaml", "text", "template", "mermaid")
        and not code.startswith("# Not run")
    ]


def workers_of(server, options):
    assert options.model == server.model
    return server.workers


def run_against(server, folder, language, code):
    """Returns what the example prints. Python runs in this process, which has its imports."""
    code = re.sub(r"(http://)?(127\.0\.0\.1|localhost):8000", server.url, code)
    code = code.replace("logprobe score", f"{sys.executable} -m logprobe score --url {server.url}")
    if language == "sh":
        result = subprocess.run(
            ["sh", "-ec", code], cwd=folder, capture_output=True, text=True, timeout=300
        )
        assert result.returncode == 0, code + result.stderr
        output = result.stdout
    else:
        is_offline = "InferenceClient" not in code  # offline, it refuses loopback too
        with (
            patch("huggingface_hub.constants.HF_HUB_OFFLINE", is_offline),
            # `logprobe.load` gets the server's engine, since the model takes seconds to load.
            patch("serve_app.in_process.LocalWorkers", partial(workers_of, server)),
            patch.object(server.workers.engine, "close"),
            chdir(folder),
            redirect_stdout(io.StringIO()) as printed,
        ):
            exec(code, {"__name__": "__main__"})
        output = printed.getvalue()
    assert output, code
    assert not re.search('"error":(?!null)', output), output
    return output


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    if not shutil.which("curl"):
        pytest.skip("curl is not installed")
    with local_server(DEFAULT_MODEL) as server:
        yield lambda *example: run_against(server, tmp_path_factory.mktemp("example"), *example)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page) and page not in (TOOLS, IMAGES)]
)
def test_the_examples_run_and_print_what_is_shown(run, page):
    outputs = [run(*example) for example in examples(page)]
    for language, shown in blocks(page):
        assert language != "text" or shown in outputs


def test_the_examples_of_tools_run_on_a_model_that_knows_them(tmp_path):
    with local_server(save_talker(tmp_path)) as server:
        call, response = (run_against(server, tmp_path, *own) for own in examples(TOOLS))
    tokens, probabilities = zip(*(line.rsplit(" ", 1) for line in call.splitlines()), strict=True)
    written = json.loads("".join(map(ast.literal_eval, tokens)))
    assert (written["name"], list(written["arguments"])) == ("tide", ["port"])
    assert all(0 < float(probability) < 1 for probability in probabilities)
    assert json.loads(response)["output"][0]["content"][0]["logprobs"]


def test_the_readmes_reply_is_real(run):
    [shown] = [code for language, code in blocks("README.md") if language == "json"]
    [choice] = json.loads(run(*examples("README.md")[-1]))["choices"]
    assert_same(choice["logprobs"], json.loads(shown))
