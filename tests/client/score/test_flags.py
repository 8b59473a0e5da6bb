"""Each flag that changes what is scored, against eager transformers, served and in process."""

import json
import math

import numpy as np
import pytest
from scipy.special import softmax

from tests.client.support import CHAT, after, ids_of, reply_logprobs, words
from tests.support.http import assert_same
from tests.support.models import CORPUS
from tests.support.oracle import assert_close, distributions, token_logprobs


def column(objects, name):
    return [entry[name] for entry in objects]


def test_a_context_is_not_scored(score_anywhere, jsonl, tiny_folder):
    rows = [{"who": "wren", "text": " sings at dawn."}, {"who": "林檎", "text": " 🦜 is"}]
    outcome = score_anywhere(jsonl(*rows, {"text": "a"}), "--context", r"Thé\n{who}")
    for row, result in zip(rows, outcome.results, strict=False):
        expected = after(tiny_folder, f"Thé\n{row['who']}", row["text"])
        assert list(result) == [
            "log_likelihood",
            "token_count",
            "perplexity",
            "bits_per_byte",
            "start_token",
        ]
        assert result["token_count"] == len(expected)
        assert_close(result["log_likelihood"], expected.sum())
        size = len(row["text"].encode())
        assert_close(result["bits_per_byte"], -expected.sum() / math.log(2) / size)
    assert "no field 'who'" in outcome.results[2]["error"]


def test_without_a_start_token_the_first_is_unscored(score_anywhere, write, tiny_folder):
    file = write("rows.txt", "The wren sings.\nyes")
    first, lone = score_anywhere(file, "--start-token", "none").results
    expected = token_logprobs(tiny_folder, ids_of(tiny_folder, "The wren sings."))
    assert first["token_count"] == len(expected)
    assert_close(first["log_likelihood"], expected.sum())
    assert_close(first["bits_per_byte"], -expected.sum() / math.log(2) / len(" wren sings."))
    assert "one token" in lone["error"]


@pytest.mark.parametrize(
    ("named", "token", "name"),
    [("auto", 1, "<s>"), ("</s>", 2, "</s>"), ("token_id:2", 2, "</s>"), (r"\n", 13, "\n")],
)
def test_any_token_can_start(score, write, tiny_folder, named, token, name):
    file = write("rows.txt", "The wren")
    outcome = score(file, "--start-token", named)
    [result] = outcome.results
    assert_close(result["log_likelihood"], after(tiny_folder, "", "The wren", [token]).sum())
    assert (result["start_token"], f"after {name!r}" in outcome.err) == (name, True)
    assert f"after {name!r}" in score("The wren", "--start-token", named).out
    [answer] = score(file, "--start-token", named, "--choices", " sings").results
    expected = after(tiny_folder, "The wren", " sings", [token]).sum()
    assert_close(answer["choices"][0]["logprob"], expected)
    assert answer.get("start_token") == (None if named == "auto" else name)


@pytest.mark.parametrize("named", ["<|endoftext|>", "token_id:512", ""])
def test_a_start_token_is_one_token_of_the_model(score, named):
    outcome = score("The wren", "--start-token", named)
    assert (outcome.status, "--start-token" in outcome.err) == (2, True)


@pytest.mark.parametrize(
    ("name", "flags", "opening"),
    [
        ("scores.parquet", (), b"PAR1"),
        ("scores.CSV", (), b"text,logprobe."),
        ("scores.tsv", (), b"text\tlogprobe."),
        ("scores.txt", (), b'{"text"'),
        ("scores.csv", ("--output-format", "jsonl"), b'{"text"'),
    ],
)
def test_the_name_chooses_the_format(score, write, tmp_path, name, flags, opening):
    assert score(write("rows.txt", "yes"), "-o", tmp_path / name, *flags).status == 0
    assert (tmp_path / name).read_bytes().removeprefix(b"\xef\xbb\xbf").startswith(opening)


@pytest.mark.parametrize("name", ["scores.xlsx", "scores.jsonl.gz"])
def test_a_name_of_a_format_that_is_not_written_is_refused(score, write, tmp_path, name):
    assert score(write("rows.txt", "yes"), "-o", tmp_path / name).status == 2
    assert not (tmp_path / name).exists()


def test_windows_without_a_start_token(score, write, tiny_folder):
    ids, expected = ids_of(tiny_folder, CORPUS[0]), []
    for place in range(1, len(ids)):
        end = min(len(ids), 8 + 3 * max(0, math.ceil((place - 7) / 3)))
        expected.append(distributions(tiny_folder, ids[end - 8 : place])[-1, ids[place]])
    flags = ("--start-token", "none", "--window", 8, "--stride", 3, "--tokens")
    [result] = score(write("rows.txt", CORPUS[0]), *flags).results
    assert_close(column(result["tokens"], "logprob"), expected)


def test_tokens(score_anywhere, write, local, tiny_folder):
    texts = ["Thé 林檎 wren", "<s>yes</s> no", "wren " * 60]
    outcome = score_anywhere(write("rows.txt", "\n".join(texts)), "--tokens")
    for text, result in zip(texts, outcome.results, strict=True):
        ids, tokens = ids_of(tiny_folder, text), result["tokens"]
        assert list(tokens[0]) == ["token", "id", "logprob", "text_offset", "bytes"]
        assert column(tokens, "id") == ids
        assert_close(column(tokens, "logprob"), token_logprobs(tiny_folder, [1, *ids]))
        asked = {"prompt": text, "add_special_tokens": False, "return_offsets": True}
        pieces = local.post("/tokenize", **asked)["pieces"]
        for name in ("token", "text_offset", "bytes"):
            assert column(tokens, name) == column(pieces, name)


