"""A model with random weights, and the usual transformers loops over it."""

import copy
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
FAMILIES = ("llama", "qwen3", "gemma3_text", "qwen3_moe", "qwen3_5_text")
_EXPERTS, _CHOSEN = 8, 2


def build_model(
    size: str, device: torch.device, family: str = "llama", vocabulary: int | None = None
) -> Any:
    """A model with bfloat16 weights. A mixture's experts share the size's feed-forward width."""
    hidden, feed_forward, layers, heads, kv_heads, usual_vocabulary = SIZES[size]
    sizes = {"hidden_size": hidden, "intermediate_size": feed_forward, "head_dim": hidden // heads}
    sizes |= {"num_hidden_layers": layers, "num_attention_heads": heads}
    sizes |= {"num_key_value_heads": kv_heads, "vocab_size": vocabulary or usual_vocabulary}
    if family == "qwen3_moe":
        sizes |= {"num_experts": _EXPERTS, "num_experts_per_tok": _CHOSEN}
        sizes |= {"moe_intermediate_size": feed_forward // _EXPERTS}
    elif family == "qwen3_5_text":
        sizes |= dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], hidden // heads)
        sizes |= dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], heads)
    config = transformers.AutoConfig.for_model(
        family,
        **sizes,
        max_position_embeddings=WINDOW,
        tie_word_embeddings=size != "8b",
        eos_token_id=None,
    )
    torch.manual_seed(0)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def in_float32(model: Any) -> Any:
    return copy.deepcopy(model).float()


def multiplied_weights(model: Any) -> tuple[int, int]:
    """How many weights a token is multiplied by: in the layers, and in the output head."""
    in_layers = sum(
        weight.numel() * _CHOSEN // _EXPERTS if ".experts." in name else weight.numel()
        for name, weight in model.model.layers.named_parameters()
        if weight.ndim > 1
    )
    return in_layers, model.lm_head.weight.numel()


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
