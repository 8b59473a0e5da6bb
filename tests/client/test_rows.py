"""Rows of words and tokens, their views and Min-K%, against eager transformers."""

import math
import re

import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp

import logprobe
from logprobe.results.rows import TOKEN_COLUMNS, WORD_COLUMNS
from tests.client.support import CHAT, after, ids_of, word_starts, words
from tests.support.models import CORPUS
from tests.support.oracle import assert_close, distributions, hf_tokenizer


def views(rows, ids):
    """Each token's logprob, the mean and variance of a drawn token's, and its rank."""
    own, means = rows[np.arange(len(ids)), ids], (np.exp(rows) * rows).sum(1)
    variances = (np.exp(rows) * (rows - means[:, None]) ** 2).sum(1)
    return own, means, variances, (rows > own[:, None]).sum(1) + 1


def min_k(rows, ids, count):
    own, means, variances, _ = views(rows, ids)
    return [np.sort(values)[:count].mean() for values in (own, (own - means) / variances**0.5)]


def test_word_rows(served, tiny_folder):
    text = "Thé 林檎 hunts, yes"
    frame = served.score(text, words=True, tokens=False).to_frame("words")
    names, plain, corrected = zip(*words(tiny_folder, text), strict=True)
    assert tuple(frame) == WORD_COLUMNS
    assert (frame["index"].tolist(), tuple(frame.text)) == ([0, 1, 2, 3], names)
    assert frame.offset.tolist() == [0, 4, 7, 14]
    assert frame.token_count.tolist() == [len(ids_of(tiny_folder, name)) for name in names]
    assert_close(frame.logprob, plain)
    assert_close(frame.corrected_logprob, corrected)
    assert_close(frame.surprisal_bits, -np.log2(np.exp(corrected)))
    unscored = served.score("林 a", words=True, start_token="none").to_frame("words")
    assert unscored.surprisal_bits.isna().tolist() == [True, False]
    assert unscored.token_count.tolist() == [4, 1]


def test_the_words_of_short_texts_need_no_request_for_each(relay):
    texts = ["The owl hunts.", " Thé 林檎  is ", "a\n", "a <s>", "a <"]
    with logprobe.connect(relay.url) as model:
        model.score("a")  # which looks up the start token
        relay.requests.clear()
        model.score([f"{n} owls" for n in range(8)], words=True)
        assert [request.path for request in relay.requests] == ["/v1/logprobs", "/detokenize"]
        together = model.score(texts, words=True)
        # A small window sends a text as its ids.
        alone = [
            model.score(t, words=True, window=s.token_count + 2)
            for t, s in zip(texts, together, strict=True)
        ]
    assert [score.to_dict() for score in together] == [score.to_dict() for score in alone]


@pytest.mark.parametrize("room", [1, 2])
def test_the_last_word_at_the_window_s_end(served, tiny_folder, room):
    text = "The owl hunts a pear"
    window = len(ids_of(tiny_folder, text)) + room
    score = served.score(text, words=True, window=window)
    assert_close(score.logprobs, after(tiny_folder, "", text))
    ids = ids_of(tiny_folder, text)
    # A full window has no place for the token after the text, so that gets a window of its own.
    rows = [distributions(tiny_folder, [1, *own])[-1] for own in (ids[2 - room :], ids[:-1])]
    ended, begun = (logsumexp(row[word_starts(tiny_folder)]) for row in rows)
    last = score.words[-1]
    assert last.token_count == 1
    assert_close(last.corrected_logprob - last.logprob, ended - begun)


def test_token_rows_have_their_views(served, tiny_folder):
    text = "Snow is 林"
    ids = ids_of(tiny_folder, text)
    own, means, variances, ranks = views(distributions(tiny_folder, [1, *ids])[:-1], ids)
    score = served.score(text, entropy=True, variance=True, rank=True)
    frame = score.to_frame("tokens")
    assert tuple(frame) == (*TOKEN_COLUMNS, "entropy", "variance", "rank")
    assert frame.id.tolist() == ids
    assert frame["rank"].tolist() == score.rank.tolist() == ranks.tolist()
    assert frame.offset.tolist()[-3:] == [8] * 3
    assert_close(frame[["logprob", "entropy", "variance"]].T, [own, -means, variances])
    assert_close(frame.surprisal_bits, -own / math.log(2))


@pytest.mark.parametrize(("share", "count"), [(0.2, 4), (0.01, 1), (1, 22)])
def test_min_k_over_windows(served, tiny_folder, share, count):
    ids = ids_of(tiny_folder, " ".join(CORPUS))[:22]
    text = hf_tokenizer(tiny_folder).decode(ids)
    # Windows of the start token and 10 more, of which all but the first score the last 4.
    parts = [distributions(tiny_folder, [1, *ids[:10]])[:-1]]
    parts += [distributions(tiny_folder, [1, *ids[end - 10 : end]])[-5:-1] for end in (14, 18, 22)]
    score = served.score(text, min_k=share, window=11, stride=4, words=True)
    assert score.ids.tolist() == ids
    assert_close([score.min_k, score.min_k_plus_plus], min_k(np.concatenate(parts), ids, count))
    assert score.entropy is score.variance is None
    assert score.to_dict()["min_k_plus_plus"] == score.min_k_plus_plus


