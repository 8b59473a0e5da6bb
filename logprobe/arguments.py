"""What callers of the Python client pass, checked before anything is sent."""

from collections.abc import Callable, Iterable, Mapping
from itertools import repeat
from numbers import Integral
from typing import Any, TypeVar

from logprobe.errors import InputError, LogprobeError
from logprobe.scoring.messages import is_empty_cell

Value = TypeVar("Value")


def as_list(given: object, name: str) -> list[Any]:
    # A table would give its columns' names, and a set no order.
    is_unfit = isinstance(given, str | bytes | Mapping | set) or hasattr(given, "columns")
    if is_unfit or not isinstance(given, Iterable):
        raise InputError(f"`{name}` must be a list, not {type(given).__name__}.")
    return list(given)


def each(rows: Iterable[tuple[Any, ...]], name: str, read: Callable[..., Value]) -> list[Value]:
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


def paired(**given: object) -> list[tuple[Any, ...]]:
    """Lists go side by side, and a text goes with every row."""
    lists = {name: as_list(own, name) for name, own in given.items() if not isinstance(own, str)}
    if len(set(map(len, lists.values()))) > 1:
        lengths = " and ".join(f"`{name}` has {len(own)}" for name, own in lists.items())
        raise InputError(f"The lists differ in length: {lengths}.")
    columns = (lists.get(name, repeat(own)) for name, own in given.items())
    return list(zip(*columns, strict=False))


def check_counts(least: int, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, Integral) and count >= least):
            raise LogprobeError(f"`{name}` must be a whole number, at least {least}.")
