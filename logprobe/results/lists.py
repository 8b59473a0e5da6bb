"""Keeps a pandas Series' index with its results, since pandas assigns columns by index."""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeVar, overload

from logprobe.errors import InputError
from logprobe.results import display
from logprobe.results.scores import Answer, ChatScore, Measures, Score, data_frame

# An empty list has no result to show its kind, and code that reads a column must not fail on it.
_ANY_COLUMNS = ["text", *Measures.__annotations__, *Answer.__annotations__, "best_prob"]

Result = TypeVar("Result", bound=Score | ChatScore | Answer)


class Results(list[Result]):
    """In the order of what was asked."""

    _index: Any = None  # of the Series that was asked about
    _labelled: Sequence[Result] = ()  # the results in that index's order

    def _with_index(self, index: Any) -> "Results[Result]":
        if index is not None:
            self._index, self._labelled = index, tuple(self)
        return self

    def _labels(self) -> Any:
        return None if self._index is None else reordered(self._index, self._labelled, self)

    @overload
    def __getitem__(self, place: SupportsIndex) -> Result: ...
    @overload
    def __getitem__(self, place: slice) -> "Results[Result]": ...
    def __getitem__(self, place: Any) -> Any:
        found = super().__getitem__(place)
        if not isinstance(place, slice):
            return found
        labels = self._labels()
        return Results(found)._with_index(None if labels is None else labels[place])

    def to_frame(self) -> Any:
        """A pandas data frame with a row for each result, under the index of the Series that was
        asked about."""
        frame = data_frame([result._row() for result in self], self._labels())
        return frame if self else frame.reindex(columns=_ANY_COLUMNS)

    def _repr_html_(self) -> str:
        shown = [result._repr_html_() for result in self[: display.MOST_RESULTS]]
        return "".join(shown) + display.more(len(self) - len(shown), "results")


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
