"""Lets a model's own code compute in float32 while its matrices stay packed, or in 16 bits."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from logprobe_workers.checkpoints.narrowing import narrowest
from logprobe_workers.checkpoints.packing.tensor import PackedTensor, plain
from logprobe_workers.engine.kernels.interface import Backend
from logprobe_workers.engine.kernels.reference.product import product
from logprobe_workers.engine.runners.runner import context_value

aten = torch.ops.aten

_SELECTIONS = (aten.embedding, aten.index, aten.index_select)
_backend: ContextVar[Backend | None] = ContextVar("backend", default=None)


class StoredWeight(Tensor):
    """A float32 tensor whose values are packed or in 16 bits. An operation widens what it reads."""

    stored: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, stored: Tensor) -> "StoredWeight":
        # torch refuses a view that is an inference tensor of a base that is none.
        with torch.inference_mode(False):
            weight: StoredWeight = Tensor._make_wrapper_subclass(
                cls,
                stored.shape,
                stored.stride(),
                stored.storage_offset(),
                dtype=torch.float32,
                device=stored.device,
            )
        weight.stored = stored
        return weight

    def assign(self, values: Tensor) -> None:
        if not (narrow := values.to(self.stored.dtype)).float().equal(values):
            raise TypeError("its code changes a 16-bit weight to values that need more bits")
        self.stored.copy_(narrow)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"StoredWeight({self.stored!r})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords, packet, first = keywords or {}, operation.overloadpacket, arguments[0]
        if (result := operation.decompose(*arguments, **keywords)) is not NotImplemented:
            return result
        if isinstance(first, cls):
            if operation.is_view or packet is aten._unsafe_view:
                return tree_map_only(
                    Tensor, cls, operation(first.stored, *arguments[1:], **keywords)
                )
            if packet in _SELECTIONS:
                return operation(first.stored, *arguments[1:], **keywords).float()
            if operation._schema.is_mutable:  # RWKV halves some weights before its first pass
                first.assign(operation(_widened(first), *arguments[1:], **keywords))
                return first
        if operation in _PRODUCTS and not (keywords or first.is_meta):
            weight = arguments[2 if packet is aten.addmm else 1]
            if isinstance(weight, cls) or (packet is aten.bmm and isinstance(first, cls)):
                return _PRODUCTS[operation](*arguments)
        arguments, keywords = tree_map_only(cls, _widened, (arguments, keywords))
        return operation(*arguments, **keywords)


def compute_in_float32(model: nn.Module, held: torch.dtype | None = None) -> None:
    """Makes every parameter and buffer float32. Matrices that fit 16 bits take no more room. For
    updates they are `held` in that type if they fit it, and otherwise in float32."""
    replaced: dict[int, Tensor] = {}  # by the id of the old one, since tied weights stay tied
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None and parameter.is_floating_point():
                if id(parameter) not in replaced:
                    replaced[id(parameter)] = _as_float32(parameter, held)
                module._parameters[name] = replaced[id(parameter)]  # type: ignore[assignment]
        for name, buffer in module._buffers.items():
            if buffer is not None and buffer.is_floating_point():
                module._buffers[name] = buffer.float()


def stored(weight: Tensor) -> Tensor:
    """The weight in the type that it is held in."""
    return weight.stored if isinstance(weight, StoredWeight) else weight


def storage_of(tensor: Tensor) -> int:
    """A number that a tensor shares with all views of its memory, while that lives."""
    held = stored(tensor)
    return id(held.weights) if isinstance(held, PackedTensor) else held.untyped_storage()._cdata


def has_packed_weights(model: nn.Module) -> bool:
    held = (getattr(x, "_local_tensor", x) for x in model.parameters())  # of a sharded one
    return any(isinstance(stored(weight), PackedTensor) for weight in held)


def multiplying_with(backend: Backend) -> AbstractContextManager[None]:
    """A context in which stored weights use the backend's product. Elsewhere they are widened."""
    return context_value(_backend, backend)


def call_with_products(
    backend: Backend, function: Callable[[Tensor], Tensor], rows: Tensor
) -> Tensor:
    """Returns `function(rows)`, in which stored weights use the backend's product."""
    with multiplying_with(backend):
        return function(rows)


def _as_float32(parameter: Any, held: torch.dtype | None) -> nn.Parameter:
    local = getattr(parameter, "_local_tensor", parameter).detach()  # of a sharded one
    if held is not None:
        fits = held == torch.float32 or local.to(held).float().equal(local.float())
        dtype = held if fits and local.ndim > 1 else torch.float32
        is_view = local.untyped_storage().nbytes() != local.nbytes
        local = local.to(dtype, copy=is_view).contiguous()
    elif not isinstance(local, PackedTensor):
        local = narrowest(local) if local.ndim > 1 else local.float()
    is_narrow = isinstance(local, PackedTensor) or local.dtype != torch.float32
    weight = StoredWeight(local) if is_narrow else local
    if hasattr(parameter, "placements"):
        mesh, shape, stride = parameter.device_mesh, parameter.shape, parameter.stride()
        weight = type(parameter).from_local(
            weight, mesh, parameter.placements, shape=shape, stride=stride
        )
    return nn.Parameter(weight, requires_grad=False)


def _widened(weight: Tensor) -> Tensor:
    return plain(stored(weight)).float()


def _mm(rows: Tensor, weight: StoredWeight) -> Tensor:
    if (backend := _backend.get()) is None or isinstance(weight.stored, PackedTensor):
        return product(_widened(rows), weight.stored.T, torch.float32)
    return backend.product(_widened(rows), weight.stored.T, backend.precision)


def _bmm(left: Tensor, right: Tensor) -> Tensor:
    """Widens one matrix at a time. `matmul` may have repeated it for each sequence."""
    if not isinstance(right, StoredWeight):
        return _bmm(right.mT, StoredWeight(stored(left).mT)).mT.contiguous()
    if right.stride(0) == 0:
        return _mm(left.flatten(0, 1), StoredWeight(right.stored[0])).reshape(*left.shape[:2], -1)
    pairs = zip(left, right.stored, strict=True)
    return torch.stack([_mm(rows, StoredWeight(weight)) for rows, weight in pairs])


def _grouped_mm(rows: Tensor, experts: StoredWeight, ends: Tensor) -> Tensor:
    """The product of sorted rows with their experts, of which only the chosen are read."""
    outputs = rows.new_zeros((len(rows), experts.shape[2]))
    for expert, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        if start < end:
            outputs[start:end] = _mm(rows[start:end], StoredWeight(experts.stored[expert]))
    return outputs


_PRODUCTS: dict[Any, Callable[..., Tensor]] = {
    aten.mm.default: _mm,
    aten.addmm.default: lambda bias, rows, weight: _mm(rows, weight).add_(_widened(bias)),
    aten.bmm.default: _bmm,
    aten._grouped_mm.default: _grouped_mm,
}
