import numpy as np
import pytest
import torch

from logprobe_workers.engine.head.views import raw_views
from logprobe_workers.engine.kernels.distributions import best_tokens
from logprobe_workers.engine.kernels.reference.summary import summarise
from logprobe_workers.engine.kernels.reference.transfer import SharedMemory
from logprobe_workers.messages.jobs import Views

UPLOAD = SharedMemory().upload


def of(logits):
    return summarise(logits, 1)[0]


@pytest.mark.parametrize("size", [5, 640, 50_257])
@pytest.mark.parametrize("count", [0, 1, 20, 256])
def test_best_tokens_equal_a_stable_sort(size, count):
    scores = torch.randn(4, size, generator=torch.Generator().manual_seed(size))
    scores[1] = scores[1].round()  # ties, with zeros of both signs
    scores[2, 3:] = -torch.inf
    scores[3, -1] = 99
    expected = scores.sort(descending=True, stable=True)
    values, ids = best_tokens(scores, count)
    assert torch.equal(ids, expected.indices[:, :count])
    assert torch.equal(values, expected.values[:, :count])


@pytest.mark.parametrize("count", [3, 100])
def test_ranks_break_ties_by_id(count):
    logits = torch.tensor([[1.0, 2.0] * 50])
    expected = [51 + token // 2 if token % 2 == 0 else 1 + token // 2 for token in range(count)]
    assert of(logits).ranks(torch.arange(count)[None])[0].tolist() == expected


def test_the_normaliser_is_not_biased():
    logits = 3 * torch.randn(200, 50_257, generator=torch.Generator().manual_seed(0)) - 100
    ids = logits.argmax(-1, keepdim=True)
    error = of(logits).logprobs(ids) - logits.double().log_softmax(-1).gather(1, ids)
    assert error.mean().abs() < 1e-6


@pytest.mark.parametrize(
    ("head", "size"),
    [([-1.1457677, -1.7707677, -2.2707677, -2.3957677], 3), ([-0.89273024] * 2, 2)],
)
def test_known_nuclei(head, size):
    rest = np.log((1 - np.exp(head).sum()) / 1000)
    logits = torch.tensor([[rest] * 1000 + head], dtype=torch.float32)
    columns = raw_views(
        of(logits), torch.tensor([0]), Views(nucleus_p=0.5, nucleus_limit=8), UPLOAD
    )
    assert columns["nucleus_sizes"].item() == size
    assert columns["nucleus_masses"].item() == pytest.approx(np.exp(head[:size]).sum(), abs=1e-6)


@pytest.mark.parametrize("mass", [0, 0.9, 1])
def test_a_long_nucleus_has_its_exact_size_and_mass(mass):
    logits = torch.randn(1, 50_257, generator=torch.Generator().manual_seed(1))
    cumulative = logits[0].double().softmax(-1).sort(descending=True).values.cumsum(0)
    size = min(int((cumulative < mass).sum()) + 1, 50_257)
    columns = raw_views(
        of(logits), torch.tensor([0]), Views(nucleus_p=mass, nucleus_limit=256), UPLOAD
    )
    assert columns["nucleus_sizes"].item() == size
    assert columns["nucleus_masses"].item() == pytest.approx(cumulative[size - 1].item(), abs=1e-7)
