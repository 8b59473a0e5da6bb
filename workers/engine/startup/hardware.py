"""What each kind of device offers. No other module asks which device it is on.

The choice depends on the hardware, the switches and the checks alone, never on a timing: two
starts on one machine give the same floats.
"""

import os
import platform
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from logprobe_workers.engine.kernels.cuda.graphs import BufferedGraphs, CudaCapture, Work
from logprobe_workers.engine.kernels.cuda.transfer import StagedTransfer
from logprobe_workers.engine.kernels.interface import Backend, Executor
from logprobe_workers.engine.kernels.reference import draw, product, summary
from logprobe_workers.engine.kernels.reference.attention import ReferenceAttention
from logprobe_workers.engine.kernels.reference.transfer import SharedMemory
from logprobe_workers.engine.runners.packed import PackedRunner
from logprobe_workers.engine.startup.head_checks import check_draw, check_summary
from logprobe_workers.engine.startup.kernel_checks import check_attention
from logprobe_workers.engine.startup.overlap_check import check_overlap
from logprobe_workers.engine.startup.parts import Part, kernel
from logprobe_workers.engine.startup.product_checks import check_linear, check_split_products
from logprobe_workers.engine.startup.resources import DEVICE_MEMORY, HOST_MEMORY, Memory
from logprobe_workers.engine.startup.tile_check import check_tiles
from logprobe_workers.machine import cache_folder
from logprobe_workers.messages.errors import StartupError

if TYPE_CHECKING:  # the device benchmark runs without pydantic
    from logprobe_workers.messages.options import ModelOptions, PartName

_AVX2 = frozenset({"+avx2", "+fma", "+f16c"})
_AMX = frozenset({"+avx512f", "+amx-tile", "+amx-bf16"})


@dataclass(frozen=True)
class Hardware:
    backend: Backend  # with PyTorch's own operations
    memory: Memory
    collectives: str  # between tensor-parallel ranks
    title: str = ""  # how `runner_reason` names the parts together
    parts: tuple[Part, ...] = ()
    parts_for_same_bits: tuple[str, ...] = ()
    # Whether a check passed on all ranks, given this one's error. They must drop a part together,
    # or their collectives would no longer match.
    agree: Callable[[Exception | None], bool] = lambda error: error is None

    @property
    def is_gpu(self) -> bool:
        return self.backend.device.type == "cuda"

    def without(self, *names: str) -> "Hardware":
        return replace(self, parts=tuple(part for part in self.parts if part.name not in names))

    def in_precision(self, dtype: torch.dtype) -> "Hardware":
        return replace(self, backend=replace(self.backend, precision=dtype))


def find_hardware(options: "ModelOptions") -> Hardware:
    has_gpu = torch.cuda.is_available()
    if options.device == "cuda" and not has_gpu:
        raise StartupError("device is cuda, but torch finds no GPU.")
    hardware = gpu() if has_gpu and options.device != "cpu" else cpu()
    precision = getattr(torch, "float32" if options.dtype == "auto" else options.dtype)
    return hardware.without(*options.without).in_precision(precision)


def cpu(native: bool = True) -> Hardware:
    backend = Backend(
        torch.device("cpu"),
        SharedMemory(),
        step_tokens=512,
        head_bytes=12 << 20,  # twice as much fragments the heap, and triples a long echo's memory
        product=product.product,
        attention=ReferenceAttention,
        summarise=summary.summarise,
        draw=draw.draw,
    )
    hardware = Hardware(backend, HOST_MEMORY, "gloo")
    if not (native and (features := _x86_features()) >= _AVX2):
        return hardware
    parts = (
        Part("attention", kernel("attention", "x86.attention:NativeAttention"), check_attention),
        Part("joined-projections", lambda: {"joins_projections": True}),
        _traced_layers("native-layers", kernel("executor", "x86.executor:NativeExecutor")),
        *([amx_part()] if features >= _AMX else []),
        Part("head", kernel("summarise", "x86.summary:summarise"), check_summary, packed=False),
        Part("sampler", kernel("draw", "x86.draw:draw"), check_draw, packed=False),
    )
    needed = "attention", "native-layers", "head", "sampler"
    backend = replace(backend, kind="AVX-512" if "+avx512f" in features else "AVX2")
    return Hardware(backend, HOST_MEMORY, "gloo", "the native CPU kernels", parts, needed)


def amx_part() -> Part:
    def changes() -> dict[str, Any]:
        return kernel("executor", "x86.amx:AmxExecutor")() | {"kind": "AMX"}

    return Part("amx", changes, check_tiles, is_irreversible=True, needs="native-layers")


def gpu() -> Hardware:
    _keep_compiled_code()
    # Ray shows a replica only the GPU that it was given.
    hardware = cuda(StagedTransfer(torch.device("cuda:0")))
    return replace(hardware, backend=replace(hardware.backend, kind=torch.cuda.get_device_name(0)))


def cuda(
    transfer: StagedTransfer,
    capture: Callable[[], Callable[[Work], Work]] = CudaCapture,
) -> Hardware:
    """The CUDA hardware. With mocks as arguments, and Triton's interpreter, it needs no GPU."""
    backend = replace(
        cpu(native=False).backend,
        device=transfer.device,
        transfer=transfer,
        step_tokens=8192,
        head_bytes=256 << 20,
    )
    split_keys = kernel("attention", "cuda.attention:SplitKeyAttention")

    def graphs() -> BufferedGraphs:
        return BufferedGraphs(transfer, capture())

    def executor() -> Executor:
        from logprobe_workers.engine.kernels.cuda.executor import TritonExecutor

        return TritonExecutor(transfer.device, transfer.upload)

    products = kernel("product", "cuda.product:product")
    parts = (
        Part("split-products", products, check_split_products, packed=False),
        Part("attention", kernel("attention", "cuda.attention:TritonAttention"), check_attention),
        Part("split-keys", split_keys, check_attention, needs="attention"),
        Part("joined-projections", lambda: {"joins_projections": True}),
        _traced_layers("compiled-layers", lambda: {"executor": executor}, check_linear),
        Part("graphs", lambda: {"graphs": graphs}, needs="attention"),
        Part("head", kernel("summarise", "cuda.summary:summarise"), check_summary, packed=False),
        Part("sampler", kernel("draw", "cuda.draw:draw"), check_draw, packed=False),
        Part("overlap", lambda: {"overlaps": True}, check_last=check_overlap),
    )
    needed = "attention", "compiled-layers", "head", "sampler"
    return Hardware(backend, DEVICE_MEMORY, "nccl", "the tuned CUDA step", parts, needed)


def _traced_layers(
    name: "PartName",
    changes: Callable[[], dict[str, Any]],
    check: Callable[[Backend, PackedRunner], Any] = lambda _, runner: runner.trace(),
) -> Part:
    return Part(name, changes, check, is_irreversible=True, needs="attention")


def _x86_features() -> frozenset[str]:
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return frozenset()
    try:
        from logprobe_workers.engine.kernels.x86.simd import FEATURES
    except ImportError:
        return _AVX2  # the parts then fail, and say why
    return FEATURES


def _keep_compiled_code() -> None:
    """Moves Triton's cache to our folder, which a container can keep on one volume."""
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return
    os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "triton"))
