"""The benchmark on the user's data, beside a peer."""

import json
import os

import httpx
import pytest

from loadtest import benchmark
from tests.support.local import local_server
from tests.support.models import CORPUS, save_tiny_model
from tests.support.oracle import hf_tokenizer


@pytest.fixture
def data(tmp_path):
    rows = [{"query": f"Q{n}?", "choices": ["no", "yes"], "gold": 1} for n in range(200)]
    (tmp_path / "arc.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "wiki.txt").write_text("".join(f"{n} {CORPUS[n % 2]}\n" for n in range(1000)))
    return [f"--arc={tmp_path / 'arc.jsonl'}", f"--wikitext={tmp_path / 'wiki.txt'}"]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("wide"), max_position_embeddings=1024)
    with local_server(folder) as api:
        yield api


@pytest.fixture
def sent(monkeypatch):
    """The POST requests, each with its `body`."""
    requests, send = [], httpx.AsyncClient.send

    async def note(client, request, **options):
        if request.method == "POST":
            request.body = json.loads(request.content)
            requests.append(request)
        return await send(client, request, **options)

    monkeypatch.setattr(httpx.AsyncClient, "send", note)
    return requests


@pytest.mark.parametrize(("name", "shots", "headers"), [("fewshot", 10, 1), ("choices", 5, 32)])
def test_questions_follow_their_solved_examples(wide, data, sent, name, shots, headers):
    benchmark.main(["--url", wide.url, "--seed=1", "--only", name, *data])
    batches = [request.body["prompt"] for request in sent[1:]]
    assert list(map(len, batches)) == [16] * 4
    texts = {hf_tokenizer(wide.model).decode(ids) for batch in batches for ids in batch}
    prompts = [text.split("\n\n") for text in texts]
    examples = {example for prompt in prompts for example in prompt[:-1]}
    asked = {prompt[-1].partition("\n")[0] for prompt in prompts}
    assert (len(texts), len(asked), {len(prompt) - 1 for prompt in prompts}) == (64, 32, {shots})
    assert len(examples) == shots * headers
    assert {example.partition("\n")[2] for example in examples} == {"Answer: yes"}
    assert not asked & {example.partition("\n")[0] for example in examples}


def test_passages_and_chats_have_the_documented_sizes(wide, data, sent):
    benchmark.main(["--url", wide.url, "--seed=1", "--only", "perplexity", "chat-single", *data])
    _, scoring, _, *chats = (request.body for request in sent)
    assert list(map(len, {tuple(ids) for ids in scoring["prompt"]})) == [1000] * 8
    settings = [(chat["max_tokens"], chat["temperature"], chat["top_logprobs"]) for chat in chats]
    assert settings == [(64, 0, 20)] * 4


def test_two_servers_take_turns_on_the_same_text(
    wide, local, data, sent, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("LOGPROBE_API_KEY", "ours")
    monkeypatch.setenv("PEER_API_KEY", "theirs")
    flags = ["--url", wide.url, "--peer", local.url, "--seed", "1", "2", "3", "--scale=0.1"]
    benchmark.main([*flags, "--only=perplexity", f"--json={tmp_path / 'out.json'}", *data])
    own, peer = (wide.model, "Bearer ours"), (local.model, "Bearer theirs")
    turns = [(request.body["model"], request.headers["authorization"]) for request in sent[2:]]
    assert turns == [own, peer, peer, own, own, peer]
    prompts = [tuple(request.body["prompt"][0]) for request in sent[2:]]
    assert prompts[::2] == prompts[1::2]
    assert list(map(len, set(prompts))) == [255] * 3  # within the narrower window
    entry = json.loads((tmp_path / "out.json").read_text())["perplexity"]
    ratio = benchmark.speed_ratio(entry["runs"], entry["peer"]["runs"])
    assert entry["speed_over_peer"] == ratio
    assert (
        "{median:.2f}x ({lowest:.2f} to {highest:.2f})".format(**ratio) in capsys.readouterr().out
    )


def test_the_ratio_is_taken_seed_by_seed():
    def ratio(key, own, peer):
        return benchmark.speed_ratio(*([{key: value} for value in runs] for runs in (own, peer)))

    expected = {"median": 2, "lowest": 0.5, "highest": 16}
    assert ratio("tokens_per_second", [16, 4, 8], [1, 8, 4]) == expected
    assert ratio("median_ms", [1, 8, 4], [16, 4, 8]) == expected
    assert ratio("ratio", [1], [1]) is None


@pytest.mark.parametrize(
    ("flag", "content", "message"),
    [
        ("--arc", '{"query": "Q?", "choices": ["a"], "gold": 1}', "line 1: expected an object"),
        ("--arc", '{"query": "Q?", "choices": ["a"], "gold": 0}', "has 1 rows"),
        ("--arc", "", "has 0 rows"),
        ("--wikitext", "The wren", "too short"),
        ("--wikitext", None, "Cannot read"),
    ],
)
def test_unfit_data_is_explained(local, tmp_path, flag, content, message):
    path, name = tmp_path / "data", "fewshot" if flag == "--arc" else "perplexity"
    if content is not None:
        path.write_text(content)
    with pytest.raises(SystemExit, match=message):
        benchmark.main(["--url", local.url, "--only", name, flag, os.fspath(path)])
