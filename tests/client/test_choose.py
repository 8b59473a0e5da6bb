"""Labels, their wordings and values, and calibration, against eager transformers."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import logprobe
from logprobe.scoring.choice_sets import ChoiceSet
from tests.client.support import CHAT, after, ids_of
from tests.support.oracle import assert_close, hf_tokenizer, token_logprobs

PROMPT = "The owl"
CHOICES = [" is", " hunts at night", " a"]


def chances(folder, prompt, texts):
    return np.exp([after(folder, prompt, text).sum() for text in texts])


def after_chat(folder, messages, texts):
    """The chances of texts that go on with the assistant's last words."""

    def ids(text):
        turns = [*messages[:-1], {"role": "assistant", "content": messages[-1]["content"] + text}]
        return hf_tokenizer(folder).apply_chat_template(turns)["input_ids"][:-1]

    return np.exp([token_logprobs(folder, ids(text))[len(ids("")) - 1 :].sum() for text in texts])


def assert_shares(answer, weights):
    assert_close(np.log(list(answer.probs.values())), np.log(weights / np.sum(weights)))
    assert answer.label == list(answer.probs)[np.argmax(weights)]
    assert answer.confidence == answer.probs[answer.label]
    assert answer.confidence == answer.choices[answer.best_index].relative_prob


def test_a_frame_leads_with_the_labels(served, tiny_folder):
    table = pd.DataFrame({"text": ["a", PROMPT, "b", "Snow"], "label": list("wxyz")}).iloc[[3, 1]]
    answers = served.choose(table.text, CHOICES)
    frame = answers.to_frame()
    columns = ["p_is", "p_hunts at night", "p_a"]
    assert list(frame)[:6] == ["label", "confidence", "total_prob", *columns]
    expected = chances(tiny_folder, PROMPT, CHOICES)
    assert_shares(answers[1], expected)
    assert_close(frame.loc[1, columns].tolist(), expected / expected.sum())
    assert_close(np.log(frame.total_prob[1]), np.log(expected.sum()))
    assert answers.to_frame(inputs=table).input_label.to_dict() == {3: "z", 1: "x"}
    assert served.choose(table.text[:0], []).to_frame().confidence.empty
    stored = answers[1].to_dict()
    assert list(ChoiceSet.of(CHOICES).label_keys(stored).items()) == list(stored.items())[:6]


def test_equal_choices_are_one_label_and_spaced_ones_are_two(served, tiny_folder):
    answer = served.choose(PROMPT, [" is", " a", " is"], values=[1, 3, 1])
    shares = softmax(np.log(chances(tiny_folder, PROMPT, [" is", " a"])))
    assert_shares(answer, shares)
    assert_close(answer.expected, shares @ [1, 3])
    assert ChoiceSet.of([" a", "a", "\n", " b\n"]).names == ("' a'", "a", r"'\n'", "b")


def test_a_label_sums_its_wordings_once_each(served, tiny_folder):
    # " is white" lies within " is". " pear" is a token of its own, and so not within " pea".
    assert [len(ids_of(tiny_folder, text)) for text in ("pea", "pear")] == [1, 1]
    labels = {"state": [" is white", " is", " is", " is white and"], 2: [" pea", " pear"]}
    answer = served.choose(PROMPT, labels | {" other": " a"}, tokens=True)
    state, pea, pear, other = chances(tiny_folder, PROMPT, [" is", " pea", " pear", " a"])
    expected = np.array([state, pea + pear, other])
    assert (
        list(answer.probs) == [choice.text for choice in answer.choices] == ["state", "2", "other"]
    )
    assert_shares(answer, expected)
    assert_close([*answer.logprobs, np.log(answer.total_prob)], np.log([*expected, expected.sum()]))
    assert [own.tokens[0].token for own in answer.choices[1].wordings] == [" pea", " pear"]
    assert not [warning for warning in answer.warnings if "prefix" in warning]


