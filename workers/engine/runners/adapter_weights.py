"""Reads a PEFT file into what it changes in each layer, or says why it cannot be served."""

import re
from dataclasses import dataclass, field, replace

import safetensors.torch
from torch import Tensor

from logprobe_workers.checkpoints.narrowing import narrowest
from logprobe_workers.engine.kernels.interface import Factors
from logprobe_workers.engine.runners.adapter_targets import Target
from logprobe_workers.messages.adapter_config import AdapterConfig
from logprobe_workers.messages.adapters import Adapter, adapter_error
from logprobe_workers.messages.errors import RequestError

_PREFIX = "base_model.model."
# A layer's path, and the tensor's name in it. PEFT wraps the layers that it changes or saves.
_NAME = re.compile(
    rf"{re.escape(_PREFIX)}(.+?)\.((?:lora_|base_layer\.|original_module\.|modules_to_save\.).+|\w+)"
)
_FACTORS: dict[str, tuple[str, ...]] = {
    "linear": ("lora_A.weight", "lora_B.weight"),
    "embedding": ("lora_embedding_A", "lora_embedding_B"),
    "norm": (),
}
_MAGNITUDES = "lora_magnitude_vector"
# Parts that are not even loaded, where transformers has a class for the language model alone.
_NOT_FOR_TEXT = re.compile(r"\.(visual|vision_\w+|audio_\w+|multi_modal_projector)\.")


@dataclass(frozen=True)
class Change:
    """What an adapter does to one layer. The factors go on top of its own parameters."""

    factors: Factors | None = None
    magnitudes: Tensor | None = None  # DoRA's, float32 [outputs]
    parameters: dict[str, Tensor] = field(default_factory=dict)  # in place of the model's


@dataclass
class _Layer:
    """A layer's tensors in the file, by their names in it."""

    path: str  # as the file has it
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def take(self, key: str, shape: tuple[int, ...], scale: float = 1) -> Tensor:
        name, tensor = f"{_PREFIX}{self.path}.{key}", self.tensors.pop(key)
        if tensor.shape != shape:
            raise adapter_error(
                f"{name} has the shape {list(tensor.shape)}, and should have {list(shape)}"
            )
        is_float = tensor.is_floating_point()
        tensor = tensor if tensor.itemsize == 2 else tensor.float()
        tensor = tensor if scale == 1 else tensor.float() * scale
        if not (is_float and tensor.isfinite().all()):
            raise adapter_error(f"{name} holds values that are no finite numbers")
        return tensor


def read_changes(
    adapter: Adapter, targets: list[Target], for_media: list[str]
) -> dict[Target, Change]:
    """Each layer's change, but for the parts `for_media` and the factors that the config omits."""
    config, tensors = _read(adapter)
    try:
        layers = _by_layer(tensors, config, targets, for_media)
        changes = {target: _change(target, layer, config) for target, layer in layers.items()}
    except ValueError as error:  # of a pattern
        raise adapter_error(str(error)[:300]) from error
    saving = replace(config, modules_to_save=tuple(map(_text_path, config.modules_to_save)))
    copied = [x for x in targets if x.is_replaceable and saving.saves(_text_path(x.path))]
    for target in copied:
        for name, _ in target.shapes:
            if name not in changes.get(target, Change()).parameters:
                raise adapter_error(f"it lacks {target.path}.{name}, of `modules_to_save`")
    _tie(changes, layers, [x for x in targets if x.is_tied], copied, config)
    for target, layer in layers.items():
        if left := [key for key in layer.tensors if not _is_repeated(key, target in copied)]:
            raise _cannot_apply(f"{_PREFIX}{layer.path}.{left[0]}")
    if not changes:
        raise adapter_error("it changes no layer of the language model")
    return changes


def _read(adapter: Adapter) -> tuple[AdapterConfig, dict[str, Tensor]]:
    config, weights = adapter.read()
    try:
        return config, safetensors.torch.load(weights)
    except Exception as error:
        raise adapter_error(f"adapter_model.safetensors is unreadable ({error})") from error


def _by_layer(
    tensors: dict[str, Tensor], config: AdapterConfig, targets: list[Target], for_media: list[str]
) -> dict[Target, _Layer]:
    """Moves the tensors to their layers, which come in the model's order."""
    left_out = tuple(f"{_PREFIX}{path}." for path in for_media)
    by_path = {_text_path(target.path): target for target in targets}
    layers: dict[Target, _Layer] = {}
    for name in sorted(tensors):
        tensor = tensors.pop(name)  # so that the file and the changes are never both whole
        if name.startswith(left_out) or _NOT_FOR_TEXT.search(name):
            continue
        if (match := _NAME.fullmatch(name)) is None:
            raise _cannot_apply(name)
        path, key = match[1], match[2].replace(f"{_MAGNITUDES}.weight", _MAGNITUDES)
        target = by_path.get(_text_path(path))
        if key.startswith(("lora_", "base_layer.")) and not _is_selected(path, target, config):
            continue
        if target is None or key in layers.setdefault(target, _Layer(path)).tensors:
            raise _cannot_apply(name)
        layers[target].tensors[key] = tensor
    return {target: layers[target] for target in targets if target in layers}


