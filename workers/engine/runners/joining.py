"""Fuses the projections of one input (query, key and value; gate and up) into one product."""

import torch
from torch import Tensor, nn

_TOGETHER = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class _Product:
    def __init__(self, parts: list[nn.Linear]) -> None:
        self.sizes = [part.out_features for part in parts]
        self.weight = _joined([part.weight for part in parts])
        self.bias = None if parts[0].bias is None else _joined([part.bias for part in parts])
        self.last: tuple[Tensor, tuple[Tensor, ...]] | None = None  # an input, and its projections


class JoinedProjection(nn.Module):
    """The first of a group computes for all. One that gets another input computes its own."""

    def __init__(self, original: nn.Linear, product: _Product, place: int) -> None:
        super().__init__()
        self.original, self.weight, self.bias = original, original.weight, original.bias
        self._product, self._place = product, place

    def forward(self, inputs: Tensor) -> Tensor:
        product, last = self._product, self._product.last
        if self._place == 0:
            whole = nn.functional.linear(inputs, product.weight, product.bias)
            last = inputs, whole.split(product.sizes, -1)
        product.last = None if self._place == len(product.sizes) - 1 else last
        if last is not None and last[0] is inputs:
            return last[1][self._place]
        return nn.functional.linear(inputs, self.weight, self.bias)


def join_projections(model: nn.Module) -> None:
    for module in list(model.modules()):
        for names in _TOGETHER:
            found = (getattr(module, name, None) for name in names)
            parts = [
                part for part in found if type(part) is nn.Linear and "forward" not in vars(part)
            ]
            kinds = {(part.in_features, part.bias is None, part.weight.dtype) for part in parts}
            if len(parts) == len(names) and len(kinds) == 1:
                product = _Product(parts)
                for place, (name, part) in enumerate(zip(names, parts, strict=True)):
                    setattr(module, name, JoinedProjection(part, product, place))


def separate_projections(model: nn.Module) -> None:
    for module in list(model.modules()):
        for name, child in list(module.named_children()):
            if isinstance(child, JoinedProjection):
                setattr(module, name, child.original)


def _joined(parameters: list[Tensor]) -> nn.Parameter:
    """Concatenate parameters. They become views of the result, so no weight is held twice."""
    with torch.inference_mode(False), torch.no_grad():
        whole = torch.cat(parameters)
        views = whole.split(list(map(len, parameters)))
        for parameter, part in zip(parameters, views, strict=True):
            parameter.data = part
        return nn.Parameter(whole, requires_grad=False)
