"""From options to a running engine."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from workers.checkpoint import Checkpoint, open_checkpoint
from workers.engine.core import EngineCore
from workers.engine.grammar.compiler import GrammarCompiler
from workers.engine.loop import Engine
from workers.engine.runners.runner import ModelRunner, UnsupportedModelError
from workers.engine.startup.cpu import configure_cpu
from workers.engine.startup.resources import free_memory, slot_count
from workers.engine.startup.selection import NativeKernelsError, build_runner
from workers.messages.errors import StartupError
from workers.messages.options import ModelOptions
from workers.messages.reports import EngineInfo
from workers.text.loading import load_tokenizer

logger = logging.getLogger(__name__)

_STEP_TOKENS = {"cpu": 512, "cuda": 8192}


def load_engine(options: ModelOptions) -> Engine:
    checkpoint = open_checkpoint(options, weights=True)
    configure_cpu(options.threads)
    runner = load_runner(checkpoint, options)
    runner.allocate(slot_count(options, runner.device, runner.bytes_per_slot, checkpoint.window))
    return start_engine(runner, checkpoint, options)


def start_engine(
    runner: ModelRunner,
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
    step_tokens = options.step_tokens or _STEP_TOKENS[runner.device.type]
    core = EngineCore(runner, step_tokens, options.max_sequences)
    dtype = str(runner.dtype).removeprefix("torch.")
    info = EngineInfo(dtype, runner.device.type, runner.kind, runner.reason, runner.capacity)
    logger.info("%s: %s runner (%s)", options.model, runner.kind, runner.reason)
    return create(core, vocabulary, GrammarCompiler(tokenizer, vocabulary), checkpoint.window, info)


def load_runner(checkpoint: Checkpoint, options: ModelOptions) -> ModelRunner:
    with refusing(options):
        try:
            return build_runner(load_model(checkpoint, options), checkpoint.window)
        except NativeKernelsError as error:
            logger.warning("%s keeps its own CPU layers: %s.", options.model, str(error))
        gc.collect()  # the first copy's modules refer to each other
        return build_runner(load_model(checkpoint, options), checkpoint.window, native=False)


@contextmanager
def refusing(options: ModelOptions) -> Iterator[None]:
    try:
        yield
    except UnsupportedModelError as error:
        raise StartupError(f"Cannot serve {options.model!r} exactly: {error}.") from error


def choose_device(options: ModelOptions) -> torch.device:
    has_gpu = torch.cuda.is_available()
    if options.device == "cuda" and not has_gpu:
        raise StartupError("device is cuda, but torch finds no GPU.")
    # Ray shows a replica only the GPU that it was given.
    return torch.device("cuda:0" if has_gpu and options.device != "cpu" else "cpu")


def load_model(checkpoint: Checkpoint, options: ModelOptions, sharding: Any = None) -> Any:
    """`sharding` is transformers' `DistributedConfig`, with which it picks the device itself."""
    device = choose_device(options)
    dtype = "float32" if options.dtype == "auto" and device.type == "cpu" else options.dtype
    on_disk = sum(path.stat().st_size for path in checkpoint.folder.glob("*.safetensors"))
    free = free_memory(device, options) * options.tensor_parallel_size
    if on_disk / 2 > free:  # loading at most halves the precision
        raise StartupError(
            f"Too little memory: the weights of {options.model!r} take {on_disk / 2**30:.1f} GiB "
            f"and {free / 2**30:.1f} GiB are free."
        )
    placement: dict[str, Any] = {}
    if sharding is not None:
        placement = {"distributed_config": sharding}
    elif device.type == "cuda":  # straight to the GPU, with no whole copy on the host
        placement = {"device_map": device}
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            checkpoint.folder,
            dtype=dtype,
            attn_implementation="eager",
            trust_remote_code=options.trust_remote_code,
            output_loading_info=True,
            **placement,
        )
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        raise StartupError(f"Cannot load {options.model!r}: {first_line}") from error
    model, report = loaded
    if missing := sorted(report["missing_keys"]):  # transformers fills these with random numbers
        raise StartupError(f"The checkpoint of {options.model!r} lacks {missing[0]}.")
    return model.eval()
