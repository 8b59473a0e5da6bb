"""Every block of commands in the manual runs as written, unless its first line says otherwise."""

import ast
import io
import json
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import chdir, redirect_stdout
from functools import partial
from unittest.mock import patch

import pytest

from logprobe.cli import create_parser, main, read_arguments
from logprobe_workers.messages.options import DEFAULT_MODEL
from tests.client.test_harness import without_default_tasks
from tests.docs.pages import PAGES, blocks
from tests.docs.source import ROOT
from tests.support.gguf_files import save_gguf
from tests.support.http import assert_same
from tests.support.local import local_server
from tests.support.loopback import loopback_only  # noqa: F401  # a fixture
from tests.support.models import tiny_model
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


def first_block(page, language):
    return next(code for own, code in blocks(page) if own == language)


def opening_arguments(page):
    """Returns the arguments of the `logprobe` command with which the page begins."""
    [command] = re.findall(r"^logprobe (.*)", first_block(page, "sh"), re.MULTILINE)
    return shlex.split(command)


def settings_of(arguments):
    return read_arguments(create_parser().parse_args(arguments))[0]


def serve_tiny(settings, model):
    """Serves `model` in place of the first model of the settings, under that one's name."""
    entry = {"served_model_name": settings.models[0].name}
    return local_server(model, model_settings=entry, api_key=settings.api_key)


def test_the_opening_of_deployment_serves_behind_its_key(tiny_folder, tmp_path, monkeypatch):
    page = "docs/deployment.md"
    [variable] = re.findall(r"^export (\w+)=", first_block(page, "sh"), re.MULTILINE)
    monkeypatch.setenv(variable, "secret")
    settings = settings_of(opening_arguments(page))
    assert settings.models[0].min_replicas == 2
    with serve_tiny(settings, tiny_folder) as server:
        assert server.http.get("/v1/models").status_code == 401
        assert DEFAULT_MODEL in run_against(server, tmp_path, *examples(page)[0])

    (config := tmp_path / "two.yaml").write_text(first_block(page, "yaml"))
    models = settings_of(["serve", "--config", str(config)]).models
    assert [model.min_replicas for model in models] == [2, 1]


def test_the_opening_of_settings_overrides_the_config(tiny_folder):
    with chdir(ROOT):
        settings = settings_of(opening_arguments("docs/settings.md"))
    assert settings.models[0].max_replicas == 2
    with serve_tiny(settings, tiny_folder) as server:
        assert server.post("/v1/completions", prompt="a", max_tokens=1)["model"] == "small"


def test_the_opening_of_quantised_serves_a_gguf_under_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_gguf(tmp_path / "model.gguf", tiny_model())
    [entry] = settings_of(opening_arguments("docs/quantised.md")).models
    with local_server(entry.model) as server:
        assert server.post("/v1/completions", prompt="a", max_tokens=1)["model"] == "model.gguf"


def test_the_opening_of_lm_eval_runs_the_page_s_own_task(local, tmp_path, monkeypatch, capsys):
    page = "docs/lm-eval.md"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")  # which the harness sets for good
    monkeypatch.setattr("lm_eval.tasks.TaskManager.__init__", without_default_tasks())
    monkeypatch.setattr("serve_app.in_process.load_workers", lambda options: local.workers)
    monkeypatch.setattr(local.workers.engine, "close", lambda: None)
    (tasks := tmp_path / "tasks").mkdir()
    (tasks / "birds.yaml").write_text(first_block(page, "yaml"))
    row = json.loads(first_block(page, "json"))
    rows = [json.dumps(row | {"text": f"Bird {number}:"}) for number in range(5)]  # five shots
    (tasks / "birds.jsonl").write_text("\n".join([json.dumps(row), *rows]))
    arguments = [own.replace("arc_easy", "birds") for own in opening_arguments(page)]
    assert main([*arguments, "--include_path", "tasks", "--limit", "1"]) == 0
    assert re.search(r"\|birds *\|.*\| *5\|acc *\|", capsys.readouterr().out)
