"""Options and labels as data sets spell them."""

import csv
import json
import re

import numpy as np
import pandas as pd
import pytest

from logprobe.cli import create_parser
from logprobe.errors import InputError, LogprobeError
from logprobe.files.items.builder import ItemBuilder
from logprobe.files.items.labels import Label, Labels, Options
from logprobe.scoring.spacing import spacing_warnings
from tests.client.support import after

STARS = Options([" 1", " 2", " 3"])
WORDS = Options([" no", " Yes", " yes", " true"])


def decide(values, options, kind=None):
    labels, column = Labels(kind), [Label.of(value, options) for value in values]
    for label in column:
        labels.observe(label)
    labels.check_unambiguous()
    return "".join(map(labels.right_option, column))


@pytest.mark.parametrize(
    ("values", "options", "kind", "expected"),
    [
        ([0, "1.00E+00", 2.0, "NO", "yes ", True], WORDS, None, " no Yes yes no yes true"),
        ([1, 3], STARS, None, " 1 3"),
        (["1", "3"], STARS, None, " 1 3"),
        (["1", "0"], STARS, None, " 2 1"),
        (["1.0", 3.0], STARS, None, " 1 3"),
        (["1.0", "0.0"], Options(["1", "0"]), "text", "10"),
        ([1, 0.5], Options([" 0.0", " 0.50", " 1.0"]), None, " 1.0 0.50"),
        (["1.0", "2.0"], Options([" a", " b"], ["1", "2"]), None, " a b"),
        ([1, 2], STARS, "index", " 2 3"),
        (["1", "2"], STARS, "text", " 1 2"),
        (["1", "2"], STARS, "index", " 2 3"),
        ([1, 4], WORDS, "position", " no true"),
        (["B", "1"], Options([" a", " b", " c"], ["1", "B", "C"]), None, " b a"),
    ],
)
def test_the_right_option(values, options, kind, expected):
    assert decide(values, options, kind) == expected


@pytest.mark.parametrize(
    ("values", "options", "cause"),
    [
        (["1", "2"], STARS, "one option's index and another's text"),
        (["1.0", "2.0"], STARS, "one option's index and another's text"),
        ([1.0, 0.0], Options(["1", "0"]), "Give --label-type"),
        ([1, 2], STARS, "do not tell which is meant"),
        ([1], Options([" a", " b"], ["1", "2"]), "do not tell which is meant"),
        ([1, 4], WORDS, "count from 1"),
        ([0, 4], WORDS, "not the index or text"),
        ([-1], WORDS, "not the index or text"),
        (["YES"], WORDS, "not the index or text"),
        (["NaN"], WORDS, "not the index or text"),
        ([[1]], WORDS, "neither a number nor a text"),
    ],
)
def test_an_unclear_label_is_not_guessed(values, options, cause):
    with pytest.raises(LogprobeError, match=cause):
        decide(values, options)


@pytest.mark.parametrize(
    ("values", "expected"), [((0, 1, 1), " a b b"), (("A", "B", "1"), " a b a")]
)
def test_the_column_decides_between_an_index_and_a_name(values, expected):
    lettered, numbered = (Options([" a", " b"], list(names)) for names in ("AB", "12"))
    labels, column = Labels(None), list(map(Label.of, values, (lettered, lettered, numbered)))
    for label in column:
        labels.observe(label)
    labels.check_unambiguous()
    assert "".join(map(labels.right_option, column)) == expected


def choices_in(cell):
    flags = create_parser().parse_args(["score", "--choices-field", "o"])
    return list(ItemBuilder(flags).item({"text": "a", "o": cell}).choices.texts)


@pytest.mark.parametrize(
    "cell",
    [["it's", 2], '["it\'s", 2]', str(["it's", "2"]), {"text": ["it's", "2"], "label": None}],
)
def test_options_as_lists_and_in_cells(cell):
    assert choices_in(cell) == ["it's", "2"]


@pytest.mark.parametrize(
    "cell", ["['a' 'b']", "a, b", "", '"a"', '["\\ud800"]', repr(["\ud800"]), None, [["a"]]]
)
def test_what_is_no_list_of_options(cell):
    with pytest.raises(InputError, match="not a list"):
        choices_in(cell)