def test_min_k_takes_all_turns_together(served, tiny_folder):
    score, parts = served.score_chat(CHAT, min_k=0.5, rank=True), []
    for turn in score.turns:
        ids = hf_tokenizer(tiny_folder).apply_chat_template(CHAT[: turn.message + 1])["input_ids"]
        parts.append(distributions(tiny_folder, ids)[-turn.token_count - 1 : -1])
    frame, rows = score.to_frame("tokens"), np.concatenate(parts)
    assert_close([score.min_k, score.min_k_plus_plus], min_k(rows, frame.id, len(rows) // 2))
    assert frame["rank"].tolist() == views(rows, frame.id)[3].tolist()
    assert frame.message.unique().tolist() == [2, 4]


def test_rows_stay_with_their_inputs(served):
    table = pd.DataFrame(
        {"text": ["a pea", "x", "The owl is", " ", "a pea"], "item": list("vwxyz")}
    )
    kept = table.iloc[[4, 2, 3, 0]]
    scores = served.score(kept.text, words=True)
    assert scores.to_frame("words").index.tolist() == [4, 4, 2, 2, 2, 0, 0]
    for inputs in (kept, table):
        frame = scores[1:].to_frame("words", inputs)
        assert list(frame)[:4] == ["input_text", "item", "index", "text"]
        assert ("".join(frame.item), " ".join(frame.text)) == ("xxxvv", "The owl is a pea")
    by_position = served.score(kept.text.tolist(), words=True)
    by_position.sort(key=lambda score: score.text)
    assert "".join(by_position.to_frame("words", kept).item) == "xxxzzvv"
    assert tuple(scores[:0].to_frame("words")) == WORD_COLUMNS
    with pytest.raises(logprobe.InputError, match="5 rows, and 4 were scored"):
        by_position.to_frame("words", table)
    with pytest.raises(logprobe.InputError, match="one row for each label"):
        scores.to_frame("words", table[:4])


def test_a_list_says_what_was_run_and_its_perplexity(served, local, tiny_folder):
    texts = ["yes", "The owl hunts at night"]
    scores = served.score(texts, window=20, start_token="</s>")
    logprobs = np.concatenate([after(tiny_folder, "", text, [2]) for text in texts])
    assert_close(math.log(scores.perplexity), -logprobs.mean())
    fingerprint = local.post("/v1/completions", prompt="a", max_tokens=0)["system_fingerprint"]
    run = {"model": local.model, "revision": None, "fingerprint": fingerprint, "dtype": "float32"}
    expected = run | {"start_token": "</s>", "window": 20, "stride": 10}
    assert scores.to_frame().attrs == scores[0].to_frame("tokens").attrs == expected
    others = served.choose("a", [" b"], chat=True), served.score_chat(CHAT)
    expected = run | {"start_token": "set by the template", "window": 256, "stride": None}
    assert [other.provenance.to_dict() for other in others] == [expected] * 2
    scores.append(served.score("yes"))
    assert scores.provenance is None


@pytest.mark.parametrize("adds_start", [True, False])
def test_an_answer_names_the_token_that_it_was_scored_after(relay, local, adds_start):
    def without_start(request):
        if request.path == "/tokenize" and not adds_start:
            return 200, {}, local.post("/tokenize", **request.body, add_special_tokens=False)
        return None

    relay.intercept = without_start
    with logprobe.connect(relay.url) as model:
        asked = [("a", "auto"), ("", "auto"), ("a", "none"), ("a", 2)]
        found = [model.choose(p, [" a"], start_token=s).provenance.start_token for p, s in asked]
    assert found == ["<s>" if adds_start else None, "<s>", None, "</s>"]


@pytest.mark.parametrize("takes_updates", [False, True])
def test_the_revision_is_that_of_weights_that_cannot_change(relay, local, takes_updates):
    def info(handler):
        handler.send_response(200)
        handler.end_headers()
        handler.wfile.write(b'{"model_sha": "0b0543a", "model_dtype": "torch.float32"}')

    def with_versions(request):
        if request.path == "/v1/completions" and takes_updates:
            reply = local.post(request.path, **request.body)
            reply["choices"][0]["weight_versions"] = []
            return 200, {}, reply
        return None

    relay.RequestHandlerClass.do_GET, relay.intercept = info, with_versions
    with logprobe.connect(relay.url) as model:
        expected = None if takes_updates else "0b0543a"
        assert model.revision == model.score("yes").provenance.revision == expected


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda m: m.score("a", min_k=20), "such as 0.2 for 20%"),
        (lambda m: m.score("a", min_k=True), "such as 0.2 for 20%"),
        (lambda m: m.score(["a"]).to_frame("words"), "words=True"),
        (lambda m: m.score("a").to_frame("word"), '"tokens" or "words"'),
    ],
)
def test_bad_input_is_named(served, call, cause):
    with pytest.raises(logprobe.LogprobeError, match=re.escape(cause)):
        call(served)
