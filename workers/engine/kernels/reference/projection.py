"""The output head in float32, since half-precision logits near 20 are up to 0.125 apart."""

from torch import Tensor, nn


class Float32Projection(nn.Module):
    """Keeps a float32 copy of the weights."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = linear.weight.detach().float()
        self._bias = None if linear.bias is None else linear.bias.detach().float()

    def forward(self, inputs: Tensor) -> Tensor:
        return nn.functional.linear(inputs.float(), self.weight, self._bias)
