"""What every backend's kernels after the logits must do."""

from dataclasses import replace

import numpy as np
import torch
from hypothesis import strategies as st

from logprobe_workers.engine.head.views import raw_views
from logprobe_workers.engine.kernels.reference import draw as reference
from logprobe_workers.engine.kernels.reference.transfer import SharedMemory
from logprobe_workers.messages.jobs import Sampling, Views
from tests.support.drawing import settings_of

SAMPLINGS = st.builds(
    Sampling,
    temperature=st.sampled_from([0, 1e-300, 0.3, 1, 5]),
    top_k=st.sampled_from([0, 0, 1, 7, 300, 10**9]),
    top_p=st.sampled_from([1, 1, 0, 0.313, 0.937, 0.9999]),
    min_p=st.sampled_from([0, 0, 0.03, 1]),
    temperature_last=st.booleans(),
)


def awkward_logits(size):
    logits = 3 * torch.randn(6, size, generator=torch.Generator().manual_seed(size))
    logits[1], logits[2] = logits[1].round(), 0  # ties
    logits[3, 2:] = logits[4] = -torch.inf
    return logits


def drawn(backend, logits, settings):
    probs = logits.new_empty(logits.shape)
    tokens = backend.draw(logits, settings, backend.transfer.upload, probs)
    return {"drawn": tokens.cpu(), "probs": probs.cpu()}


def assert_draws_match(backend, logits, settings):
    """The tokens and their probabilities are the reference's. Returns the probabilities."""
    probs = torch.empty_like(logits)
    expected = reference.draw(logits.clone(), settings, SharedMemory().upload, probs)
    assert (expected == -1).equal(logits.amax(-1) == -torch.inf)
    result = drawn(backend, logits.to(backend.device, copy=True), settings)
    assert result["drawn"].tolist() == expected.tolist()
    # Where a nucleus ends among unlikely tokens, rounding may move its end.
    gaps = (result["probs"] - probs).abs() - 1e-5 * probs
    assert (gaps.amax(-1).numpy() <= np.where(settings["top_p"] == 0.9999, 1e-6, 1e-12)).all()
    return result["probs"]


def groups_of(size):
    return np.arange(size)[::2], np.arange(2, size), np.array([1])


def all_views(size, temperature):
    groups = tuple(ids.astype(np.int32).tobytes() for ids in groups_of(size))
    views = Views(3, ranks=True, entropy=True, variance=True, nucleus_p=0.9, nucleus_limit=4)
    return replace(
        views, extra_ids=(0, 4), extra_ranks=True, temperature=temperature, groups=groups
    )


def columns(backend, logits, views, width=1):
    """The views of token 1, as the head makes them."""
    rows, best, _ = backend.summarise(logits, width)
    tokens = torch.ones(len(logits), dtype=torch.int64, device=backend.device)
    result = raw_views(rows.at(views.temperature), tokens, views, backend.transfer.upload)
    result["best"] = rows.normalise(best)[:, 0]
    return {name: column.cpu() for name, column in result.items()}


def assert_views_match(backend, size):
    logits = awkward_logits(size)[:4] - 100
    for temperature in (1, 0.3, 4):
        found = columns(backend, logits.to(backend.device), all_views(size, temperature))
        logprobs = (logits.double() / temperature).log_softmax(-1)
        probs, finite = logprobs.exp(), logprobs.clamp(min=-1000)
        entropies = -(probs * finite).sum(-1)
        cumulative = probs.sort(descending=True).values.cumsum(-1)
        sizes = found["nucleus_sizes"][:, None]
        expected = {
            "logprobs": logprobs[:, 1],
            "entropies": entropies,
            "variances": (probs * (finite + entropies[:, None]) ** 2).sum(-1),
            "group_logprobs": torch.stack(
                [logprobs[:, ids].logsumexp(-1) for ids in groups_of(size)], dim=1
            ),
            "nucleus_masses": cumulative.gather(1, sizes - 1)[:, 0],
        }
        for name, values in expected.items():
            torch.testing.assert_close(found[name].double(), values, rtol=1e-6, atol=2e-6)
        assert ((cumulative < 0.9 - 1e-7).sum(-1, keepdim=True) < sizes).all()
        assert ((cumulative < 0.9 + 1e-7).sum(-1, keepdim=True) + 1 >= sizes).all()
        assert found["group_logprobs"][:, 2].equal(found["logprobs"])


def assert_rows_ignore_their_company(backend, size):
    """Also their place, stride and alignment, the threads, the batch's top-k and other views."""
    logits = 3 * torch.randn(5, size, generator=torch.Generator().manual_seed(0))
    samplings = [Sampling(0.7), Sampling(top_p=0.9), Sampling(2, 20, 0.8, 0.01, True)]
    settings = settings_of([*samplings, Sampling(0), Sampling(3, size // 2)])

    def results(rows, margin, threads, width, views):
        def placed():
            padded = torch.nn.functional.pad(logits[rows], (margin, 2 * margin))
            return padded.to(backend.device)[:, margin:][:, :size]

        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            found = columns(backend, placed(), views, width)
            if views.post_sampling:
                return found | drawn(backend, placed(), settings[rows])
            tokens = backend.draw(placed(), settings[rows], backend.transfer.upload, None)
            return found | {"drawn": tokens.cpu()}
        finally:
            torch.set_num_threads(before)

    for temperature in (1, 0.7):
        everything = replace(all_views(size, temperature), post_sampling=True)
        together = results([0, 1, 2, 3, 4], 0, 2, 1, everything)
        for rows, *others in (
            ([1], 1, 2, 33, everything),
            ([4, 2, 0], 3, 1, 5, everything),
            ([2, 1], 0, 1, 20, Views(4, temperature=temperature)),
        ):
            for name, column in results(rows, *others).items():
                assert column.equal(together[name][rows]), name
