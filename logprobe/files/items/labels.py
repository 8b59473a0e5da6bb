"""Finds the option that a row's label names. A number may be an index or a text, so the whole
column is read before any row is decided."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal, InvalidOperation

from logprobe.errors import InputError, LogprobeError
from logprobe.files.items.templates import as_text
from logprobe.scoring.messages import is_empty_cell


@dataclass(frozen=True)
class Options:
    texts: list[str]
    names: list[str] = field(default_factory=list)  # such as A, B and C, if the row gives them


@dataclass(frozen=True)
class Label:
    text: str
    is_number: bool  # in a file that has types
    options: Options

    @classmethod
    def of(cls, value: object, options: Options) -> "Label | None":
        """Returns the label, or None for a row that has none."""
        if is_empty_cell(value):
            return None
        text = str(value).lower() if isinstance(value, bool) else as_text(value)
        if text is None:
            raise InputError("The label is neither a number nor a text.")
        label = cls(text, not isinstance(value, str), options)
        is_missing = text.strip() == "NA" and not label.matches  # as R writes it
        return None if is_missing or not text.strip() else label

    @property
    def number(self) -> int | None:
        try:
            value = float(self.text)  # pandas makes floats of a column with a gap
        except ValueError:
            return None
        return int(value) if value.is_integer() else None

    def counted_from(self, first: int) -> str | None:
        texts, index = self.options.texts, -1 if self.number is None else self.number - first
        return texts[index] if 0 <= index < len(texts) else None

    @property
    def matches(self) -> dict[str, str]:
        """The option that the label names as a name, an index and a text, in that priority."""
        found = {"name": self.by_name(), "index": self.counted_from(0), "text": self.by_text()}
        return {kind: option for kind, option in found.items() if option is not None}

    def by_name(self) -> str | None:
        named = dict(zip(self.options.names, self.options.texts, strict=False))
        return named.get(self.text) or (
            None if self.number is None else named.get(f"{self.number}")
        )

    def by_text(self) -> str | None:
        """Returns the option with this text. Space, case and a number's form, such as 1.0 for 1,
        count only to tell options apart."""
        keys: list[Callable[[str], object]] = [str, str.strip, lambda text: text.strip().casefold()]
        for key in (*keys, _number) if _number(self.text) is not None else keys:
            equal = {option for option in self.options.texts if key(option) == key(self.text)}
            if len(equal) == 1:
                return equal.pop()
        return None


def _number(text: str) -> Decimal | None:
    try:
        return value if (value := Decimal(text)).is_finite() else None
    except InvalidOperation:
        return None


class Labels:
    def __init__(self, kind: str | None) -> None:
        self._kind = kind
        self._seen: Counter[str] = Counter()

    def observe(self, label: Label) -> None:
        if self._kind is not None:
            return
        matches = label.matches
        if len(matches) == 1:
            self._seen[f"only {next(iter(matches))}"] += 1
        if label.is_number and len(set(matches.values())) > 1:
            self._seen["either"] += 1
        self._seen["zero"] += label.number == 0
        self._seen["past the end"] += label.number == len(label.options.texts) and not matches

    def check_unambiguous(self) -> None:
        """Raises if the observed labels do not show what their numbers mean."""
        if self._seen["past the end"] and not self._seen["zero"]:
            raise LogprobeError(
                "No label is 0 and some equal the number of options, so they seem to count from 1. "
                "Give --label-type position if they do, or --label-type index if not."
            )
        if self._seen["either"] and self._common_kind is None:
            raise LogprobeError(
                "Some labels are one option's index and another's text or name, and the others do "
                "not tell which is meant. Give --label-type index, position or text."
            )

    def right_option(self, label: Label) -> str:
        matches = label.matches
        if self._kind is not None:
            option = label.counted_from(1) if self._kind == "position" else matches.get(self._kind)
        elif self._common_kind is not None and self._common_kind in matches:
            option = matches[self._common_kind]
        else:
            option = next(iter(matches.values()), None)
            if len(set(matches.values())) > 1 and not (label.is_number or "name" in matches):
                raise InputError(
                    f"The label {label.text!r} is one option's index and another's text; "
                    "say which is meant with --label-type."
                )
        if option is None:
            raise InputError(
                f"The label {label.text[:100]!r} is not the {self._kind or 'index or text'} of "
                f"one of the {len(label.options.texts)} options."
            )
        return option

    @property
    def _common_kind(self) -> str | None:
        """The kind of all labels that can be read in only one way."""
        kinds = [kind for kind in ("name", "index", "text") if self._seen[f"only {kind}"]]
        return kinds[0] if len(kinds) == 1 else None
