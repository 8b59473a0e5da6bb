"""Makes the items to score from the arguments of the Python client."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from logprobe.aliases import Json
from logprobe.arguments import Shared, as_list, read_each, read_text
from logprobe.errors import InputError
from logprobe.scoring.choice_sets import ChoiceSet
from logprobe.scoring.choices import Question
from logprobe.scoring.extracting import Request
from logprobe.scoring.images import image_part, is_image, names_image_file
from logprobe.scoring.messages import read_messages
from logprobe.scoring.prompts import (
    TextOrMessages,
    as_chat,
    images_in,
    with_images,
    without_content,
)
from logprobe.scoring.reranking import Document
from logprobe.scoring.sampling import Prompt, are_ids
from logprobe.scoring.texts import Passage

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


def choices_in(given: Any, values: object) -> Shared | list[Any]:
    """Tells the choices of all prompts from a list or a data frame with those of each."""
    if hasattr(given, "iloc") and hasattr(given, "columns"):
        rows = given.to_numpy(dtype=object).tolist()
        return read_each(
            zip(rows), "choices.iloc", lambda row: _choice_set(row, values, names=given.columns)
        )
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


def listed(given: Any, name: str) -> list[Any]:
    """Returns a list. Arrays and tensors of ids give Python's numbers."""
    return as_list(given.tolist() if hasattr(given, "tolist") else given, name)


def read_passage(text: object, context: object) -> Passage:
    passage = Passage(read_text(text), read_text(context))
    if not passage.text:
        raise InputError("The text is empty.")
    return passage


def read_prompt(given: object, images: object, seed: int | None) -> Prompt:
    """Reads a prompt to sample from."""
    if not isinstance(given, str) and isinstance(given, Iterable) and not is_image(given):
        if not (given := listed(given, "prompt")):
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
class QuestionReader:
    template: str | None
    calibrate: str | None
    variables: Json  # of the chat template
    has_instruction: bool  # a system message or a prefill

    def __post_init__(self) -> None:
        try:
            shows_text = self._filled("a") != self._filled("b")
        except (LookupError, ValueError, AttributeError, TypeError):
            shows_text = False
        if not shows_text:
            raise InputError("`template` needs `{text}` and no other field; double other braces.")

    def read(self, given: object, choices: ChoiceSet, images: object) -> Question:
        text = _text_or_messages(given)
        if self.template is not None and not isinstance(text, str):
            raise InputError("`template` is for texts, not for messages.")
        prompt = _with_any_images(self._filled(text) if isinstance(text, str) else text, images)
        if self.calibrate is None:
            return Question(prompt, choices, None, self.variables)
        messages = as_chat(prompt)
        has_task = self.template or self.has_instruction or messages[1:] or images_in(messages)
        if not has_task:
            raise InputError(_NO_TASK)
        empty: TextOrMessages = prompt
        if isinstance(prompt, str) or self.template is not None:
            empty = _with_any_images(self._filled(self.calibrate), images)
        if not isinstance(empty, str):
            empty = without_content(empty, self.calibrate)
        return Question(prompt, choices, empty, self.variables)

    def _filled(self, text: str) -> str:
        return text if self.template is None else self.template.format(text=text)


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

    values = values if isinstance(values, Mapping | None) else listed(values, "values")
    if not isinstance(given, Mapping):
        return ChoiceSet.of(texts(given, "choices"), values, **options)
    wordings = {
        name: texts([own] if isinstance(own, str) else own, f"choices[{name!r}]")
        for name, own in given.items()
    }
    return ChoiceSet.of(wordings, values, **options)
