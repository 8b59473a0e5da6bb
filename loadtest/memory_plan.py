"""What the engine would allocate for a model on a GPU of some size, from its config alone.

The model is built on the meta device, so no weights are read and no GPU is needed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig

from loadtest import flags
from logprobe_workers.checkpoints.checkpoint import open_checkpoint
from logprobe_workers.engine.pools import Costs, Pools
from logprobe_workers.engine.runners.packed import PackedRunner
from logprobe_workers.engine.startup.hardware import cpu
from logprobe_workers.engine.startup.resources import DEVICE_MEMORY, plan_pools
from logprobe_workers.engine.startup.weights import empty_model
from logprobe_workers.messages.errors import StartupError
from logprobe_workers.messages.options import ModelOptions

GIB = 1 << 30
_CUDA_CONTEXT = GIB  # an allowance

_LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
_LLAMA |= {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072}
_GEMMA = {"hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 62}
_GEMMA |= {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128}
_GEMMA |= {"sliding_window": 1024, "max_position_embeddings": 131072}
_SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
_SIGLIP |= {"num_attention_heads": 16, "image_size": 896, "patch_size": 14}
_SIGLIP |= {"vision_use_head": False}
_DEEPSEEK = {"hidden_size": 2048, "intermediate_size": 10944, "num_hidden_layers": 27}
_DEEPSEEK |= {"num_attention_heads": 16, "num_key_value_heads": 16, "vocab_size": 102400}
_DEEPSEEK |= {"moe_intermediate_size": 1408, "num_experts_per_tok": 6, "first_k_dense_replace": 1}
_DEEPSEEK |= {"max_position_embeddings": 163840}
# Each one's type, and the sizes in which it differs from transformers' defaults for that type.
PUBLISHED: dict[str, tuple[str, dict[str, Any]]] = {
    "Llama 3.1 8B": ("llama", _LLAMA),
    "Gemma 3 27B": ("gemma3", {"text_config": _GEMMA, "vision_config": _SIGLIP}),
    "Qwen3-Next 80B": ("qwen3_next", {"max_position_embeddings": 262144}),
    "gpt-oss-20b": ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}),
    "DeepSeek-V2-Lite": ("deepseek_v2", {**_DEEPSEEK, "q_lora_rank": None}),
}


@dataclass(frozen=True)
class Needs:
    weights: int  # bytes
    costs: Costs
    span: int
    window: int  # the model's own

    def pools(self, gpu_bytes: int, options: ModelOptions | None = None) -> Pools:
        free = max(0, gpu_bytes - _CUDA_CONTEXT - self.weights)
        memory = replace(DEVICE_MEMORY, free=lambda _: free)
        options = options or ModelOptions()
        return plan_pools(
            options, memory, self.costs, self.span, options.max_model_len or self.window
        )


class _AlwaysTrue(TorchDispatchMode):
    """Reads a meta tensor, which has no values, as true. Before its first layer a model asks
    whether its input is one sequence."""

    def __torch_dispatch__(
        self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        asks = operation in (
            torch.ops.aten.is_nonzero.default,
            torch.ops.aten._local_scalar_dense.default,
        )
        return True if asks and arguments[0].is_meta else operation(*arguments, **keywords or {})


def published(
    name: str, precision: torch.dtype = torch.float32, held: torch.dtype = torch.bfloat16
) -> Needs:
    kind, sizes = PUBLISHED[name]
    config = AutoConfig.for_model(kind, **sizes)
    return needs(config, config.get_text_config().max_position_embeddings, precision, held)


def needs(config: Any, window: int, precision: torch.dtype, held: torch.dtype) -> Needs:
    """`held` is the type of the matrices."""
    model = empty_model(config, torch.bfloat16)
    if model._can_set_experts_implementation():
        model.set_experts_implementation("batched_mm")  # the others read which experts were chosen
    weights = sum(weight.numel() for weight in model.parameters()) * held.itemsize
    backend = replace(cpu(native=False).backend, device=model.device, precision=precision)
    with _AlwaysTrue():  # type: ignore[no-untyped-call]
        runner = PackedRunner(model.float(), window, backend)
    return Needs(weights, runner.costs, runner.traits.sliding_window, window)


def row(name: str, model: Needs, sizes: Sequence[int]) -> str:
    costs = [f"{model.costs.slot / 1024:.0f} KiB a token"]
    if model.costs.sliding_slot:
        costs.append(f"{model.costs.sliding_slot / 1024:.0f} KiB a token in a sliding window")
    if model.costs.state:
        costs.append(f"{model.costs.state / 2**20:.0f} MiB a state")
    cells = [name, f"{model.weights / GIB:.1f} GiB", ", ".join(costs), f"{model.window:,}"]
    for size in sizes:
        try:
            pools = model.pools(size * GIB)
        except StartupError:
            cells.append("does not fit")
        else:
            cells.append(f"{pools.window:,} / {pools.slots:,}")
    return f"| {' | '.join(cells)} |"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = flags.create_parser("memory_plan", __doc__)
    parser.add_argument("models", nargs="*", help="ids or folders (default: five published sizes)")
    parser.add_argument("--gib", nargs="+", type=int, default=[24, 80], help="GPU sizes (24 80)")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument(
        "--weight-updates", action="store_true", help="hold the weights in float32, as serve does"
    )
    options = parser.parse_args(arguments)
    held = torch.float32 if options.weight_updates else torch.bfloat16
    precision = getattr(torch, options.dtype)
    heads = ["model", "weights", "cache", "own window"]
    heads += [f"window / slots on {size} GiB" for size in options.gib]
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for name in options.models or PUBLISHED:
        if options.models:
            try:
                checkpoint = open_checkpoint(ModelOptions(model=name), weights=False)
            except StartupError as error:
                raise SystemExit(str(error)) from error
            model = needs(checkpoint.config, checkpoint.window, precision, held)
        else:
            model = published(name, precision, held)
        print(row(name, model, options.gib), flush=True)


if __name__ == "__main__":
    main()
