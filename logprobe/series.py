"""Keeps a pandas Series' index with its results, since pandas assigns columns by index."""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

from logprobe.errors import InputError


def index_of(**given: Any) -> Any:
    """The index of the first Series among the arguments, or None."""
    indexes = {name: value.index for name, value in given.items() if hasattr(value, "iloc")}
    first: Any = next(iter(indexes.values()), None)
    for name, index in indexes.items():
        if not index.equals(first) and set(index) == set(first):
            raise InputError(
                f"`{name}` has the rows of `{next(iter(indexes))}` in another order. Reindex it, "
                "or pass a list to pair them by position."
            )
    return first


def reordered(index: Any, labelled: Sequence[object], results: Sequence[object]) -> Any:
    """The labels of `results`, which are among those that `index` has `labelled`, since a list can
    be sorted or cut in place. None if one is from elsewhere."""
    places: defaultdict[int, deque[int]] = defaultdict(deque)  # equal inputs share one result
    for place, result in enumerate(labelled):
        places[id(result)].append(place)
    try:
        return index.take([places[id(result)].popleft() for result in results])
    except IndexError:
        return None