def test_words(score_anywhere, write, tiny_folder):
    texts = ["The wren  sings 林檎. ", "yes"]
    outcome = score_anywhere(write("rows.txt", "\n".join(texts)), "--words")
    for text, result in zip(texts, outcome.results, strict=True):
        assert list(result)[5:] == ["words"]
        assert_close(result["log_likelihood"], after(tiny_folder, "", text).sum())
        keys = ("text", "logprob", "corrected_logprob")
        expected = [dict(zip(keys, word, strict=True)) for word in words(tiny_folder, text)]
        assert_same([{key: word[key] for key in keys} for word in result["words"]], expected)


def test_the_assistants_turns(score_anywhere, jsonl, tiny_folder):
    roles = {"system": "system", "user": "human", "assistant": "gpt"}
    sharegpt = [{"from": roles[turn["role"]], "value": turn["content"]} for turn in CHAT]
    weighted = [turn | {"weight": 1.0} for turn in CHAT]
    bad = [CHAT[:2], "yes", [*CHAT, {"content": "a"}], [CHAT[1], CHAT[2] | {"content": "a " * 300}]]
    rows = [{"chat": chat} for chat in (CHAT, sharegpt, weighted, json.dumps(CHAT), *bad)]
    results = score_anywhere(jsonl(*rows), "--messages-field", "chat", "--tokens").results
    turns = [reply_logprobs(tiny_folder, CHAT[:end]) for end in (3, 5)]
    for result in results[:4]:
        assert_close(column(result["tokens"], "logprob"), np.concatenate(turns))
        assert_close(result["log_likelihood"], sum(map(sum, turns)))
        assert column(result["turns"], "message") == [2, 4]
        assert_close(column(result["turns"], "log_likelihood"), list(map(sum, turns)))
    last = [token for token in results[0]["tokens"] if token["message"] == 4]
    assert (last[-1]["token"], last[-1]["text_offset"]) == ("</s>", len(CHAT[4]["content"]))
    assert CHAT[4]["content"][last[-2]["text_offset"]] == "🦜"
    causes = ["role 'assistant'", "not a list", "Message 5", "too long"]
    for cause, result in zip(causes, results[4:], strict=True):
        assert cause in result["error"]
        assert "sequences" not in result["error"]


def test_each_rows_own_choices_and_label(score_anywhere, jsonl, tiny_folder):
    options = [[" pea", " pea", " owl", " pear"], [" yes", " No"], [" Wren", " Robin", " a"]]
    sums = [[after(tiny_folder, "a", option).sum() for option in row] for row in options]
    best = [int(np.argmax(row)) for row in sums]
    labels = [best[0], options[1][best[1]].strip(), (best[2] + 1) % 3]
    rows = [{"text": "a", "o": o, "gold": gold} for o, gold in zip(options, labels, strict=True)]
    bad = [{"o": [], "gold": 0}, {"o": [" a"], "gold": 7}, {"o": [" a", None], "gold": 0}]
    file = jsonl(*rows, *({"text": "a"} | row for row in bad))
    outcome = score_anywhere(file, "--choices-field", "o", "--label-field", "gold")
    results = outcome.results[:3]
    for result, texts, expected in zip(results, options, sums, strict=True):
        assert column(result["choices"], "text") == texts
        assert_close(column(result["choices"], "logprob"), expected)
    assert column(results, "best_index") == best
    assert column(results, "correct") == [True, True, False]
    assert_close(column(results[0]["choices"], "relative_prob"), softmax(sums[0][1:])[[0, 0, 1, 2]])
    assert results[0]["total_prob"] == pytest.approx(np.exp(sums[0][1:]).sum(), rel=1e-3)
    assert results[0]["warnings"][0].startswith("Choice 0 is a prefix of choice 3")
    assert column(outcome.results[3:], "line") == [4, 5, 6]
    assert "3 of 6 rows: 2 correct, accuracy 0.6667, standard error 0.3333." in outcome.err


def test_choices_without_a_start_token_and_with_tokens(score_anywhere, write, tiny_folder):
    flags = ("--start-token", "none", "--tokens", "--choices", " hunts at", " is")
    [result] = score_anywhere(write("rows.txt", "The owl"), *flags).results
    for choice in result["choices"]:
        expected = after(tiny_folder, "The owl", choice["text"], opening=())
        assert_close(column(choice["tokens"], "logprob"), expected)


def test_templates_in_files(score_anywhere, write, jsonl, tiny_folder):
    template = write("text.txt", " {n}.\r\n{{{q}}}\r\n".encode("utf-8-sig"))
    flags = ("--template-file", template, "--context-file", write("context.txt", "Snow\\tis\n"))
    [result] = score_anywhere(jsonl({"n": 1, "q": "owl"}), *flags).results
    assert_close(result["log_likelihood"], after(tiny_folder, "Snow\tis", " 1.\n{owl}").sum())


def test_local_loads_the_model_itself(score, write, tiny_folder):
    [result] = score(
        write("rows.txt", "The wren"), "--local", tiny_folder, "--device", "cpu"
    ).results
    assert_close(result["log_likelihood"], after(tiny_folder, "", "The wren").sum())


def test_a_text_is_shown_with_its_words(score, tiny_folder):
    shown = score(" sings at", "--context", "The wren", "--words").out.splitlines()
    for line, (text, *values) in zip(shown[-3:], words(tiny_folder, "The wren sings at")[2:]):  # noqa: B905
        assert line.split()[2] == repr(text)
        assert list(map(float, line.split()[:2])) == pytest.approx(values, abs=1e-3)
