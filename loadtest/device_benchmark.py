"""Time the engine beside a padded-batch transformers loop, on whatever device there is.

    python -m loadtest.device_benchmark [--size 1b] [--json]

The model is a Llama with random weights, so this needs neither Ray nor a download. Each accelerated
part is then switched off in turn. The exit status is 1 if the engine's logprobs are not the loop's.
"""

import copy
import gc
import json
import statistics
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from loadtest import flags
from loadtest.plain_loop import SIZES, WINDOW, build_model, generate_in_one_batch, score_in_batches
from loadtest.timing import timed
from logprobe_workers.engine.core import EngineCore
from logprobe_workers.engine.pools import Pools, table_rows
from logprobe_workers.engine.startup.hardware import Hardware, cpu, gpu
from logprobe_workers.engine.startup.overlap_check import run_to_the_end
from logprobe_workers.engine.startup.resources import allocate
from logprobe_workers.engine.startup.selection import build_runner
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


def matmul_ceiling(hardware: Hardware, dtype: torch.dtype) -> float:
    """The device's operations a second, in the best of some large square products."""
    size = CEILING_SIZES[hardware.backend.device.type]
    matrix = torch.randn(size, size, device=hardware.backend.device, dtype=dtype)
    products: list[Callable[[torch.Tensor], torch.Tensor]] = [matrix.matmul]
    if any(part.name == "native-layers" for part in hardware.parts):
        from logprobe_workers.engine.kernels.x86.linear import NativeLinear

        products.append(NativeLinear(matrix, None))  # the engine's own, often the faster

    def four(product: Callable[[torch.Tensor], torch.Tensor]) -> float:
        # Reading one number waits for the device.
        return timed(lambda: [product(matrix) for _ in range(4)][-1][0, 0].item())[1]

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
    def __init__(self, model: Any, hardware: Hardware, load: Load, repeats: int) -> None:
        self._model, self._hardware, self._load, self._repeats = model, hardware, load, repeats
        self._random = np.random.default_rng(0)
        _, self.start_seconds = timed(lambda: self._start(hardware))
        self.ceiling = matmul_ceiling(hardware, model.dtype)
        # Attention's own products are left out, as is usual.
        linears = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
        self._operations_per_token = 2 * sum(layer.weight.numel() for layer in linears)
        chats = [self._tokens(_DECODING_PROMPT_TOKENS) for _ in range(load.streams)]
        passages = [self._tokens(_PASSAGE_TOKENS) for _ in range(load.passages)]
        self.workloads = {
            "unshared_scoring": Workload(passages),
            "few_shot_scoring": Workload(self._few_shot(load.questions)),
            "decoding": Workload(chats, load.new_tokens),
            "top_p_decoding": Workload(chats, load.new_tokens, _TOP_P),
            "one_stream": Workload(chats[:1], 2 * load.new_tokens),
        }

    def parity(self) -> dict[str, Any]:
        """Compares scored and generated tokens with float32. In half precision the engine may be
        off by twice as much as transformers itself is."""
        scored, seeds = [self._tokens(_PASSAGE_TOKENS), *self._few_shot(1)], [self._tokens(100)]
        [generation] = run_engine(self._core(), seeds, 16)
        assert generation.generated is not None
        sequences = [*scored, np.concatenate([seeds[0], generation.generated["ids"]])]

        def by_loop(model: Any) -> NDArray[np.float32]:
            *whole, continued = score_in_batches(model, sequences, 2)
            return np.concatenate([*whole, continued[-16:]])

        parts = [report.scored for report in run_engine(self._core(), scored)]
        actual = np.concatenate([p["logprobs"] for p in [*parts, generation.generated] if p])
        usual = exact = by_loop(self._model)
        if self._model.dtype != torch.float32:
            exact = by_loop(copy.deepcopy(self._model).float())
        error = float(np.abs(actual - exact).max())
        allowed = max(_FLOAT32_TOLERANCE, 2 * float(np.abs(usual - exact).max()))
        return {"largest_error": error, "allowed": allowed, "passed": error <= allowed}

    def compare_with_loop(self, workload: Workload) -> dict[str, float | None]:
        def loop() -> None:
            if workload.new_tokens:
                generate_in_one_batch(
                    self._model, workload.prompts, workload.new_tokens, workload.sampling
                )
            else:
                score_in_batches(self._model, workload.prompts, self._load.batch)

        loop_seconds, seconds = self._median(loop), self._engine_seconds(workload)
        core = self._core()
        busy = None
        if self._hardware.is_gpu:  # profiling slows the host, so the time is an earlier run's
            busy = busy_seconds(lambda: _run(core, workload)) / seconds
        else:
            _run(core, workload)
        stats = core.stats()
        # A generating prompt's tokens need no head.
        spared = 2 * self._model.lm_head.weight.numel() * (stats.computed_tokens - stats.head_rows)
        operations = stats.computed_tokens * self._operations_per_token - spared
        return {
            "tokens": workload.tokens,
            "computed_tokens": stats.computed_tokens,
            "engine_tokens_per_second": workload.tokens / seconds,
            "loop_tokens_per_second": workload.tokens / loop_seconds,
            "speedup": loop_seconds / seconds,
            "share_of_ceiling": operations / seconds / self.ceiling,
            "gpu_busy": busy,
        }

    def without(self, part: str) -> dict[str, Any]:
        """Starts the engine again without one part, and those that need it."""
        del self.runner
        gc.collect()
        torch.compiler.reset()
        self._start(self._hardware.without(part))
        rates = {
            name: load.tokens / self._engine_seconds(load) for name, load in self.workloads.items()
        }
        return {"runner": self.runner.reason, "tokens_per_second": rates}

    def _start(self, hardware: Hardware) -> None:
        served, load = copy.deepcopy(self._model), self._load
        served.set_attn_implementation("eager")
        self.runner = build_runner(served, WINDOW, hardware)
        decoded = load.streams * (_DECODING_PROMPT_TOKENS + load.new_tokens + 1)
        slots = max(decoded, 4 * load.step_tokens, 2 * WINDOW)
        allocate(self.runner, Pools(slots, table_rows(load.streams, WINDOW), WINDOW))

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