def test_a_table_says_what_is_correct_as_r_reads_it(score, jsonl):
    file = jsonl(*({"text": "a", "gold": gold} for gold in (0, 1, None)))
    flags = ("--choices", " is", " a", "--label-field", "gold", "--output-format", "csv")
    cells = [
        row["logprobe.correct"] for row in csv.DictReader(score(file, *flags).out.splitlines())
    ]
    assert sorted(cells) == ["", "FALSE", "TRUE"]


def test_likely_mistakes_get_a_warning(score, jsonl, write):
    file = jsonl({"text": "The owl", "o": ["is", "hunts"]})
    assert "--choices-field" in score(file, "--choices", " {o}").err
    assert "blank line" in score(file, "--template-file", write("t.txt", "{text}\n\n")).err
    assert "no space" in score(file, "--choices-field", "o").err
    assert "space" not in score(file, "--choices-field", "o", "--template", "{text} ").err
    assert "Warning" not in score(file, "--choices", '{"a": 1}', "{}").err


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv"])
def test_a_row_without_a_label_gets_a_prediction(score, write, tiny_folder, name):
    best = int(after(tiny_folder, "a", " pea").sum() < after(tiny_folder, "a", " owl").sum())
    rows = [{"gold": best}, {"gold": None}, {"gold": " "}, {"gold": "NA"}, {}, {"gold": 1 - best}]
    frame = pd.DataFrame([{"text": "a"} | row for row in rows])
    lines = "\n".join(json.dumps({"text": "a"} | row) for row in rows)
    file = write(name, frame.to_csv(index=False) if name == "rows.csv" else lines)
    outcome = score(file, "--choices", " pea", " owl", "--label-field", "gold")
    assert [result["best_index"] for result in outcome.results] == [best] * 6
    assert [result["correct"] for result in outcome.results] == [True, *[None] * 4, False]
    assert "Scored 6 of 6 rows: 1 correct of 2 with a label, accuracy 0.5000" in outcome.err
    mistyped = score(file, "--choices", " pea", " owl", "--label-field", "golf")
    assert (outcome.status, mistyped.status, "'golf'" in mistyped.err) == (0, 2, True)


@pytest.mark.parametrize("flag", ["--field", "--template", "--context", "--choices", "--window"])
def test_a_second_value_does_not_replace_the_first(score, jsonl, capfd, flag):
    with pytest.raises(SystemExit, match="2"):
        score(jsonl({"8": "yes", "9": "no"}), flag, 8, flag, 9)
    assert f"{flag} is given twice" in capfd.readouterr().err


def test_the_summary_shows_what_the_shares_hide(score, write, tiny_folder):
    texts, choices = ["a", "The owl", "Snow is", "yes"], [" pea", " pear"]
    file = write("rows.txt", "\n".join(texts))
    totals = [sum(np.exp(after(tiny_folder, t, c).sum()) for c in choices) for t in texts]
    said = score(file, "--choices", *choices).err
    median = re.search(r"total probability has a median of (\S+)\.\n", said)[1]
    assert float(median) == pytest.approx(np.median(totals), rel=0.01)
    assert "Warning for 4 of 4 rows: Choice 0 is a prefix of choice 1" in said
    assert "space" not in said
    assert re.search(
        "4 of 4 rows: .* stray space", score(file, "--chat", "--choices", *choices).err
    )


@pytest.mark.parametrize(
    ("prompt", "choices", "total", "cause"),
    [
        ([{"role": "user", "content": "Well?"}], [" yes", " no"], 6e-6, "stray"),
        ([{"role": "user", "content": "Well?"}], [" yes", " no"], 0.5, None),
        ([{"role": "user", "content": "Well?"}], ["yes", "no"], 6e-6, None),
        ([{"role": "assistant", "content": "So:"}], ["yes", "no"], 6e-6, "missing"),
        ("So: ", [" yes", " no"], 6e-6, "stray"),
        ("So:", ["yes", "no"], 6e-6, "missing"),
        ("So:", [" yes", " no"], 6e-6, None),
        ("答案是", ["对", "错"], 6e-6, None),
    ],
)
def test_a_likely_stray_or_missing_space_is_named(prompt, choices, total, cause):
    named = re.findall(r"(\w+) space:", "".join(spacing_warnings(prompt, choices, total)))
    assert named == ([cause] if cause else [])
