"""Encodes an image as a `data:` URL. The server decodes it, so a file's bytes go as they are."""

import base64
import io
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

from logprobe.errors import InputError

_SIGNATURES = re.compile(
    rb"(?P<png>\x89PNG\r\n\x1a\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF....WEBP)",
    re.DOTALL,
)
_SIGNATURE_BYTES = 12
_ORIENTATION = 0x0112  # Exif's tag
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")


class Image:
    """An image that is read only as its request is sent, since a long list would fill memory."""

    def __init__(self, source: Path | bytes | Any) -> None:
        """`source` may also be a PIL image. Raises `InputError` if the server takes no such one."""
        self.source = source
        if isinstance(source, Path):
            _format_of(_read(source, _SIGNATURE_BYTES), source)
            self.size: int = source.stat().st_size
        elif isinstance(source, bytes):
            _format_of(source, source)
            self.size = len(source)
        else:
            self.size = source.width * source.height * len(source.getbands())  # at most


@lru_cache(maxsize=1)  # many questions in a row may be about one image
def data_url(image: Image) -> str:
    source = image.source
    if isinstance(source, Path):
        data = _read(source)
    else:
        data = source if isinstance(source, bytes) else _as_png(source)
    return f"data:image/{_format_of(data, source)};base64,{base64.b64encode(data).decode()}"


def _read(path: Path, count: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(count)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"Cannot read the image {str(path)[:200]!r}: {reason}.") from error


def _format_of(data: bytes, source: object) -> str:
    if found := _SIGNATURES.match(data):
        return str(found.lastgroup)
    name = repr(str(source)) if isinstance(source, Path) else "The image"
    raise InputError(f"{name} is not a PNG, JPEG, WebP or GIF.")


def _as_png(image: Any) -> bytes:
    """Encodes a PIL image without loss, and with the rotation that a phone has noted in it."""
    from PIL.Image import Exif  # most programs never need it

    try:
        image.load()  # which turns a TIFF, and drops its note
        tags = Exif()
        tags[_ORIENTATION] = image.getexif().get(_ORIENTATION, 1)
        if image.mode == "I":
            image = image.convert("I;16")
        elif image.mode not in _PNG_MODES:
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        image.save(file := io.BytesIO(), "PNG", compress_level=1, exif=tags)
    except Exception as error:  # Pillow raises many kinds
        reason = str(error) or "its file was closed before it was loaded"  # Pillow only asserts it
        raise InputError(f"Cannot encode the image: {reason}.") from error
    return file.getvalue()
