"""Time the engine beside a padded-batch transformers loop, on whatever device there is.

    python -m loadtest.device_benchmark [--size 1b] [--json]

The model is a Llama with random weights, so this needs neither Ray nor a download. It exits with
status 1 if the engine's logprobs are not the loop's.
"""

import argparse
import copy
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from workers.engine.core import EngineCore
from workers.engine.kernels.x86.trial import native_kernels_pay
from workers.engine.runners.runner import ModelRunner
from workers.engine.scheduling.tasks import GenerationTask
from workers.engine.startup.selection import build_runner
from workers.messages.jobs import GenerationJob, Ids, Sampling, Views
from workers.messages.reports import Report
from workers.text.vocabulary import Vocabulary

# hidden size, feed-forward size, layers, heads, key-value heads, vocabulary
_SIZES = {
    "tiny": (64, 128, 2, 4, 2, 1024),
    "135m": (576, 1536, 30, 9, 3, 49152),
    "1b": (2048, 8192, 16, 32, 8, 128256),
    "3b": (3072, 8192, 28, 24, 8, 128256),
    "8b": (4096, 14336, 32, 32, 8, 128256),
}
_WINDOW = 1024
_PASSAGE_TOKENS, _HEADER_TOKENS, _DECODING_PROMPT_TOKENS = 512, 400, 32
_FLOAT32_TOLERANCE = 2e-4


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


def build_model(size: str, device: torch.device, dtype: torch.dtype) -> Any:
    hidden, feed_forward, layers, heads, kv_heads, vocabulary = _SIZES[size]
    config = transformers.AutoConfig.for_model(
        "llama",
        hidden_size=hidden,
        intermediate_size=feed_forward,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocabulary,
        max_position_embeddings=_WINDOW,
        tie_word_embeddings=size != "8b",
        eos_token_id=None,
    )
    torch.manual_seed(0)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def run_engine(core: EngineCore, prompts: list[Ids], new_tokens: int = 0) -> list[Report]:
    """Scores the prompts as lm-evaluation-harness asks, or with `new_tokens` continues them."""
    job = GenerationJob(
        tuple(prompts),
        (new_tokens,) * len(prompts),
        prompt_views=None if new_tokens else Views(top_k=1),
        views=Views(top_k=1),
        sampling=Sampling(temperature=0),
    )
    core.add(GenerationTask(job, Vocabulary((), frozenset(), frozenset(), False), None))
    reports = []
    while core.has_work:
        for progress in core.step().values():
            if progress.error is not None:
                raise progress.error
            reports += progress.reports
    return sorted(reports, key=lambda report: report.index)


@torch.inference_mode()
def score_in_batches(model: Any, prompts: list[Ids], batch: int) -> list[NDArray[np.float32]]:
    """The usual loop: longest first and padded on the right, which needs no mask."""
    order = sorted(range(len(prompts)), key=lambda place: -len(prompts[place]))
    scores = {}
    for first in range(0, len(order), batch):
        places = order[first : first + batch]
        rows = [torch.as_tensor(prompts[place]) for place in places]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(model.device)
        logits = model(ids[:, :-1], use_cache=False).logits.float()
        logprobs = logits.gather(2, ids[:, 1:, None])[..., 0] - logits.logsumexp(-1)
        for place, row in zip(places, logprobs.cpu().numpy(), strict=True):
            scores[place] = row[: len(prompts[place]) - 1]
    return [scores[place] for place in range(len(prompts))]


def generate_in_one_batch(model: Any, prompts: list[Ids], new_tokens: int) -> None:
    ids = torch.as_tensor(np.stack(prompts), device=model.device)
    mask = torch.ones_like(ids)
    model.generate(ids, attention_mask=mask, do_sample=False, max_new_tokens=new_tokens).cpu()


