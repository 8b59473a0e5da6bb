"""How each PyTorch operation becomes the few that the kernels have.

A rule takes the tracer and the operation's arguments. It runs under the tracer, so it may call
other operations.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, Literal

import torch
from torch import Tensor

from logprobe_workers.engine.kernels.program import Operation
from logprobe_workers.engine.runners.runner import UnsupportedModelError
from logprobe_workers.engine.runners.tracing.tracer import Rule, Tracer

aten = torch.ops.aten

Axes = Sequence[int] | int | None
_MOST_UNROLLED = 16  # a short outer axis is added slice by slice, which spares a transposition
_WHOLE = 2.0**23  # from here on, every float32 is an integer

RULES: dict[Any, Rule] = {}


def rule(*packets: Any) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(packets, function))
        return function

    return register


def _to_float(operation: Operation, tracer: Tracer, *inputs: Any) -> Tensor:
    return tracer.elementwise(operation, torch.float32, *inputs)


def _promoting(operation: Operation, tracer: Tracer, left: Any, right: Any) -> Tensor:
    dtype = torch.result_type(left, right)
    is_or = operation == "add" and dtype == torch.bool
    return tracer.elementwise("maximum" if is_or else operation, dtype, left, right)


def _less(tracer: Tracer, left: Any, right: Any) -> Tensor:
    return tracer.elementwise("less", torch.bool, left, right)


_UNARY: tuple[Operation, ...] = ("exp", "log", "sqrt", "sigmoid", "tanh", "erf", "sin", "cos")
RULES |= {getattr(aten, name): partial(_to_float, name) for name in _UNARY}
RULES |= {
    aten.add: lambda t, x, y, alpha=1: _promoting("add", t, x, y if alpha == 1 else y * alpha),
    aten.sub: lambda t, x, y, alpha=1: _promoting("subtract", t, x, y if alpha == 1 else y * alpha),
    aten.rsub: lambda t, x, y, alpha=1: _promoting(
        "subtract", t, y, x if alpha == 1 else x * alpha
    ),
    aten.maximum: partial(_promoting, "maximum"),
    aten.minimum: partial(_promoting, "minimum"),
    aten.neg: lambda t, x: _promoting("multiply", t, x, -1),
    aten.abs: lambda _, x: torch.maximum(x, -x),
    aten.reciprocal: lambda t, x: _to_float("divide", t, 1, x),
    aten.rsqrt: lambda _, x: x.sqrt().reciprocal(),
    aten.log1p: lambda _, x: torch.where(1 + x == 1, x, (1 + x).log() * x / (1 + x - 1)),
    aten.expm1: lambda _, x: (x / 2).tanh() * (x.exp() + 1),
    aten.trunc: lambda _, x: torch.where(x < 0, -(-x).floor(), x.floor()),
    aten.floor_divide: lambda _, x, y: torch.div(x, y, rounding_mode="floor"),
    aten.relu: lambda _, x: x.clamp(min=0),
    aten.silu: lambda _, x: x * x.sigmoid(),
    aten.lt: _less,
    aten.gt: lambda t, x, y: _less(t, y, x),
    aten.le: lambda _, x, y: (x < y) | (x == y),
    aten.ge: lambda _, x, y: (x > y) | (x == y),
    aten.eq: lambda t, x, y: t.elementwise("equal", torch.bool, x, y),
    aten.ne: lambda _, x, y: (x == y) == 0,
    aten.logical_not: lambda _, x: x == 0,
    aten.logical_and: lambda _, x, y: x.bool() & y.bool(),
    aten.logical_or: lambda _, x, y: x.bool() | y.bool(),
    aten.bitwise_not: lambda _, x: _booleans(x)[0] == 0,
    aten.bitwise_and: lambda _, x, y: torch.minimum(*_booleans(x, y)),
    aten.bitwise_or: lambda _, x, y: torch.maximum(*_booleans(x, y)),
    aten.where: lambda t, test, x, y: t.elementwise("where", torch.result_type(x, y), test, x, y),
    aten.masked_fill: lambda t, x, mask, value: t.elementwise("where", x.dtype, mask, value, x),
    aten.clone: lambda t, x, **_: t.new(x.shape, x.dtype).copy_(x),
    aten.clamp_min: lambda _, x, least: x.clamp(min=least),
    aten.clamp_max: lambda _, x, most: x.clamp(max=most),
    aten.fill_: Tracer.write,
    aten.zero_: lambda t, x: t.write(x, 0),
    aten.polar: lambda _, r, angle: _complex(r * angle.cos(), r * angle.sin()),
    aten._softmax: lambda _, x, axis, __: _normalised((x - x.amax(axis, True)).exp(), axis),
}


def _booleans(*values: Tensor) -> tuple[Tensor, ...]:
    if any(value.dtype != torch.bool for value in values):
        raise UnsupportedModelError("it computes with the bits of integers")
    return values


def _complex(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack([real, imaginary], dim=-1))


def _normalised(weights: Tensor, axis: int) -> Tensor:
    return weights / weights.sum(axis, keepdim=True)


@rule(aten.mul)
def _multiply(tracer: Tracer, left: Any, right: Any) -> Tensor:
    dtype = torch.result_type(left, right)
    if dtype.is_complex and not (isinstance(right, Tensor) and right.is_complex()):
        factor = right[..., None] if isinstance(right, Tensor) else right
        return torch.view_as_complex(torch.view_as_real(left) * factor)
    if dtype.is_complex:
        (a, b), (c, d) = (torch.view_as_real(x).unbind(-1) for x in (left, right))
        return _complex(a * c - b * d, a * d + b * c)
    if dtype in (torch.int64, torch.int32) and torch.bool not in (left.dtype, _dtype(right)):
        raise UnsupportedModelError("it multiplies integers, which float32 may not hold")
    return tracer.elementwise("multiply", dtype, left, right)


def _dtype(value: Any) -> torch.dtype | None:
    return value.dtype if isinstance(value, Tensor) else None


@rule(aten.div)
def _divide(tracer: Tracer, left: Any, right: Any, rounding_mode: str | None = None) -> Tensor:
    quotient = _to_float("divide", tracer, left, right)
    if rounding_mode is None:
        return quotient
    rounded = quotient.floor() if rounding_mode == "floor" else quotient.trunc()
    return tracer.elementwise("copy", torch.result_type(left, right), rounded)


@rule(aten.floor)
def _floor(_: Tracer, x: Tensor) -> Tensor:
    shift = torch.where(x < 0, -_WHOLE, _WHOLE)
    nearest = torch.where(x.abs() < _WHOLE, x + shift - shift, x)
    return nearest - (nearest > x).float()


def _remainder(mode: str, tracer: Tracer, left: Tensor, right: Any) -> Tensor:
    if torch.result_type(left, right).is_floating_point:
        raise UnsupportedModelError("it takes the remainder of floats")
    whole = torch.div(left, right, rounding_mode=mode)
    return left - _promoting("multiply", tracer, whole, right)


@rule(aten.pow)
def _power(_: Tracer, base: Any, exponent: Any) -> Any:
    if isinstance(exponent, Tensor) or exponent not in (-1, -0.5, 0.5, 1, 2, 3, 4):
        raise UnsupportedModelError("it raises values to an unusual power")
    if exponent < 1:
        return {-1: torch.reciprocal, -0.5: torch.rsqrt, 0.5: torch.sqrt}[exponent](base)
    return reduce(torch.mul, [base] * int(exponent)) if exponent > 1 else base.clone()


@rule(aten.clamp)
def _clamp(tracer: Tracer, x: Tensor, least: Any = None, most: Any = None) -> Tensor:
    x = x if least is None else _promoting("maximum", tracer, x, least)
    return x if most is None else _promoting("minimum", tracer, x, most)


@rule(aten.gelu)
def _gelu(_: Tracer, x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return x * ((x * math.sqrt(0.5)).erf() * 0.5 + 0.5)
    factor = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2u)
    return x * (x * (x * x * (0.044715 * factor) + factor)).sigmoid()


@rule(aten.softplus)
def _softplus(tracer: Tracer, x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    if beta == 1 and threshold >= 20:  # from there on it is x, to float32's last bit
        return _to_float("softplus", tracer, x)
    return torch.where(x * beta > threshold, x, _to_float("softplus", tracer, x * beta) / beta)


@rule(aten.copy_)
def _copy(tracer: Tracer, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if target.is_complex():
        tracer.write(torch.view_as_real(target), torch.view_as_real(source))
        return target
    if target.dtype == torch.bool != source.dtype:
        source = source != 0
    elif source.is_floating_point() and not target.is_floating_point():
        raise UnsupportedModelError("it rounds values to integers")
    return tracer.write(target, source)


@rule(aten._to_copy)
def _convert(tracer: Tracer, x: Tensor, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    if device is not None and device.type != x.device.type:
        raise UnsupportedModelError("its code moves a token's values to another device")
    return tracer.new(x.shape, dtype or x.dtype).copy_(x)


@rule(aten.cat)
def _concatenate(tracer: Tracer, parts: list[Tensor], axis: int = 0) -> Tensor:
    parts = [part for part in parts if part.numel()]
    shape, lengths = list(parts[0].shape), [part.shape[axis] for part in parts]
    shape[axis] = sum(lengths)
    output = tracer.new(shape, reduce(torch.promote_types, (part.dtype for part in parts)))
    for target, part in zip(output.split_with_sizes(lengths, axis), parts, strict=True):
        target.copy_(part)
    return output


@rule(aten.stack)
def _stack(_: Tracer, parts: list[Tensor], axis: int = 0) -> Tensor:
    return torch.cat([part.unsqueeze(axis) for part in parts], axis)


@rule(aten.repeat)
def _repeat(_: Tracer, x: Tensor, counts: list[int]) -> Tensor:
    x = x[(None,) * (len(counts) - x.ndim)].clone()
    for axis, count in enumerate(counts):
        x = x if count == 1 else torch.cat([x] * count, axis)
    return x


@rule(aten.constant_pad_nd)
def _pad(_: Tracer, x: Tensor, pads: list[int], value: float = 0) -> Tensor:
    for place, pad in enumerate(pads):
        axis, is_after = -1 - place // 2, place % 2
        if pad < 0:
            x = x.narrow(axis, 0 if is_after else -pad, x.shape[axis] + pad)
        elif pad > 0:
            shape = list(x.shape)
            shape[axis] = pad
            x = torch.cat([x.new_full(shape, value), x][:: -1 if is_after else 1], axis)
    return x.clone()


def _reduce(
    operation: Literal["sum", "max"],
    tracer: Tracer,
    x: Tensor,
    axes: Axes = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    x = x.to(dtype or (torch.int64 if operation == "sum" and x.dtype == torch.bool else x.dtype))
    reduced = _listed(axes, x.ndim)
    kept = [1 if axis in reduced else length for axis, length in enumerate(x.shape)]
    rows = x.movedim(reduced, list(range(-len(reduced), 0))).flatten(-len(reduced))
    if 1 < rows.shape[-1] <= _MOST_UNROLLED and rows.stride(-1) != 1:
        result = reduce(torch.add if operation == "sum" else torch.maximum, rows.unbind(-1))
    else:
        result = tracer.reduce(operation, rows)
    return result.view(kept) if keepdim else result


def _listed(axes: Axes, count: int) -> list[int]:
    listed = [axes] if isinstance(axes, int) else axes or range(count)
    return sorted(axis % count for axis in listed)


RULES |= {
    aten.sum: partial(_reduce, "sum"),
    aten.amax: partial(_reduce, "max"),
    aten.amin: lambda _, x, *axes: -(-x).amax(*axes),
    aten.fmod: partial(_remainder, "trunc"),
    aten.remainder: partial(_remainder, "floor"),
    aten.any: lambda _, x, *axes: x.bool().amax(*axes),
}


@rule(aten.mean)
def _mean(tracer: Tracer, x: Tensor, axes: Axes = None, keepdim: bool = False, **_: Any) -> Tensor:
    total = _reduce("sum", tracer, x, axes, keepdim)
    return total / (x.numel() // total.numel())


def _variance(
    x: Tensor, axes: Axes = None, correction: Any = None, keepdim: bool = False
) -> Tensor:
    centred = x - x.mean(listed := _listed(axes, x.ndim), keepdim=True)
    squares = (centred * centred).sum(listed, keepdim)
    count: int = x.numel() // squares.numel() - (1 if correction is None else correction)
    return squares / count


# Their other overloads become these by themselves.
RULES |= {
    aten.var.correction: lambda _, *given, **named: _variance(*given, **named),
    aten.std.correction: lambda _, *given, **named: _variance(*given, **named).sqrt(),
}


@rule(aten.linalg_vector_norm)
def _length(tracer: Tracer, x: Tensor, order: float = 2, *axes: Any, **_: Any) -> Tensor:
    if order not in (1, 2):
        raise UnsupportedModelError(f"it takes a norm of order {order}")
    if order == 1:
        return _reduce("sum", tracer, x.abs(), *axes)
    return _reduce("sum", tracer, x * x, *axes).sqrt()


@rule(aten.native_layer_norm)
def _layer_norm(
    _: Tracer, x: Tensor, shape: list[int], gain: Any, bias: Any, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    axes = list(range(-len(shape), 0))
    centred = x - (mean := x.mean(axes, keepdim=True))
    factor = ((centred * centred).mean(axes, keepdim=True) + epsilon).rsqrt()
    output = centred * factor if gain is None else centred * factor * gain
    return output if bias is None else output + bias, mean, factor


@rule(aten.topk)
def _top_k(
    tracer: Tracer, x: Tensor, count: int, axis: int = -1, largest: bool = True, _: bool = True
) -> tuple[Tensor, Tensor]:
    """Takes the best that is left, `count` times. Of equal values, the first wins."""
    left = (x if largest else -x).movedim(axis, -1).float()
    # Negated, so that the first place is the largest. A place that was taken has none.
    places = -torch.arange(left.shape[-1], device=x.device).float()
    values, indices = [], []
    for _round in range(count):
        values.append(left.amax(-1, keepdim=True))
        indices.append(torch.where(left == values[-1], places, -math.inf).amax(-1, keepdim=True))
        is_taken = places == indices[-1]
        left, places = (part.masked_fill(is_taken, -math.inf) for part in (left, places))
    best = tracer.elementwise("multiply", x.dtype, torch.cat(values, -1), 1 if largest else -1)
    where = tracer.elementwise("subtract", torch.int64, 0, torch.cat(indices, -1))
    return best.movedim(-1, axis), where.movedim(-1, axis)


@rule(aten.max)
def _best(_: Tracer, x: Tensor, axis: Any = None, keepdim: bool = False) -> Any:
    if not isinstance(axis, int):
        return x.amax() if axis is None else torch.maximum(x, axis)
    return tuple(part if keepdim else part.squeeze(axis) for part in x.topk(1, axis))


def _is_at(indices: Tensor, axis: int, length: int) -> Tensor:
    """[..., indices, length], with the axis of the indices moved there."""
    return indices.movedim(axis, -1)[..., None] == torch.arange(length, device=indices.device)


@rule(aten.gather)
def _gather(_: Tracer, x: Tensor, axis: int, indices: Tensor, **__: Any) -> Tensor:
    within = tuple(map(slice, indices.movedim(axis, -1).shape[:-1]))
    choices = x.movedim(axis, -1)[within][..., None, :]
    return torch.where(_is_at(indices, axis, x.shape[axis]), choices, 0).sum(-1).movedim(-1, axis)


@rule(aten.scatter)
def _scatter(_: Tracer, x: Tensor, axis: int, indices: Tensor, source: Any) -> Tensor:
    x = x.movedim(axis, -1)
    if indices.movedim(axis, -1).shape[:-1] != x.shape[:-1]:
        raise UnsupportedModelError("it scatters into some rows only")
    for place, is_here in enumerate(_is_at(indices, axis, x.shape[-1]).unbind(-2)):
        value = source.movedim(axis, -1)[..., place, None] if isinstance(source, Tensor) else source
        x = torch.where(is_here, value, x).to(x.dtype)
    return x.movedim(-1, axis)


@rule(aten.embedding)
def _look_up(tracer: Tracer, table: Tensor, indices: Tensor, *_: Any) -> Tensor:
    if table.ndim == 1:
        return table.gather(0, indices.flatten()).view(indices.shape)
    if tracer.is_traced(table) or not table.is_floating_point():
        raise UnsupportedModelError("it looks rows up in something other than its weights")
    rows = [tracer.lookup(table.flatten(1), index) for index in indices.reshape(-1, 1)]
    return (rows[0] if len(rows) == 1 else torch.cat(rows)).view(*indices.shape, *table.shape[1:])


@rule(aten.index)
def _index(tracer: Tracer, table: Tensor, indices: list[Tensor | None]) -> Tensor:
    if len(indices) > 1 or indices[0] is None or indices[0].dtype == torch.bool:
        raise UnsupportedModelError("it indexes by a mask, or by several axes")
    rows: Tensor = _look_up(
        tracer, table, indices[0].where(indices[0] >= 0, indices[0] + len(table))
    )
    return rows


@rule(aten.index_put)
def _fill_by_mask(
    _: Tracer, x: Tensor, indices: list[Tensor], value: Tensor, accumulate: bool = False
) -> Tensor:
    if len(indices) > 1 or indices[0].dtype != torch.bool or value.ndim or accumulate:
        raise UnsupportedModelError("it writes to places that depend on the token")
    return x.masked_fill(indices[0][(..., *[None] * (x.ndim - indices[0].ndim))], value)


@rule(aten.bmm)
def _batched_product(
    tracer: Tracer, left: Tensor, right: Tensor, bias: Tensor | None = None
) -> Tensor:
    """[groups, rows, depth] @ [groups, depth, width]"""
    (groups, rows, depth), width = left.shape, right.shape[2]
    if depth == 1 or (tracer.is_traced(left) and tracer.is_traced(right)):
        output = left * right if depth == 1 else (left[:, :, None] * right.mT[:, None]).sum(-1)
        return output if bias is None else output + bias
    if tracer.is_traced(right):
        output = torch.bmm(right.mT, left.mT).mT
        return output if bias is None else output + bias
    chosen = (
        torch.arange(groups, device=left.device).repeat_interleave(rows) if groups > 1 else None
    )
    bias = None if bias is None else bias.expand(groups, width)
    return tracer.linear(left.reshape(-1, depth), right.mT, bias, chosen).view(groups, rows, width)


RULES |= {
    aten.dot: lambda _, x, y: (x * y).sum(),
    aten.mv: lambda _, x, y: torch.mm(x, y[:, None])[:, 0],
    aten.mm: lambda t, x, y: _batched_product(t, x[None], y[None])[0],
    aten.addmm: lambda t, bias, x, y: _batched_product(t, x[None], y[None], bias)[0],
}
