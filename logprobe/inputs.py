"""Makes the items to score from the arguments of the Python client."""

import math
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from string import Formatter
from typing import Any

from logprobe.aliases import Json
from logprobe.arguments import Shared, as_list, read_each, read_text, zip_arguments
from logprobe.errors import InputError
from logprobe.scoring.choice_sets import ChoiceSet, prefix_of_cells
from logprobe.scoring.choices import Question
from logprobe.scoring.extracting import Request
from logprobe.scoring.images import image_part, is_image, names_image_file
from logprobe.scoring.messages import has_padding, read_messages
from logprobe.scoring.prompts import (
    TextOrMessages,
    as_chat,
    images_in,
    with_images,
    without_content,
)
from logprobe.scoring.reranking import Document
from logprobe.scoring.sampling import Prompt, are_ids, seed_of
from logprobe.scoring.texts import Passage

_NO_FIELD = (
    "`template` needs `{text}` and no other field, or a data frame as `prompt` with a column for "
    "each field; double other braces."
)
_NO_TASK = (
    "`calibrate` takes the place of each text, which would leave nothing of the task. Give the "
    "words around the texts as `template`, such as 'Review: {text}\\nSentiment:', or as `system`."
)

_NAME_RANKED = "A document that is a str is ranked as text. For an image file, give a pathlib.Path."


def are_messages(given: list[Any]) -> bool:
    return bool(given) and isinstance(given[0], Mapping)


def prompts_in(given: object, name: str) -> Shared | list[Any]:
    """Tells one text or conversation from a list of them."""
    if isinstance(given, str):
        return Shared(given)
    if is_image(given):
        raise InputError(f"`{name}` is an image; give that as `image`, or in a message.")
    return Shared(each) if are_messages(each := as_list(given, name)) else each


def images_for(given: object) -> Shared | list[Any]:
    """Tells one image from a list with an image, or a list of them, for each prompt."""
    if given is None:
        return Shared([])
    if isinstance(given, str | Mapping) or is_image(given) or not isinstance(given, Iterable):
        return Shared([image_part(given)])
    return as_list(given, "image")


def choices_in(
    given: Any, values: object, prefix: str | None, has_prompt: bool
) -> Shared | list[Any]:
    """Tells the choices of all prompts from a list or a data frame with those of each."""
    if _is_frame(given):
        before = prefix_of_cells(prefix, has_prompt)

        def read_row(row: list[Any]) -> ChoiceSet:
            cells = [before + cell if isinstance(cell, str) and cell else cell for cell in row]
            return _choice_set(cells, values, names=given.columns)

        return read_each(zip(given.to_numpy(dtype=object).tolist()), "choices.iloc", read_row)
    if prefix is not None:
        raise InputError("`choice_prefix` needs a data frame as `choices`.")
    if isinstance(given, Mapping):
        return Shared(_choice_set(given, values))
    each = as_list(given, "choices")
    if any(isinstance(own, Iterable) and not isinstance(own, str) for own in each):
        name = "choices.iloc" if hasattr(given, "iloc") else "choices"
        return read_each(zip(each), name, lambda own: _choice_set(own, values, is_shared=False))
    return Shared(_choice_set(each, values))


def per_chat(given: object, name: str) -> Shared | list[Any]:
    """Tells a value for all conversations from a list with one for each."""
    if isinstance(given, str | Mapping | None):
        return Shared(given)
    values = as_list(given, name)
    return Shared(values) if name == "tools" and (not values or are_messages(values)) else values


def _listed(given: Any, name: str) -> list[Any]:
    """Returns a list. Arrays and tensors of ids give Python's numbers."""
    return as_list(given.tolist() if hasattr(given, "tolist") else given, name)


def read_passage(text: object, context: object) -> Passage:
    passage = Passage(read_text(text), read_text(context))
    if not passage.text:
        raise InputError("The text is empty.")
    return passage


def read_prompts(prompts: object, image: object, seed: int | None) -> tuple[list[Prompt], bool]:
    """Returns the prompts to sample from, and whether Arrow has padded their messages."""
    given: Any = prompts if isinstance(prompts, str) else _listed(prompts, "prompts")
    is_one = isinstance(given, str) or are_messages(given) or (given and are_ids(given))
    rows = zip_arguments(prompts=Shared(given) if is_one else given, image=images_for(image))
    seeded = [(*row, seed_of(seed, position)) for position, row in enumerate(rows)]
    items = read_each(seeded, "prompts", _read_prompt)
    if len({item.messages is None for item in items}) > 1:
        raise InputError("`prompts` mixes conversations with texts or ids.")
    pairs = zip(rows, items, strict=True)
    return items, any(has_padding(row[0]) for row, item in pairs if item.messages)