def test_a_value_is_without_the_longer_ones_that_begin_with_it(served, tiny_folder):
    """As 1 and 10 are for a tokenizer of single digits."""
    texts = [" is", *(" is" + text for text in _greedy_texts(tiny_folder, "Snow is")), " a"]
    one, ten, hundred, two = chances(tiny_folder, "Snow", texts)
    assert min(ten / one, hundred / ten) > 0.005
    expected = np.array([one - ten, ten - hundred, hundred, two])
    answer = served.choose("Snow", texts, values=np.array([1, 10, 100, 2]))
    assert_shares(answer, expected)
    assert answer.expected == pytest.approx(expected @ [1, 10, 100, 2] / (one + two), rel=1e-3)
    named = served.choose("Snow", texts, values=dict(zip(texts, [1, 10, 100, 2], strict=True)))
    assert named.to_dict()["expected"] == pytest.approx(answer.expected)
    assert_shares(served.choose("Snow", texts), np.array([one, ten, hundred, two]))


def _greedy_texts(folder, prompt):
    """The likeliest word after the prompt, and that with the likeliest after it."""
    words = [name.replace("▁", " ") for name in hf_tokenizer(folder).get_vocab()]
    words = sorted(word for word in words if re.fullmatch(" [a-z]{3,}", word))[:20]
    first = words[chances(folder, prompt, words).argmax()]
    return first, first + words[chances(folder, prompt + first, words).argmax()]


@pytest.mark.parametrize("require_eos", [False, True])
@pytest.mark.parametrize("unit", ["token", "byte"])
def test_lengths_normalise_as_on_the_route(served, local, tiny_folder, unit, require_eos):
    texts = [" is", " hunts at night", " café 🦜"]
    options = {"length_normalization": unit, "require_eos": require_eos}
    answer = served.choose(PROMPT, texts, **options)
    scored = [after(tiny_folder, PROMPT, text) for text in texts]
    if require_eos:
        ends = (
            token_logprobs(tiny_folder, [1, *ids_of(tiny_folder, PROMPT + t), 2]) for t in texts
        )
        scored = [np.append(own, end[-1]) for own, end in zip(scored, ends, strict=True)]
    lengths = map(len, scored if unit == "token" else map(str.encode, texts))
    totals = np.array([own.sum() for own in scored])
    assert_shares(answer, np.exp(totals / list(lengths)))
    assert_close(answer.logprobs, totals)
    [route] = local.post("/v1/choices", prompt=PROMPT, choices=texts, **options)["data"]
    assert_close(list(answer.probs.values()), [own["relative_prob"] for own in route["choices"]])


def test_calibration_divides_each_label_by_its_chance_without_content(served, tiny_folder):
    labels, template = {"x": [" is", " a"], "y": [" hunts"]}, "Answer: {text} {{owl}}"

    def by_label(text):
        found = chances(tiny_folder, f"Answer: {text} {{owl}}", [" is", " a", " hunts"])
        return np.array([found[:2].sum(), found[2]])

    answers = served.choose(["wren", "N/A"], labels, template=template, calibrate="N/A")
    assert_shares(answers[0], by_label("wren") / by_label("N/A"))
    assert_close(answers[0].logprobs, np.log(by_label("wren")))
    assert_close(list(answers[1].probs.values()), [0.5, 0.5])
    own = served.choose(["a", "wren"], [[" a", " is"], labels], template=template, calibrate="")
    assert_shares(own[1], by_label("wren") / by_label(""))


def test_a_frame_s_columns_fill_the_template(served, tiny_folder):
    table = pd.DataFrame({"the bird": ["owl"], "n": np.float32([4.1]), "other": [None]}, [7])
    answers = served.choose(table, CHOICES, template="{n} {the bird} {n}", calibrate="a")
    filled, empty = (chances(tiny_folder, text, CHOICES) for text in ("4.1 owl 4.1", "a a a"))
    assert_shares(answers[0], filled / empty)
    assert answers.to_frame(inputs=table)["the bird"].to_dict() == {7: "owl"}
    for template, cause in (("{other}", r"iloc\[0\]`: The text is missing"), ("{a}", "column 'a'")):
        with pytest.raises(logprobe.InputError, match=cause):
            served.choose(table, CHOICES, template=template)


