"""A question's choices: their names, the wordings that stand for each, and their values."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from numbers import Real
from typing import Any, Self

from logprobe.aliases import Json
from logprobe.errors import InputError

Choices = Sequence[str] | Mapping[Any, str | Sequence[str]]
Values = Sequence[float] | Mapping[Any, float]


@dataclass(frozen=True)
class ChoiceSet:
    """The first three have an entry for each choice. Equal texts in a list share a name, and are
    one label."""

    texts: tuple[str, ...]  # as given, or for labels with wordings their names
    names: tuple[str, ...]
    wordings: tuple[tuple[str, ...], ...]
    values: dict[str, float] | None
    has_wordings: bool
    has_columns: bool

    @classmethod
    def of(
        cls,
        choices: Choices,
        values: Values | None = None,
        *,
        names: Iterable[Any] | None = None,
        is_shared: bool = True,
    ) -> Self:
        """`choices` are texts, or map each label's name to its wordings. `names` are for texts.
        Unnamed texts that only one question has get no columns, as each would have its own."""
        if isinstance(choices, Mapping):
            texts = found = _given_names(choices)
            lists = ([own] if isinstance(own, str) else own for own in choices.values())
            wordings = tuple(tuple(dict.fromkeys(own)) for own in lists)
            if (twice := _repeated(chain.from_iterable(wordings))) is not None:
                raise InputError(f"{twice!r} is a wording of two labels.")
        else:
            texts, wordings = tuple(choices), tuple((text,) for text in choices)
            found = _names_of(texts) if names is None else _given_names(names)
        if not (wordings and all(own and all(own) for own in wordings)):
            raise InputError("There is no choice, or an empty one.")
        has_wordings = isinstance(choices, Mapping)
        has_columns = is_shared or has_wordings or names is not None
        return cls(texts, found, wordings, _by_name(values, found), has_wordings, has_columns)

    @cached_property
    def labels(self) -> dict[str, tuple[str, ...]]:
        """Each label's wordings, by its name."""
        return dict(zip(self.names, self.wordings, strict=True))

    @cached_property
    def distinct(self) -> list[str]:
        """The texts to score."""
        return list(dict.fromkeys(chain.from_iterable(self.wordings)))

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return tuple(f"p_{name}" for name in self.labels) if self.has_columns else ()

    @property
    def is_exclusive(self) -> bool:
        """Whether a reply counts only for the longest wording that it begins with. Probabilities
        that are added up must not overlap."""
        return self.has_wordings or self.values is not None

    def label_keys(self, answer: Json) -> Json:
        """Returns the keys that an answer's JSON leads with, from its `choices`."""
        shares = [choice["relative_prob"] for choice in answer["choices"]]
        best, by_name = answer["best_index"], dict(zip(self.names, shares, strict=True))
        keys = {"label": self.names[best], "confidence": shares[best]}
        columns = dict(zip(self.columns, by_name.values(), strict=False))
        return keys | {"total_prob": answer["total_prob"]} | columns


def prefix_of_cells(given: str | None, has_prompt: bool) -> str:
    """Returns what goes before each choice from a table's columns. By default a whole text gets a
    space, as in lm-evaluation-harness's BLiMP."""
    return ("" if has_prompt else " ") if given is None else given


def _repeated(texts: Iterable[str]) -> str | None:
    return next((text for text, count in Counter(texts).items() if count > 1), None)


def _names_of(texts: tuple[str, ...]) -> tuple[str, ...]:
    """Names each text by itself without its spaces. One that only they set apart is quoted."""
    counts = Counter(text.strip() for text in set(texts))
    names = {}
    for text in texts:
        bare = text.strip()
        names[text] = bare if bare == text or (bare and counts[bare] == 1) else repr(text)
    if (twice := _repeated(names.values())) is not None:
        raise InputError(f"Two choices would have the name {twice!r}.")
    return tuple(names[text] for text in texts)


def _given_names(given: Iterable[Any]) -> tuple[str, ...]:
    names = tuple(str(name).strip() for name in given)
    if not all(names):
        raise InputError("A label's name is empty.")
    if (twice := _repeated(names)) is not None:
        raise InputError(f"Two labels have the name {twice!r}.")
    return names


def _by_name(values: Values | None, names: tuple[str, ...]) -> dict[str, float] | None:
    if values is None:
        return None
    if isinstance(values, Mapping):
        named = dict(zip(_given_names(values), values.values(), strict=True))
        if named.keys() != set(names):
            raise InputError(f"`values` must have the labels' names: {', '.join(names)[:200]}.")
        values = [named[name] for name in names]
    if len(values) != len(names):
        raise InputError(f"There are {len(names)} choices and {len(values)} `values`.")
    if not all(isinstance(value, Real) and math.isfinite(value) for value in values):
        raise InputError("`values` must be finite numbers.")
    found = dict(zip(names, map(float, values), strict=True))
    if [found[name] for name in names] != list(map(float, values)):
        raise InputError("Two equal choices have different `values`.")
    return found
