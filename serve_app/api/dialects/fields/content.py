"""A message's content: a text, or a list of parts, of which some may be images."""

import base64
import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from logprobe_workers.messages.errors import RequestError, invalid_image
from logprobe_workers.messages.images import ImageFile
from logprobe_workers.text.chat.conversation import IMAGE_MARK
from serve_app.api.http.body import FieldError
from serve_app.api.replies.lazy_json import Json

_IMAGE_KINDS = ("image_url", "input_image")  # chat's, and that of Responses
_ROLES_WITHOUT_IMAGES = ("system", "developer", "assistant")


class _ImageError(FieldError):
    def at(self, param: str) -> RequestError:
        return invalid_image(param, str(self))


class Content:  # no dataclass, which pydantic would describe in `/openapi.json`
    def __init__(self, text: str, images: tuple[ImageFile, ...] = ()) -> None:
        self.text = text  # with `IMAGE_MARK` in the place of each image
        self.images = images  # each one's `param` goes on from the content's path

    def images_at(self, path: str) -> tuple[ImageFile, ...]:
        return tuple(replace(file, param=path + file.param) for file in self.images)

    def checked_for(self, role: object) -> "Content":
        """Returns itself, within a validator, unless it has an image that this role cannot have."""
        if self.images and role in _ROLES_WITHOUT_IMAGES:
            problem = f"is an image, which a message of the role `{role}` cannot have"
            raise _ImageError(problem, self.images[0].param)
        return self


def parse_content(value: Any, text_of: Callable[[Any, int], str], inner: str = "") -> Content:
    """Parses, within a validator, the content that lies at `inner` within the field. `text_of`
    reads any other part than an image, given its index. A newline joins neighbouring texts."""
    if isinstance(value, str):
        return Content(value)
    if not isinstance(value, list):
        raise FieldError("must be text, or a list of parts", inner)
    runs: list[list[str]] = [[]]
    images = []
    for index, part in enumerate(value):
        if is_image(part):
            images.append(parse_image(part.get("image_url"), f"{inner}[{index}]"))
            runs.append([])
        else:
            runs[-1].append(text_of(part, index))
    return Content(IMAGE_MARK.join(map("\n".join, runs)), tuple(images))


def images_in(contents: Iterable[Content], param: str) -> tuple[ImageFile, ...]:
    """The images of the messages at `param`, given each one's content."""
    numbered = ((index, content) for index, content in enumerate(contents) if content.images)
    return tuple(
        file for at, content in numbered for file in content.images_at(f"{param}[{at}].content")
    )


def is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _IMAGE_KINDS


def parse_image(given: Any, inner: str) -> ImageFile:
    """Reads a data URL, or an object with one as its `url`. Its media type plays no part."""
    url = given.get("url") if isinstance(given, dict) else given
    head, _, payload = url.partition(",") if isinstance(url, str) else ("", "", "")
    if head[:5].lower() != "data:" or head[-7:].lower() != ";base64":
        problem = (
            "needs an `image_url` of the form data:image/png;base64,... The server fetches no URL "
            "and reads no path"
        )
        raise _ImageError(problem, inner)
    try:  # this takes both alphabets, and line breaks
        data = base64.urlsafe_b64decode(payload + "==")
    except ValueError as error:
        raise _ImageError("has cut or broken base64", inner) from error
    return ImageFile(hashlib.sha256(data).digest(), data, inner)


def ignored_in_image(part: Json) -> Iterator[str]:
    """Names an image part's keys that have no effect, such as `detail`."""
    inner = part["image_url"] if isinstance(part["image_url"], dict) else {}
    keys = {f"image_url.{key}": value for key, value in inner.items()} | part
    for key, value in keys.items():
        if key not in ("type", "image_url", "image_url.url") and value not in (None, "auto"):
            yield key
