"""An accelerated part of the engine: what it changes in a backend, and how it is checked."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

from logprobe_workers.engine.kernels.interface import Backend
from logprobe_workers.engine.runners.runner import ModelRunner

if TYPE_CHECKING:  # the device benchmark runs without pydantic
    from logprobe_workers.messages.options import PartName


@dataclass(frozen=True)
class Part:
    name: "PartName"
    changes: Callable[[], dict[str, Any]] = dict  # to the fields of a `Backend`
    # Beside the comparison of the whole model. The first is given the backend before it is used.
    check: Callable[[Backend, Any], None] | None = None
    check_last: Callable[[ModelRunner], None] | None = None
    rewrite: Callable[[Any], None] | None = None  # changes the model for good
    needs: "PartName | None" = None
    packed: bool = True  # it is of use only to the packed runner


def kernel(module: str, **fields: str) -> Callable[[], dict[str, Any]]:
    """Backend fields by their names in a module of `kernels`. It is imported only when the part is
    tried, so that a missing Triton or numba costs that part alone."""

    def changes() -> dict[str, Any]:
        imported = import_module(f"logprobe_workers.engine.kernels.{module}")
        return {field: getattr(imported, name) for field, name in fields.items()}

    return changes


def with_parts(backend: Backend, parts: Iterable[Part]) -> Backend:
    return replace(backend, **{name: new for part in parts for name, new in part.changes().items()})
