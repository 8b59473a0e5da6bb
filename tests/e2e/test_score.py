"""`logprobe score` against the real server, with a tokenizer that adds no start token."""

import json

import numpy as np
from scipy.special import logsumexp

import logprobe
from logprobe.cli import main
from tests.support.models import CORPUS, GPT2
from tests.support.oracle import assert_close, distributions, hf_tokenizer, token_logprobs


def test_the_first_token_and_windows_match_transformers(server, tmp_path, capfd):
    file, texts = tmp_path / "rows.txt", ["Snow", "Thé 🦜", CORPUS[0]]
    file.write_text("\n".join(texts), encoding="utf-8")
    assert main(["score", str(file), "--url", server.url]) == 2
    assert "--model is required" in capfd.readouterr().err

    assert main(["score", str(file), "--url", server.url, "--model", GPT2, "--window", "20"]) == 0
    for text, line in zip(texts, capfd.readouterr().out.splitlines(), strict=True):
        ids, result = hf_tokenizer(GPT2)(text)["input_ids"], json.loads(line)["logprobe"]
        expected = list(token_logprobs(GPT2, [50256, *ids[:19]]))
        if len(ids) > 19:
            expected += list(token_logprobs(GPT2, [50256, *ids[-19:]])[19 - len(ids) :])
        assert result["token_count"] == len(ids)
        assert_close(result["log_likelihood"], sum(expected))
    assert 19 < len(ids) <= 29, "the last text takes two windows"


def test_the_clients_words_in_a_byte_level_vocabulary(server):
    tokenizer = hf_tokenizer(GPT2)
    spaced = [t for t in range(50256) if tokenizer.decode([t])[:1].isspace()]
    ids = tokenizer("Snow is\n🦜")["input_ids"]
    masses = logsumexp(distributions(GPT2, [50256, *ids])[:, [*spaced, 50256]], axis=1)
    plain = np.add.reduceat(token_logprobs(GPT2, [50256, *ids]), [0, 1, 2])
    with logprobe.connect(server.url, model=GPT2) as model:
        score = model.score("Snow is\n🦜", words=True)
    assert score.text_offsets.tolist() == [0, 4, 7, *[8] * (len(ids) - 3)]
    assert [word.text for word in score.words] == ["Snow", "is", "🦜"]
    corrected = plain + np.diff([0, *masses[[1, 2, -1]]])
    assert_close([word.corrected_logprob for word in score.words], corrected)
