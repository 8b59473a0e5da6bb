from random import Random
from types import SimpleNamespace

import pytest

import logprobe
from loadtest import client
from tests.client.support import after


def test_the_benchmark_scores_all_of_its_texts(tiny_folder, capsys):
    sizes = ["--pairs", "3", "--questions", "2", "--shots", "0", "--starts", "0"]
    client.main(["--model", tiny_folder, "--alone", "--seed", "1", *sizes])
    lines = capsys.readouterr().out.splitlines()
    assert {"pairs: texts 6 (6 to 6)", "few-shot: texts 8 (8 to 8)"} < set(lines)


def test_a_peer_must_give_the_same_numbers(local, tiny_folder):
    def peer(error):
        def sequence_score(texts, **_):
            return [after(tiny_folder, "", text).sum() + error for text in texts]

        return SimpleNamespace(sequence_score=sequence_score)

    pairs = client.Pairs.make(Random(1), 3)
    assert len(set(pairs.texts)) == 6
    with logprobe.connect(local.url) as model:
        assert client.measure(pairs, model, peer(0), 4)["largest_difference"] < 2e-4
        with pytest.raises(SystemExit, match="different work"):
            client.measure(pairs, model, peer(0.01), 4)