def _read_prompt(given: object, images: object, seed: int | None) -> Prompt:
    if not isinstance(given, str) and isinstance(given, Iterable) and not is_image(given):
        if not (given := _listed(given, "prompt")):
            raise InputError("It has neither an id nor a message.")
        if are_ids(given):
            if _has_images(images):
                raise InputError("An image goes with a text or messages, not with ids.")
            return Prompt(list(map(int, given)), seed=seed)
    prompt = _with_any_images(_text_or_messages(given), images)
    return Prompt(prompt, seed=seed) if isinstance(prompt, str) else Prompt(None, prompt, seed)


def read_request(system: str | None, given: object, images: object) -> Request:
    """Reads a text or messages that ask for a reply."""
    return Request(as_chat(_with_any_images(_text_or_messages(given), images), system))


def read_document(index: int, given: object) -> Document:
    if names_image_file(given):
        warnings.warn(_NAME_RANKED, stacklevel=1)
    is_picture = is_image(given) or isinstance(given, Mapping)
    return Document(index, given, image_part(given) if is_picture else read_text(given))


@dataclass(frozen=True)
class _Cells:
    texts: tuple[str, ...]  # of one row, for each of a template's fields


@dataclass(frozen=True)
class QuestionReader:
    template: str | None
    calibrate: str | None
    variables: Json  # of the chat template
    has_instruction: bool  # a system message or a prefill

    @cached_property
    def _fields(self) -> list[str]:
        with suppress(LookupError, ValueError, AttributeError, TypeError):
            parts = Formatter().parse("{text}" if self.template is None else self.template)
            names = list(dict.fromkeys(name for _, name, _, _ in parts if name is not None))
            if self._filled(dict.fromkeys(names, "a")) != self._filled(dict.fromkeys(names, "b")):
                return names
        raise InputError(_NO_FIELD)

    def prompts_in(self, given: Any) -> Shared | list[Any]:
        """Tells one prompt from a list, or from a data frame whose columns fill the template."""
        if self.template is None or not _is_frame(given):
            if self._fields != ["text"]:
                raise InputError(_NO_FIELD)
            return prompts_in(given, "prompt")
        if missing := [name for name in self._fields if list(given.columns).count(name) != 1]:
            raise InputError(f"`prompt` must have one column {missing[0]!r}, for `template`.")
        rows = zip(*(given[name].to_numpy() for name in self._fields), strict=True)
        return read_each(rows, "prompt.iloc", lambda *row: _Cells(tuple(map(_cell_text, row))))

    def read(self, given: object, choices: ChoiceSet, images: object) -> Question:
        if isinstance(given, _Cells):
            text: TextOrMessages = self._filled(dict(zip(self._fields, given.texts, strict=True)))
        elif isinstance(text := _text_or_messages(given), str):
            text = self._filled({"text": text})
        elif self.template is not None:
            raise InputError("`template` is for texts, not for messages.")
        prompt = _with_any_images(text, images)
        if self.calibrate is None:
            return Question(prompt, choices, None, self.variables)
        messages = as_chat(prompt)
        has_task = self.template or self.has_instruction or messages[1:] or images_in(messages)
        if not has_task:
            raise InputError(_NO_TASK)
        empty: TextOrMessages = prompt
        if isinstance(prompt, str) or self.template is not None:
            neutral = dict.fromkeys(self._fields, self.calibrate)
            empty = _with_any_images(self._filled(neutral), images)
        if not isinstance(empty, str):
            empty = without_content(empty, self.calibrate)
        return Question(prompt, choices, empty, self.variables)

    def _filled(self, texts: dict[str, str]) -> str:
        return texts["text"] if self.template is None else self.template.format_map(texts)


def _is_frame(given: object) -> bool:
    return hasattr(given, "iloc") and hasattr(given, "columns")


def _cell_text(cell: object) -> str:
    is_number = isinstance(cell, Real) and not isinstance(cell, bool) and math.isfinite(cell)
    return str(cell) if is_number else read_text(cell)


def _text_or_messages(given: object) -> TextOrMessages:
    if is_image(given):
        raise InputError("It is an image; give that as `image`, or in a message.")
    is_text = isinstance(given, str) or not isinstance(given, Iterable)
    return read_text(given) if is_text else read_messages(given)


def _has_images(images: object) -> bool:
    return not isinstance(images, list | tuple) or bool(images)


def _with_any_images(prompt: TextOrMessages, images: object) -> TextOrMessages:
    return with_images(prompt, images) if _has_images(images) else prompt


def _choice_set(given: object, values: Any, **options: Any) -> ChoiceSet:
    def texts(own: object, name: str) -> list[str]:
        return read_each(zip(as_list(own, name)), name, read_text)

    values = values if isinstance(values, Mapping | None) else _listed(values, "values")
    if not isinstance(given, Mapping):
        return ChoiceSet.of(texts(given, "choices"), values, **options)
    wordings = {
        name: texts([own] if isinstance(own, str) else own, f"choices[{name!r}]")
        for name, own in given.items()
    }
    return ChoiceSet.of(wordings, values, **options)
