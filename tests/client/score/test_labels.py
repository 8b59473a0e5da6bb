"""Options and labels as data sets spell them."""

from argparse import Namespace

import pytest

from serve_app.client.errors import InputError, LogprobeError
from serve_app.client.score.labels import Label, Labels, Options
from serve_app.client.score.layout import Layout

STARS = Options([" 1", " 2", " 3"])
WORDS = Options([" no", " Yes", " yes", " true"])


def decide(values, options, kind=None):
    labels, column = Labels(kind), [Label.of(value, options) for value in values]
    for label in column:
        labels.survey(label)
    notes = labels.settle()
    return "".join(map(labels.right_option, column)), len(notes)


@pytest.mark.parametrize(
    ("values", "options", "kind", "expected"),
    [
        ([0, "1.00E+00", 2.0, "NO", "yes ", True], WORDS, None, (" no Yes yes no yes true", 0)),
        ([1, 3], STARS, None, (" 1 3", 0)),
        (["1", "3"], STARS, None, (" 1 3", 0)),
        (["1", "0"], STARS, None, (" 2 1", 0)),
        ([1, 2], STARS, None, (" 2 3", 1)),
        (["1", "2"], STARS, "text", (" 1 2", 0)),
        (["1", "2"], STARS, "index", (" 2 3", 0)),
        ([1, 4], WORDS, "position", (" no true", 0)),
        (["B", "1"], Options([" a", " b", " c"], ["1", "B", "C"]), None, (" b a", 0)),
    ],
)
def test_the_right_option(values, options, kind, expected):
    assert decide(values, options, kind) == expected


@pytest.mark.parametrize(
    ("values", "options", "cause"),
    [
        (["1", "2"], STARS, "one option's index and another's text"),
        ([1, 4], WORDS, "count from 1"),
        ([0, 4], WORDS, "not the index or text"),
        ([-1], WORDS, "not the index or text"),
        (["YES"], WORDS, "not the index or text"),
        (["NaN"], WORDS, "not the index or text"),
        ([None], WORDS, "empty"),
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
        labels.survey(label)
    assert ("".join(map(labels.right_option, column)), labels.settle()) == (expected, [])


def choices_in(cell):
    unset = dict.fromkeys(("field", "template", "context", "messages_field", "choices"))
    return Layout(Namespace(**unset, choices_field="o")).item({"text": "a", "o": cell}).choices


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


def test_likely_mistakes_get_a_warning(score, jsonl, write, tmp_path):
    file = jsonl({"text": "The owl", "o": ["is", "hunts"]})
    assert "--choices-field" in score(file, "--choices", " {o}").err
    assert "blank line" in score(file, "--template-file", write("t.txt", "{text}\n\n")).err
    assert "no space" in score(file, "--choices-field", "o").err
    assert "Warning" not in score(file, "--choices-field", "o", "--template", "{text} ").err
    assert "Warning" not in score(file, "--choices", '{"a": 1}', "{}").err
    assert "--output-format csv" in score(file, "-o", tmp_path / "out.CSV").err
    assert (tmp_path / "out.CSV").read_text().startswith('{"text":"The owl"')
    assert "Warning" not in score(file, "-o", tmp_path / "a.csv", "--output-format", "jsonl").err
