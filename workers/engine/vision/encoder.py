"""Runs the tower on the images that sequences wait for, one after another and within a budget."""

import traceback
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import Tensor

from logprobe_workers.engine.scheduling.feature_cache import CachedImage, FeatureCache

if TYPE_CHECKING:  # the device benchmark runs without greenlet
    from logprobe_workers.engine.vision.run import TowerRun
    from logprobe_workers.engine.vision.tower import Tower


@dataclass
class Encoding:
    """The tower's share of one step."""

    tokens: float = 0  # what it cost, in prompt tokens
    failures: dict[CachedImage, Exception] = field(default_factory=dict)


class ImageEncoder:
    def __init__(self, tower: "Tower", cache: FeatureCache) -> None:
        self._tower, self._cache = tower, cache
        self._current: tuple[CachedImage, TowerRun] | None = None
        self.encoded_images = 0

    def advance(self, budget: int) -> Encoding:
        """Runs the tower until it has cost more than `budget` prompt tokens, or nobody waits."""
        self.drop_unwanted()
        done, missing = Encoding(), dict.fromkeys(self._cache.missing())
        while missing and done.tokens <= budget:
            image = next(iter(missing)) if self._current is None else self._current[0]
            if self._current is None:
                if not self._cache.make_room(image.tokens):
                    break
                self._current = image, self._tower.begin(image.image)
            run = self._current[1]
            try:
                features = run.advance(budget - done.tokens)
                done.tokens = budget - run.budget
                if features is None:
                    break
                self._store(image, features)
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # they hold the tower's memory
                done.failures[image] = error
            self._current = None
            del missing[image]
        return done

    def drop_unwanted(self) -> None:
        """Gives up the image that the tower has begun, if no sequence waits for it any longer."""
        if self._current is not None and self._current[0] not in self._cache.wanted.values():
            self._current[1].throw()
            self._current = None

    def _store(self, image: CachedImage, features: Tensor) -> None:
        if len(features) != image.tokens:
            raise ValueError(f"{len(features)} features for {image.tokens} placeholders")
        self._cache.store(image, features)
        self.encoded_images += 1
