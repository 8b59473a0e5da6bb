"""The command that measures and writes docs/performance.md."""

import json
import re
import shlex
import shutil
import sys
from contextlib import nullcontext
from xml.etree import ElementTree

import httpx
import psutil
import pytest

from loadtest import figures, figures_page, processes
from loadtest.figures_plot import Bar, plot_svg
from tests.support.local import local_server
from tests.support.models import save_tiny_model

PAGE = processes.ROOT / "docs/performance.md"


@pytest.fixture
def page(tmp_path):
    return shutil.copyfile(PAGE, tmp_path / PAGE.name)


@pytest.fixture
def measure(local, page, tmp_path, monkeypatch):
    """Runs the command at a small size, with the shared server as logprobe."""
    monkeypatch.setattr(figures, "started_server", lambda _: nullcontext((local.url, 0)))
    (file := tmp_path / "tiny-Q8_0.gguf").touch()
    flags = [f"--page={page}", f"--model={local.model}", f"--gguf={file}", "--scale=0.02"]
    return lambda *arguments: figures.main([*arguments, *flags, "--seed=1"])


def block(page, name):
    return re.search(f"<!--{name}-->(.*)<!--/{name}-->", page.read_text(), re.DOTALL)[1].strip()


def stored(page):
    store = page.with_suffix(".json")
    return json.loads(store.read_text()) if store.exists() else {}


def test_the_page_and_the_plot_show_the_stored_figures():
    advice = "Run `python -m loadtest.figures page`."
    assert figures_page.fill(PAGE.read_text(), stored(PAGE)) == PAGE.read_text(), advice
    assert figures_page.plot(stored(PAGE)) == PAGE.with_suffix(".svg").read_text(), advice


def test_a_peer_with_other_weights_loses_only_its_own_section(
    measure, local, page, tmp_path, capsys
):
    assert measure("vllm", f"--vllm={local.url}/v1") == 0
    table, races = block(page, "vllm"), stored(page)["vllm"]["races"]
    rows = [line.split(" | ") for line in table.splitlines()[2:7]]
    assert [row[1:3] for row in rows] == [
        [f"{side['tokens_per_second']:,.0f}" for side in (race, race["peer"])] for race in races
    ]
    assert block(page, "llama") == figures_page.UNMEASURED

    with local_server(save_tiny_model(tmp_path / "other", num_hidden_layers=1)) as other:
        peers = [f"--vllm={other.url}", f"--llama={local.url}"]
        assert measure("vllm", "llama", *peers, "--threads=97") == 1
    assert "logprobs differ" in capsys.readouterr().err
    assert block(page, "vllm") == table
    assert "| tiny-Q8_0, 16 streams |" in block(page, "llama")
    first, second = block(page, "machine").splitlines()
    assert first.startswith("Measured (vllm) on")
    assert re.match(r"Measured \(llama\) on .* 97 threads.* at 0.02 of their size", second)
    assert all(label in page.with_suffix(".svg").read_text() for label in ("few-shot", "tiny-Q8_0"))


def test_other_tools_figures_become_text(page):
    setup = {"cpu": "A CPU", "cpu_details": [], "threads": 2, "memory_gib": 8, "versions": {}}
    common = {"setup": setup | {"repeats": 3, "scale": 1}, "model": "maker/model"}
    images = {"images": 4, "questions": 4, "labels": 10, "longest_edge": 512}
    images |= {"seconds": [1, 2, 4], "peer_seconds": [8, 6, 20]}
    tables = {"word_rows_cost": 0.04, "label_columns_cost": -0.01}
    for name, peaks in {"word_rows": (700, 710), "label_columns": (990, 1005)}.items():
        tables |= {f"{name}_peak_mib_for_{10**n}_rows": peaks[n - 4] for n in (4, 5)}
    figures_page.update(page, {"images": common | images, "tables": common | tables})
    assert re.search(r"in 2.0 s.* takes 8.0 s.* 5.0× \(3.0–8.0\)", block(page, "images"))
    assert block(page, "tables").splitlines()[:4] == [
        "| CSV with | time | MiB, 10,000 rows | MiB, 100,000 rows |",
        "|---|---|---|---|",
        "| word rows | +4% | 700 | 710 |",
        "| label columns | -1% | 990 | 1,005 |",
    ]


def test_a_peer_that_is_a_command_runs_only_meanwhile(tmp_path, monkeypatch):
    monkeypatch.setattr(processes.signal, "signal", lambda *_: None)
    (folder := tmp_path / "a model").mkdir()
    (folder / "health").write_text("up")
    command = shlex.quote(sys.executable) + " -m http.server {port} -b 127.0.0.1 -d {model}"
    with figures.running_peer(command, str(folder), 1) as url:
        assert httpx.get(f"{url}/health", trust_env=False).text == "up"
        children = psutil.Process().children()
        [peer] = [child for child in children if is_serving(child, folder)]
    assert not peer.is_running()


def is_serving(process, folder):
    try:
        return str(folder) in process.cmdline()
    except psutil.NoSuchProcess:
        return False


def test_bars_run_from_one_on_a_logarithmic_scale():
    bars = [Bar("<half>", 0.5, 0.5, 0.5), Bar("four", 4, 3, 5)]
    root = ElementTree.fromstring(plot_svg({"peer": bars}, "machine"))
    paths = [part.get("d") for part in root if part.get("stroke-width") == "14"]
    (one, half), (start, four) = (
        map(float, re.fullmatch(r"M(\S+) \d+H(\S+)", path).groups()) for path in paths
    )
    assert half < start == one
    assert four - one == pytest.approx(2 * (one - half), abs=0.3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["speed"], "no section speed"),
        (["vllm"], "needs --vllm"),
        (["--vllm=vllm serve"], "that has {port}"),
        (["--vllm=http://peer.invalid"], "must be on this machine"),
        (["--llama=server {port}"], "needs --gguf"),
        (["--llama=server {port}", "--gguf", __file__, __file__], "that has {model}"),
        (["--gguf=missing.gguf"], "is not a file"),
        (["--seed", "1", "1"], "a repeated --seed"),
    ],
)
def test_unfit_arguments_are_refused_before_anything_starts(page, arguments, message, capsys):
    with pytest.raises(SystemExit):
        figures.main([*arguments, f"--page={page}"])
    assert message in capsys.readouterr().err
