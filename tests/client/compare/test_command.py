"""What `logprobe compare` reads, refuses and writes."""

import csv
import json
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pyarrow.parquet as pq
import pytest

import logprobe
from logprobe.cli import main
from logprobe.comparing.models import find_models
from logprobe.comparing.plot import plot_svg
from logprobe.comparing.report import report_html
from logprobe.comparing.table import table_lines
from logprobe_workers.messages.options import ModelOptions
from serve_app import in_process
from tests.support.models import CORPUS

CHAT = [
    {"role": "user", "content": "Is the kettle on? </s>"},
    {"role": "assistant", "content": " yes, yes it is."},
    {"role": "user", "content": "Thé?"},
    {"role": "assistant", "content": "No"},
]
ROWS = [{"text": text, "who": "The wr", "chat": CHAT} for text in (*CORPUS, "en </s> =1+")]
HOSTILE = '</title><script src="//x"></script>\x1b[2J&lt;'


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--window", "9"],
        ["--window", "12", "--stride", "11", "--start-token", "none"],
        ["--window", "8", "--context", "{who}", "--start-token", "</s>"],
        ["--template", r"{who}\n{text}", "--start-token", "token_id:7"],
        ["--format", "document", "--stride", "200"],
        ["--messages-field", "chat"],
    ],
    ids=" ".join,
)
@pytest.mark.usefixtures("shared_engine")
def test_the_tokens_and_windows_are_those_of_score(command, local, tiny_folder, tmp_path, flags):
    text, scored = write_jsonl(tmp_path / "rows.jsonl", ROWS), tmp_path / "scores.jsonl"
    assert main(["score", "--url", local.url, str(text), "--tokens", f"-o{scored}", *flags]) == 0
    results = [json.loads(line)["logprobe"] for line in scored.read_bytes().splitlines()]
    parts = [part for result in results for part in result.get("turns", [result])]
    expected = [token for result in results for token in result["tokens"]]

    output = tmp_path / "tokens.jsonl"
    arguments = "--text", text, "--json", "-o", output, *flags
    status, out, _ = command(tiny_folder, tiny_folder, *arguments)
    summary, rows = json.loads(out), list(map(json.loads, output.read_bytes().splitlines()))
    assert status == 0
    assert summary["token_count"] == len(expected)
    assert summary["start_token"] == results[0].get("start_token")
    assert [(x["id"], x["token"]) for x in rows] == [(x["id"], x["token"]) for x in expected]
    assert [x["logprob"] for x in rows] == pytest.approx([x["logprob"] for x in expected], abs=1e-4)
    assert [x["position"] for x in rows] == [n for x in parts for n in range(x["token_count"])]
    assert [x["message"] for x in rows] == [x.get("message") for x in expected]


@pytest.mark.usefixtures("shared_engine")
def test_every_kind_of_output_holds_the_same_rows(command, tiny_folder, tmp_path):
    text = write_jsonl(tmp_path / "rows.jsonl", [{"text": " "}, ROWS[-1]])
    for name in ("out.jsonl", "out.csv", "out.parquet"):
        outputs = "-o", tmp_path / name, "--report", tmp_path / "report.html", "--overwrite"
        status, out, _ = command(tiny_folder, tiny_folder, "--text", text, *outputs)
        assert status == 0
    rows = list(map(json.loads, (tmp_path / "out.jsonl").read_bytes().splitlines()))
    assert {row["line"] for row in rows} == {2}
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == rows
    with (tmp_path / "out.csv").open(newline="") as file:
        cells = list(csv.DictReader(file))
    assert [float(row["logprob"]) for row in cells] == [row["logprob"] for row in rows]
    assert [row["token"] for row in cells[-3:]] == ["'=", "1", "'+"]
    assert out.splitlines()[2].split()[3:8] == ["0", "0", "0", "0", "100.00%"]
    assert f"{len(rows)} tokens in 1 window " in out
    assert "<circle" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], ["has 500 logits and the base has 512", "another start token"]),
        (["--start-token", "</s>"], ["over the first 500"]),
        (["--messages-field", "chat"], ["over the first 500", "another chat template"]),
    ],
)
@pytest.mark.usefixtures("shared_engine")
def test_a_model_that_reads_otherwise_gets_warnings(
    command, tiny_folder, tmp_path, flags, expected
):
    other, report = shutil.copytree(tiny_folder, tmp_path / "other"), tmp_path / "report.html"
    for name, old, new in (
        ("config.json", '"vocab_size": 512', '"vocab_size": 500'),
        ("tokenizer_config.json", '"bos_token": "<s>"', '"bos_token": "<unk>"'),
        ("chat_template.jinja", "{%", "{# changed #}{%"),
    ):
        (other / name).write_text((other / name).read_text().replace(old, new))
    arguments = "--text", write_jsonl(tmp_path / "rows.jsonl", ROWS[:1]), "--report", report
    _, out, err = command(tiny_folder, tiny_folder, other, *arguments, "--json", *flags)
    for warning, words in zip(json.loads(out)["warnings"], expected, strict=True):
        assert warning.startswith(str(other))
        assert all(words in text for text in (warning, err, report.read_text()))


