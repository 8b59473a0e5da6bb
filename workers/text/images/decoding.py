"""Decodes an image's file into the picture that a viewer shows: upright, in RGB, on white."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import PIL.Image
from PIL import ImageOps, UnidentifiedImageError

from logprobe_workers.messages.errors import RequestError, invalid_image
from logprobe_workers.messages.images import ImageFile

_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")


def check_header(file: ImageFile, max_pixels: int) -> None:
    """Refuses a file of another format, or with too many pixels, without decoding any."""
    try:
        with _opened(file) as picture:
            width, height = picture.size
    except PIL.Image.DecompressionBombError:  # Pillow's own limit, which ours cannot exceed
        amount = "too many"
    else:
        if width * height <= max_pixels:
            return
        amount = f"{width} x {height}"
    message = f"`{file.param}` has {amount} pixels; the limit is {max_pixels}."
    raise RequestError(message, file.param, code="image_too_large")


def decode(file: ImageFile) -> PIL.Image.Image:
    """Returns the first frame of a file whose header has been checked."""
    with _opened(file) as picture:
        picture.verify()  # decoding passes over a PNG's checksums
    with _opened(file) as picture:
        picture.load()
        # It turns the picture before it rewrites the tags, which some cameras get wrong.
        with suppress(struct.error, SyntaxError, TypeError, ValueError, AttributeError):
            ImageOps.exif_transpose(picture, in_place=True)
        return _on_white(_in_8_bits(picture))


@contextmanager
def _opened(file: ImageFile) -> Iterator[PIL.Image.Image]:
    try:
        yield PIL.Image.open(io.BytesIO(file.data), formats=_FORMATS)
    except UnidentifiedImageError as error:
        problem = "is no PNG, JPEG, WebP or GIF image, or its start is broken"
        raise invalid_image(file.param, problem) from error
    except (PIL.Image.DecompressionBombError, MemoryError):
        raise
    except Exception as error:  # Pillow's readers raise many kinds
        raise invalid_image(file.param, f"is a cut or broken image ({str(error)[:200]})") from error


def _in_8_bits(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Scales grey of 16 bits, which Pillow would clip. It does scale colours."""
    if not picture.mode.startswith("I"):
        return picture
    values = np.asarray(picture)
    grey = (values >> 8).astype(np.uint8)
    grey[values == picture.info.get("transparency", -1)] = 255
    return PIL.Image.fromarray(grey)


def _on_white(picture: PIL.Image.Image) -> PIL.Image.Image:
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    white, colours = PIL.Image.new("RGB", picture.size, "white"), picture.convert("RGBA")
    white.paste(colours, mask=colours)
    return white
