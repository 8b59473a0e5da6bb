"""From options to a running engine."""

import logging
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from workers.checkpoint import Checkpoint, open_checkpoint
from workers.engine.comparison import SLOTS_NEEDED, Comparison
from workers.engine.core import EngineCore
from workers.engine.cpu import configure_cpu
from workers.engine.grammar import GrammarCompiler
from workers.engine.linear import prepack_linears, prepacking_pays, widen_head
from workers.engine.loop import Engine
from workers.engine.packed import PackedRunner, UnsupportedModelError
from workers.engine.resources import free_memory, slot_count
from workers.errors import StartupError
from workers.options import ModelOptions
from workers.reports import EngineInfo
from workers.text.loading import load_tokenizer

logger = logging.getLogger(__name__)

_STEP_TOKENS = {"cpu": 512, "cuda": 8192}


def load_engine(options: ModelOptions) -> Engine:
    checkpoint = open_checkpoint(options, weights=True)
    tokenizer, vocabulary = load_tokenizer(checkpoint, options)
    configure_cpu(options.threads)
    model = load_model(checkpoint, options)
    dtype = str(model.dtype).removeprefix("torch.")
    try:
        runner = build_runner(model, checkpoint.window)
    except UnsupportedModelError as error:
        raise StartupError(f"Cannot serve {options.model!r} exactly: {error}.") from error
    runner.allocate(slot_count(options, runner.device, runner.bytes_per_slot, checkpoint.window))
    step_tokens = options.step_tokens or _STEP_TOKENS[runner.device.type]
    core = EngineCore(runner, step_tokens, options.max_sequences)
    reason = "it matches eager transformers at start-up"
    info = EngineInfo(dtype, runner.device.type, "packed", reason, runner.capacity)
    return Engine(core, vocabulary, GrammarCompiler(tokenizer, vocabulary), checkpoint.window, info)


def load_model(checkpoint: Checkpoint, options: ModelOptions) -> Any:
    has_gpu = torch.cuda.is_available()
    if options.device == "cuda" and not has_gpu:
        raise StartupError("device is cuda, but torch finds no GPU.")
    device = torch.device("cuda" if has_gpu and options.device != "cpu" else "cpu")
    dtype = "float32" if options.dtype == "auto" and device.type == "cpu" else options.dtype
    on_disk = sum(path.stat().st_size for path in checkpoint.folder.glob("*.safetensors"))
    if on_disk / 2 > (free := free_memory(device)):  # loading at most halves the precision
        raise StartupError(
            f"Too little memory: the weights of {options.model!r} take {on_disk / 2**30:.1f} GiB "
            f"and {free / 2**30:.1f} GiB are free."
        )
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            checkpoint.folder,
            dtype=dtype,
            attn_implementation="eager",
            trust_remote_code=options.trust_remote_code,
            output_loading_info=True,
        )
        model = model.to(device).eval()
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        raise StartupError(f"Cannot load {options.model!r}: {first_line}") from error
    if missing := sorted(report["missing_keys"]):  # transformers fills these with random numbers
        raise StartupError(f"The checkpoint of {options.model!r} lacks {missing[0]}.")
    return model


def build_runner(model: Any, window: int) -> PackedRunner:
    """A runner that has passed the start-up comparison, with only a token pool so far."""
    comparison = Comparison(model, window)
    widen_head(model)
    if model.device.type == "cpu" and model.dtype == torch.float32 and prepacking_pays():
        prepack_linears(model)
    try:
        runner = PackedRunner(model)
        runner.allocate(SLOTS_NEEDED)
        mismatch = comparison.mismatch(runner)
    except UnsupportedModelError:
        raise
    except Exception as error:
        raise UnsupportedModelError(f"a packed batch fails in it ({error!r})") from error
    if mismatch is not None:
        raise UnsupportedModelError(mismatch)
    return runner
