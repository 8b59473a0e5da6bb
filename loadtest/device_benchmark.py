"""Time the engine beside a padded-batch transformers loop, on whatever device there is.

    python -m loadtest.device_benchmark [--size 1b] [--json]

The model has random bfloat16 weights, so this needs neither Ray nor a download. In each precision,
the engine's error and its bits are checked before anything is timed; if either check fails, the
exit status is 1. Each accelerated part is then switched off in turn.
"""

import copy
import gc
import json
import statistics
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from loadtest import flags
from loadtest.device_report import print_table
from loadtest.plain_loop import (
    FAMILIES,
    SIZES,
    WINDOW,
    build_model,
    generate_in_one_batch,
    in_float32,
    multiplied_weights,
    score_in_batches,
)
from loadtest.random_codes import FORMATS, pack_randomly
from loadtest.timing import timed
from logprobe_workers.engine.core import EngineCore
from logprobe_workers.engine.kernels.interface import Context
from logprobe_workers.engine.pools import Pools, table_rows
from logprobe_workers.engine.startup.hardware import Hardware, cpu, gpu
from logprobe_workers.engine.startup.overlap_check import run_to_the_end
from logprobe_workers.engine.startup.parts import with_parts
from logprobe_workers.engine.startup.resources import allocate
from logprobe_workers.engine.startup.selection import build_runner
from logprobe_workers.engine.startup.tile_check import linear_program
from logprobe_workers.messages.jobs import GenerationJob, Ids, Sampling, Views
from logprobe_workers.messages.reports import Report

_GREEDY, _TOP_P = Sampling(temperature=0), Sampling(temperature=0.7, top_p=0.9)
_PASSAGE_TOKENS, _HEADER_TOKENS, _DECODING_PROMPT_TOKENS = 512, 400, 32
_FLOAT32_TOLERANCE = 2e-4
CEILING_SIZES = {"cpu": 1536, "cuda": 8192}  # of square matrices that keep the device busy


@dataclass(frozen=True)
class Load:
    """How much work suits a device."""

    step_tokens: int
    batch: int  # of the loop, when it scores
    passages: int
    questions: int  # with four answers each
    streams: int
    new_tokens: int


_LOADS = {"cpu": Load(512, 4, 4, 4, 16, 16), "cuda": Load(8192, 16, 128, 128, 256, 128)}


@dataclass(frozen=True)
class Workload:
    prompts: list[Ids]
    new_tokens: int = 0  # without any, the prompts are scored
    sampling: Sampling = _GREEDY

    @property
    def tokens(self) -> int:
        return self.new_tokens * len(self.prompts) or sum(map(len, self.prompts))


def run_engine(
    core: EngineCore, prompts: list[Ids], new_tokens: int = 0, sampling: Sampling = _GREEDY
) -> list[Report]:
    """Scores the prompts as lm-evaluation-harness asks, or with `new_tokens` continues them."""
    job = GenerationJob(
        tuple(prompts),
        (new_tokens,) * len(prompts),
        prompt_views=None if new_tokens else Views(top_k=1),
        views=Views(top_k=1),
        sampling=sampling,
    )
    return run_to_the_end(core, job)


def matmul_ceiling(hardware: Hardware) -> float:
    """The device's operations a second, in the best of some large square products: in bfloat16 on
    a GPU, and with float32 rows on a CPU."""
    device = hardware.backend.device
    size = CEILING_SIZES[device.type]
    weights = torch.randn(size, size, device=device, dtype=torch.bfloat16)
    rows = weights if hardware.is_gpu else weights.float()
    products: list[Callable[[], torch.Tensor]] = [partial(rows.matmul, rows)]
    if not hardware.is_gpu and (executor := with_parts(hardware.backend, hardware.parts).executor):
        layer = executor().compile(linear_program(weights))  # often faster than PyTorch's
        products.append(partial(layer, [rows], Context(torch.float32)))

    def four(product: Callable[[], torch.Tensor]) -> float:
        # Reading one number waits for the device.
        return timed(lambda: [product() for _ in range(4)][-1][0, 0].item())[1]

    return 8 * size**3 / min(four(product) for product in products for _ in range(5))