def _print_table(results: dict[str, Any]) -> None:
    print(*(f"{name}: {value}" for name, value in results["setup"].items()), sep="\n")
    parity = results["parity"]
    print(
        f"parity: {'passed' if parity['passed'] else 'FAILED'}, largest error "
        f"{parity['largest_error']:.2g} of {parity['allowed']:.2g} allowed\n"
    )
    print(
        f"{'tokens a second':<18}{'engine':>12}{'loop':>12}{'ratio':>9}{'of ceiling':>12}"
        f"{'GPU busy':>10}"
    )
    for name, row in results["workloads"].items():
        busy = "" if row["gpu_busy"] is None else f"{row['gpu_busy']:>10.0%}"
        print(
            f"{name.replace('_', ' '):<18}{row['engine_tokens_per_second']:>12,.0f}"
            f"{row['loop_tokens_per_second']:>12,.0f}{row['speedup']:>8.1f}x"
            f"{row['share_of_ceiling']:>12.0%}{busy}"
        )
    if results["without"]:
        rates = {
            name: row["engine_tokens_per_second"] for name, row in results["workloads"].items()
        }
        rows = {f"no {part}": row["tokens_per_second"] for part, row in results["without"].items()}
        print(f"\n{'':<22}" + "".join(f"{name.replace('_', ' '):>18}" for name in rates))
        for title, row in ({"all parts": rates} | rows).items():
            print(f"{title:<22}" + "".join(f"{rate:>18,.0f}" for rate in row.values()))


def main(arguments: list[str] | None = None) -> int:
    on_gpu = torch.cuda.is_available()
    parser = flags.create_parser("device_benchmark", __doc__)
    parser.add_argument("--size", choices=SIZES, default="1b" if on_gpu else "135m")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        default="bfloat16" if on_gpu else "float32",
    )
    parser.add_argument("--repeats", type=int, default=3, help="timed runs of each workload")
    parser.add_argument(
        "--without",
        nargs="*",
        metavar="PART",
        help="the parts to switch off in turn (default: all)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parsed = parser.parse_args(arguments)
    if parsed.repeats < 1:
        parser.error("--repeats must be at least 1")

    hardware = gpu() if on_gpu else cpu(native=parsed.dtype == "float32")
    device, names = hardware.backend.device, [part.name for part in hardware.parts]
    if unknown := set(parsed.without or ()) - set(names):
        parser.error(f"{unknown.pop()} is not among this device's parts: {', '.join(names)}")
    if not on_gpu:
        from logprobe_workers.engine.startup.cpu import (
            configure_cpu,  # a GPU machine may lack psutil
        )
        from logprobe_workers.machine import requested_threads

        configure_cpu(requested_threads())
    model = build_model(parsed.size, device, getattr(torch, parsed.dtype))
    benchmark = Benchmark(model, hardware, _LOADS[device.type], parsed.repeats)
    results: dict[str, Any] = {
        "setup": {
            "device": torch.cuda.get_device_name() if on_gpu else "cpu",
            "versions": f"torch {torch.__version__}, transformers {transformers.__version__}",
            "model": f"{model.num_parameters():,} parameters in {parsed.dtype}",
            "runner": f"{benchmark.runner.kind} ({benchmark.runner.reason})",
            "start_seconds": round(benchmark.start_seconds, 1),
            "ceiling_tflops": round(benchmark.ceiling / 1e12, 3),
        },
        "parity": benchmark.parity(),
        "workloads": {
            name: benchmark.compare_with_loop(load) for name, load in benchmark.workloads.items()
        },
        "without": {
            name: benchmark.without(name)
            for name in (names if parsed.without is None else parsed.without)
        },
    }
    if parsed.json:
        print(json.dumps(results, indent=2))
    else:
        _print_table(results)
    return 0 if results["parity"]["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
