"""The layers of a model that an adapter may change: linear layers, embeddings and norms."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeGuard

from torch import nn
from transformers.pytorch_utils import Conv1D

from logprobe_workers.engine.runners.output_head import backbone_of


@dataclass(frozen=True)
class Target:
    path: str
    kind: Literal["linear", "embedding", "norm"]
    shapes: tuple[tuple[str, tuple[int, ...]], ...]  # of its parameters, by name
    is_in_head: bool
    is_replaceable: bool  # whether an adapter may bring its own parameters for it
    is_tied: bool  # as an embedding and an output head with one weight are
    inputs: int = 0  # an embedding's are its rows, as if it took a one-hot vector
    outputs: int = 0
    # Whether a tensor-parallel rank sees only its part of them:
    splits_inputs: bool = False
    splits_outputs: bool = False

    def as_seen(self, inputs: int, outputs: int) -> "Target":
        """The target, given how many of its inputs and outputs this rank has."""
        splits_inputs, splits_outputs = inputs != self.inputs, outputs != self.outputs
        return replace(self, splits_inputs=splits_inputs, splits_outputs=splits_outputs)


def targets_of(model: Any) -> list[Target]:
    """All layers of those kinds. A runner keeps the ones that it sees the model call."""
    in_backbone, tied, targets = set(backbone_of(model).modules()), _tied_layers(model), []
    for path, layer in model.named_modules():
        kind: Any
        if isinstance(layer, Conv1D):
            kind, sizes = "linear", (layer.nx, layer.nf)
        elif isinstance(layer, nn.Linear):
            kind, sizes = "linear", (layer.in_features, layer.out_features)
        elif _is_plain_embedding(layer):
            kind, sizes = "embedding", (layer.num_embeddings, layer.embedding_dim)
        elif _is_norm(layer):
            kind, sizes = "norm", (0, 0)
        else:
            continue
        shapes = tuple((name, tuple(x.shape)) for name, x in layer.named_parameters(recurse=False))
        is_in_head = layer not in in_backbone
        is_replaceable = kind != "linear" or (is_in_head and isinstance(layer, nn.Linear))
        targets.append(
            Target(path, kind, shapes, is_in_head, is_replaceable, layer in tied, *sizes)
        )
    return targets


def parts_for_media(model: Any, used: Iterable[nn.Module]) -> list[str]:
    """The paths of what lies beside the language model and holds no layer that text was seen to
    use, such as a vision tower and its connector."""
    if model.config.get_text_config() is model.config:
        return []
    decoder = model.get_decoder()
    for_text = {*used, decoder, model.get_input_embeddings(), model.get_output_embeddings()}
    return [
        f"{path}.{name}".lstrip(".")
        for path, parent in model.named_modules()
        if parent is not decoder and decoder in parent.modules()
        for name, part in parent.named_children()
        if for_text.isdisjoint(part.modules())
    ]


def is_sharded(weight: Any) -> bool:
    return hasattr(weight, "placements")


def _is_plain_embedding(layer: nn.Module) -> TypeGuard[nn.Embedding]:
    """Whether it gives its rows as they are, or times `embed_scale`. PEFT knows no other kind."""
    is_plain = type(layer).forward is nn.Embedding.forward or hasattr(layer, "embed_scale")
    return isinstance(layer, nn.Embedding) and is_plain


def _is_norm(layer: nn.Module) -> bool:
    if "Norm" not in type(layer).__name__ or any(True for _ in layer.children()):
        return False
    parameters = list(layer.parameters())
    return bool(parameters) and all(x.ndim == 1 and not is_sharded(x) for x in parameters)


def _tied_layers(model: Any) -> tuple[nn.Module, ...]:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if (weight := getattr(embedding, "weight", None)) is None or not hasattr(head, "weight"):
        return ()
    # A tensor-parallel rank has a whole copy of a tied head.
    was_tied = is_sharded(weight) and getattr(model.config, "tie_word_embeddings", False)
    return (embedding, head) if was_tied or head.weight is weight else ()