def test_a_system_message_and_a_prefill_also_frame_the_calibration(served, tiny_folder):
    def expected(*turns):
        reply = {"role": "assistant", "content": "The owl"}
        return after_chat(tiny_folder, [CHAT[0], *turns, reply], CHOICES)

    options = {"system": CHAT[0]["content"], "prefill": "The owl"}
    assert_shares(served.choose(CHAT[1]["content"], CHOICES, **options), expected(CHAT[1]))
    calibrated = served.choose(CHAT[1:4], CHOICES, calibrate="N/A", **options)
    empty = expected(*CHAT[1:3], {"role": "user", "content": "N/A"})
    assert_shares(calibrated, expected(*CHAT[1:4]) / empty)


def test_minimal_pairs_have_no_prompt(served, tiny_folder):
    pairs = {"good": ["The owl hunts", "Snow is"], "bad": ["The owl hunts a", "Snow is"]}
    answers = served.choose(choices=pd.DataFrame(pairs, [7, 3]), choice_prefix="")
    assert_shares(answers[0], chances(tiny_folder, "", ["The owl hunts", "The owl hunts a"]))
    tie = answers.to_frame().loc[3]
    assert tie[["label", "p_good", "p_bad"]].tolist() == ["good", 0.5, 0.5]
    [warning] = tie.warnings
    assert "the same text" in warning
    assert_close(np.log(tie.total_prob), after(tiny_folder, "", "Snow is").sum())
    [unnamed] = served.choose("", [["The owl hunts", "The owl hunts a"]])
    assert_close(unnamed.logprobs, answers[0].logprobs)
    assert not [key for key in unnamed.to_dict() if key.startswith("p_")]


def test_only_whole_sentences_get_the_command_s_space(served, tiny_folder):
    pairs = pd.DataFrame({"good": ["is"], "bad": ["a"]})
    assert [choice.text for choice in served.choose(choices=pairs)[0].choices] == [" is", " a"]
    for options in ({"prompt": "The "}, {"template": "The {text}"}, {"chat": True}):
        assert served.choose(choices=pairs, **options)[0].choices[0].text == "is"
    [spaced] = served.choose(PROMPT, pairs, choice_prefix=" ")
    assert_shares(spaced, chances(tiny_folder, PROMPT, [" is", " a"]))


@pytest.mark.parametrize(
    ("choices", "options", "cause"),
    [
        ({"x": [" a"], "y": [" b", " a"]}, {}, "' a' is a wording of two labels"),
        ({"x": [" a"], " x": [" b"]}, {}, "Two labels have the name 'x'"),
        ({"x": []}, {}, "no choice, or an empty one"),
        ({"x": [1]}, {}, "`choices['x'][0]`: A text is expected"),
        (pd.DataFrame({"good": ["a", None]}), {}, "`choices.iloc[1]`: `choices[0]`: The text is"),
        (pd.DataFrame({"good": [""]}), {"prompt": ""}, "no choice, or an empty one"),
        (CHOICES, {"choice_prefix": " "}, "needs a data frame"),
        (CHOICES, {"values": [1, 2]}, "3 choices and 2 `values`"),
        (CHOICES, {"values": [1, 2, np.nan]}, "finite numbers"),
        (CHOICES, {"values": {"is": 1}}, "the labels' names: is, hunts at night, a"),
        ([" a", " a"], {"values": [1, 2]}, "different `values`"),
        (CHOICES, {"calibrate": "N/A"}, "as `template`"),
        (CHOICES, {"calibrate": True}, "`calibrate` must be a text"),
        (CHOICES, {"template": "{review}"}, "needs `{text}`"),
        (CHOICES, {"template": "Answer:"}, "needs `{text}`"),
        (CHOICES, {"length_normalization": "word"}, '"token" or "byte"'),
        (CHOICES, {"prompt": "", "start_token": "none"}, "Without a prompt or a start token"),
        (CHOICES, {"prompt": CHAT, "prefill": "a"}, "no reply is left"),
    ],
)
def test_bad_choices_are_named(served, choices, options, cause):
    with pytest.raises(logprobe.LogprobeError, match=re.escape(cause)):
        served.choose(**{"prompt": PROMPT, "choices": choices} | options)
