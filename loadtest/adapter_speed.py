"""Time decoding with a LoRA adapter on all linear layers, beside the base model's.

    python -m loadtest.adapter_speed [--model MODEL] [--rank 16] [--streams 1 16] [--dora] [--json]

Both run in one engine, in alternating rounds, and the median step of each counts. The adapter's
factors are random, and float32 as PEFT saves them.
"""

import json
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
import safetensors.torch
import torch

from loadtest import flags
from loadtest.timing import timed
from logprobe_workers.checkpoints.checkpoint import open_checkpoint
from logprobe_workers.engine.core import EngineCore
from logprobe_workers.engine.pools import Pools, table_rows
from logprobe_workers.engine.runners.adapter_targets import targets_of
from logprobe_workers.engine.runners.runner import ModelRunner
from logprobe_workers.engine.scheduling.tasks import GenerationTask
from logprobe_workers.engine.startup.cpu import configure_cpu
from logprobe_workers.engine.startup.hardware import find_hardware
from logprobe_workers.engine.startup.loading import load_runner
from logprobe_workers.engine.startup.weights import empty_model
from logprobe_workers.messages.adapter_config import AdapterConfig
from logprobe_workers.messages.adapters import Adapter, MemoryStore
from logprobe_workers.messages.jobs import GenerationJob, Sampling, Views
from logprobe_workers.messages.namespace import Namespace
from logprobe_workers.messages.options import ModelOptions
from logprobe_workers.text.tokens.vocabulary import NO_VOCABULARY

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT, _TOKENS = 16, 32
_UNTIMED = 3  # steps at either end of a round, which hold its prompts or are not full


def random_adapter(config: Any, rank: int, is_dora: bool) -> Adapter:
    """An adapter for all linear layers of a model with that config, but the head."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for layer in targets_of(empty_model(config, torch.float32)):
        if layer.kind == "linear" and not layer.is_in_head:
            shapes: dict[str, tuple[int, ...]] = {"lora_A.weight": (rank, layer.inputs)}
            shapes["lora_B.weight"] = layer.outputs, rank
            shapes |= {"lora_magnitude_vector": (layer.outputs,)} if is_dora else {}
            for name, shape in shapes.items():
                values = 0.01 * torch.randn(shape, generator=generator) + (len(shape) == 1)
                tensors[f"base_model.model.{layer.path}.{name}"] = values
    weights = safetensors.torch.save(tensors)
    adapter = Adapter("random", len(weights), "random", MemoryStore())
    adapter.write(AdapterConfig(rank, rank, use_dora=is_dora), weights)
    return adapter


def decoding(runner: ModelRunner, streams: int, rounds: int) -> dict[str, float]:
    """Tokens a second of the base and of adapter 1, and the adapter's share of the base's."""
    window = _PROMPT + _TOKENS
    states = 4 * streams + 8 if runner.costs.state else 0
    runner.allocate(Pools(2 * streams * window, table_rows(streams, window), window, states=states))
    core, random = EngineCore(runner, streams * _PROMPT, streams), np.random.default_rng(0)
    seconds: tuple[list[float], ...] = [], []
    for number in [0, 1] * rounds:
        prompts = tuple(random.integers(runner.vocab_size, size=(streams, _PROMPT)))
        job = GenerationJob(prompts, (_TOKENS,) * streams, 1, None, Views(5), Sampling(0))
        namespace = Namespace(adapter=str(number), adapter_number=number)
        core.add(GenerationTask(job, namespace, NO_VOCABULARY, None))
        steps = []
        while core.has_work:
            progress, duration = timed(core.step)
            if error := next((x.error for x in progress.values() if x.error), None):
                raise error
            steps.append(duration)
        seconds[number].extend(steps[_UNTIMED:-_UNTIMED])
    base, adapted = (streams / statistics.median(each) for each in seconds)
    return {"streams": streams, "base": base, "adapter": adapted, "share": adapted / base}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = flags.create_parser("adapter_speed", __doc__)
    parser.add_argument("--model", default=_MODEL, help=f"a folder or a Hub name ({_MODEL})")
    parser.add_argument("--rank", type=int, default=16, help="of the adapter (16)")
    parser.add_argument("--dora", action="store_true", help="give the adapter magnitudes")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16], help="at once (1 16)")
    parser.add_argument("--rounds", type=int, default=5, help=f"of {_TOKENS} tokens each (5)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    given = parser.parse_args(arguments)
    if min(given.rank, given.rounds, *given.streams) < 1:
        parser.error("--rank, --streams and --rounds must be at least 1")
    options = ModelOptions(model=given.model)
    checkpoint = open_checkpoint(options, weights=True)
    configure_cpu(options.threads)
    runner = load_runner(checkpoint, options, find_hardware(options))
    runner.adapters.load(1, random_adapter(checkpoint.config, given.rank, given.dora))
    results = [decoding(runner, streams, given.rounds) for streams in given.streams]
    if given.json:
        print(json.dumps(results, indent=2))
        return
    print("streams  base tokens/s  adapter tokens/s  share")
    for row in results:
        print("{streams:7}{base:15.1f}{adapter:18.1f}{share:7.0%}".format(**row))


if __name__ == "__main__":
    main()
