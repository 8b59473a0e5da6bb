"""From options to a running engine."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from transformers import AutoModelForCausalLM

from workers.checkpoint import Checkpoint, open_checkpoint
from workers.engine.batch import table_rows
from workers.engine.core import EngineCore
from workers.engine.grammar.compiler import GrammarCompiler
from workers.engine.loop import Engine
from workers.engine.runners.runner import ModelRunner, Runner, UnsupportedModelError
from workers.engine.startup.cpu import configure_cpu
from workers.engine.startup.hardware import Hardware, find_hardware
from workers.engine.startup.resources import slot_count
from workers.engine.startup.selection import build_runner
from workers.engine.startup.tuning import RewriteError, allocate
from workers.messages.errors import StartupError
from workers.messages.namespace import Namespace
from workers.messages.options import ModelOptions
from workers.messages.reports import EngineInfo
from workers.text.loading import load_tokenizer

logger = logging.getLogger(__name__)


def load_engine(options: ModelOptions, hardware: Hardware | None = None) -> Engine:
    checkpoint = open_checkpoint(options, weights=True)
    configure_cpu(options.threads)
    hardware = hardware or find_hardware(options)
    runner = load_runner(checkpoint, options, hardware)
    slots = slot_count(options, hardware.memory, runner.bytes_per_slot, checkpoint.window)
    allocate(runner, slots, table_rows(options.max_sequences, checkpoint.window))
    return start_engine(runner, describe_runner(runner), checkpoint, options)


def describe_runner(runner: ModelRunner) -> EngineInfo:
    dtype, device = str(runner.dtype).removeprefix("torch."), runner.backend.device.type
    return EngineInfo(dtype, device, runner.kind, runner.reason, runner.capacity)


def start_engine(
    runner: Runner,
    info: EngineInfo,
    checkpoint: Checkpoint,
    options: ModelOptions,
    create: Callable[..., Engine] = Engine,
) -> Engine:
    if runner.vocab_size != checkpoint.vocab_size:  # requests are checked against the config's
        raise StartupError(
            f"Cannot serve {options.model!r}: it has {runner.vocab_size} logits, but its config "
            f"says {checkpoint.vocab_size}."
        )
    tokenizer, vocabulary = load_tokenizer(checkpoint, options)
    step_tokens = options.step_tokens or runner.backend.step_tokens
    core = EngineCore(runner, step_tokens, options.max_sequences)
    logger.info("%s: %s runner (%s)", options.model, info.runner, info.runner_reason)
    grammars = GrammarCompiler(tokenizer, vocabulary)
    return create(
        core, vocabulary, grammars, checkpoint.window, Namespace(checkpoint.version), info
    )


def load_runner(checkpoint: Checkpoint, options: ModelOptions, hardware: Hardware) -> ModelRunner:
    with refusing(options):
        try:
            return build_runner(
                load_model(checkpoint, options, hardware), checkpoint.window, hardware
            )
        except RewriteError as error:
            logger.warning("%s keeps its own layers: %s.", options.model, str(error))
            part, note = error.part, str(error)
        gc.collect()  # the first copy's modules refer to each other
    runner = load_runner(checkpoint, options, hardware.without(part))
    runner.reason += f"; {note}"
    return runner


@contextmanager
def refusing(options: ModelOptions) -> Iterator[None]:
    try:
        yield
    except UnsupportedModelError as error:
        raise StartupError(f"Cannot serve {options.model!r} exactly: {error}.") from error


def load_model(
    checkpoint: Checkpoint, options: ModelOptions, hardware: Hardware, sharding: Any = None
) -> Any:
    """`sharding` is transformers' `DistributedConfig`, with which it picks the device itself."""
    dtype = hardware.auto_dtype if options.dtype == "auto" else options.dtype
    on_disk = sum(path.stat().st_size for path in checkpoint.folder.glob("*.safetensors"))
    free = hardware.memory.free(options) * options.tensor_parallel_size
    if on_disk / 2 > free:  # loading at most halves the precision
        raise StartupError(
            f"Too little memory: the weights of {options.model!r} take {on_disk / 2**30:.1f} GiB "
            f"and {free / 2**30:.1f} GiB are free."
        )
    placement: dict[str, Any] = {}
    if sharding is not None:
        placement = {"distributed_config": sharding}
    elif hardware.is_gpu:  # straight to the GPU, with no whole copy on the host
        placement = {"device_map": hardware.backend.device}
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            checkpoint.folder,
            dtype=dtype,
            attn_implementation="eager",
            trust_remote_code=options.trust_remote_code,
            use_kernels=False,  # it would fetch them from the Hub
            output_loading_info=True,
            **placement,
        )
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        raise StartupError(f"Cannot load {options.model!r}: {first_line}") from error
    model, report = loaded
    if missing := sorted(report["missing_keys"]):  # transformers fills these with random numbers
        raise StartupError(f"The checkpoint of {options.model!r} lacks {missing[0]}.")
    if not hardware.is_gpu:
        # transformers leaves unconverted weights mapped from their file, which may be overwritten.
        for tensor in (*model.parameters(), *model.buffers()):
            local = getattr(tensor, "_local_tensor", tensor)  # of a sharded one
            local.data = local.data.clone()
    return model.eval()
