import re

from loadtest import run


def test_a_few_seconds_of_overload(server, tmp_path, capfd):
    report = tmp_path / "report.html"
    target = [f"--url={server.url}", f"--pid={server.process.pid}", "--model=tiny"]
    load = ["--users=6", "--requests=12", "--overload=2", f"--report={report}"]
    status = run.main(target + load)
    output = capfd.readouterr().out
    assert status == 0, output
    assert len(re.findall(r"statuses: 200: \d+(?:, 429: \d+)?\n", output)) == 2
    assert re.search(r"memory: [1-9]\d+ MiB after warm-up", output)
    assert "slots: all accounted for" in output
    for row in ("chat: time to first token", "chat: time between tokens", "scoring", "choices"):
        assert f'"{row}"' in report.read_text()
