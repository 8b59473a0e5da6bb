"""How far half precision moves a model's logprobs from those of float32.

    python -m loadtest.precision openai-community/gpt2 [--dtype bfloat16] [--text FILE]

Both sides are the engine, on the same device. The default text is a part of Python's own
reference manual, which every installation has.
"""

import json
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from loadtest import flags
from loadtest.device_benchmark import run_engine
from logprobe_workers.checkpoints.checkpoint import open_checkpoint
from logprobe_workers.engine.core import EngineCore
from logprobe_workers.engine.pools import Pools, table_rows
from logprobe_workers.engine.startup.hardware import find_hardware
from logprobe_workers.engine.startup.loading import load_runner
from logprobe_workers.engine.startup.resources import allocate
from logprobe_workers.messages.options import ModelOptions
from logprobe_workers.messages.reports import Scores
from logprobe_workers.text.tokens.loading import load_tokenizer

_PASSAGE_TOKENS = 256


def score(options: ModelOptions, text: str, passages: int) -> list[Scores]:
    checkpoint = open_checkpoint(options, weights=True)
    tokenizer, _ = load_tokenizer(checkpoint, options)
    ids = np.array(tokenizer.encode(text, verbose=False)[: passages * _PASSAGE_TOKENS])
    prompts = np.split(ids, range(_PASSAGE_TOKENS, len(ids), _PASSAGE_TOKENS))
    runner = load_runner(checkpoint, options, find_hardware(options))
    window, states = min(checkpoint.window, 4 * _PASSAGE_TOKENS), 16 * bool(runner.costs.state)
    allocate(runner, Pools(4 * _PASSAGE_TOKENS, table_rows(2, window), window, states=states))
    reports = run_engine(EngineCore(runner, 2 * _PASSAGE_TOKENS, 2), prompts)
    return [report.scored for report in reports if report.scored]


def compare(exact: list[Scores], rounded: list[Scores]) -> dict[str, float]:
    by_passage = [
        half["logprobs"].astype(float) - full["logprobs"]
        for full, half in zip(exact, rounded, strict=True)
    ]
    errors = np.concatenate(by_passage)
    same_best = Scores.join(exact)["top_ids"] == Scores.join(rounded)["top_ids"]
    return {
        "tokens": len(errors),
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
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to score")
    parser.add_argument("--passages", type=int, default=8, help="at most, of 256 tokens each")
    parsed = parser.parse_args(arguments)
    manual = "\n".join(topics[name] for name in ("objects", "execmodel", "types"))
    text = parsed.text.read_text("utf-8") if parsed.text else " ".join(manual.split())
    if parsed.passages < 1 or len(text.split()) < 2:
        parser.error("there is nothing to score")
    exact, rounded = (
        score(
            ModelOptions.model_validate({"model": parsed.model, "dtype": dtype}),
            text,
            parsed.passages,
        )
        for dtype in ("float32", parsed.dtype)
    )
    print(json.dumps(compare(exact, rounded), indent=2))


if __name__ == "__main__":
    main()