def matmul_ceiling(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second, in the best of some large square products."""
    size = 8192 if device.type == "cuda" else 1536
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    products: list[Callable[[torch.Tensor], torch.Tensor]] = [matrix.matmul]
    if matrix.is_cpu and dtype == torch.float32 and native_kernels_pay():
        from workers.engine.kernels.x86.linear import NativeLinear

        products.append(NativeLinear(matrix, None))  # the engine's own, often the faster

    def four(product: Callable[[torch.Tensor], torch.Tensor]) -> float:
        # Reading one number waits for the device.
        return _seconds(lambda: [product(matrix) for _ in range(4)][-1][0, 0].item())

    return 8 * size**3 / min(four(product) for product in products for _ in range(5))


class Benchmark:
    def __init__(self, model: Any, load: Load, repeats: int) -> None:
        self._model, self._load, self._repeats = model, load, repeats
        self._random = np.random.default_rng(0)
        served = copy.deepcopy(model)
        served.set_attn_implementation("eager")
        self.runner: ModelRunner = build_runner(served, _WINDOW)
        decoded = load.streams * (_DECODING_PROMPT_TOKENS + load.new_tokens + 1)
        self.runner.allocate(max(decoded, 4 * load.step_tokens, 2 * _WINDOW))
        self.ceiling = matmul_ceiling(model.device, model.dtype)
        # Attention's own products are left out, as is usual.
        linears = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
        self._operations_per_token = 2 * sum(layer.weight.numel() for layer in linears)

    def parity(self) -> dict[str, Any]:
        """Scored and generated tokens against float32. In half precision the engine may be off by
        twice as much as transformers itself is."""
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

    def unshared_scoring(self) -> dict[str, float]:
        return self._scoring([self._tokens(_PASSAGE_TOKENS) for _ in range(self._load.passages)])

    def few_shot_scoring(self) -> dict[str, float]:
        return self._scoring(self._few_shot(self._load.questions))

    def decoding(self) -> dict[str, float]:
        prompts = [self._tokens(_DECODING_PROMPT_TOKENS) for _ in range(self._load.streams)]
        count = self._load.new_tokens
        loop = self._median(lambda: generate_in_one_batch(self._model, prompts, count))
        return self._beside(loop, len(prompts) * count, prompts, count)

    def _scoring(self, prompts: list[Ids]) -> dict[str, float]:
        loop = self._median(lambda: score_in_batches(self._model, prompts, self._load.batch))
        return self._beside(loop, sum(map(len, prompts)), prompts, 0)

    def _beside(
        self, loop_seconds: float, tokens: int, prompts: list[Ids], new_tokens: int
    ) -> dict[str, float]:
        cores = [self._core() for _ in range(self._repeats + 1)]  # each with an empty cache
        unused = iter(cores)
        seconds = self._median(lambda: run_engine(next(unused), prompts, new_tokens))
        stats = cores[-1].stats()
        # A generating prompt's tokens need no head.
        spared = 2 * self._model.lm_head.weight.numel() * (stats.computed_tokens - stats.head_rows)
        operations = stats.computed_tokens * self._operations_per_token - spared
        return {
            "tokens": tokens,
            "computed_tokens": stats.computed_tokens,
            "engine_tokens_per_second": tokens / seconds,
            "loop_tokens_per_second": tokens / loop_seconds,
            "speedup": loop_seconds / seconds,
            "share_of_ceiling": operations / seconds / self.ceiling,
        }

    def _median(self, work: Callable[[], object]) -> float:
        work()  # compiles, and warms the allocator
        return statistics.median(_seconds(work) for _ in range(self._repeats))

    def _core(self) -> EngineCore:
        return EngineCore(self.runner, self._load.step_tokens, self._load.streams)

    def _few_shot(self, questions: int) -> list[Ids]:
        header = self._tokens(_HEADER_TOKENS)
        contexts = [self._tokens(int(n)) for n in self._random.integers(20, 40, questions)]
        return [np.concatenate([header, c, self._tokens(3)]) for c in contexts for _ in range(4)]

    def _tokens(self, count: int) -> Ids:
        return self._random.integers(self.runner.vocab_size, size=count)


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _print_table(results: dict[str, Any]) -> None:
    print(*(f"{name}: {value}" for name, value in results["setup"].items()), sep="\n")
    parity = results["parity"]
    print(
        f"parity: {'passed' if parity['passed'] else 'FAILED'}, largest error "
        f"{parity['largest_error']:.2g} of {parity['allowed']:.2g} allowed\n"
    )
    print(f"{'tokens a second':<18}{'engine':>12}{'loop':>12}{'ratio':>9}{'of ceiling':>12}")
    for name, row in results["workloads"].items():
        print(
            f"{name.replace('_', ' '):<18}{row['engine_tokens_per_second']:>12,.0f}"
            f"{row['loop_tokens_per_second']:>12,.0f}{row['speedup']:>8.1f}x"
            f"{row['share_of_ceiling']:>12.0%}"
        )


def main(arguments: list[str] | None = None) -> int:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("--size", choices=_SIZES, default="1b" if on_gpu else "135m")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        default="bfloat16" if on_gpu else "float32",
    )
    parser.add_argument("--repeats", type=int, default=3, help="timed runs of each workload")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parsed = parser.parse_args(arguments)
    if parsed.repeats < 1:
        parser.error("--repeats must be at least 1")

    device = torch.device("cuda" if on_gpu else "cpu")
    if not on_gpu:
        from workers.engine.startup.cpu import configure_cpu  # a GPU machine may lack psutil

        configure_cpu(None)
    model = build_model(parsed.size, device, getattr(torch, parsed.dtype))
    benchmark = Benchmark(model, _LOADS[device.type], parsed.repeats)
    workloads = (benchmark.unshared_scoring, benchmark.few_shot_scoring, benchmark.decoding)
    results: dict[str, Any] = {
        "setup": {
            "device": torch.cuda.get_device_name() if on_gpu else "cpu",
            "versions": f"torch {torch.__version__}, transformers {transformers.__version__}",
            "model": f"{model.num_parameters():,} parameters in {parsed.dtype}",
            "runner": f"{benchmark.runner.kind} ({benchmark.runner.reason})",
            "ceiling_tflops": round(benchmark.ceiling / 1e12, 3),
        },
        "parity": benchmark.parity(),
        "workloads": {workload.__name__: workload() for workload in workloads},
    }
    if parsed.json:
        print(json.dumps(results, indent=2))
    else:
        _print_table(results)
    return 0 if results["parity"]["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
