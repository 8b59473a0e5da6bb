"""Makes pandas data frames of results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from logprobe.aliases import Json
from logprobe.errors import LogprobeError
from logprobe.results.provenance import Provenance
from logprobe.results.rows import TOKEN_COLUMNS, WORD_COLUMNS

RowKind = Literal["words", "tokens", "choices", "fields"]

_COLUMNS = {"words": WORD_COLUMNS, "tokens": TOKEN_COLUMNS}
_NULLABLE = ("logprob", "corrected_logprob", "surprisal_bits")


@dataclass(frozen=True, eq=False, kw_only=True)
class Result(ABC):
    """The result for one item. It is one row in a list's frame, or a row for each of its parts."""

    provenance: Provenance | None = field(default=None, repr=False, compare=False)

    @abstractmethod
    def _row(self) -> Json: ...

    @abstractmethod
    def _repr_html_(self) -> str: ...

    def _parts(self) -> Mapping[RowKind | None, Callable[[], list[Json]]]:
        """What makes each kind of rows. Under None is the kind that its own frame has."""
        return {None: lambda: [self._row()]}

    def _rows(self, kind: RowKind | None) -> list[Json]:
        if kind not in (parts := self._parts()):
            known = " or ".join(f'"{name}"' for name in parts if name) or "left out"
            raise LogprobeError(f"`rows` must be {known} for this result, not {kind!r}.")
        return parts[kind]()

    def to_frame(self, rows: RowKind | None = None) -> Any:
        """Returns a pandas data frame with a row for each token, word, choice or field."""
        return data_frame(self._rows(rows), rows, self.provenance)


def data_frame(
    rows: list[Json], kind: RowKind | None, provenance: Provenance | None, index: Any = None
) -> Any:
    import pandas  # an optional dependency

    frame = pandas.DataFrame(rows, index, None if rows else _COLUMNS.get(kind or ""))
    if kind == "words":  # or a column of only None would hold objects
        frame = frame.astype(dict.fromkeys(_NULLABLE, float))
    frame.attrs = {} if provenance is None else provenance.to_dict()
    return frame


def after_inputs(frame: Any, inputs: Any) -> Any:
    """Returns the frame with the columns of `inputs` in front, which has a row for each of its
    rows. An input's column gets `input_` before its name if the frame has one of that name."""
    import pandas

    taken, names = {*frame.columns, *inputs.columns}, {}
    for name in inputs.columns.intersection(frame.columns):
        names[name] = name
        while names[name] in taken:
            names[name] = f"input_{names[name]}"
        taken.add(names[name])
    sides = inputs.rename(columns=names), frame
    joined = pandas.concat([side.reset_index(drop=True) for side in sides], axis=1)
    joined.index, joined.attrs = inputs.index, frame.attrs
    return joined
