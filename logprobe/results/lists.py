"""A list of results. It keeps a pandas Series' index, since pandas assigns columns by index."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, SupportsIndex, TypeVar, overload

from logprobe.errors import InputError, LogprobeError
from logprobe.results import display
from logprobe.results.frames import Result, RowKind, after_inputs, data_frame
from logprobe.results.provenance import Provenance
from logprobe.results.scores import Measures, perplexity

# The frame of an empty list has every kind of result's columns, so that reading one never fails.
_ANY_COLUMNS = [
    *("text", *Measures.__annotations__, "start_token"),
    *("label", "confidence", "total_prob", "expected", "best_text", "best_index", "best_prob"),
    *("prompt_tail", "warnings", "choices", "index", "document", "relevance_score", "log_odds"),
]

AnyResult = TypeVar("AnyResult", bound=Result)


@dataclass(frozen=True)
class _Origin:
    """Where in a call's input some of its results belong."""

    count: int  # of the call's items
    index: Any  # of the input, if that was a Series
    results: Sequence[Result]
    positions: Sequence[int]

    def positions_of(self, results: Sequence[Result]) -> list[int] | None:
        """Finds results that were sorted or cut in place. Returns None if one is not its own."""
        places: defaultdict[int, deque[int]] = defaultdict(deque)  # equal inputs share one result
        for position, result in zip(self.positions, self.results, strict=True):
            places[id(result)].append(position)
        try:
            return [places[id(result)].popleft() for result in results]
        except IndexError:
            return None

    def rows_in(self, inputs: Any) -> Any:
        """Returns the rows of a data frame that the call's items came from, in their order."""
        if self.index is None or self.index.equals(inputs.index):
            if len(inputs) != self.count:
                raise InputError(f"`inputs` has {len(inputs)} rows, and {self.count} were scored.")
            return inputs
        if not (inputs.index.is_unique and self.index.isin(inputs.index).all()):
            raise InputError("`inputs` must have one row for each label of the scored Series.")
        return inputs.loc[self.index]


class Results(list[AnyResult]):
    """The results for a list of items, in the same order."""

    _origin: _Origin | None = None

    def _with_index(self, index: Any) -> "Results[AnyResult]":
        self._origin = _Origin(len(self), index, tuple(self), range(len(self)))
        return self

    @overload
    def __getitem__(self, position: SupportsIndex) -> AnyResult: ...
    @overload
    def __getitem__(self, position: slice) -> "Results[AnyResult]": ...
    def __getitem__(self, position: Any) -> Any:
        found = super().__getitem__(position)
        if not isinstance(position, slice):
            return found
        part = Results(found)
        if self._origin and (positions := self._origin.positions_of(self)) is not None:
            part._origin = replace(self._origin, results=found, positions=positions[position])
        return part

    @property
    def provenance(self) -> Provenance | None:
        """What was run, if that is the same for all results."""
        found = {result.provenance for result in self}
        return found.pop() if len(found) == 1 else None

    @property
    def perplexity(self) -> float:
        """The perplexity of all scored tokens together, which is not the mean of the texts'."""
        scores = [result for result in self if isinstance(result, Measures)]
        if len(scores) < len(self):
            raise AttributeError("Only scores of texts and conversations have a perplexity.")
        total = math.fsum(score.log_likelihood for score in scores)
        return perplexity(total, sum(score.token_count for score in scores))

    def to_frame(self, rows: RowKind | None = None, inputs: Any = None) -> Any:
        """Returns a pandas data frame with a row for each result, or for each of their words,
        tokens, choices or fields. A row has its item's label in the input's index, and the columns
        of `inputs`, the data frame that the items came from."""
        parts = [[result._row()] if rows is None else result._rows(rows) for result in self]
        owners = [owner for owner, part in enumerate(parts) for _ in part]
        origin, labels = self._origin, None if rows is None else owners
        positions = origin.positions_of(self) if origin else None
        if origin and positions is not None:
            positions = [positions[owner] for owner in owners]
            labels = labels if origin.index is None else origin.index.take(positions)
        frame = data_frame([row for part in parts for row in part], rows, self.provenance, labels)
        if not (self or rows):
            frame = frame.reindex(columns=_ANY_COLUMNS)
        if inputs is None:
            return frame
        if not hasattr(inputs, "iloc"):
            raise InputError(f"`inputs` must be a data frame, not {type(inputs).__name__}.")
        if origin is None or positions is None:
            raise LogprobeError("These results are not of one call, so their inputs are unknown.")
        table = inputs if hasattr(inputs, "columns") else inputs.to_frame()
        return after_inputs(frame, origin.rows_in(table).iloc[positions])

    def _repr_html_(self) -> str:
        shown = [result._repr_html_() for result in self[: display.MAX_RESULTS]]
        return "".join(shown) + display.more_html(len(self) - len(shown), "results")


def index_of(**given: Any) -> Any:
    """Returns the index of the first Series or data frame among the arguments, or None."""
    indexes = {name: value.index for name, value in given.items() if hasattr(value, "iloc")}
    first: Any = next(iter(indexes.values()), None)
    for name, index in indexes.items():
        if not index.equals(first) and set(index) == set(first):
            raise InputError(
                f"`{name}` has the rows of `{next(iter(indexes))}` in another order. Reindex it, "
                "or pass a list to pair them by position."
            )
    return first
