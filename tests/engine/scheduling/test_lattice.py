"""Sums over tokenizations against brute force."""

import numpy as np
import pytest
import torch
from scipy.special import logsumexp

from logprobe_workers.engine.scheduling.choices import ChoicesTask
from logprobe_workers.engine.scheduling.sequence import Sequence
from logprobe_workers.messages.jobs import ChoicesJob, Question, Search
from logprobe_workers.messages.namespace import Namespace
from logprobe_workers.messages.reports import Scores
from logprobe_workers.text.tokens.vocabulary import Vocabulary
from tests.support.bench import Bench, cpu_runner
from tests.support.models import GPT2, tiny_model
from tests.support.oracle import TOLERANCE, eager_model, hf_tokenizer

PROMPT = "Where is Anna?"
EOS = 50256


def spellings(data, pieces):
    if not data:
        return [[]]
    return [
        [token, *rest]
        for token, piece in pieces.items()
        if data.startswith(piece)
        for rest in spellings(data[len(piece) :], pieces)
    ]


@torch.inference_mode()
def brute_force(context, paths):
    longest = max(map(len, paths))
    batch = torch.tensor([context + path + [0] * (longest - len(path)) for path in paths])
    rows = eager_model(GPT2)(batch, logits_to_keep=longest + 1).logits.double().log_softmax(-1)
    return [rows[at, range(len(path)), path].sum().item() for at, path in enumerate(paths)]


@pytest.fixture
def search(load_real):
    runner, vocabulary = load_real(GPT2)

    def run(text, tolerance, max_nodes, ending=(), window=1024):
        tokenizer, bench = hf_tokenizer(GPT2), Bench(runner, 1024, vocabulary=vocabulary)
        bench.window = window
        choice = np.array([*tokenizer.encode(text), *ending])
        question = Question(np.array(tokenizer.encode(PROMPT)), (choice,), bool(ending))
        [report] = bench.run(ChoicesJob((question,), search=Search(tolerance, max_nodes)))
        assert report.bounds.nodes <= max_nodes
        return report

    return run


@pytest.mark.parametrize(("text", "ending"), [(" home", []), (" café", []), ("né", [EOS])])
def test_bounds_enclose_the_sum_over_all_spellings(search, load_real, text, ending):
    data = text.encode()
    pieces = {at: piece for at, piece in enumerate(load_real(GPT2)[1].pieces) if piece in data}
    paths = [path + ending for path in spellings(data, pieces)]
    total = logsumexp(brute_force(hf_tokenizer(GPT2).encode(PROMPT), paths))
    noise = TOLERANCE * 2
    gaps = []
    for max_nodes in (0, 1, 3, 512):
        report = search(text, 0, max_nodes, ending)
        bounds = report.bounds
        assert report.scored["logprobs"].sum(dtype=float) <= bounds.lower + 1e-12
        assert bounds.lower - noise <= total <= bounds.upper + noise
        gaps.append(bounds.upper - bounds.lower)
        assert bounds.converged == (gaps[-1] == 0)
    assert gaps[0] > 0
    assert gaps[-1] == 0


def test_spellings_too_long_for_the_window_stay_in_the_upper_bound(search):
    room = len(hf_tokenizer(GPT2).encode(PROMPT)) + 1
    cramped, free = search(" home", 0, 512, window=room).bounds, search(" home", 0, 512).bounds
    assert not cramped.converged
    assert cramped.lower < free.lower < cramped.upper


def test_a_sentence_converges_within_the_default_budget(search):
    bounds = search(" She is at the store", 0.001, 512).bounds
    assert bounds.converged
    assert 0 <= bounds.upper - bounds.lower <= 0.001


def test_the_search_grows_no_faster_than_the_choice(monkeypatch):
    """Counted in tokens that are looked up in the vocabulary, and in sequences."""
    looked_up, sequences = [], []

    class Counting(tuple):
        def __getitem__(self, token):
            looked_up.append(token)
            return super().__getitem__(token)

    pieces = Counting([b"a", b"b", b"ab", *[b""] * 509])
    vocabulary = Vocabulary(pieces, frozenset(), frozenset(), False)
    runner, made = cpu_runner(tiny_model(max_position_embeddings=2048), 2048), Sequence.__init__
    monkeypatch.setattr(Sequence, "__init__", lambda *a, **k: sequences.append(made(*a, **k)))
    counts = []
    for length in (64, 640):
        question = Question(np.array([5]), (np.full(length, 2),))
        Bench(runner, 2048, vocabulary=vocabulary).run(ChoicesJob((question,), search=Search(0, 8)))
        counts.append(len(looked_up))
        assert len(sequences) <= 1 + length // 32 + 8
        looked_up.clear()
        sequences.clear()
    assert counts[1] <= 10 * counts[0]


def test_the_bounds_ignore_the_order_in_which_expansions_end():
    pieces = (b"a", b"aa", b"aaa", *[b""] * 509)
    vocabulary = Vocabulary(pieces, frozenset(), frozenset(), False)
    job = ChoicesJob((Question(np.array([5]), (np.full(9, 0),)),), search=Search(0, 60))

    def bounds(order):
        task = ChoicesTask(job, Namespace(), vocabulary, 64)
        while task.next_waiting() is not None:
            for sequence in order([task.waiting.popleft() for _ in range(len(task.waiting))]):
                ids = sequence.tokens[sequence.scored_to :]
                random = np.random.default_rng(sequence.tokens)
                extra = -1 - random.random((len(ids), len(sequence.views.extra_ids)))
                columns = {"ids": ids, "logprobs": -np.ones(len(ids)), "extra_logprobs": extra}
                sequence.scored.append(Scores(columns))
                report = task.report(sequence)
        return report.bounds

    assert bounds(list) == bounds(reversed)
    assert bounds(list).nodes == 60