def busy_seconds(work: Callable[[], object]) -> float:
    """For how long a kernel or a copy ran on the GPU."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
    on_gpu = (e.time_range for e in profile.events() or () if e.device_type.name == "CUDA")
    return covered((span.start, span.end) for span in on_gpu) / 1e6


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of the spans' union."""
    length, reached = 0.0, -float("inf")
    for start, end in sorted(spans):
        length += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return length


class Benchmark:
    def __init__(
        self, model: Any, hardware: Hardware, load: Load, repeats: int, packed: dict[str, Any]
    ) -> None:
        """The engine gets the `packed` weights in place of the model's, which have their values."""
        self._packed = packed
        self._model, self._hardware, self._load, self._repeats = model, hardware, load, repeats
        self._random = np.random.default_rng(0)
        _, self.start_seconds = timed(lambda: self._start(hardware))
        self._loop_model = in_float32(model) if self._is_exact and not hardware.is_gpu else model
        chats = [self._tokens(_DECODING_PROMPT_TOKENS) for _ in range(load.streams)]
        passages = [self._tokens(_PASSAGE_TOKENS) for _ in range(load.passages)]
        self.workloads = {
            "unshared_scoring": Workload(passages),
            "few_shot_scoring": Workload(self._few_shot(load.questions)),
            "decoding": Workload(chats, load.new_tokens),
            "top_p_decoding": Workload(chats, load.new_tokens, _TOP_P),
            "one_stream": Workload(chats[:1], 2 * load.new_tokens),
        }

    @property
    def _is_exact(self) -> bool:
        return self._hardware.backend.precision == torch.float32

    def parity(self) -> dict[str, Any]:
        """Compares scored and generated tokens with float32 transformers. In half precision the
        engine may be off by as much as transformers itself is in bfloat16."""
        scored, seeds = [self._tokens(_PASSAGE_TOKENS), *self._few_shot(1)], [self._tokens(100)]
        [generation] = run_engine(self._core(), seeds, 16)
        assert generation.generated is not None
        sequences = [*scored, np.concatenate([seeds[0], generation.generated["ids"]])]

        def by_loop(model: Any) -> NDArray[np.float32]:
            *whole, continued = score_in_batches(model, sequences, 2)
            return np.concatenate([*whole, continued[-16:]])

        parts = [report.scored for report in run_engine(self._core(), scored)]
        actual = np.concatenate([p["logprobs"] for p in [*parts, generation.generated] if p])
        exact, allowed = by_loop(in_float32(self._model)), _FLOAT32_TOLERANCE
        if not self._is_exact:
            allowed = float(np.abs(by_loop(self._model) - exact).max())
        error = float(np.abs(actual - exact).max())
        return {"largest_error": error, "allowed": allowed, "passed": error <= allowed}

    def same_bits(self) -> dict[str, Any]:
        """Compares tokens that all streams generated together with the same tokens scored in large
        steps, and one stream's in small steps and generated alone."""
        prompts = self.workloads["decoding"].prompts
        generated = [x.generated for x in run_engine(self._core(), prompts, 8) if x.generated]
        sequences = [np.concatenate([a, b["ids"]]) for a, b in zip(prompts, generated, strict=True)]
        others = [
            run_engine(self._core(), sequences),
            run_engine(EngineCore(self.runner, 3, 1), sequences[:1]),
            run_engine(self._core(), prompts[:1], 8),
        ]
        pairs = [
            (first["logprobs"], scores["logprobs"][-8:])
            for reports in others
            for first, report in zip(generated, reports, strict=False)
            if (scores := report.scored or report.generated)
        ]
        differing = sum(int((first != second).sum()) for first, second in pairs)
        # Where the engine does not claim the same bits, they are only reported.
        passed = not differing or self.runner.varies_because is not None
        return {"compared": 8 * len(pairs), "differing": differing, "passed": passed}

    def compare_with_loop(self, workload: Workload, ceiling: float) -> dict[str, float | None]:
        def loop() -> None:
            if workload.new_tokens:
                generate_in_one_batch(
                    self._loop_model, workload.prompts, workload.new_tokens, workload.sampling
                )
            else:
                score_in_batches(self._loop_model, workload.prompts, self._load.batch)

        loop_seconds, seconds = self._median(loop), self._engine_seconds(workload)
        core = self._core()
        busy = None
        if self._hardware.is_gpu:  # profiling slows the host, so the time is an earlier run's
            busy = busy_seconds(lambda: _run(core, workload)) / seconds
        else:
            _run(core, workload)
        stats = core.stats()
        # Attention's own products are left out, as is usual.
        in_layers, in_head = multiplied_weights(self._model)
        operations = 2 * (stats.computed_tokens * in_layers + stats.head_rows * in_head)
        return {
            "tokens": workload.tokens,
            "computed_tokens": stats.computed_tokens,
            "engine_tokens_per_second": workload.tokens / seconds,
            "loop_tokens_per_second": workload.tokens / loop_seconds,
            "speedup": loop_seconds / seconds,
            "gflops": operations / seconds / 1e9,
            "share_of_ceiling": operations / seconds / ceiling,
            "gpu_busy": busy,
        }

    def without(self, part: str) -> dict[str, Any]:
        """Starts the engine again without one part, and those that need it."""
        del self.runner
        gc.collect()
        self._start(self._hardware.without(part))
        rates = {
            name: load.tokens / self._engine_seconds(load) for name, load in self.workloads.items()
        }
        return {"runner": self.runner.reason, "tokens_per_second": rates}

    def _start(self, hardware: Hardware) -> None:
        served, load = copy.deepcopy(self._model), self._load
        for path, weight in self._packed.items():
            owner, _, name = path.rpartition(".")
            served.get_submodule(owner).register_parameter(name, weight)
        served.set_attn_implementation("eager")
        self.runner = build_runner(served, WINDOW, hardware)
        decoded = load.streams * (_DECODING_PROMPT_TOKENS + load.new_tokens + 1)
        slots = max(decoded, 4 * load.step_tokens, 2 * WINDOW)
        states = (2 * load.streams + 64) * bool(self.runner.costs.state)
        allocate(self.runner, Pools(slots, table_rows(load.streams, WINDOW), WINDOW, states=states))

    def _engine_seconds(self, workload: Workload) -> float:
        unused = iter([self._core() for _ in range(self._repeats + 1)])  # each with an empty cache
        return self._median(lambda: _run(next(unused), workload))

    def _median(self, work: Callable[[], object]) -> float:
        work()  # compiles, and warms the allocator
        return statistics.median(timed(work)[1] for _ in range(self._repeats))

    def _core(self) -> EngineCore:
        return EngineCore(self.runner, self._load.step_tokens, self._load.streams)

    def _few_shot(self, questions: int) -> list[Ids]:
        header = self._tokens(_HEADER_TOKENS)
        contexts = [self._tokens(int(n)) for n in self._random.integers(20, 40, questions)]
        return [np.concatenate([header, c, self._tokens(3)]) for c in contexts for _ in range(4)]

    def _tokens(self, count: int) -> Ids:
        return self._random.integers(self.runner.vocab_size, size=count)


