"""The command's numbers, against eager transformers."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from logprobe.scoring.texts import windows
from tests.client.support import ids_of
from tests.support.models import CORPUS
from tests.support.oracle import assert_close, distributions, token_logprobs

TEXTS = ["The wren sings.", "a", " padded  ", "林檎 🦜", "<s>yes</s> no", "The wren sings."]


def one_by_one(folder, ids, window, stride):
    """Each token from a forward pass of its own, with the context that the manual promises."""
    values = []
    for place, token in enumerate(ids):
        end = window - 1
        while end <= place:
            end += stride
        first = max(0, min(end, len(ids)) - (window - 1))
        values.append(distributions(folder, [1, *ids[first:place]])[-1, token])
    return values


@given(st.integers(0, 200), st.integers(2, 40), st.data())
def test_windows_score_every_token_once(count, window, data):
    stride = data.draw(st.integers(1, window - 1))
    room, begin = data.draw(st.sampled_from([window - 1, window])), data.draw(st.integers(0, count))
    spans = list(windows(count, room, stride, begin))
    assert [at for _, start, end in spans for at in range(start, end)] == list(range(begin, count))
    for first, start, end in spans:
        assert first + (room == window and start > 0) <= start < end
        assert end - first == min(room, end) >= min(room, count)


def test_rows_match_transformers(score_anywhere, write, tiny_folder):
    outcome = score_anywhere(write("rows.txt", "\n".join(TEXTS)))
    assert outcome.status == 0
    assert [row["text"] for row in outcome.rows] == TEXTS
    total = count = 0
    for text, result in zip(TEXTS, outcome.results, strict=True):
        expected = token_logprobs(tiny_folder, [1, *ids_of(tiny_folder, text)])
        assert list(result) == [
            "log_likelihood",
            "token_count",
            "perplexity",
            "bits_per_byte",
            "start_token",
        ]
        assert result["token_count"] == len(expected)
        assert_close(result["log_likelihood"], expected.sum())
        assert_close(math.log(result["perplexity"]), -expected.mean())
        assert_close(result["bits_per_byte"], -expected.sum() / math.log(2) / len(text.encode()))
        total, count = total + result["log_likelihood"], count + len(expected)
    assert f"6 of 6 rows: {count} tokens, perplexity {math.exp(-total / count):.2f}" in outcome.err


@pytest.mark.parametrize(("window", "stride"), [(2, 1), (8, 3), (16, 15), (16, None)])
def test_sliding_windows_match_transformers(score, write, tiny_folder, window, stride):
    texts = [CORPUS[0], "yes", "林檎林檎林"]
    flags = ["--window", window, *(["--stride", stride] if stride else [])]
    outcome = score(write("rows.txt", "\n".join(texts)), *flags)
    for text, result in zip(texts, outcome.results, strict=True):
        expected = one_by_one(tiny_folder, ids_of(tiny_folder, text), window, stride or window // 2)
        assert result["token_count"] == len(expected)
        assert_close(result["log_likelihood"], sum(expected))


def test_a_document_longer_than_the_models_window(score, write, tiny_folder):
    text = "\n".join(CORPUS * 5)
    ids = ids_of(tiny_folder, text)
    assert 255 + 128 >= len(ids) > 255
    head = token_logprobs(tiny_folder, [1, *ids[:255]])
    tail = token_logprobs(tiny_folder, [1, *ids[-255:]])[255 - len(ids) :]
    [result] = score(write("book.txt", text), "--format", "document").results
    assert result["token_count"] == len(ids)
    assert_close(result["log_likelihood"], head.sum() + tail.sum())


def test_a_text_is_shown_with_characters_whole(score, tiny_folder):
    ids = ids_of(tiny_folder, "yes🦜")
    expected = token_logprobs(tiny_folder, [1, *ids])
    *_, parrot, summary = score("yes🦜").out.splitlines()
    assert parrot.split()[1] == "'🦜'"
    assert float(parrot.split()[0]) == pytest.approx(expected[-4:].sum(), abs=1e-3)
    assert f"log-likelihood {expected.sum():.2f}, {len(ids)} tokens" in summary


def test_choices_classify_each_row(score, write, tiny_folder):
    rows = "q,n\nIs the kettle on?,1\n" + "wren " * 300 + ",2\nSnow is white,3\n"
    template = r"{n}. {q}\nAnswer:"
    outcome = score(write("rows.csv", rows), "--template", template, "--choices", " Yes", " No")
    first, too_long, last = outcome.results
    assert (outcome.status, too_long["line"]) == (1, 3)
    assert too_long["error"].startswith("The prompt is too long")
    for result, prompt in ((first, "1. Is the kettle on?"), (last, "3. Snow is white")):
        context = len(ids_of(tiny_folder, f"{prompt}\nAnswer:"))
        wholes = [ids_of(tiny_folder, f"{prompt}\nAnswer: {word}") for word in ("Yes", "No")]
        sums = np.array([token_logprobs(tiny_folder, [1, *ids])[context:].sum() for ids in wholes])
        assert_close([choice["logprob"] for choice in result["choices"]], sums)
        shares = np.exp(sums) / np.exp(sums).sum()
        assert_close([choice["relative_prob"] for choice in result["choices"]], shares)
        assert result["best_text"] == (" Yes", " No")[sums.argmax()]


def test_chat_choices_reach_the_server(score, write, local):
    flags = ["--chat", "--terminator", r"\n", "--require-eos", "--choices", "Yes", "No"]
    [result] = score(write("rows.txt", "Is it on?"), *flags).results
    [expected] = local.post(
        "/v1/choices",
        messages=[{"role": "user", "content": "Is it on?"}],
        choices=["Yes", "No"],
        terminator="\n",
        require_eos=True,
    )["data"]
    assert_close(*([c["logprob"] for c in answer["choices"]] for answer in (result, expected)))
    shown = score("Is it on?", *flags).out
    assert f"{expected['choices'][0]['relative_prob']:.1%}" in shown.splitlines()[1]
