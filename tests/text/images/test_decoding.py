"""Pictures as people have them decode to the clean picture, and the rest are refused."""

import struct

import numpy as np
import PIL.Image
import pytest

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.images import USUAL_MAX_PIXELS, ImageFile
from logprobe_workers.text.images.decoding import check_header, decode
from tests.support.pictures import png_claiming, saved
from tests.support.seeing import picture

CLEAN = picture(0)
GREYS = np.asarray(CLEAN)[..., 0]
TURNS = PIL.Image.Transpose


def decoded(data):
    check_header(file := ImageFile(b"", data, "part"), USUAL_MAX_PIXELS)
    image = decode(file)
    assert image.mode == "RGB"
    return np.asarray(image)


def with_orientation(number):
    (exif := PIL.Image.Exif())[0x0112] = number
    return exif


@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
@pytest.mark.parametrize(
    ("orientation", "stored_by"),
    [
        (2, TURNS.FLIP_LEFT_RIGHT),
        (3, TURNS.ROTATE_180),
        (6, TURNS.ROTATE_90),
        (7, TURNS.TRANSVERSE),
    ],
)
def test_the_orientation_is_applied(kind, orientation, stored_by):
    data = saved(
        CLEAN.transpose(stored_by), kind, exif=with_orientation(orientation), lossless=True
    )
    assert np.array_equal(decoded(data), CLEAN)


def test_a_phone_s_photo_is_upright_despite_a_second_picture_or_a_bad_tag():
    upright = np.rot90(decoded(saved(CLEAN, "JPEG")), -1)
    both = saved(CLEAN, "MPO", exif=with_orientation(6), save_all=True, append_images=[picture(1)])
    assert np.array_equal(decoded(both), upright)
    # The resolution is a text here, where it must be a fraction.
    tags = struct.pack("<HHHIHHHHI4sI", 2, 0x0112, 3, 1, 6, 0, 0x011A, 2, 3, b"72", 0)
    bad = saved(CLEAN, "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)
    assert np.array_equal(decoded(bad), upright)


def test_other_modes_are_converted():
    grey, deep = np.dstack([GREYS] * 3), PIL.Image.fromarray(GREYS.astype(np.uint16) * 257)
    assert np.array_equal(decoded(saved(PIL.Image.fromarray(GREYS))), grey)
    assert np.array_equal(decoded(saved(deep)), grey)
    assert np.array_equal(decoded(saved(PIL.Image.fromarray(GREYS > 99))), (grey > 99) * 255)
    scan = decoded(saved(CLEAN.convert("CMYK"), "JPEG", quality=100))
    assert abs(scan.astype(int) - np.asarray(CLEAN)).max() <= 2  # what JPEG loses


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP"])
def test_an_animation_gives_its_first_frame(kind):
    first, second = CLEAN.quantize(16), picture(1).quantize(16)
    data = saved(first, kind, save_all=True, append_images=[second], lossless=True)
    assert np.array_equal(decoded(data), first.convert("RGB"))


def test_every_kind_of_transparency_lies_on_white():
    faded = PIL.Image.fromarray(np.dstack([CLEAN, GREYS]))
    share = GREYS[..., None] / 255
    expected = np.asarray(CLEAN) * share + 255 * (1 - share)
    for kind in ("PNG", "WEBP"):
        assert abs(decoded(saved(faded, kind, lossless=True)) - expected).max() <= 0.5
    palette, key = CLEAN.quantize(4), int(GREYS[0, 0])
    expected = np.where(np.asarray(palette)[..., None] == 1, 255, palette.convert("RGB"))
    for kind in ("PNG", "GIF"):
        assert np.array_equal(decoded(saved(palette, kind, transparency=1)), expected)
    for scale, dtype in ((1, np.uint8), (257, np.uint16)):
        data = saved(PIL.Image.fromarray(GREYS.astype(dtype) * scale), transparency=key * scale)
        assert np.array_equal(decoded(data)[..., 0], np.where(key == GREYS, 255, GREYS))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP"])
def test_a_cut_file_is_refused_unless_all_its_pixels_are_there(kind):
    whole = decoded(data := saved(CLEAN, kind))
    for length in range(0, len(data) - 8, 13):
        with pytest.raises(RequestError, match=r"`part` is .*broken") as refusal:
            decoded(data[:length])
        assert (refusal.value.param, refusal.value.code) == ("part", "invalid_image")
    assert np.array_equal(decoded(data + b"\0\0"), whole)


def test_a_changed_byte_and_another_format_are_refused():
    data = bytearray(saved(CLEAN, compress_level=0))
    data[len(data) // 2] ^= 1
    with pytest.raises(RequestError, match="broken"):
        decoded(bytes(data))
    with pytest.raises(RequestError, match="no PNG, JPEG, WebP or GIF"):
        decoded(saved(CLEAN, "TIFF"))


def huge_headers(side):
    jpeg, gif = bytearray(saved(CLEAN, "JPEG")), bytearray(saved(CLEAN, "GIF"))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, side, side)
    struct.pack_into("<HH", gif, 6, side, side)
    return png_claiming(side, side), bytes(jpeg), bytes(gif)


@pytest.mark.parametrize(("side", "words"), [(8000, "8000 x 8000"), (31_623, "too many")])
def test_too_many_pixels_are_refused_by_the_header_alone(side, words, monkeypatch):
    files = huge_headers(side)
    monkeypatch.delattr(PIL.Image.core, "new")  # which makes room for pixels
    for data in files:
        with pytest.raises(RequestError, match=f"{words} pixels; the limit is 50000000") as refusal:
            check_header(ImageFile(b"", data, "part"), USUAL_MAX_PIXELS)
        assert refusal.value.code == "image_too_large"
