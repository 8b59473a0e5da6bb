"""A row's images. Their files are opened only when the row's turn has come, since thousands of rows
may be waiting."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any
from unicodedata import normalize

from logprobe.aliases import Json
from logprobe.errors import InputError
from logprobe.files.items.fields import Fields, parsed_field
from logprobe.files.items.templates import value_of
from logprobe.files.readers.locations import Location
from logprobe.scoring.choices import Question
from logprobe.scoring.conversations import Conversation
from logprobe.scoring.images import SOURCE_KEYS, image_part
from logprobe.scoring.prompts import TextOrMessages, with_images, without_content
from logprobe.scoring.texts import Passage

Image = Location | bytes | str  # a text is a URL

_PLACE = {"type": "place of an image"}
_URL = re.compile(r"data:|[a-z][\w+.-]+://", re.IGNORECASE)
_LIST = re.compile(r"""\s*\[\s*["'{]""")
_SHOWN = 200  # characters of a path


@dataclass(frozen=True)
class WithImages:
    item: Question | Conversation | Passage
    images: list[Image]
    neutral: str | None  # what takes their place to calibrate a question

    def load(self) -> Question | Conversation:
        """Returns the item with the images in its messages. A text becomes the reply to them."""
        item = self.item
        if isinstance(item, Question):
            prompt = self._put_into(item.prompt)
            if self.neutral is None:
                return replace(item, prompt=prompt)
            filled = item.content_free  # if it is a text, the template without its fields' content
            framed = self._put_into(filled) if isinstance(filled, str) else prompt
            emptied = without_content(framed, self.neutral)
            return replace(item, prompt=prompt, content_free=emptied)
        if isinstance(item, Passage):
            reply = {"role": "assistant", "content": item.text}
            return Conversation([*self._put_into(item.context), reply], [], {})
        # Every reply is scored, so every reply must have seen them.
        end = len(item.messages) if _has_places(item.messages) else item.replies[0]
        return replace(item, messages=self._put_into(item.messages[:end]) + item.messages[end:])

    def _put_into(self, prompt: TextOrMessages) -> list[Json]:
        found = map(_found, self.images)
        if isinstance(prompt, str) or not _has_places(prompt):
            return with_images(prompt, list(found))
        parts = iter(list(map(image_part, found)))
        return _with_parts(prompt, lambda part: next(parts) if part == _PLACE else part)


def images_in(fields: Fields, name: str, folder: Location) -> list[Image]:
    """Returns the image in a field, or those of its list."""
    given = value_of(fields, name, "--image-field")
    if isinstance(given, str) and _LIST.match(given):
        given = parsed_field(fields, name, "--image-field")
    cells = given if isinstance(given, list) and given else [given]
    images = [_image(cell, folder) for cell in cells]
    if None in images:
        raise InputError(f"The field {name!r} has no image.")
    return list(filter(None, images))


def take_images(messages: Any, given: list[Image], folder: Location) -> tuple[Any, list[Image]]:
    """Returns the messages with only the places of their images, and all images in their order. A
    part that names no image, as in TRL's data sets, takes the next of those that are `given`."""
    named: list[Image | None] = []

    def take(part: Any) -> Any:
        if not (isinstance(part, dict) and part.get("type") in ("image", "image_url")):
            return part
        named.append(_image(part, folder))
        return _PLACE

    messages = _with_parts(messages, take) if isinstance(messages, list) else messages
    if named and named.count(None) != len(given):
        raise InputError(
            f"The messages have places for {named.count(None)} images, and --image-field gives "
            f"{len(given)}."
        )
    remaining = iter(given)
    return messages, [image or next(remaining) for image in named] or given


def _with_parts(messages: list[Any], change: Callable[[Any], Any]) -> list[Any]:
    return [
        message | {"content": list(map(change, message["content"]))}
        if isinstance(message, dict) and isinstance(message.get("content"), list)
        else message
        for message in messages
    ]


def _has_places(messages: list[Json]) -> bool:
    contents = (message.get("content") for message in messages)
    return any(isinstance(content, list) and _PLACE in content for content in contents)


def _image(cell: object, folder: Location) -> Image | None:
    while isinstance(cell, dict):
        cell = next(filter(None, map(cell.get, SOURCE_KEYS)), None)
    if not (cell := cell.strip() if isinstance(cell, str) else cell):
        return None
    if not isinstance(cell, str | bytes):
        raise InputError("An image is not a path, bytes or a data: URL.")
    if isinstance(cell, bytes) or _URL.match(cell):
        return cell
    return Location.of(cell) if os.path.isabs(cell) else folder / cell


def _found(image: Image) -> bytes | str:
    """Returns the image as the client takes it."""
    if not isinstance(image, Location):
        return image
    if image.remote is None:
        # A table from Windows has its separators, and macOS spells the accents in a name apart.
        posix = image.path.replace("\\", "/")
        for path in (image.path, posix, normalize("NFC", posix), normalize("NFD", posix)):
            if os.path.isfile(path):
                return path
    elif image.is_file():
        return image.read()
    raise InputError(f"There is no image file {image.name[:_SHOWN]!r}.")
