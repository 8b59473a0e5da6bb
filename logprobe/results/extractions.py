"""What `extract` gives: a JSON value, and how sure the model was of each of its fields."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from logprobe.aliases import Json
from logprobe.results import display
from logprobe.results.frames import Result, RowKind


@dataclass(frozen=True)
class Field:
    """A string, number, boolean or null in the reply, or an empty array or object."""

    path: str  # such as `birds[0].name`
    value: Any
    prob: float  # of its tokens, in the model's own distribution
    share: float  # the same among only the tokens that the schema allowed
    logprob: float


@dataclass(frozen=True)
class Extraction(Result):
    value: Any
    fields: dict[str, Field]  # by path, in the reply's order
    text: str = field(repr=False)

    def to_dict(self) -> Json:
        return {"value": self.value, "fields": self._field_rows(), "text": self.text}

    def _field_rows(self) -> list[Json]:
        return [dict(vars(own)) for own in self.fields.values()]

    def _parts(self) -> Mapping[RowKind | None, Callable[[], list[Json]]]:
        return {None: self._field_rows, "fields": self._field_rows}

    def _row(self) -> Json:
        row: Json = {}
        for path, own in self.fields.items():
            row |= {path: own.value, f"{path}.prob": own.prob, f"{path}.share": own.share}
        return row

    def _repr_html_(self) -> str:
        rows = [
            (*map(display.text_html, (f.path, repr(f.value))), f"{f.share:.1%}", f"{f.prob:.3g}")
            for f in self.fields.values()
        ]
        return display.table_html(("field", "value", "share", "probability"), rows, "")
