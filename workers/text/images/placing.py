"""Puts one request's images into its prompts: first their placeholders' text, then their places."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from logprobe_workers.messages.errors import invalid
from logprobe_workers.messages.images import ImageFile, Images, PlacedImage
from logprobe_workers.messages.jobs import Ids
from logprobe_workers.text.images.cache import ImageCache
from logprobe_workers.text.images.decoding import check_header
from logprobe_workers.text.images.processor import Processed


class ImagePlacer:
    def __init__(self, cache: ImageCache, files: Iterable[ImageFile], max_pixels: int) -> None:
        """Checks the headers of all the request's files, before any is decoded."""
        self._cache, self._processor = cache, cache.processor
        self._processed: dict[ImageFile, Processed] = {}
        for file in dict.fromkeys(files):
            check_header(file, max_pixels)

    def expand(self, text: str, without_images: str, files: Sequence[ImageFile], param: str) -> str:
        """Replaces the token that the template wrote for each image by all of its placeholders.
        `without_images` is what the template makes of the same words alone."""
        token = self._processor.image_token
        for name in (token, self._processor.placeholder):
            if name in without_images:
                raise invalid(param, f"has images, and also spells {name}, which stands for one")
        first, *rests = text.split(token)
        if len(rests) != len(files):
            shown = f"the model's chat template would show {len(rests)} of them"
            raise invalid(param, f"has {len(files)} images, and {shown}")
        pairs = zip(files, rests, strict=True)
        return first + "".join(self._process(file).text + rest for file, rest in pairs)

    def place(self, ids: Ids, files: Sequence[ImageFile], param: str) -> Images:
        """Finds the images in the ids of an expanded text."""
        processed = list(map(self._process, files))
        ends = np.cumsum([entry.placeholders for entry in processed])
        positions = np.flatnonzero(ids == self._processor.placeholder_id)
        if len(positions) != ends[-1]:
            raise invalid(param, f"has {len(positions)} placeholders for images of {ends[-1]}")
        if positions[0] == 0:
            raise invalid(param, "begins with an image, before which the template writes nothing")
        pairs = zip(processed, np.split(positions, ends[:-1]), strict=True)
        return tuple(PlacedImage(entry.image, own) for entry, own in pairs)

    def _process(self, file: ImageFile) -> Processed:
        if file not in self._processed:
            entry = self._cache.without_inputs(file)
            self._processed[file] = replace(entry, image=replace(entry.image, file=file))
        return self._processed[file]