def _run(core: EngineCore, workload: Workload) -> None:
    run_engine(core, workload.prompts, workload.new_tokens, workload.sampling)


def measure(
    model: Any,
    hardware: Hardware,
    dtypes: list[str],
    repeats: int,
    without: list[str],
    quantization: str | None = None,
) -> dict[str, Any]:
    """Checks every precision, and times them only if all pass. One engine is held at a time."""
    packed = pack_randomly(model, quantization) if quantization else {}

    def started(dtype: str) -> Benchmark:
        gc.collect()
        own = hardware.in_precision(getattr(torch, dtype))
        return Benchmark(model, own, _LOADS[hardware.backend.device.type], repeats, packed)

    def checks(benchmark: Benchmark) -> dict[str, Any]:
        return {
            "runner": f"{benchmark.runner.kind} ({benchmark.runner.reason})",
            "start_seconds": round(benchmark.start_seconds, 1),
            "parity": benchmark.parity(),
            "same_bits": benchmark.same_bits(),
        }

    def rates(benchmark: Benchmark, parts: list[str]) -> dict[str, Any]:
        loads = benchmark.workloads.items()
        return {
            "workloads": {name: benchmark.compare_with_loop(x, ceiling) for name, x in loads},
            "without": {name: benchmark.without(name) for name in parts},
        }

    measured = {dtype: checks(started(dtype)) for dtype in dtypes}
    passed = all(x[check]["passed"] for x in measured.values() for check in ("parity", "same_bits"))
    results: dict[str, Any] = {"setup": {}, "precisions": measured, "passed": passed}
    if not passed:
        return results
    ceiling = matmul_ceiling(hardware)
    results["setup"]["ceiling_tflops"] = round(ceiling / 1e12, 3)
    for dtype in dtypes:
        measured[dtype] |= rates(started(dtype), without if dtype == dtypes[0] else [])
    if "float32" in dtypes and (halves := [dtype for dtype in dtypes if dtype != "float32"]):
        exact, half = (measured[dtype]["workloads"] for dtype in ("float32", halves[0]))
        rate = "engine_tokens_per_second"
        results["exact_share_of_half"] = {x: exact[x][rate] / half[x][rate] for x in exact}
    return results


