"""Reads a checkpoint's weights, and refuses one that was not read whole. The start-up comparison
cannot see that: it compares with the model as it was loaded."""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
    modeling_utils,
)

from logprobe_workers.checkpoints.checkpoint import Checkpoint, has_causal_class
from logprobe_workers.checkpoints.formats.weight import FormatError, Weight
from logprobe_workers.checkpoints.quantization import without_quantization
from logprobe_workers.checkpoints.reading import Reading, lazy_state, stored_weights
from logprobe_workers.engine.startup.hardware import Hardware
from logprobe_workers.messages.errors import StartupError
from logprobe_workers.messages.options import ModelOptions

logger = logging.getLogger(__name__)
_planning = threading.Lock()

_HALF_PRECISION_FITS = " With --dtype bfloat16, which is not exact, they fit."
_WITHOUT_EFFECT = re.compile(
    r"(attn|attention)\.(bias|masked_bias|causal_mask|embed_positions|norm_factor)$"
    r"|rotary_emb|inv_freq|_extra_state$"  # these the model computes for itself
    r"|(^|\.)(mtp|visual|vision_\w+|audio_\w+|multi_modal_projector|pooler)\."
)
# They only say how an engine with 8-bit arithmetic rounds what it computes.
_ROUNDS_ACTIVATIONS = re.compile(
    r"[._]((input|output)(_global)?|activation)_(scale|zero_point)$"
    r"|\.(q|k|v|kv|prob)_(scale|zero_point)$|\.qscale_act$"
)


def load_model(
    checkpoint: Checkpoint, options: ModelOptions, hardware: Hardware, sharding: Any = None
) -> Any:
    """Returns the model. With `sharding`, a `DistributedConfig`, transformers picks the device."""
    placement: dict[str, Any] = {}
    if sharding is not None:
        placement["distributed_config"] = sharding
    elif hardware.is_gpu:  # straight to the GPU, with no whole copy on the host
        placement["device_map"] = hardware.backend.device
    arguments = {
        "dtype": torch.float32,  # of what the model computes for itself, such as Gemma's scale
        "attn_implementation": "eager",
        "trust_remote_code": options.trust_remote_code,
        "use_kernels": False,  # it would fetch them from the Hub
        "output_loading_info": True,
        "ignore_mismatched_sizes": True,  # they are refused below, since its error names none
    }
    method = checkpoint.quantization
    load = _load_plain if method is None and checkpoint.gguf is None else _load_repacked
    try:
        if (held := held_type(checkpoint, options)) is not None:
            _check_live_size(checkpoint, options, hardware, held)
        model, report = load(checkpoint, options, hardware, arguments | placement)
    except StartupError:
        raise
    except Exception as error:
        form = f", which is quantised with {method}" if method else ""
        reason = f"{error}." if isinstance(error, FormatError) else str(error).partition("\n")[0]
        raise StartupError(f"Cannot load {options.model!r}{form}: {reason}") from error
    if missing := sorted(report["missing_keys"]):  # transformers fills these with random numbers
        raise StartupError(f"The checkpoint of {options.model!r} lacks {missing[0]}.")
    if misshapen := sorted(report["mismatched_keys"]):  # and these too
        name, found, expected = misshapen[0]
        raise StartupError(
            f"The checkpoint of {options.model!r} has {name} with the shape {list(found)}, but its "
            f"config implies {list(expected)}."
        )
    _check_unused(sorted(report["unexpected_keys"]), model, checkpoint, options)
    return model.eval()


def held_type(checkpoint: Checkpoint, options: ModelOptions) -> torch.dtype | None:
    """The type that matrices are held in for updates, or None if the model takes none."""
    is_live = options.weight_updates and checkpoint.quantization is None
    return getattr(torch, options.update_dtype) if is_live else None


def widening(model: Any) -> str | None:
    """A clause that says how much of a loaded model is widened although it is quantised."""
    return getattr(model, "widening_note", None)


def empty_model(config: Any, dtype: torch.dtype, trust_remote_code: bool = False) -> Any:
    """Builds the model on the meta device, where it has every shape and takes no memory."""
    with torch.device("meta"):
        return _auto_class(config).from_config(
            without_quantization(config),
            dtype=dtype,
            attn_implementation="eager",
            trust_remote_code=trust_remote_code,
        )


def is_without_effect(model: Any, name: str) -> bool:
    """Whether a tensor that the model does not have is known to play no part in its logprobs."""
    config = model.config.get_text_config()
    first = getattr(config, "num_hidden_layers", 0)
    drafts = range(first, first + (getattr(config, "num_nextn_predict_layers", None) or 0))
    return bool(_WITHOUT_EFFECT.search(name)) or any(f".layers.{at}." in name for at in drafts)


@contextmanager
def in_stored_types(rounded_to: torch.dtype | None = None) -> Iterator[None]:
    """A context in which this thread's `from_pretrained` converts no tensor. Its `dtype` can only
    name one type for all, which would round a mixed checkpoint's float32 tensors or widen the rest.
    With `rounded_to`, it converts the weights to that type."""
    plan: dict[str, torch.dtype | None] = {"": None}  # by a pattern of the tensors' names
    if rounded_to is not None:
        plan = {"^.+(?:weight|_proj)$": rounded_to} | plan
    thread = threading.get_ident()
    with _planning:
        usual = PreTrainedModel._get_dtype_plan

        def get_plan(model: Any, dtype: torch.dtype) -> Any:
            return plan if threading.get_ident() == thread else usual(model, dtype)

        with (
            mock.patch.object(PreTrainedModel, "_get_dtype_plan", get_plan),
            mock.patch.object(modeling_utils, "caching_allocator_warmup", _reserve_nothing),
        ):
            yield


