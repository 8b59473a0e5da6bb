"""Builds the item to score from a row's fields, as the flags say."""

import re
import unicodedata
from argparse import Namespace
from contextlib import suppress

import numpy as np

from logprobe.errors import EmptyTextError, InputError, LogprobeError
from logprobe.files.items.fields import (
    Fields,
    chat_fields,
    optional,
    parsed_field,
    with_plain_numbers,
)
from logprobe.files.items.images import WithImages, images_in, take_images
from logprobe.files.items.questions import QuestionBuilder, has_choices
from logprobe.files.items.templates import fill, names_in, texts_of, value_of
from logprobe.files.readers.locations import Location
from logprobe.files.readers.records import Number, cell_text, is_integers
from logprobe.scoring.choices import Question
from logprobe.scoring.conversations import Conversation
from logprobe.scoring.messages import read_messages, read_tools, read_variables
from logprobe.scoring.pairs import Pair
from logprobe.scoring.prompts import without_content
from logprobe.scoring.texts import Passage, Tokens

Item = Passage | Tokens | Question | Conversation | Pair | WithImages

_NO_GROUP = "(no value)"
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")


class ItemBuilder:
    def __init__(self, flags: Namespace, folder: Location | None = None) -> None:
        """The paths of images count from `folder`, or else from the current one."""
        self._flags, self._folder = flags, folder or Location.of("")
        self.label_field: str | None = flags.label_field
        self.group_field: str | None = flags.group_by
        self.questions = QuestionBuilder(flags) if has_choices(flags) else None
        self._text_names = (
            [] if flags.choices_fields and not flags.field else [flags.field or "text"]
        )
        if flags.template is not None:
            self._text_names = names_in(flags.template)
        if not (self._text_names or flags.choices_fields or flags.image_field):
            raise LogprobeError("--template needs a field in braces, such as {text}.")
        self._context_names = names_in(flags.context or "")
        self._content_free = None
        # Beside an image, a text with no template is the question, and no content.
        if flags.calibrate is not None and (flags.template is not None or not flags.image_field):
            if not (self._text_names or flags.messages_field or flags.image_field):
                raise LogprobeError("--calibrate needs a field in --template to take the place of.")
            self._content_free = self._filled(dict.fromkeys(self._text_names, flags.calibrate))

    @property
    def names(self) -> list[str]:
        """The fields that every row needs."""
        flags = self._flags
        whole = flags.messages_field or flags.ids_field
        scored = [whole] if whole else flags.pair_fields or self._text_names
        options = flags.choices_fields or [flags.choices_field]
        others = (*options, flags.label_field, flags.image_field, flags.group_by)
        return list(dict.fromkeys([*scored, *self._context_names, *filter(None, others)]))

    @property
    def optional_names(self) -> list[str]:
        return ["prompt"] if self._flags.pair_fields else []

    def item(self, fields: Fields) -> Item:
        flags = self._flags
        if flags.ids_field:
            return _tokens(parsed_field(fields, flags.ids_field, "--ids-field"), flags.ids_field)
        if flags.pair_fields:
            return self._pair(fields)
        images = images_in(fields, flags.image_field, self._folder) if flags.image_field else []
        item: Question | Conversation | Passage
        if flags.messages_field:
            given = parsed_field(fields, flags.messages_field, "--messages-field")
            messages, images = take_images(given, images, self._folder)
            item = self._chat(with_plain_numbers(messages), fields)
        elif self.questions is not None:
            item = Question(self._text(fields), self.questions.choices(fields), self._content_free)
        else:
            text, values = self._text(fields), texts_of(fields, self._context_names, "--context")
            item = Passage(text, fill(flags.context or "", values))
        return WithImages(item, images, flags.calibrate) if images else item

    def group(self, fields: Fields) -> str | None:
        """Returns the name of the row's group, or None if the rows are not grouped. Names that look
        alike are one."""
        if self.group_field is None:
            return None
        with suppress(InputError):
            name = cell_text(value_of(fields, self.group_field, "--group-by")) or ""
            return unicodedata.normalize("NFC", name.strip()) or _NO_GROUP
        return _NO_GROUP

    def _text(self, fields: Fields) -> str:
        values = texts_of(fields, self._text_names, "--field")
        if values and not any(value.strip() for value in values.values()):
            raise EmptyTextError("The text is empty.")
        return self._filled(values)

    def _filled(self, values: dict[str, str]) -> str:
        pattern = self._flags.template
        return "".join(values.values()) if pattern is None else fill(pattern, values)

    def _chat(self, given: object, fields: Fields) -> Question | Conversation:
        tools, variables = chat_fields(fields)
        if self.questions is None:
            return Conversation.of(given, tools, variables)
        if read_tools(tools, is_padded=False):
            raise InputError("The row has `tools`, and choices are not scored after any.")
        messages, neutral = read_messages(given), self._flags.calibrate
        emptied = None if neutral is None else without_content(messages, neutral)
        return Question(
            messages, self.questions.choices(fields), emptied, read_variables(variables)
        )

    def _pair(self, fields: Fields) -> Pair:
        sides = [_text_or_messages(fields, name) for name in self._flags.pair_fields]
        prompt: object = None
        if (context := self._flags.context) is not None:
            prompt = fill(context, texts_of(fields, self._context_names, "--context"))
            if not isinstance(sides[0], str):
                raise InputError("--context is a text, and the pair are messages.")
        elif optional(fields, "prompt") is not None:
            prompt = _text_or_messages(fields, "prompt")
        return Pair.of(prompt, sides[0], sides[1], *chat_fields(fields))


def _text_or_messages(fields: Fields, name: str) -> object:
    value = value_of(fields, name, "--pair-fields")
    if isinstance(value, list) or (isinstance(value, str) and _MESSAGES.match(value)):
        return with_plain_numbers(parsed_field(fields, name, "--pair-fields"))
    return texts_of(fields, [name], "--pair-fields")[name]


def _tokens(given: object, name: str) -> Tokens:
    with suppress(ValueError, OverflowError):
        if isinstance(given, list) and not is_integers(given):
            given = [int(value.literal) if isinstance(value, Number) else value for value in given]
        if is_integers(given):
            return Tokens(np.array(given, np.int64))
    raise InputError(f"The field {name!r} is not a list of token ids, or is empty.")
