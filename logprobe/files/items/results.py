"""What a run adds to each row."""

from argparse import Namespace
from dataclasses import dataclass
from typing import Literal

from logprobe.aliases import Json
from logprobe.files.items.questions import common_choices, has_choices, has_prompt
from logprobe.results.rows import TOKEN_COLUMNS, WORD_COLUMNS, token_rows, word_rows

Kind = Literal["text", "chat", "choices", "pair"]

VIEWS = ("entropy", "variance", "rank")
# TRL reads a pair's sums from these columns, so they stand beside the result.
_PAIR_COLUMNS = {"ref_chosen_logps": "chosen", "ref_rejected_logps": "rejected"}


def kind_of(flags: Namespace) -> Kind:
    if has_choices(flags):
        return "choices"
    is_chat = flags.messages_field or flags.image_field
    return "pair" if flags.pair_fields else "chat" if is_chat else "text"


@dataclass(frozen=True)
class ResultColumns:
    field: str
    kind: Kind
    rows: Literal["words", "tokens"] | None  # what has a row, in place of the input's rows
    tokens: bool
    words: bool
    views: tuple[str, ...]
    top_k: bool
    min_k: bool
    shares: tuple[str, ...]  # the key of each label's share
    has_wordings: bool
    has_values: bool
    has_labels: bool
    names_start: bool  # a flag names the start token

    @classmethod
    def of(cls, flags: Namespace) -> "ResultColumns":
        choices = common_choices(flags)
        return cls(
            field=flags.result_field,
            kind=kind_of(flags),
            rows=flags.rows,
            tokens=flags.tokens,
            words=flags.words,
            views=tuple(name for name in VIEWS if getattr(flags, name)),
            top_k=bool(flags.top_k),
            min_k=bool(flags.min_k),
            shares=() if choices is None else tuple(choices.columns),
            has_wordings=bool(flags.wordings),
            has_values=bool(flags.values),
            has_labels=bool(flags.label_field) or not has_prompt(flags),
            names_start=flags.start_token not in (None, "auto", "none"),
        )

    @property
    def names(self) -> list[str]:
        return list(self.cells({}))

    @property
    def row_keys(self) -> list[str]:
        """The keys of a word's or a token's row."""
        if self.rows == "words":
            return [*WORD_COLUMNS, "error", "line"]
        further = {"top_logprobs": self.top_k, "message": self.kind == "chat"}
        return [*TOKEN_COLUMNS, *self.views, *filter(further.get, further), "error", "line"]

    def cells(self, result: Json) -> Json:
        """Returns the added fields: the result, and then any that are taken from it."""
        sides = _PAIR_COLUMNS if self.kind == "pair" else {}
        sums = {name: result.get(side, {}).get("log_likelihood") for name, side in sides.items()}
        return {self.field: result} | sums

    def split(self, result: Json) -> list[Json]:
        """Returns the results of the rows that an input's row becomes. It keeps at least one."""
        if self.rows is None or "error" in result:
            return [result]
        rows = word_rows(result) if self.rows == "words" else token_rows(result)
        return [row | {"line": result["line"]} for row in rows or [{}]]
