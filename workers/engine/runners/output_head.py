"""Final hidden states to logits, by the model's own code.

Config names do not tell what a model does after its projection (caps, scales, their direction), so
its own forward runs, with a pass-through where the backbone was.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from logprobe_workers.engine.runners.runner import UnsupportedModelError


class _BackboneOutput:
    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, name: str) -> None:
        return None  # caches, attentions, router logits


class _PassThrough(torch.nn.Module):
    def __init__(self, backbone: torch.nn.Module) -> None:
        super().__init__()
        # Falcon-H1's head reads its multiplier from the backbone.
        vars(self).update({name: v for name, v in vars(backbone).items() if isinstance(v, float)})

    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> _BackboneOutput:
        return _BackboneOutput(inputs_embeds)

    @property
    def decoder(self) -> "_PassThrough":  # OPT calls the backbone's inner module
        return self


def backbone_of(model: Any) -> Any:
    """The child that turns ids into final hidden states. Llama 4 misnames it in `base_model`."""
    for child in (model.base_model, *model.children()):
        if child is not model and isinstance(child, PreTrainedModel):
            return child
    raise UnsupportedModelError("its output head cannot be told from its backbone")


class OutputHead:
    def __init__(self, model: Any) -> None:
        # A shallow copy with its own table of submodules leaves `model` whole.
        self._model = copy.copy(model)
        backbone = backbone_of(model)
        self._model._modules = {
            name: _PassThrough(backbone) if child is backbone else child
            for name, child in model._modules.items()
        }

    def __call__(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] -> float32 [rows, vocabulary]"""
        logits: Tensor = self._model(inputs_embeds=hidden[None], use_cache=False).logits[0]
        return logits.float()
