import re
import subprocess
import sys

from loadtest import run
from tests.support.server import ROOT, START_SECONDS


def test_a_few_seconds_of_overload(forks, tiny_folder, tmp_path, capfd):
    report = tmp_path / "report.html"
    # One user of each kind fits the backlog, so the calibration gets an answer of each.
    load = ["--users=3", "--calibration=3", "--duration=3", "--overload=4", f"--report={report}"]
    load += ["--slow-readers=1", f"--check={tiny_folder}"]
    serve = ["--max-backlog-requests=3", "--cache-slots=4096"]
    status = run.main([f"--model={tiny_folder}", *load, "--", *serve])
    output = capfd.readouterr().out
    assert status == 0, output
    assert len(re.findall(r"statuses: 200: \d+(?:, 429: \d+)?\n", output)) == 2
    assert ", 429: " in output
    assert re.search(r"memory: [1-9]\d+ MiB after warm-up", output)
    assert "slots: all accounted for" in output


def test_the_report_has_a_row_for_each_kind_of_request(server, tiny_folder, tmp_path):
    report = tmp_path / "report.html"
    load = ["--users=3", "--requests=2", f"--report={report}", f"--check={tiny_folder}"]
    assert run.main([f"--url={server.url}", "--model=tiny", *load]) == 0
    for row in ("chat: time to first token", "scoring", "choices"):
        assert f'"{row}"' in report.read_text()


def test_the_empty_application_answers(server):
    command = [sys.executable, "-m", "loadtest.empty_serve", "--requests=5"]
    command.append(f"--beside={server.url}")
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=START_SECONDS)
    assert done.returncode == 0, done.stderr
    timed = re.findall(r"^(\w+) +median_ms [\d.]+, p90_ms [\d.]+$", done.stdout, re.MULTILINE)
    assert timed == ["empty", "cached"]
