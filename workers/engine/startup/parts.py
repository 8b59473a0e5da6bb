"""An accelerated part of the engine: what it changes in a backend, and how it is checked."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from logprobe_workers.engine.kernels.interface import Backend
from logprobe_workers.engine.runners.runner import ModelRunner

if TYPE_CHECKING:  # the device benchmark runs without pydantic
    from logprobe_workers.messages.options import PartName


@dataclass(frozen=True)
class Part:
    name: "PartName"
    changes: Callable[[], dict[str, Any]] = dict  # to the fields of a `Backend`
    # Checks beside the comparison of the whole model: one before the part is in use, one after.
    check: Callable[[Backend, Any], None] | None = None
    check_last: Callable[[ModelRunner], None] | None = None
    is_irreversible: bool = False  # it takes the model's weights, for a layout of its own
    needs: "PartName | None" = None
    packed: bool = True  # only the packed runner uses it


def kernel(field: str, path: str) -> Callable[[], dict[str, Any]]:
    """The change that sets a backend's field to `module:name` in `kernels`. It is imported only
    when the part is tried, so that a missing Triton or numba costs that part alone."""
    return lambda: {field: resolve_name(f"logprobe_workers.engine.kernels.{path}")}


def with_parts(backend: Backend, parts: Iterable[Part]) -> Backend:
    return replace(backend, **{name: new for part in parts for name, new in part.changes().items()})