def main(arguments: list[str] | None = None) -> int:
    on_gpu = torch.cuda.is_available()
    parser = flags.create_parser("device_benchmark", __doc__)
    parser.add_argument("--size", choices=SIZES, default="1b" if on_gpu else "135m")
    parser.add_argument("--family", choices=FAMILIES, default="llama")
    parser.add_argument("--vocabulary", type=int, help="in place of the size's own")
    parser.add_argument(
        "--dtype",
        nargs="+",
        choices=["float32", "bfloat16", "float16"],
        default=["float32", "bfloat16"],
    )
    parser.add_argument("--quantization", choices=FORMATS, help="of the engine's matrices")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs of each workload")
    parser.add_argument(
        "--without",
        nargs="*",
        metavar="PART",
        help="the parts to switch off in turn, in the first precision (default: all)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parsed = parser.parse_args(arguments)
    if parsed.repeats < 1:
        parser.error("--repeats must be at least 1")

    hardware = gpu() if on_gpu else cpu()
    names: list[str] = [part.name for part in hardware.parts]
    if unknown := set(parsed.without or ()) - set(names):
        parser.error(f"{unknown.pop()} is not among this device's parts: {', '.join(names)}")
    if not on_gpu:
        from logprobe_workers.engine.startup.cpu import (
            configure_cpu,  # a GPU machine may lack psutil
        )
        from logprobe_workers.machine import requested_threads

        configure_cpu(requested_threads())
    model = build_model(parsed.size, hardware.backend.device, parsed.family, parsed.vocabulary)
    without = names if parsed.without is None else parsed.without
    results = measure(model, hardware, parsed.dtype, parsed.repeats, without, parsed.quantization)
    results["setup"] |= {
        "device": torch.cuda.get_device_name() if on_gpu else "cpu",
        "versions": f"torch {torch.__version__}, transformers {transformers.__version__}",
        "model": f"{parsed.family} with {model.num_parameters():,} parameters",
        "weights": parsed.quantization or "bfloat16",
    }
    if parsed.json:
        print(json.dumps(results, indent=2))
    else:
        print_table(results)
    return 0 if results["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
