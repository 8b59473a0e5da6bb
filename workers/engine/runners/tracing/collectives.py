"""Records the exchanges between tensor-parallel ranks, and sums in a fixed order."""

from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, distributed

from logprobe_workers.engine.kernels.program import Collective
from logprobe_workers.engine.runners.runner import UnsupportedModelError
from logprobe_workers.engine.runners.tracing.tracer import Rule, Tracer


def _gather(rows: Tensor) -> Tensor:
    """[tokens, size] -> [tokens, ranks * size]"""
    parts = rows.new_empty((distributed.get_world_size(), *rows.shape))
    distributed.all_gather(list(parts), rows.contiguous())
    return parts.transpose(0, 1).flatten(1)


def _sum(rows: Tensor) -> Tensor:
    """An all-reduce that adds the ranks in their order. A ring's order would follow a value's place
    in the step. Each rank sums its share of the values, so no more is sent than in a ring."""
    ranks = distributed.get_world_size()
    values = torch.nn.functional.pad(rows.flatten(), (0, -rows.numel() % ranks))
    distributed.all_to_all_single(shares := torch.empty_like(values), values)
    distributed.all_gather(list(values.view(ranks, -1)), reduce(torch.add, shares.view(ranks, -1)))
    return values[: rows.numel()].view(rows.shape)


def _all_reduce(tracer: Tracer, values: Tensor, operation: str = "sum", *_: Any) -> Tensor:
    if operation != "sum":
        raise UnsupportedModelError(f"its ranks reduce by {operation}")
    kind = partial(Collective, exchange=_sum)
    return tracer.record(kind, tracer.new(values.shape), values.contiguous())


def _all_reduce_in_place(
    tracer: Tracer, tensors: list[Tensor], _group: Any, operation: Any, *_: Any
) -> Any:
    name = distributed.ReduceOp.RedOpType(operation.op()).name.lower()
    done: Any = torch.futures.Future()
    done.set_result([tensor.copy_(_all_reduce(tracer, tensor, name)) for tensor in tensors])
    c10d: Any = torch._C._distributed_c10d
    return tensors, c10d._create_work_from_future(done).boxed()


def _all_gather(tracer: Tracer, values: Tensor, ranks: int, *_: Any) -> Tensor:
    output = tracer.new((ranks * len(values), *values.shape[1:]))
    return tracer.record(partial(Collective, exchange=_gather), output, values.contiguous())


def collective_rules() -> dict[Any, Rule]:
    if not (distributed.is_available() and distributed.is_initialized()):
        return {}
    functional = torch.ops._c10d_functional
    return {
        torch.ops.c10d.allreduce_: _all_reduce_in_place,
        functional.all_reduce: _all_reduce,
        functional.all_gather_into_tensor: _all_gather,
        functional.wait_tensor: lambda _, values: values,
        functional._wrap_tensor_autograd: lambda _, values: values,
    }
