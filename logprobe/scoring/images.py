"""Reads images from the forms in which people have them, as parts of a message."""

import io
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from logprobe.aliases import Json
from logprobe.errors import InputError
from logprobe.transport.images import Image

# The keys under which OpenAI, transformers and datasets hold an image.
SOURCE_KEYS = ("image_url", "image", "url", "bytes", "path")

_BinaryFile = io.BufferedIOBase | io.RawIOBase
_EXTENSIONS = (".png", ".jpg", ".jpeg", ".webp", ".gif")
_ADDRESS = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
# A batch has 32,768 characters, so it holds up to 8 images and 16 MiB of them.
_LEAST_WEIGHT, _BYTES_PER_CHARACTER = 4000, 512


def is_image(given: object) -> bool:
    """Whether it is a path, bytes, a binary file or a PIL image. A `str` may as well be a text."""
    is_file = isinstance(given, os.PathLike | bytes | bytearray | _BinaryFile)
    return is_file or hasattr(given, "getbands")


def names_image_file(given: object) -> bool:
    is_name = isinstance(given, str) and given[-5:].lower().endswith(_EXTENSIONS)
    return is_name and os.path.isfile(str(given))


def is_image_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "image_url"


def image_part(given: Any) -> Json:
    """Returns OpenAI's part for a path, bytes, a PIL image or a `data:` URL. Each may be inside a
    part of OpenAI's or transformers' form, or a cell as `datasets` stores it."""
    while isinstance(given, Mapping):
        inner = map(given.get, SOURCE_KEYS)
        given = next((value for value in inner if value is not None), None)
    return {"type": "image_url", "image_url": {"url": _source(given)}}


def image_weight(part: Json) -> int:
    """Returns the characters that an image counts for in a batch."""
    url = part["image_url"]["url"]
    size = url.size if isinstance(url, Image) else len(url)
    return max(_LEAST_WEIGHT, size // _BYTES_PER_CHARACTER)


def read_content(content: Any) -> Any:
    """Returns a message's content with OpenAI's parts for the bare texts and images in it."""
    parts = [content] if is_image(content) else content
    return list(map(_part, parts)) if isinstance(parts, list) else content


def _part(given: Any) -> Any:
    if isinstance(given, str):
        return {"type": "text", "text": given}
    kind = given.get("type") if isinstance(given, Mapping) else None
    return image_part(given) if is_image(given) or kind in ("image", "image_url") else given


def _source(given: Any) -> str | Image:
    if isinstance(given, Image) or (isinstance(given, str) and given.startswith("data:")):
        return given
    if isinstance(given, str) and _ADDRESS.match(given):
        raise InputError("An image's address is not fetched; give its path or its bytes.")
    if isinstance(given, str | os.PathLike) and given != "":
        return Image(Path(os.path.expanduser(given)).absolute())
    if isinstance(given, _BinaryFile):
        return Image(_read_whole(given))
    if is_image(given):
        return Image(bytes(given) if isinstance(given, bytearray) else given)
    if isinstance(given, str | float | None):  # a table's empty cell
        raise InputError("The image is missing.")
    raise InputError(f"An image is a path, bytes or a PIL image, not {type(given).__name__}.")


def _read_whole(file: _BinaryFile) -> bytes:
    try:
        if file.seekable():  # a buffer that an image was saved into stands at its end
            file.seek(0)
        return file.read() or b""
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the image: {str(error).rstrip('.')}.") from error
