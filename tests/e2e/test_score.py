"""`logprobe score` against the real server, with a tokenizer that adds no start token."""

import json

from serve_app.cli import main
from tests.support.models import CORPUS, GPT2
from tests.support.oracle import assert_close, hf_tokenizer, token_logprobs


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
