"""The KL divergence between two models' predictions, from their final hidden states."""

import torch
from torch import Tensor

from logprobe_workers.engine.kernels.interface import Array
from logprobe_workers.engine.runners.runner import Project, Runner

_SLICES_PER_CHUNK = 8  # a slice's float64 arrays then take no more room than the chunk's logits


@torch.inference_mode()
def kl_divergences(
    runner: Runner, head: Project, hidden: Array, base_head: Project, base_hidden: Array
) -> Array:
    """Returns KL(base || the runner's model) in nats, as float64 [rows]. Both heads get the same
    chunks, so equal models have equal logits even where a product's bits follow its shape."""
    backend = runner.backend
    size = max(1, backend.head_bytes // (4 * runner.vocab_size))
    slice_rows = max(1, size // _SLICES_PER_CHUNK)
    parts: list[Tensor] = []
    for first in range(0, len(hidden), size):
        chunk = slice(first, first + size)
        base_rows, rows = backend.transfer.upload([base_hidden[chunk], hidden[chunk]])
        parts += map(_kl, base_head(base_rows).split(slice_rows), head(rows).split(slice_rows))
    return torch.cat(parts).clamp_(min=0).cpu().numpy()  # rounding can leave one just below


def _kl(base_logits: Tensor, logits: Tensor) -> Tensor:
    """[rows, vocabulary] twice -> [rows]. Logits that only one model has are its padding."""
    shared = min(base_logits.shape[1], logits.shape[1])
    base, other = (x[:, :shared].log_softmax(-1, torch.float64) for x in (base_logits, logits))
    gaps = torch.sub(base, other, out=other)
    return base.exp_().mul_(gaps).nansum(-1)  # a token that the base rules out gives 0 times inf
