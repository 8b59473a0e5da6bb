"""A list of results. It keeps a pandas Series' index, since pandas assigns columns by index."""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeVar, overload

from logprobe.errors import InputError
from logprobe.results import display
from logprobe.results.scores import Answer, ChatScore, Measures, Score, data_frame

# The frame of an empty list has every kind of result's columns, so that reading one never fails.
_ANY_COLUMNS = ["text", *Measures.__annotations__, *Answer.__annotations__, "best_prob"]

Result = TypeVar("Result", bound=Score | ChatScore | Answer)


class Results(list[Result]):
    """The results for a list of items, in the same order."""

    _index: Any = None  # of the input, if that was a Series
    _labelled: Sequence[Result] = ()  # the results in that index's order

    def _with_index(self, index: Any) -> "Results[Result]":
        if index is not None:
            self._index, self._labelled = index, tuple(self)
        return self

    def _labels(self) -> Any:
        return None if self._index is None else reordered(self._index, self._labelled, self)

    @overload
    def __getitem__(self, position: SupportsIndex) -> Result: ...
    @overload
    def __getitem__(self, position: slice) -> "Results[Result]": ...
    def __getitem__(self, position: Any) -> Any:
        found = super().__getitem__(position)
        if not isinstance(position, slice):
            return found
        labels = self._labels()
        return Results(found)._with_index(None if labels is None else labels[position])

    def to_frame(self) -> Any:
        """Returns a pandas data frame with a row for each result, and the input's index."""
        frame = data_frame([result._row() for result in self], self._labels())
        return frame if self else frame.reindex(columns=_ANY_COLUMNS)

    def _repr_html_(self) -> str:
        shown = [result._repr_html_() for result in self[: display.MAX_RESULTS]]
        return "".join(shown) + display.more_html(len(self) - len(shown), "results")


def index_of(**given: Any) -> Any:
    """Returns the index of the first Series among the arguments, or None."""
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
    """Returns the labels of `results`, a list that may have been sorted or cut in place. `index`
    has the labels of `labelled`. Returns None if a result is not among those."""
    positions: defaultdict[int, deque[int]] = defaultdict(deque)  # equal inputs share one result
    for position, result in enumerate(labelled):
        positions[id(result)].append(position)
    try:
        return index.take([positions[id(result)].popleft() for result in results])
    except IndexError:
        return None
