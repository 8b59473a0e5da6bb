"""The images of a prompt, as the checkpoint's processor has prepared them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

NO_VISION_TOWER = "it has no vision tower"


@dataclass(frozen=True)
class Image:
    """One picture. All prompts of a job that show it hold the same `inputs`."""

    digest: str  # of the `inputs`, in hexadecimal: images with the same one have the same features
    # The model's keyword arguments for a prompt with this image alone, such as `pixel_values` and
    # `image_grid_thw`. They may be read-only.
    inputs: Mapping[str, NDArray[Any]] = field(compare=False, repr=False)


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


class CannotSeeError(Exception):
    """A model serves only text. The message says why, and goes on from "because"."""
