"""How far logprobe's and transformers' logprobs are from float64, in float32 and in half precision.

    python -m loadtest.precision openai-community/gpt2 [--dtype bfloat16] [--text FILE]

All run on the same device, and transformers with eager attention. The default text is a part of
Python's own reference manual, which every installation has.

Float32 has a floor too, which grows with the size of a model's logits. Some models, such as
pythia-70m, are noisy in every engine, so read logprobe's errors beside transformers'.
"""

import json
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from loadtest import flags
from loadtest.device_benchmark import run_engine
from logprobe_workers.checkpoints.checkpoint import Checkpoint, open_checkpoint
from logprobe_workers.engine.core import EngineCore
from logprobe_workers.engine.pools import Pools, table_rows
from logprobe_workers.engine.startup.hardware import find_hardware
from logprobe_workers.engine.startup.loading import load_runner
from logprobe_workers.engine.startup.resources import allocate
from logprobe_workers.messages.jobs import Ids
from logprobe_workers.messages.options import ModelOptions
from logprobe_workers.messages.reports import Scores
from logprobe_workers.text.tokens.loading import load_tokenizer

_PASSAGE_TOKENS = 256


def by_logprobe(checkpoint: Checkpoint, options: ModelOptions, prompts: list[Ids]) -> list[Scores]:
    runner = load_runner(checkpoint, options, find_hardware(options))
    print(f"{options.dtype}: {runner.kind} runner ({runner.reason})", file=sys.stderr)
    window, states = min(checkpoint.window, 4 * _PASSAGE_TOKENS), 16 * bool(runner.costs.state)
    allocate(runner, Pools(4 * _PASSAGE_TOKENS, table_rows(2, window), window, states=states))
    reports = run_engine(EngineCore(runner, 2 * _PASSAGE_TOKENS, 2), prompts)
    return [report.scored for report in reports if report.scored]


@torch.inference_mode()
def by_transformers(
    checkpoint: Checkpoint, dtype: str, device: torch.device, prompts: list[Ids]
) -> list[Scores]:
    """The model's logits in that type, normalised in float64."""
    model: Any = AutoModelForCausalLM.from_pretrained(
        checkpoint.path, dtype=dtype, attn_implementation="eager", device_map=device
    )
    scores = []
    for prompt in prompts:
        ids = torch.as_tensor(prompt, device=device)
        rows = model(ids[None, :-1], use_cache=False).logits[0].double().log_softmax(-1)
        logprobs, best = rows.gather(1, ids[1:, None])[:, 0], rows.argmax(-1, keepdim=True)
        scores.append(Scores({"logprobs": logprobs.cpu().numpy(), "top_ids": best.cpu().numpy()}))
    return scores


def compare(exact: list[Scores], rounded: list[Scores]) -> dict[str, float]:
    by_passage = [
        ours["logprobs"].astype(float) - true["logprobs"]
        for true, ours in zip(exact, rounded, strict=True)
    ]
    errors = np.concatenate(by_passage)
    same_best = Scores.join(exact)["top_ids"] == Scores.join(rounded)["top_ids"]
    return {
        "mean_error": float(np.abs(errors).mean()),
        "p99_error": float(np.quantile(np.abs(errors), 0.99)),
        "largest_error": float(np.abs(errors).max()),
        "bias": float(errors.mean()),
        "largest_passage_error": float(max(abs(part.sum()) for part in by_passage)),
        "same_best_token": float(same_best.mean()),
    }


def main(arguments: list[str] | None = None) -> None:
    parser = flags.create_parser("precision", __doc__)
    parser.add_argument("model", help="Hugging Face id or folder")
    halves = "the half precision (bfloat16); give it twice for both"
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], action="append", help=halves)
    parser.add_argument("--text", type=Path, help="a UTF-8 file to score")
    parser.add_argument("--passages", type=int, default=8, help="at most, of 256 tokens each")
    parsed = parser.parse_args(arguments)
    manual = "\n".join(topics[name] for name in ("objects", "execmodel", "types"))
    text = parsed.text.read_text("utf-8") if parsed.text else " ".join(manual.split())
    options = ModelOptions(model=parsed.model)
    checkpoint = open_checkpoint(options, weights=True)
    ids = np.array(load_tokenizer(checkpoint, options)[0].encode(text, verbose=False))
    starts = range(0, len(ids) - 1, _PASSAGE_TOKENS)[: max(parsed.passages, 0)]
    if not (prompts := [ids[start : start + _PASSAGE_TOKENS] for start in starts]):
        parser.error("there is nothing to score")

    device = find_hardware(options).backend.device
    exact = by_transformers(checkpoint, "float64", device, prompts)
    results: dict[str, Any] = {"tokens": sum(map(len, exact))}
    for dtype in ("float32", *(parsed.dtype or ["bfloat16"])):
        ours = by_logprobe(checkpoint, options.model_copy(update={"dtype": dtype}), prompts)
        theirs = by_transformers(checkpoint, dtype, device, prompts)
        results[dtype] = {"logprobe": compare(exact, ours), "transformers": compare(exact, theirs)}
        results[dtype]["largest_difference"] = compare(theirs, ours)["largest_error"]
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
