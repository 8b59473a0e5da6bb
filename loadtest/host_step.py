"""Time the host's part of an engine step, with a model that does nothing.

    python -m loadtest.host_step [--json]

What remains is planning, the head over 512 ready logits, and reports. On a GPU this is the time in
which the next step must be made ready.
"""

import json
import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from loadtest import flags
from logprobe_workers.engine.batch import Feed
from logprobe_workers.engine.core import EngineCore
from logprobe_workers.engine.kernels.slot_table import SlotTable
from logprobe_workers.engine.pools import Pools, Traits, table_rows
from logprobe_workers.engine.scheduling.tasks import GenerationTask
from logprobe_workers.engine.startup.cpu import configure_cpu
from logprobe_workers.engine.startup.hardware import cpu
from logprobe_workers.engine.startup.parts import with_parts
from logprobe_workers.messages.jobs import GenerationJob, Sampling, Views
from logprobe_workers.messages.namespace import Namespace
from logprobe_workers.text.tokens.vocabulary import NO_VOCABULARY

_WINDOW, _STEP_TOKENS, _STREAMS, _PASSAGE = 8192, 8192, 256, 1000
_STEPS_PER_REPORT = 20  # of many streams, as at 10 ms a step; a lone one is told every token
_GREEDY, _TOP_P = Sampling(temperature=0), Sampling(temperature=0.7, top_p=0.9)


class IdleRunner:
    vocab_size = 512
    traits = Traits()
    recomputed_tokens = 0

    def __init__(self, capacity: int) -> None:
        hardware = cpu()
        self.backend = with_parts(hardware.backend, hardware.parts)
        self.pools = Pools(capacity, table_rows(_STREAMS, _WINDOW), _WINDOW)
        self.table = SlotTable(capacity, self.pools.rows, _WINDOW, self.backend.device)
        generator = torch.Generator().manual_seed(0)
        self._logits = 3 * torch.randn(2 * _STEP_TOKENS, self.vocab_size, generator=generator)
        self._finite = torch.tensor(True)

    def forward(self, feed: Feed) -> Tensor:
        return self._finite

    def logits(self, slots: Tensor, adapters: object = None) -> Tensor:
        return self._logits[: len(slots)]

    hidden_states = routed_experts = logits

    def output_head(self, adapter: int = 0) -> torch.nn.Module:
        return torch.nn.Identity()


def decoding(streams: int, sampling: Sampling, steps: int) -> dict[str, float]:
    """Streams with 20 alternatives a token, each behind a prompt of its own."""
    core, random = _core(400_000), np.random.default_rng(0)
    for prompt in random.integers(IdleRunner.vocab_size, size=(streams, 200)):
        _add(
            core,
            GenerationJob(
                (prompt,), (_WINDOW - 200,), views=Views(20), sampling=sampling, stream=True
            ),
        )
    every = 1 if streams == 1 else _STEPS_PER_REPORT
    return _timed(core, lambda number: core.step(flush=number % every == 0), 20, steps)


def scoring(steps: int) -> dict[str, float]:
    """Unshared echoes, in a pool that is full."""
    core, random, warm_up = _core(50_000), np.random.default_rng(0), 10
    requests = 2 + (warm_up + steps) * _STEP_TOKENS // (8 * _PASSAGE)
    for prompts in random.integers(IdleRunner.vocab_size, size=(4, 2 * requests, _PASSAGE)):
        views, budgets = Views(1), (1,) * len(prompts)
        _add(core, GenerationJob(tuple(prompts), budgets, 1, views, views, _GREEDY))
    return _timed(core, lambda _: core.step(), warm_up, steps)


def _core(capacity: int) -> EngineCore:
    return EngineCore(IdleRunner(capacity), _STEP_TOKENS, _STREAMS)


def _add(core: EngineCore, job: GenerationJob) -> None:
    core.add(GenerationTask(job, Namespace(), NO_VOCABULARY, None))


def _timed(
    core: EngineCore, step: Callable[[int], object], warm_up: int, steps: int
) -> dict[str, float]:
    """The median over groups of steps, so that rare work such as reporting counts too."""
    for number in range(warm_up):
        step(number)
    before, groups = core.stats().computed_tokens, []
    for first in range(0, steps, _STEPS_PER_REPORT):
        numbers, began = range(first, min(steps, first + _STEPS_PER_REPORT)), time.perf_counter()
        for number in numbers:
            step(number)
        groups.append(1000 * (time.perf_counter() - began) / len(numbers))
    tokens = (core.stats().computed_tokens - before) / steps
    return {"ms_per_step": statistics.median(groups), "tokens_per_step": tokens}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = flags.create_parser("host_step", __doc__)
    parser.add_argument("--steps", type=int, default=200, help="timed steps of each kind (200)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    options = parser.parse_args(arguments)
    if not 1 <= options.steps <= 1000:
        parser.error("--steps must be from 1 to 1000")
    configure_cpu(1)
    results = {
        "1 decoding, greedy": decoding(1, _GREEDY, options.steps),
        "1 decoding, top-p": decoding(1, _TOP_P, options.steps),
        "256 decoding, greedy": decoding(_STREAMS, _GREEDY, options.steps),
        "256 decoding, top-p": decoding(_STREAMS, _TOP_P, options.steps),
        "8,192 prompt tokens, evicting": scoring(options.steps),
    }
    if options.json:
        print(json.dumps(results, indent=2))
        return
    for name, figures in results.items():
        print(f"{name:32}{figures['ms_per_step']:8.3f} ms{figures['tokens_per_step']:8.0f} tokens")


if __name__ == "__main__":
    main()
