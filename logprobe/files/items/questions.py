"""Builds a row's choices, and reads which of them is right."""

from argparse import Namespace

from logprobe.errors import InputError
from logprobe.files.items.fields import Fields, optional, parsed_field
from logprobe.files.items.labels import Label, Options
from logprobe.files.items.templates import as_text, texts_of, unescape
from logprobe.scoring.choice_sets import ChoiceSet, prefix_of_cells

CHOICE_FLAGS = ("choices", "wordings", "choices_field", "choices_fields")
_PROMPT_FLAGS = ("field", "template", "template_file", "messages_field", "image_field")


def has_choices(flags: Namespace) -> bool:
    return any(getattr(flags, name) for name in CHOICE_FLAGS)


def has_prompt(flags: Namespace) -> bool:
    """Without one, the choices are whole texts, as minimal pairs are, and the first is right."""
    return not flags.choices_fields or any(getattr(flags, name) for name in _PROMPT_FLAGS)


def common_choices(flags: Namespace) -> ChoiceSet | None:
    """Returns choices with the labels that all rows have, or None if each row has its own."""
    if names := flags.choices_fields:
        return ChoiceSet.of(names, flags.values, names=names)
    given = flags.choices or {label: texts for label, *texts in flags.wordings or ()}
    return ChoiceSet.of(given, flags.values) if given else None


class QuestionBuilder:
    def __init__(self, flags: Namespace) -> None:
        self._flags, self._common = flags, common_choices(flags)
        self._first_is_right = not (has_prompt(flags) or flags.label_field)
        prefix = flags.choice_prefix and unescape(flags.choice_prefix)
        self._prefix = prefix_of_cells(prefix, has_prompt(flags))
        self.differ_by_row = bool(flags.choices_field or flags.choices_fields)

    def choices(self, fields: Fields) -> ChoiceSet:
        flags = self._flags
        if self._common is not None and not self.differ_by_row:
            return self._common
        texts, names = self._options(fields).texts, flags.choices_fields
        return ChoiceSet.of(texts, flags.values, names=names, is_shared=bool(names))

    def label(self, fields: Fields) -> Label | None:
        if self._flags.label_field:
            return Label.of(optional(fields, self._flags.label_field), self._options(fields))
        return None

    def unlabelled_answer(self, fields: Fields) -> str | None:
        """Returns the option that is right where no field has labels."""
        return self._options(fields).texts[0] if self._first_is_right else None

    def _options(self, fields: Fields) -> Options:
        if names := self._flags.choices_fields:
            cells = texts_of(fields, names, "--choices-fields")
            if empty := [name for name, text in cells.items() if not text.strip()]:
                raise InputError(f"The field {empty[0]!r} is empty.")
            return Options([self._prefix + text for text in cells.values()], list(names))
        if self._common is not None:
            return Options(list(self._common.texts))
        name = self._flags.choices_field
        given, names = parsed_field(fields, name, "--choices-field"), None
        if isinstance(given, dict):  # as ARC, OpenBookQA and CommonsenseQA are published
            names, given = given.get("label"), given.get("text")
        if not (texts := _texts(given)):
            raise InputError(f"The field {name!r} is not a list of texts, or one of them is empty.")
        return Options(texts, _texts(names))


def _texts(given: object) -> list[str]:
    texts = [as_text(value) or "" for value in given] if isinstance(given, list) else []
    return texts if all(texts) else []
