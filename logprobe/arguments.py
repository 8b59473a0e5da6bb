"""Checks the arguments of the Python client before anything is sent."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeVar

from more_itertools import zip_broadcast

from logprobe.errors import InputError, LogprobeError
from logprobe.scoring.messages import is_empty_cell

Value = TypeVar("Value")


@dataclass(frozen=True)
class Shared:
    """An argument's one value for all items."""

    value: Any


def as_list(given: object, name: str) -> list[Any]:
    # A table would give its columns' names, and a set no order.
    is_unsuitable = isinstance(given, str | bytes | Mapping | set) or hasattr(given, "columns")
    if is_unsuitable or not isinstance(given, Iterable):
        raise InputError(f"`{name}` must be a list, not {type(given).__name__}.")
    return list(given)


def read_each(rows: Iterable[Any], name: str, read: Callable[..., Value]) -> list[Value]:
    """Returns `read(*row)` for each row. An error gets the row's index in the argument `name`."""
    values = []
    for index, row in enumerate(rows):
        try:
            values.append(read(*row))
        except InputError as error:
            raise InputError(f"`{name}[{index}]`: {error}") from None
    return values


def read_text(given: object) -> str:
    if is_empty_cell(given):
        raise InputError("The text is missing.")
    if not isinstance(given, str):
        raise InputError(f"A text is expected, not {type(given).__name__}.")
    try:
        given.encode()
    except UnicodeEncodeError:
        raise InputError("The text has a lone surrogate.") from None
    return str(given)


def is_shared(given: object) -> bool:
    return isinstance(given, str | Shared)


def zip_arguments(**given: object) -> list[tuple[Any, ...]]:
    """Zips the lists into rows. An argument that is one text or `Shared` is in every row."""
    lists = {name: as_list(arg, name) for name, arg in given.items() if not is_shared(arg)}
    if len(set(map(len, lists.values()))) > 1:
        lengths = " and ".join(f"`{name}` has {len(arg)}" for name, arg in lists.items())
        raise InputError(f"The lists differ in length: {lengths}.")
    rows = zip_broadcast(*(given | lists).values())
    return [tuple(x.value if isinstance(x, Shared) else x for x in row) for row in rows]


def check_texts(**texts: object) -> None:
    for name, text in texts.items():
        if not isinstance(text, str | None):
            raise LogprobeError(f"`{name}` must be a text, not {type(text).__name__}.")


def check_counts(minimum: int, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, Integral) and count >= minimum):
            raise LogprobeError(f"`{name}` must be a whole number, at least {minimum}.")