def _reserve_nothing(*_: Any) -> None:
    """transformers would take one block of a GPU, sized for float32, and never give it back."""


def _load_plain(
    checkpoint: Checkpoint, options: ModelOptions, hardware: Hardware, arguments: dict[str, Any]
) -> Any:
    size = sum(path.stat().st_size for path in checkpoint.path.glob("*.safetensors"))
    if size / 2 > (free := _free_bytes(options, hardware)):  # loading at most halves the precision
        raise StartupError(_too_large(options, size, free))
    precision = hardware.backend.precision
    is_narrow = checkpoint.config.dtype in (torch.float16, torch.bfloat16)
    with in_stored_types(None if is_narrow or precision == torch.float32 else precision):
        model, report = _auto_class(checkpoint.config).from_pretrained(checkpoint.path, **arguments)
    if not hardware.is_gpu:
        # transformers leaves unconverted weights mapped from their file, which may be overwritten.
        for tensor in (*model.parameters(), *model.buffers()):
            local = getattr(tensor, "_local_tensor", tensor)  # of a sharded one
            local.data = local.data.clone()
    return model, report


def _load_repacked(
    checkpoint: Checkpoint, options: ModelOptions, hardware: Hardware, arguments: dict[str, Any]
) -> Any:
    """Loads a GGUF or a quantised folder. An auto class takes no tensors, so a model's own does."""
    empty = empty_model(checkpoint.config, torch.float32, options.trust_remote_code)
    weights = stored_weights(checkpoint, empty)
    _check_size(weights, options, hardware)
    reading = Reading(hardware.backend.precision)
    state = lazy_state(checkpoint, weights, reading)
    config = without_quantization(checkpoint.config)
    if type(empty.config) is not type(config):  # the text class of a multimodal model
        config = config.get_text_config()
    with in_stored_types():
        model, report = type(empty).from_pretrained(
            None, config=config, state_dict=state, **arguments
        )
    model.widening_note = reading.widening(model)
    return model, report


def _auto_class(config: Any) -> Any:
    return AutoModelForCausalLM if has_causal_class(config) else AutoModelForImageTextToText


def _check_size(weights: list[Weight], options: ModelOptions, hardware: Hardware) -> None:
    size, in_half_precision = (
        sum(weight.least_bytes(precision) for weight in weights)
        for precision in (hardware.backend.precision, torch.bfloat16)
    )
    if size > (free := _free_bytes(options, hardware)):
        advice = _HALF_PRECISION_FITS * (in_half_precision <= free)
        raise StartupError(_too_large(options, size, free) + advice)


def _check_live_size(
    checkpoint: Checkpoint, options: ModelOptions, hardware: Hardware, held: torch.dtype
) -> None:
    model = empty_model(checkpoint.config, torch.float32, options.trust_remote_code)
    if (size := _held_bytes(model, held)) > (free := _free_bytes(options, hardware)):
        is_narrow = checkpoint.config.dtype in (torch.float16, torch.bfloat16)
        advice = ""
        if is_narrow and _held_bytes(model, torch.bfloat16) <= free:
            narrow = str(checkpoint.config.dtype).removeprefix("torch.")
            advice = (
                f" --weight-updates holds them in float32; with --update-dtype {narrow} they fit."
            )
        raise StartupError(_too_large(options, size, free) + advice)


def _held_bytes(model: Any, matrices: torch.dtype) -> int:
    """The size of a model's parameters, with matrices of that type and vectors in float32."""
    return sum(x.numel() * (matrices.itemsize if x.ndim > 1 else 4) for x in model.parameters())


def _free_bytes(options: ModelOptions, hardware: Hardware) -> int:
    return hardware.memory.free(options) * options.tensor_parallel_size


def _too_large(options: ModelOptions, size: int, free: int) -> str:
    return (
        f"Too little memory: the weights of {options.model!r} take {size / 2**30:.1f} GiB and "
        f"{free / 2**30:.1f} GiB are free."
    )


def _check_unused(
    names: list[str], model: Any, checkpoint: Checkpoint, options: ModelOptions
) -> None:
    if any(checkpoint.path.glob("adapter_model.*")) and not model._hf_peft_config_loaded:
        raise StartupError(
            f"{options.model!r} holds an adapter that would go unused; merge it or move it away."
        )
    children = {name for part in (model, model.base_model) for name, _ in part.named_children()}
    unused = []
    for name in names:
        if is_without_effect(model, name):
            continue
        rounds = checkpoint.quantization is not None and _ROUNDS_ACTIVATIONS.search(name)
        if name.partition(".")[0] in children and not rounds:
            cause = "it may be quantised in a format that its config does not name"
            raise StartupError(
                f"Cannot serve {options.model!r} exactly: its checkpoint holds {name}, which the "
                f"model would not use{f'; {cause}' if 'scale' in name else ''}."
            )
        unused.append(name)
    if unused:  # or other heads, such as a value head
        logger.warning(
            "%s: %d tensors are unused, such as %s.", options.model, len(unused), unused[0]
        )
