"""Chooses which fields get a column in a table, so that it grows no faster than the rows."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from logprobe.files.readers.formats import Records
from logprobe.files.readers.tables import name_key

MAX_RARE = 128
_RARE_FRACTION = 1 / 32


def is_rare(values: int, cells: int) -> bool:
    """Whether a column would be nearly all empty cells."""
    return values < _RARE_FRACTION * cells


@dataclass(frozen=True)
class Columns:
    dense: dict[str, None]  # an ordered set
    others: str | None  # the column in which all other fields are one JSON object

    @classmethod
    def of(cls, records: Records, result_field: str) -> "Columns":
        """Chooses the columns in one pass. A field that is scored always gets one."""
        counts: Counter[str] = Counter()
        total = 0
        for record in records:
            counts.update(record.fields.keys())
            total += 1
        scored = set(map(name_key, records.scored))
        rare = {n for n in counts if is_rare(counts[n], total) and name_key(n) not in scored}
        if len(rare) <= MAX_RARE:
            return cls(dict.fromkeys(counts), None)
        dense, others = dict.fromkeys(n for n in counts if n not in rare), "other_fields"
        while others in dense or others == result_field:
            others += "_"
        return cls(dense, others)

    @property
    def names(self) -> list[str]:
        return [*self.dense, self.others] if self.others else [*self.dense]

    def project(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Returns the row with its rare fields moved into the `others` column."""
        if self.others is None:
            return fields
        rest = {name: value for name, value in fields.items() if name not in self.dense}
        dense = {name: value for name, value in fields.items() if name in self.dense}
        return dense | {self.others: rest or None}