def _is_selected(path: str, target: Target | None, config: AdapterConfig) -> bool:
    """Whether PEFT gives the layer factors. It ignores the file's for any other."""
    if config.saves(path):
        return False
    if target is not None and target.is_tied and target.is_in_head and config.ensure_weight_tying:
        return True  # the saved config names only the embedding
    is_outer = target is not None and (target.is_in_head or target.kind != "linear")
    return not (is_outer and config.selection.is_all_linear) and config.selection.selects(path)


def _change(target: Target, layer: _Layer, config: AdapterConfig) -> Change:
    """Takes the tensors that it can apply from the layer."""
    factors, magnitudes = _factors(target, layer, config), None
    if factors is not None and config.use_dora:
        if _MAGNITUDES not in layer.tensors:
            raise adapter_error(f"it has `use_dora`, but {target.path} has no {_MAGNITUDES}")
        magnitudes = layer.take(_MAGNITUDES, (target.outputs,)).float()
    wrapper = "" if factors is None else "base_layer."
    parameters = {
        name: _parameter(target, layer, wrapper + name, shape)
        for name, shape in target.shapes
        if target.is_replaceable and wrapper + name in layer.tensors
    }
    return Change(factors, magnitudes, parameters)


def _factors(target: Target, layer: _Layer, config: AdapterConfig) -> Factors | None:
    keys = _FACTORS[target.kind]
    if not (present := [key for key in keys if key in layer.tensors]):
        return None
    if len(present) == 1:
        raise adapter_error(f"{target.path} has only {present[0].removesuffix('.weight')}")
    rank = config.rank_of(layer.path)
    down = layer.take(keys[0], (rank, target.inputs))
    up = layer.take(keys[1], (target.outputs, rank), config.scale_of(layer.path))
    return Factors(down.float(), up.float())


def _parameter(target: Target, layer: _Layer, key: str, shape: tuple[int, ...]) -> Tensor:
    found = layer.tensors[key].shape
    if target.kind != "norm" and len(found) == 2 and found[1:] == shape[1:] and found != shape:
        raise adapter_error(
            f"it was trained with a resized vocabulary: {target.path} has {found[0]} rows, and "
            f"the model's has {shape[0]}; merge it into the model"
        )
    tensor = layer.take(key, shape)
    return narrowest(tensor) if tensor.ndim > 1 else tensor.float()


def _tie(
    changes: dict[Target, Change],
    layers: dict[Target, _Layer],
    tied: list[Target],
    copied: list[Target],
    config: AdapterConfig,
) -> None:
    """PEFT loads a saved base layer into the model's own weight. So where that is tied, the last
    one is the weight of both layers, except one of which `modules_to_save` has a copy."""
    shared: Tensor | None = None
    for target in filter(layers.__contains__, tied):
        if target not in copied:
            shared = changes[target].parameters.get("weight", shared)
        elif (key := "original_module.weight") in layers[target].tensors:
            shared = _parameter(target, layers[target], key, dict(target.shapes)["weight"])
    if config.ensure_weight_tying and len(tied) == 2:
        embedding, head = sorted(tied, key=lambda target: target.is_in_head)
        if embedding in changes and head not in changes:
            raise adapter_error(f"it has `ensure_weight_tying`, but nothing for {head.path}")
    for target in tied:
        if shared is not None and target not in copied:
            change = changes.get(target, Change())
            changes[target] = replace(change, parameters=change.parameters | {"weight": shared})


def _is_repeated(key: str, is_copied: bool) -> bool:
    """Whether it is one of the further copies of a saved module that `save_embedding_layers` makes
    PEFT write. The module's own parameters override them."""
    return is_copied and key.startswith(("original_module.", "modules_to_save."))


def _cannot_apply(name: str) -> RequestError:
    return adapter_error(
        f"{name[:200]} is no factor of a layer that can be adapted in this model, and no "
        "parameter of an embedding, a norm or the output head"
    )


def _text_path(path: str) -> str:
    """The path within the language model, which a multimodal model nests one level deeper."""
    return path.replace("language_model.", "").replace("text_model.", "")
