"""The checks that need the model, or the size of a whole job. A body checks its own fields."""

from collections.abc import Collection

import numpy as np

from logprobe_workers.messages.errors import RequestError, invalid
from logprobe_workers.messages.jobs import Ids
from serve_app.api.planning.requests import ReplySize
from serve_app.api.planning.service import ServedModel
from serve_app.settings import Settings


def check_limit(count: int, limit: int, param: str, unit: str) -> None:
    if count > limit:
        raise invalid(param, f"has {count} {unit}; the limit is {limit}")


def check_ids(ids: Ids | Collection[int], model: ServedModel, param: str) -> None:
    if len(ids):
        low, high = (ids.min(), ids.max()) if isinstance(ids, np.ndarray) else (min(ids), max(ids))
        if low < 0 or high >= len(model.vocabulary):
            last = len(model.vocabulary) - 1
            raise invalid(
                param, f"has token id {low if low < 0 else high}; ids run from 0 to {last}"
            )


def check_reply_size(size: ReplySize, settings: Settings, param: str) -> None:
    limits = settings.max_reported_values, settings.max_binary_bytes
    for count, limit, unit in zip(size, limits, ("values", "bytes of values"), strict=True):
        if count > limit:
            raise RequestError(
                f"The reply could hold {count} {unit}; the limit is {limit}. Send less in "
                f"`{param}`, or ask for fewer tokens or alternatives.",
                param,
            )
