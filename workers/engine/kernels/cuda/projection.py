"""The output head in float32, straight from the tensor cores' own sums."""

import torch
from torch import Tensor, nn


class Float32Projection(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = linear.weight
        self._bias = None if linear.bias is None else linear.bias.detach().float()

    def forward(self, inputs: Tensor) -> Tensor:
        rows = torch.mm(inputs.flatten(0, -2), self.weight.T, out_dtype=torch.float32)
        logits: Tensor = rows.unflatten(0, inputs.shape[:-1])
        return logits if self._bias is None else logits.add_(self._bias)
