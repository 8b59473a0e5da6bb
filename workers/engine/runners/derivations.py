"""Records how tensors are computed from a model's parameters, so that they can be computed again.

A trace copies norms and biases, and folds arithmetic such as Gemma's 1 + weight into constants.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from logprobe_workers.engine.runners.stored_weights import StoredWeight, storage_of


class Derivations(TorchDispatchMode):
    """Within its context, it keeps each operation that reads a parameter or such a result."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.read: set[int] = set()  # the storages that the operations read
        self.left_pytorch = False  # whether such a value became a number of Python's
        self._dependent = set(map(storage_of, parameters))
        # Each operation with its arguments, and the results that it does not write by itself.
        self._steps: list[tuple[Any, Any, Any, list[Any]]] = []

    def __torch_dispatch__(
        self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords, name = keywords or {}, operation.overloadpacket.__name__
        if any(kind not in (Tensor, StoredWeight) for kind in types):
            return NotImplemented  # a sharded tensor calls again, with its local part
        given = {storage_of(x) for x in tree_leaves((arguments, keywords)) if isinstance(x, Tensor)}
        reads_only_shapes = name.startswith("new_") or name.endswith("_like")
        if reads_only_shapes or given.isdisjoint(self._dependent):
            return operation(*arguments, **keywords)
        if (writes := operation._schema.is_mutable) and not self._is_dependent(arguments[0]):
            self._steps.append((Tensor.copy_, (arguments[0], arguments[0].clone()), {}, []))
        result = operation(*arguments, **keywords)
        results = tree_leaves(result)
        if not all(isinstance(x, Tensor) for x in results):
            self.left_pytorch |= name in ("item", "_local_scalar_dense", "equal", "is_nonzero")
        elif writes or not given.issuperset(map(storage_of, results)):  # a view follows by itself
            self._steps.append((operation, arguments, keywords, [] if writes else results))
            self._dependent.update(map(storage_of, results))
            self.read |= given
        return result

    def repeat(self) -> None:
        """Computes every result again, into the memory that it has."""
        for operation, arguments, keywords, results in self._steps:
            values = tree_leaves(operation(*arguments, **keywords))
            for result, value in zip(results, values, strict=False):
                result.copy_(value)

    def _is_dependent(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._dependent
