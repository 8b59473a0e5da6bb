"""Images in a file's rows, against eager transformers with the checkpoint's own processor."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from scipy.special import softmax

from logprobe.cli import create_parser
from logprobe.corpus.shards import read_parts, survey
from logprobe.files.readers.locations import Location
from tests.support.local import local_server
from tests.support.oracle import assert_close
from tests.support.pictures import data_url, saved
from tests.support.seeing import picture, seeing_folder, seeing_oracle

FAMILY, CHOICES = "qwen2_5_vl", ("yes", "No")
ASKED = ("--image-field", "image", "--template", "Is it?", "--choices", *CHOICES)


def png(seed):
    return saved(picture(seed))


def reply_logprobs(parts, reply):
    oracle = seeing_oracle(FAMILY)
    ids = oracle.processor.tokenizer(reply, add_special_tokens=False)["input_ids"]
    rows = oracle.distributions(oracle.ask(*parts), ids)
    return rows[np.arange(-len(ids) - 1, -1), ids]


def choice_logprobs(*parts):
    return np.array([reply_logprobs(parts, choice).sum() for choice in CHOICES])


def assert_answers(result, *parts):
    assert_close([choice["logprob"] for choice in result["choices"]], choice_logprobs(*parts))


@pytest.fixture(scope="module")
def seeing():
    with local_server(str(seeing_folder(FAMILY))) as api:
        yield api


@pytest.fixture
def look(score, seeing, write, tmp_path):
    """Runs the command with a model that can see. The current folder is not that of the images."""
    (tmp_path / "in").mkdir()
    for seed in (0, 1):
        write(f"in/{seed}.png", png(seed))
    return lambda *arguments: score(*arguments, url=seeing.url)


@pytest.mark.parametrize("output", ["out.jsonl", "out/"])
def test_paths_count_from_the_input_and_a_bad_image_is_a_bad_row(
    look, seeing, write, tmp_path, output
):
    url = data_url(png(1))
    good = [
        "in/0.png",
        f'"{url}"',
        "in\\the\u0301.png",
        tmp_path / "in/1.png",
        "\"['in/1.png', 'in/0.png']\"",
    ]
    write("in/th\xe9.png", png(0))
    write("cut.png", png(0)[:200])
    bad = {
        "": "no image",
        "absent.png": "absent.png",
        "in": "no image file",
        "rows.csv": "not a PNG",
    }
    bad |= {"cut.png": "image", f"{seeing.url}/a.png": "not fetched"}
    cells = "".join(f"{n},{cell}\n" for n, cell in enumerate([*good, *bad]))
    flags = ("-o", f"{tmp_path}/{output}", "--output-format", "jsonl")
    assert look(write("rows.csv", f"id,image\n{cells}"), *ASKED, *flags).status == 1
    [written] = tmp_path.rglob("*.jsonl")
    results = [json.loads(line)["logprobe"] for line in written.read_text().splitlines()]
    for result, seeds in zip(results, ([0], [1], [0], [1], [1, 0]), strict=False):
        assert_answers(result, *map(picture, seeds), "Is it?")
    for result, cause in zip(results[len(good) :], bad.values(), strict=True):
        assert cause in result["error"]


def test_parquet_holds_bytes_or_the_struct_of_datasets(look, tmp_path):
    cells = [{"bytes": png(1), "path": "0.png"}, {"bytes": None, "path": "in/0.png"}, None]
    table = pa.table({"image": cells, "raw": [png(1), png(0), None]})
    pq.write_table(table, file := tmp_path / "rows.parquet")
    for name in table.column_names:
        look(file, *ASKED[2:], "--image-field", name, "-o", output := tmp_path / f"{name}.parquet")
        assert pq.read_table(output).drop_columns("logprobe").equals(pq.read_table(file))
        first, second, bad = pq.read_table(output)["logprobe"].to_pylist()
        assert_answers(first, picture(1), "Is it?")
        assert_answers(second, picture(0), "Is it?")
        assert bad["error"] == f"The field {name!r} has no image."


def test_an_input_under_a_url_has_its_images_there(look, monkeypatch):
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    monkeypatch.setattr(MemoryFileSystem, "pseudo_dirs", [""])
    MemoryFileSystem().pipe({"/in/rows.csv": b"image\n0.png", "/in/0.png": png(1)})
    assert_answers(look("fsspec+memory:///in/rows.csv", *ASKED).results[0], picture(1), "Is it?")


def test_a_text_is_the_reply_and_calibration_takes_the_image_away(look, jsonl):
    file = jsonl({"image": "in/0.png", "text": "The wren"})
    flags = ("--image-field", "image", "--context", "Is it?", "--tokens")
    *tokens, _ = look(file, *flags).results[0]["tokens"]
    expected = reply_logprobs([picture(0), "Is it?"], "The wren")
    assert_close([token["logprob"] for token in tokens], expected)
    [result] = look(file, *ASKED, "--calibrate", "N/A").results
    logits = choice_logprobs(picture(0), "Is it?") - choice_logprobs("N/A\nIs it?")
    assert_close([result["p_yes"], result["p_No"]], softmax(logits))
    for text, emptied in ((("--template", "{text}?"), "N/A?"), (("--field", "text"), "The wren")):
        [result] = look(file, *ASKED[:2], *text, *ASKED[4:], "--calibrate", "N/A").results
        asked = emptied.replace("N/A", "The wren")
        logits = choice_logprobs(picture(0), asked) - choice_logprobs(f"N/A\n{emptied}")
        assert_close([result["p_yes"], result["p_No"]], softmax(logits))


def test_messages_name_their_images_or_keep_places_for_them(look, jsonl):
    def chat(*parts):
        return [{"role": "user", "content": [{"type": "text", "text": "Is it?"}, *parts]}]

    place, named = {"type": "image"}, {"type": "image", "image": "in/1.png"}
    rows = [
        {"chat": chat(*parts), "image": ["in/0.png"]} for parts in ([named, place], [], [place] * 2)
    ]
    flags = ("--messages-field", "chat", "--choices", *CHOICES)
    both, before, bad = look(jsonl(*rows), *flags, "--image-field", "image").results
    assert_answers(both, "Is it?", picture(1), picture(0))
    assert_answers(before, picture(0), "Is it?")
    assert "places for 2 images" in bad["error"]
    assert_answers(look(jsonl({"chat": chat(named)}), *flags).results[0], "Is it?", picture(1))

    turns = [*chat(), {"role": "assistant", "content": "yes"}] * 2
    file = jsonl({"chat": turns, "image": "in/0.png"})
    [result] = look(file, *flags[:2], "--image-field", "image", "--tokens").results
    assert_close(result["tokens"][0]["logprob"], reply_logprobs([picture(0), "Is it?"], "yes")[0])


def test_a_model_that_cannot_see_stops_the_run(score, jsonl):
    outcome = score(jsonl({"image": "a.png"}), *ASKED)
    assert (outcome.status, outcome.out, "image" in outcome.err) == (2, "", True)


def test_rows_that_wait_hold_no_image(write, jsonl):
    write("large.png", png(0) + bytes(100_000))
    file = Location.of(jsonl(*[{"image": "large.png"}] * 50))
    flags = create_parser().parse_args(["score", *ASKED])
    [found] = survey(flags, ("out", file))
    part, _ = read_parts(flags, (found.shard, list(found.shard.spans())))
    assert (len(part.rows), len(pickle.dumps(part)) < 100_000) == (32, True)
