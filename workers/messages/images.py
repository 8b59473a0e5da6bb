"""The images of a prompt: as a request gives them, and as the checkpoint's processor makes them."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

NO_VISION_TOWER = "it has no vision tower"
USUAL_MAX_PIXELS = 50_000_000


@dataclass(frozen=True)
class ImageFile:
    """The bytes of a request's image, not yet decoded. Files with the same bytes are equal."""

    digest: bytes  # of the `data`
    data: bytes = field(compare=False, repr=False)
    param: str = field(compare=False)  # the part of the request that it came from


@dataclass(frozen=True)
class Image:
    """One picture. All prompts of a job that show it hold the same `inputs`."""

    digest: str  # of the `inputs`, in hexadecimal: images with the same one have the same features
    # The model's keyword arguments for a prompt with this image alone, such as `pixel_values` and
    # `image_grid_thw`. They may be read-only.
    inputs: Mapping[str, NDArray[Any]] = field(compare=False, repr=False)
    input_bytes: int = field(default=0, compare=False)
    # In the ingress this stands in for the `inputs`, which are many times as large. The engine's
    # replica fetches them from the tokenizer service.
    file: ImageFile | None = field(default=None, compare=False)


@dataclass(frozen=True, eq=False)
class PlacedImage:
    """An image in a prompt. Its span runs from its first placeholder to its last, and may hold
    other tokens, such as those between tiles. A span has no logprobs, and never begins a prompt.
    Outside the spans, a placeholder's id is a token like any other."""

    image: Image
    positions: NDArray[np.int64]  # of its placeholders, rising: one for each row of its features

    @property
    def start(self) -> int:
        return int(self.positions[0])

    @property
    def stop(self) -> int:
        return int(self.positions[-1]) + 1


Images = tuple[PlacedImage, ...]  # of one prompt, in their order


def with_digests(ids: NDArray[np.int64], images: Images) -> NDArray[np.int64]:
    """The ids with each image's placeholders as a number from its digest, so that prompts part
    where their images differ. It guides only the order and the routing of work: the prefix tree has
    keys that never collide."""
    if images:
        ids = ids.astype(np.int64)
        for placed in images:
            ids[placed.positions] = ~zlib.crc32(placed.image.digest.encode())
    return ids


def outside_spans(images: Images, positions: range) -> NDArray[np.bool_]:
    """Which of a prompt's positions have logprobs."""
    is_text = np.ones(positions.stop, np.bool_)
    for placed in images:
        is_text[placed.start : placed.stop] = False
    return is_text[positions.start :]


class CannotSeeError(Exception):
    """A model serves only text. The message says why, and goes on from "because"."""
