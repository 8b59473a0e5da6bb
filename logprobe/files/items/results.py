"""What a run adds to each row."""

from argparse import Namespace
from dataclasses import dataclass
from typing import Literal

from logprobe.aliases import Json

Kind = Literal["text", "chat", "choices", "pair"]

# TRL reads a pair's sums from these columns, so they stand beside the result.
_PAIR_COLUMNS = {"ref_chosen_logps": "chosen", "ref_rejected_logps": "rejected"}


def kind_of(flags: Namespace) -> Kind:
    if flags.choices or flags.choices_field:
        return "choices"
    return "pair" if flags.pair_fields else "chat" if flags.messages_field else "text"


@dataclass(frozen=True)
class ResultColumns:
    field: str
    kind: Kind
    tokens: bool
    words: bool
    top_k: bool
    has_labels: bool
    names_start: bool  # a flag names the start token

    @classmethod
    def of(cls, flags: Namespace) -> "ResultColumns":
        details = flags.tokens, flags.words, bool(flags.top_k), bool(flags.label_field)
        names_start = flags.start_token not in (None, "auto", "none")
        return cls(flags.result_field, kind_of(flags), *details, names_start)

    @property
    def names(self) -> list[str]:
        return list(self.cells({}))

    def cells(self, result: Json) -> Json:
        """Returns the added fields: the result, and then any that are taken from it."""
        sides = _PAIR_COLUMNS if self.kind == "pair" else {}
        sums = {name: result.get(side, {}).get("log_likelihood") for name, side in sides.items()}
        return {self.field: result} | sums
