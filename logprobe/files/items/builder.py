"""Builds the item to score from a row's fields, as the flags say."""

import ast
import re
from argparse import Namespace
from contextlib import suppress
from typing import Any

import numpy as np
import orjson

from logprobe.errors import EmptyTextError, InputError, LogprobeError
from logprobe.files.items.labels import Label, Options
from logprobe.files.items.templates import as_text, fill, names_in, texts_of, value_of
from logprobe.files.readers.formats import CHAT_FIELDS
from logprobe.files.readers.records import Number, dump_json, is_integers, load_json
from logprobe.files.readers.tables import name_key
from logprobe.scoring.choice_sets import ChoiceSet
from logprobe.scoring.choices import Question
from logprobe.scoring.conversations import Conversation
from logprobe.scoring.pairs import Pair
from logprobe.scoring.texts import Passage, Tokens

Fields = dict[str, Any]
Item = Passage | Tokens | Question | Conversation | Pair

_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")


class ItemBuilder:
    def __init__(self, flags: Namespace) -> None:
        self._flags = flags
        self.choices_field: str | None = flags.choices_field
        self.label_field: str | None = flags.label_field
        self._text_names = [flags.field or "text"]
        if flags.template is not None:
            self._text_names = names_in(flags.template)
        if not self._text_names:
            raise LogprobeError("--template needs a field in braces, such as {text}.")
        self._context_names = names_in(flags.context or "")

    @property
    def names(self) -> list[str]:
        """The fields that every row needs."""
        flags = self._flags
        if name := flags.messages_field or flags.ids_field:
            return [name]
        if flags.pair_fields:
            return list(dict.fromkeys([*flags.pair_fields, *self._context_names]))
        others = filter(None, (flags.choices_field, flags.label_field))
        return list(dict.fromkeys([*self._text_names, *self._context_names, *others]))

    @property
    def optional_names(self) -> list[str]:
        return ["prompt"] if self._flags.pair_fields else []

    def item(self, fields: Fields) -> Item:
        flags = self._flags
        if flags.messages_field:
            messages = _parsed_field(fields, flags.messages_field, "--messages-field")
            extras = (_chat_field(fields, name) for name in CHAT_FIELDS)
            return Conversation.of(*map(_with_plain_numbers, (messages, *extras)))
        if flags.ids_field:
            return _tokens(_parsed_field(fields, flags.ids_field, "--ids-field"), flags.ids_field)
        if flags.pair_fields:
            return self._pair(fields)
        if flags.choices or flags.choices_field:
            return Question(
                self._text(fields), ChoiceSet.of(self._options(fields).texts, is_shared=False)
            )
        text, values = self._text(fields), texts_of(fields, self._context_names, "--context")
        return Passage(text, fill(flags.context or "", values))

    def label(self, fields: Fields) -> Label | None:
        if self.label_field:
            return Label.of(_optional(fields, self.label_field), self._options(fields))
        return None

    def _text(self, fields: Fields) -> str:
        values = texts_of(fields, self._text_names, "--field")
        if not any(value.strip() for value in values.values()):
            raise EmptyTextError("The text is empty.")
        pattern = self._flags.template
        return values[self._text_names[0]] if pattern is None else fill(pattern, values)

    def _pair(self, fields: Fields) -> Pair:
        sides = [_text_or_messages(fields, name) for name in self._flags.pair_fields]
        prompt: object = None
        if (context := self._flags.context) is not None:
            prompt = fill(context, texts_of(fields, self._context_names, "--context"))
            if not isinstance(sides[0], str):
                raise InputError("--context is a text, and the pair are messages.")
        elif _optional(fields, "prompt") is not None:
            prompt = _text_or_messages(fields, "prompt")
        tools, variables = (_with_plain_numbers(_chat_field(fields, name)) for name in CHAT_FIELDS)
        return Pair.of(prompt, sides[0], sides[1], tools, variables)

    def _options(self, fields: Fields) -> Options:
        if not (name := self._flags.choices_field):
            return Options(self._flags.choices)
        given, names = _parsed_field(fields, name, "--choices-field"), None
        if isinstance(given, dict):  # as ARC, OpenBookQA and CommonsenseQA are published
            names, given = given.get("label"), given.get("text")
        if not (texts := _texts(given)):
            raise InputError(f"The field {name!r} is not a list of texts, or one of them is empty.")
        return Options(texts, _texts(names))


def has_field(fields: Fields, name: str) -> bool:
    return name_key(name) in map(name_key, fields)


def _optional(fields: Fields, name: str) -> Any:
    return value_of(fields, name, "--help") if has_field(fields, name) else None


def _chat_field(fields: Fields, name: str) -> Any:
    """Returns an optional field. JSON text stays text, which shows that Arrow has not padded it."""
    value = _optional(fields, name)
    is_python = isinstance(value, str) and value.lstrip("[").startswith("{'")
    return _parsed_field(fields, name, "--help") if is_python else value


def _text_or_messages(fields: Fields, name: str) -> object:
    value = value_of(fields, name, "--pair-fields")
    if isinstance(value, list) or (isinstance(value, str) and _MESSAGES.match(value)):
        return _with_plain_numbers(_parsed_field(fields, name, "--pair-fields"))
    return texts_of(fields, [name], "--pair-fields")[name]


def _tokens(given: object, name: str) -> Tokens:
    with suppress(ValueError, OverflowError):
        if isinstance(given, list) and not is_integers(given):
            given = [int(value.literal) if isinstance(value, Number) else value for value in given]
        if is_integers(given):
            return Tokens(np.array(given, np.int64))
    raise InputError(f"The field {name!r} is not a list of token ids, or is empty.")


def _with_plain_numbers(value: object) -> object:
    try:
        return orjson.loads(dump_json(value))
    except ValueError as error:
        raise InputError("A message holds a number that is too large.") from error


def _texts(given: object) -> list[str]:
    texts = [as_text(value) or "" for value in given] if isinstance(given, list) else []
    return texts if all(texts) else []


def _parsed_field(fields: Fields, name: str, flag: str) -> Any:
    """Returns a field's list or object. A cell has it as JSON, or from pandas as Python."""
    if not isinstance(value := value_of(fields, name, flag), str):
        return value
    with suppress(ValueError, RecursionError, orjson.JSONEncodeError):
        return load_json(value)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        # Only an exact repr, since Python would read numpy's ['a' 'b'] as ['ab'].
        if repr(parsed := ast.literal_eval(value.strip())) == value.strip():
            return load_json(dump_json(parsed).decode())
    raise InputError(f'The field {name!r} is not a list in JSON, such as ["a", "b"].')
