"""Which of the rows' fields get a column in a table, so that it grows no faster than the rows."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from logprobe.files.readers.formats import Records
from logprobe.files.readers.tables import plain_name

MOST_RARE = 128
_RARE_BELOW = 1 / 32


def is_rare(values: int, cells: int) -> bool:
    """Whether a column would be nearly all empty cells."""
    return values < _RARE_BELOW * cells


@dataclass(frozen=True)
class Columns:
    own: dict[str, None]  # an ordered set
    others: str | None  # the column in which all other fields are one JSON object

    @classmethod
    def of(cls, records: Records, result_field: str) -> "Columns":
        """Chooses the columns in one pass. A field that is scored always gets one."""
        counts: Counter[str] = Counter()
        total = 0
        for record in records:
            counts.update(record.fields.keys())
            total += 1
        scored = set(map(plain_name, records.scored))
        rare = {n for n in counts if is_rare(counts[n], total) and plain_name(n) not in scored}
        if len(rare) <= MOST_RARE:
            return cls(dict.fromkeys(counts), None)
        own, others = dict.fromkeys(n for n in counts if n not in rare), "other_fields"
        while others in own or others == result_field:
            others += "_"
        return cls(own, others)

    @property
    def names(self) -> list[str]:
        return [*self.own, self.others] if self.others else [*self.own]

    def gathered(self, fields: dict[str, Any]) -> dict[str, Any]:
        """The row with only fields that have a column."""
        if self.others is None:
            return fields
        rest = {name: value for name, value in fields.items() if name not in self.own}
        own = {name: value for name, value in fields.items() if name in self.own}
        return own | {self.others: rest or None}
