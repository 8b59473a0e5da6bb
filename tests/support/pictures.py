"""Images as requests carry them."""

import base64
import io
import struct
import zlib


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    """Of a file's bytes, or of a PIL image."""
    data = image if isinstance(image, bytes) else saved(image)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def image_part(image):
    return {"type": "image_url", "image_url": {"url": data_url(image)}}


def user(*parts):
    """A message of texts and images."""
    content = [{"type": "text", "text": x} if isinstance(x, str) else image_part(x) for x in parts]
    return {"role": "user", "content": content}


def png_claiming(width, height):
    """A PNG's header, with no pixels."""

    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT") + chunk(b"IEND")
