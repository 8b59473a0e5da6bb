"""Final hidden states to logits, by the model's own code.

Config names do not tell what a model does after its projection (caps, scales, their direction), so
its own forward runs, with a pass-through where the backbone was.
"""

import copy
from typing import Any

import torch
from torch import Tensor


class _BackboneOutput:
    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, name: str) -> None:
        return None  # caches, attentions, router logits


class _PassThrough(torch.nn.Module):
    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> _BackboneOutput:
        return _BackboneOutput(inputs_embeds)

    @property
    def decoder(self) -> "_PassThrough":  # OPT calls the backbone's inner module
        return self


class OutputHead:
    def __init__(self, model: Any) -> None:
        # A shallow copy with its own table of submodules leaves `model` whole.
        self._model = copy.copy(model)
        self._model._modules = model._modules | {model.base_model_prefix: _PassThrough()}

    def __call__(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] -> float32 [rows, vocabulary]"""
        logits: Tensor = self._model(inputs_embeds=hidden[None], use_cache=False).logits[0]
        return logits.float()
