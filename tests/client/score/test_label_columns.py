"""Labels, their wordings and values, prompts in a chat, and minimal pairs."""

import csv
import io

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy.special import logsumexp, softmax

from logprobe.corpus import shards
from tests.client.support import CHAT, after, ids_of
from tests.support.http import assert_same
from tests.support.oracle import assert_close, hf_tokenizer, token_logprobs

WORDINGS = ("--wordings", "sure", " yes", " Yes", "--wordings", "not", " No")
PAIRS = [
    {"kind": "b", "good": "The wren sings", "bad": "The wren sing"},
    {"kind": "a", "good": "Snow is white", "bad": "white is"},
    {"kind": "b", "good": "yes", "bad": "yes eyes dyes"},
    {"kind": "a", "good": "pear", "bad": " "},
]


def sums(folder, prompt, choices):
    return np.array([after(folder, prompt, choice).sum() for choice in choices])


def in_chat(folder, messages, begun, choices):
    """The logprobs of choices that follow the `begun` reply."""
    prompt = hf_tokenizer(folder).apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    first = len(ids_of(folder, prompt + begun)) - 1
    return [
        token_logprobs(folder, ids_of(folder, prompt + begun + own))[first:].sum()
        for own in choices
    ]


def test_a_table_leads_with_the_label(score, write, tiny_folder):
    file = write("rows.csv", "label,text\nowl,\nowl,The wren\n")
    flags = ("--choices", " sings", " owl", "--label-field", "label", "--output-format", "csv")
    _, row = csv.DictReader(io.StringIO(score(file, *flags).out))
    leading = ["label", "confidence", "total_prob", "p_sings", "p_owl"]
    assert list(row)[:7] == ["label", "text", *(f"logprobe.{name}" for name in leading)]
    logprobs = sums(tiny_folder, "The wren", [" sings", " owl"])
    shares = softmax(logprobs)
    assert row["logprobe.label"] == ["sings", "owl"][shares.argmax()]
    numbers = [float(row[f"logprobe.{name}"]) for name in leading[1:]]
    assert_close(numbers, [shares.max(), np.exp(logprobs).sum(), *shares])
    assert_close(float(row["logprobe.choices.1.logprob"]), logprobs[1])


def test_wordings_are_summed_and_calibrated(score, jsonl, tiny_folder, tmp_path):
    def labels(prompt):
        *sure, unsure = sums(tiny_folder, prompt, [" yes", " Yes", " No"])
        return np.array([logsumexp(sure), unsure])

    file = jsonl({"a": "wren", "b": "owl", "gold": "not"})
    flags = (file, "--template", "{a} and {b} Answer:", *WORDINGS, "--label-field", "gold")
    plain = labels("wren and owl Answer:")
    for more, logits in {
        (): plain,
        ("--calibrate", "N/A"): plain - labels("N/A and N/A Answer:"),
    }.items():
        [result] = score(*flags, *more).results
        assert_close([result["p_sure"], result["p_not"]], softmax(logits))
        assert result["correct"] == (logits.argmax() == 1)
    flags = (*flags, "--tokens", "--values", 1, -1)
    score(*flags, "-o", tmp_path / "out.parquet")
    [stored] = pq.read_table(tmp_path / "out.parquet")["logprobe"].to_pylist()
    assert_same(stored, score(*flags).results[0] | {"error": None, "line": None})
    assert_close(stored["expected"], softmax(plain) @ [1, -1])


def test_a_judge_has_a_system_prompt_and_a_begun_reply(score, jsonl, tiny_folder):
    messages = [{"role": "system", "content": "Is\nit"}, CHAT[1]]
    shares = softmax(in_chat(tiny_folder, messages, " Answer:", [" 1", " 2"]))
    file = jsonl({"text": CHAT[1]["content"], "chat": [CHAT[1]]})
    flags = (
        "--system",
        r"Is\nit",
        "--prefill",
        "Answer:",
        "--choices",
        " 1",
        " 2",
        "--values",
        1,
        5,
    )
    for given in ((), ("--messages-field", "chat")):
        outcome = score(file, *flags, *given)
        assert_close(outcome.results[0]["expected"], shares @ [1, 5])
        assert f"mean expected value {outcome.results[0]['expected']:.4f}" in outcome.err
    assert "expected value" in score(CHAT[1]["content"], *flags).out


def test_messages_are_calibrated_and_keep_no_tools_silently(score, jsonl, tiny_folder):
    begun, choices = {"role": "assistant", "content": "Answer:"}, [" yes", " No"]
    rows = [{"chat": [*CHAT[:4], begun]}, {"chat": CHAT[:2], "tools": [{"type": "function"}]}]
    flags = ("--messages-field", "chat", "--calibrate", "N/A", "--choices", *choices)
    result, refused = score(jsonl(*rows), *flags).results
    chats = CHAT[:4], [*CHAT[:3], CHAT[3] | {"content": "N/A"}]
    own, neutral = (np.array(in_chat(tiny_folder, chat, " Answer:", choices)) for chat in chats)
    assert_close([result["p_yes"], result["p_No"]], softmax(own - neutral))
    assert "`tools`" in refused["error"]