@pytest.fixture
def no_weights(tiny_folder, tmp_path, monkeypatch):
    """A working folder with good and bad inputs, in which loading a model fails the test."""
    monkeypatch.setattr(in_process, "load_workers", lambda options: pytest.fail("It loads."))
    monkeypatch.chdir(tmp_path)
    for name in ("base", "renamed", "short", "unpadded", "empty"):
        shutil.copytree(tiny_folder, name)
    for name, old, new in (
        ("renamed/tokenizer.json", '"<0x41>"', '"other"'),
        ("short/config.json", '"vocab_size": 512', '"vocab_size": 300'),
        ("unpadded/config.json", '"vocab_size": 512', '"vocab_size": 500'),
    ):
        Path(name).write_text(Path(name).read_text().replace(old, new))
    Path("empty/model.safetensors").unlink()
    Path("alora").mkdir()
    Path("alora/adapter_config.json").write_text('{"alora_invocation_tokens": [1]}')
    Path("alora/adapter_model.safetensors").write_text("")
    write_jsonl(Path("good.jsonl"), ROWS)
    write_jsonl(Path("bad.jsonl"), [ROWS[0], {"text": None}])
    write_jsonl(Path("long.jsonl"), [ROWS[0], {"chat": CHAT * 20}])
    Path("blank.txt").write_text(" \n")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("base renamed", "do not share a vocabulary: token 68 is 'A' in the first and 'other'"),
        ("base base short", "and missing in the second"),
        ("base empty", "'empty' has no file of weights"),
        ("base .", "has no config.json"),
        ("base alora", "alora: The adapter cannot be used: `alora_invocation_tokens`"),
        ("alora base", "an adapter whose config names no model"),
        ("base base --text nowhere.txt", "There is no file 'nowhere.txt'; --text names"),
        ("base base --text base", "Is a directory"),
        ("base base --text blank.txt", "blank.txt has no text"),
        ("base base --text bad.jsonl", "bad.jsonl, line 2: The field 'text' is missing"),
        ("base base --text long.jsonl --messages-field chat", "line 2: The prompt is too long"),
        ("base base --messages-field chat --window 9", "do not apply with --messages-field"),
        ("base base --messages-field chat --field who", "--field does not apply with --messages"),
        ("base base --window 257", "--window must be from 2 to the model's 256"),
        ("base base --window 8 --stride 8", "--stride must be less than the window"),
        ("base base --start-token token_id:512", "--start-token: the model has no token 512"),
        ("base unpadded --start-token token_id:500", "'unpadded' has no token 500"),
        ("base base --start-token wrenowl", "--start-token must be one token"),
        ("base base -o good.jsonl", "--output would overwrite --text"),
        ("base base -o good.jsonl --overwrite", "--output would overwrite --text"),
        ("base base -o bad.jsonl", "--output: 'bad.jsonl' exists. --overwrite replaces it."),
        ("base base --report base/model.safetensors", "exists. --overwrite replaces it."),
        ("base base -o out --report ./out", "--report would overwrite --output"),
        ("base base -o out.xlsx", "End the name of --output in"),
        ("base base --report nowhere/out.html", "cannot be written"),
        ("base base --report base", "cannot be written"),
    ],
)
@pytest.mark.usefixtures("no_weights")
def test_bad_input_gets_one_line_before_any_weights_load(command, arguments, words):
    text = () if "--text" in arguments else ("--text", "good.jsonl")
    status, out, err = command(*arguments.split(), *text)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert words in err


