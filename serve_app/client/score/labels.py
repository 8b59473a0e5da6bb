"""Which option a row's label names. A number may be an index or a text, so the whole column is
looked at before any row is decided."""

from collections import Counter
from dataclasses import dataclass, field

from serve_app.client.errors import InputError, LogprobeError
from serve_app.client.score.templates import as_text


@dataclass(frozen=True)
class Options:
    texts: list[str]
    names: list[str] = field(default_factory=list)  # such as A, B and C, if the row gives them


@dataclass(frozen=True)
class Label:
    spelling: str
    is_number: bool  # in a file that has types
    options: Options

    @classmethod
    def of(cls, value: object, options: Options) -> "Label":
        spelling = str(value).lower() if isinstance(value, bool) else as_text(value)
        if spelling is None or not spelling.strip():
            raise InputError("The label is empty, or neither a number nor a text.")
        return cls(spelling, not isinstance(value, str), options)

    @property
    def number(self) -> int | None:
        try:
            value = float(self.spelling)  # pandas makes floats of a column with a gap
        except ValueError:
            return None
        return int(value) if value.is_integer() else None

    def counted_from(self, first: int) -> str | None:
        texts, place = self.options.texts, -1 if self.number is None else self.number - first
        return texts[place] if 0 <= place < len(texts) else None

    def by_name(self) -> str | None:
        return dict(zip(self.options.names, self.options.texts, strict=False)).get(self.spelling)

    def by_text(self) -> str | None:
        """White space and letter case count only where they tell options apart."""
        for plain in (str, str.strip, lambda text: text.strip().casefold()):
            matches = {text for text in self.options.texts if plain(text) == plain(self.spelling)}
            if len(matches) == 1:
                return matches.pop()
        return None


class Labels:
    def __init__(self, kind: str | None) -> None:
        self._kind = kind
        self._seen: Counter[str] = Counter()

    def survey(self, label: Label) -> None:
        if self._kind is None and label.by_name() is None:
            index, text = label.counted_from(0), label.by_text()
            self._seen["only index"] += index is not None and text is None
            self._seen["only text"] += text is not None and index is None
            self._seen["either"] += label.is_number and None not in (index, text) and index != text
            self._seen["zero"] += label.number == 0
            self._seen["past the end"] += label.number == len(label.options.texts) and text is None

    def settle(self) -> list[str]:
        """After the survey. Returns notes on what was assumed."""
        if self._seen["past the end"] and not self._seen["zero"]:
            raise LogprobeError(
                "No label is 0 and some equal the number of options, so they seem to count from 1. "
                "Give --label-type position if they do, or --label-type index if not."
            )
        if self._seen["either"] and self._usual is None:
            return ["Taking labels as indexes, though some are options' texts; see --label-type."]
        return []

    def right_option(self, label: Label) -> str:
        index, text = label.counted_from(0), label.by_text()
        readings = {"index": index, "position": label.counted_from(1), "text": text}
        if self._kind is not None:
            option = readings[self._kind]
        elif (option := label.by_name()) is None:
            option = index or text
            if index and text and index != text:
                if self._usual is None and not label.is_number:
                    raise InputError(
                        f"The label {label.spelling!r} is one option's index and another's text; "
                        "say which is meant with --label-type."
                    )
                option = readings[self._usual or "index"]
        if option is None:
            raise InputError(
                f"The label {label.spelling[:100]!r} is not the {self._kind or 'index or text'} of "
                f"one of the {len(label.options.texts)} options."
            )
        return option

    @property
    def _usual(self) -> str | None:
        """The kind of all labels that can be read in only one way."""
        kinds = [kind for kind in ("index", "text") if self._seen[f"only {kind}"]]
        return kinds[0] if len(kinds) == 1 else None