def test_lengths_are_normalized(score, write, tiny_folder):
    choices = [" sings at dawn", " is"]
    flags = ("--length-normalization", "byte", "--choices", *choices)
    [result] = score(write("rows.txt", "The wren"), *flags).results
    expected = softmax(sums(tiny_folder, "The wren", choices) / [14, 3])
    assert_close([result["p_sings at dawn"], result["p_is"]], expected)


@pytest.mark.parametrize(("flags", "prefix"), [((), " "), (("--choice-prefix", ""), "")])
def test_minimal_pairs_are_whole_texts_and_the_first_is_right(
    score, jsonl, tiny_folder, flags, prefix
):
    """lm-evaluation-harness's BLiMP scores a space and the sentence after the start token."""
    outcome = score(jsonl(*PAIRS), "--choices-fields", "good", "bad", *flags)
    *results, bad = outcome.results
    for row, result in zip(PAIRS, results, strict=False):
        expected = sums(tiny_folder, "", [prefix + row["good"], prefix + row["bad"]])
        assert_close([choice["logprob"] for choice in result["choices"]], expected)
        assert_close([result["p_good"], result["p_bad"]], softmax(expected))
        assert result["correct"] == (result["label"] == "good") == (expected[0] > expected[1])
    assert {result["correct"] for result in results} == {True, False}
    assert (bad["error"], "space" in outcome.err) == ("The field 'bad' is empty.", False)


def test_a_label_or_a_prompt_overrules_the_first(score, jsonl, tiny_folder):
    file = jsonl(*({"q": "The", "A": " owl", "B": " wren", "gold": gold} for gold in ("A", "B", 1)))
    flags = (file, "--choices-fields", "A", "B")
    results = score(*flags, "--label-field", "gold").results
    assert [own["correct"] for own in results] == [results[0]["label"] == name for name in "ABB"]
    result, *_ = score(*flags, "--field", "q").results
    assert_close(result["p_A"], softmax(sums(tiny_folder, "The", [" owl", " wren"]))[0])
    assert "correct" not in result


def test_groups_have_their_own_summaries(score, jsonl, write, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_MOST_ROWS", 2)
    flags = ("--choices-fields", "good", "bad")
    alone = [score(jsonl(*(row for row in PAIRS if row["kind"] == kind)), *flags) for kind in "ab"]
    expected = [
        f"{kind}: {own.err.splitlines()[-1]}" for kind, own in zip("ab", alone, strict=True)
    ]
    assert score(jsonl(*PAIRS), *flags, "--group-by", "kind").err.splitlines()[-3:-1] == expected
    halves = [jsonl(*PAIRS[:3]).rename(tmp_path / "first.jsonl"), jsonl(*PAIRS[3:])]
    outcome = score(*halves, *flags, "--group-by", "Kind", "-o", tmp_path / "out")
    assert outcome.err.splitlines()[-3:-1] == expected
    assert "No row has the field 'sort'" in score(jsonl(*PAIRS), *flags, "--group-by", "sort").err
    many = jsonl(*({"id": n, "text": "a"} for n in range(1001)))
    assert "too many for --group-by" in score(many, "--group-by", "id").err
    lines = score(jsonl({"text": "a", "n": 1.0}, {"text": "a"}), "--group-by", "n").err.splitlines()
    assert [line.split(": Scored 1 of 1 rows: ")[0] for line in lines[:2]] == ["(no value)", "1.0"]
    alike = jsonl(*({"text": "a", "n": name} for name in ("th\xe9", " the\u0301 ")))
    assert score(alike, "--group-by", "n").err.startswith("th\xe9: Scored 2 of 2")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--wordings a", "a label and its texts"),
        ("--wordings a x --wordings a y", "--wordings has duplicates"),
        ("--wordings a x --wordings b x", "a wording of two labels"),
        ("--choices a b --values 1", "2 choices and 1 --values"),
        ("--choices a b --values 1 nan", "finite"),
        ("--choices a b --calibrate N/A", "--calibrate needs a task"),
        ("--choices-fields text id --template x --calibrate N/A", "needs a field in --template"),
        ("--choices a b --rows words", "--rows does not apply with --choices"),
        ("--choices a b --system s --start-token none", "does not apply with --system"),
        ("--choices-fields text id --chat", "--chat needs a prompt"),
        ("--choices-fields text id --start-token none", "start token"),
        ("--system s", "--system needs --choices"),
        ("--min-k 20", "--min-k"),
        ("--rows words --rank", "see --rows tokens"),
        ("--rows tokens --min-k 0.2", "does not apply with --rows"),
        ("--revision main", "--revision needs --local"),
        ("--local m --cache-slots many", "--cache-slots: Input should be a valid integer"),
    ],
)
def test_flags_that_cannot_work_stop_the_run(score, jsonl, flags, cause):
    outcome = score(jsonl({"text": "a", "id": "b"}), *flags.split())
    assert (outcome.status, outcome.out, cause in outcome.err) == (2, "", True), outcome.err
