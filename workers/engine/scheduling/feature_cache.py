"""The vision tower's features of recent images, and the images that running sequences wait for.

A running sequence *wants* the next image that it will feed. Wanted features are never evicted, and
the others go least recently used first. A planned step holds the features that it reads, so neither
eviction nor a failed step can change them.
"""

from collections import OrderedDict
from typing import NamedTuple

from logprobe_workers.engine.batch import DeviceArray
from logprobe_workers.messages.images import Image


class CachedImage(NamedTuple):
    """What features are found by. Requests with other salts share none, as they share no slots."""

    salt: str
    image: Image
    tokens: int


class FeatureCache:
    def __init__(self, capacity: int) -> None:
        """`capacity` is in tokens. An image that has more is kept alone."""
        self._capacity, self.tokens = capacity, 0
        self._features: OrderedDict[CachedImage, DeviceArray] = OrderedDict()
        self.wanted: dict[int, CachedImage] = {}  # by row, the longest wanted first

    def get(self, image: CachedImage) -> DeviceArray | None:
        """Returns [tokens, 1 + depth, hidden], if the tower has computed them."""
        if (features := self._features.get(image)) is not None:
            self._features.move_to_end(image)
        return features

    def want(self, row: int, image: CachedImage | None) -> None:
        if self.wanted.get(row) != image:
            self.wanted.pop(row, None)
            if image is not None:
                self.wanted[row] = image

    def missing(self) -> list[CachedImage]:
        """The wanted images that have no features, the longest wanted first."""
        return [image for image in self.wanted.values() if image not in self._features]

    def make_room(self, tokens: int) -> bool:
        """Evict until that many more tokens fit. Returns whether they do."""
        wanted = set(self.wanted.values())
        for image in [image for image in self._features if image not in wanted]:
            if self.tokens + tokens <= self._capacity:
                break
            self.tokens -= len(self._features.pop(image))
        return not self._features or self.tokens + tokens <= self._capacity

    def store(self, image: CachedImage, features: DeviceArray) -> None:
        without_pixels = image._replace(image=Image(image.image.digest, {}))
        self._features[without_pixels] = features
        self.tokens += len(features)

    def clear(self) -> None:
        self._features.clear()
        self.tokens = 0
