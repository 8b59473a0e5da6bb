"""A Llama with random weights, and the usual transformers loops over it."""

from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from logprobe_workers.messages.jobs import Ids, Sampling

# hidden size, feed-forward size, layers, heads, key-value heads, vocabulary
SIZES = {
    "tiny": (64, 128, 2, 4, 2, 1024),
    "135m": (576, 1536, 30, 9, 3, 49152),
    "1b": (2048, 8192, 16, 32, 8, 128256),
    "3b": (3072, 8192, 28, 24, 8, 128256),
    "8b": (4096, 14336, 32, 32, 8, 128256),
}
WINDOW = 1024


def build_model(size: str, device: torch.device, dtype: torch.dtype) -> Any:
    hidden, feed_forward, layers, heads, kv_heads, vocabulary = SIZES[size]
    config = transformers.AutoConfig.for_model(
        "llama",
        hidden_size=hidden,
        intermediate_size=feed_forward,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocabulary,
        max_position_embeddings=WINDOW,
        tie_word_embeddings=size != "8b",
        eos_token_id=None,
    )
    torch.manual_seed(0)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


@torch.inference_mode()
def score_in_batches(model: Any, prompts: list[Ids], batch: int) -> list[NDArray[np.float32]]:
    """The usual loop: longest first and padded on the right, which needs no mask."""
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    scores = {}
    for first in range(0, len(order), batch):
        indices = order[first : first + batch]
        rows = [torch.as_tensor(prompts[index]) for index in indices]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(model.device)
        logits = model(ids[:, :-1], use_cache=False).logits.float()
        logprobs = logits.gather(2, ids[:, 1:, None])[..., 0] - logits.logsumexp(-1)
        for index, row in zip(indices, logprobs.cpu().numpy(), strict=True):
            scores[index] = row[: len(prompts[index]) - 1]
    return [scores[index] for index in range(len(prompts))]


def generate_in_one_batch(
    model: Any, prompts: list[Ids], new_tokens: int, sampling: Sampling
) -> None:
    ids = torch.as_tensor(np.stack(prompts), device=model.device)
    mask = torch.ones_like(ids)
    drawing = {
        "do_sample": True,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": 0,
    }
    settings = drawing if sampling.temperature else {"do_sample": False}
    model.generate(ids, attention_mask=mask, max_new_tokens=new_tokens, **settings).cpu()