@pytest.mark.usefixtures("no_weights")
def test_the_file_on_standard_input_is_never_overwritten(command, monkeypatch):
    with Path("good.jsonl").open() as file:
        monkeypatch.setattr("sys.stdin", file)
        status, _, err = command("base", "base", "--text", "-", "-o", "good.jsonl", "--overwrite")
    assert (status, err) == (2, "logprobe: --output would overwrite --text.\n")


@pytest.mark.parametrize(
    ("others", "options", "words"),
    [
        ([], {}, "at least one model"),
        (["base"], {"text": ["a", 1]}, r"`text\[1\]`: A text is expected"),
        (["base"], {"text": [CHAT[:1]]}, r"`text\[0\]`: No message with the role 'assistant'"),
        (["base"], {"text": ["a"], "field": "who"}, "applies to a file"),
        (["base"], {"colour": 1}, "`colour`"),
    ],
)
@pytest.mark.usefixtures("no_weights")
def test_bad_arguments_are_named(others, options, words):
    with pytest.raises(logprobe.LogprobeError, match=words):
        logprobe.compare("base", others, **{"text": "good.jsonl"} | options)


def test_a_vocabulary_may_be_padded_or_spelled_otherwise(tiny_folder):
    first, second = (in_process.ComparedTokenizer(ModelOptions(model=tiny_folder)) for _ in "12")

    def difference(ours, theirs):
        first.vocabulary = replace(first.vocabulary, pieces=ours)
        second.vocabulary = replace(second.vocabulary, pieces=theirs)
        return first.vocabulary_difference(second)

    assert not difference((b"a", "<▁>".encode(), b""), (b"a", b"< >", b"[PAD2]", b"[PAD3]"))
    assert "token 1 is 'b' in the first and ' b'" in difference((b"a", b"b"), (b"a", b" b"))
    assert "token 1 is missing in the first" in difference((b"a",), (b"a", b"b"))


def test_an_adapter_goes_on_the_bases_weights(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "named"}')
    adapter = str(tmp_path)

    def weights(*names):
        return [(x.options.model, x.adapter_folder) for x in find_models(list(names), {})]

    assert weights("base", adapter) == [("base", None), ("base", adapter)]
    assert weights(adapter, "other") == [("named", adapter), ("other", None)]


def hostile_comparison():
    texts = dict.fromkeys(("context", "token", "base_top_token", "top_token"), HOSTILE)
    place = logprobe.Place(kl=1, line=1, message=1, position=0, base_prob=1, prob=0, **texts)
    numbers = dict.fromkeys(logprobe.Divergence.__annotations__, 0.001)
    model = logprobe.Divergence(**numbers | {"model": HOSTILE, "worst_places": [place]})
    sizes = zip((0.1, 0.01, 0, float("inf")), (2e8, 4e8, 8e8, 1e8), strict=True)
    models = [replace(model, mean_kl=kl, size_bytes=int(size)) for kl, size in sizes]
    counts = dict.fromkeys(("token_count", "window_count", "window", "stride"), 2)
    return logprobe.Comparison(
        base=HOSTILE, base_size_bytes=10**9, start_token=HOSTILE, models=models, **counts
    )


def test_text_stays_text_and_the_report_needs_nothing_else():
    tags, attributes, texts = set(), set(), []

    class Parser(HTMLParser):
        def handle_starttag(self, tag, pairs):
            tags.add(tag)
            attributes.update(name for name, _ in pairs)

        def handle_data(self, data):
            texts.append(data)

    Parser().feed(page := report_html(hostile_comparison()))
    assert not tags & {"script", "link", "img", "a"}
    assert not attributes & {"src", "href"}
    assert HOSTILE.replace("\x1b", r"\x1b") in texts
    assert "url(" not in page
    assert "\x1b" not in page + "".join(table_lines(hostile_comparison()))


def test_the_plot_puts_size_across_and_divergence_up():
    dots = ElementTree.fromstring(plot_svg(hostile_comparison())).findall(".//{*}circle")
    across, down = ([float(dot.get(name)) for dot in dots] for name in ("cx", "cy"))
    assert across[2] - across[1] == pytest.approx(2 * (across[1] - across[0]), abs=0.3)
    assert across[3] < across[0] < across[1]
    assert down[3] < down[0] < down[1] < down[2]
