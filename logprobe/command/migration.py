"""Resumes a run whose marker is of version 1.

Such a marker has no usable fingerprint of the model, and neither the start token nor the date. So
the first stored rows are scored again with each candidate, and the closest is taken.
"""

import math
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime

from logprobe.aliases import Json
from logprobe.errors import InputError, LogprobeError
from logprobe.files.items.rows import Row
from logprobe.files.resuming.marker import START_AGAIN, Marker, Pinned
from logprobe.runs.scorers import create_scoring
from logprobe.scoring.conversations import Conversation
from logprobe.scoring.start_token import find_start_token
from logprobe.transport.connection import Connection

_ROWS = 8
# How far a token's logprob may move with the batch or the machine. A sum moves by √tokens as much.
_FLOAT32_NOISE, _HALF_NOISE = 0.005, 0.3


async def migrate(
    stored: Iterator[tuple[Row, Json]], fresh: Pinned, flags: Namespace, connection: Connection
) -> Pinned:
    """Returns the values that the run began with. Raises if none gives the `stored` numbers."""
    if not (first := _first_rows(stored)):
        return fresh
    items, results = [row.item for row, _ in first], [result for _, result in first]
    gaps: dict[Pinned, float] = {}
    if not any(isinstance(item, InputError) for item in items):
        for pinned in await _candidates(fresh, flags, connection):
            scoring = await create_scoring(flags, connection, pinned, tokens=True)
            with suppress(InputError):
                again = [result.to_dict() for result in await scoring.score(items)]
                gaps[pinned] = max(map(_gap, results, again))
    dtype = (await connection.get("/info", model=connection.model.name))["model_dtype"]
    noise = _FLOAT32_NOISE if dtype == "torch.float32" else _HALF_NOISE
    # In a long text, another start token or date may move the sum by less than noise does.
    if passing := [pinned for pinned, gap in gaps.items() if gap <= noise]:
        return min(passing, key=gaps.__getitem__)
    raise LogprobeError(
        f"{flags.output} is from an interrupted run whose first rows get other numbers now: the "
        f"model differs, or CHANGELOG.md names a fault that was mended in them. {START_AGAIN}"
    )


def _first_rows(stored: Iterator[tuple[Row, Json]]) -> list[tuple[Row, Json]]:
    """Returns the first scored rows, and the first with tools or variables (once ignored)."""
    first: dict[bool, list[tuple[Row, Json]]] = {False: [], True: []}
    for row, result in stored:
        extras = isinstance(row.item, Conversation) and bool(row.item.tools or row.item.variables)
        if "error" not in result and len(first[extras]) < _ROWS:
            first[extras].append((row, result))
    return first[False] + first[True]


async def _candidates(fresh: Pinned, flags: Namespace, connection: Connection) -> list[Pinned]:
    """Returns the dates or start tokens with which the run may have begun."""
    if flags.chat or flags.messages_field:
        # The marker was written as the run began, and the server may have had another time zone.
        began = Marker.beside(flags.output).stat().st_mtime
        times = (datetime.fromtimestamp(began, zone).replace(tzinfo=None) for zone in (None, UTC))
        return [Pinned(time.isoformat(timespec="seconds"), None) for time in dict.fromkeys(times)]
    if fresh.start_id is None:
        return [fresh]
    tokenizer = await connection.get("/props", model=connection.model.name)
    names = ("auto", *filter(None, (tokenizer["bos_token"], tokenizer["eos_token"])))
    starts = dict.fromkeys([await find_start_token(connection, name) for name in names])
    return [Pinned(fresh.time, start.id) for start in starts if start is not None]


def _gap(stored: Json, new: Json) -> float:
    """Returns the largest difference between two results' sums, divided by √tokens."""
    if stored.get("token_count") != new.get("token_count"):
        return math.inf
    if "choices" in new:
        pairs = zip(stored["choices"], new["choices"], strict=False)
        sums = [(old["logprob"], now["logprob"], len(now["tokens"])) for old, now in pairs]
    else:
        sums = [(stored["log_likelihood"], new["log_likelihood"], new["token_count"])]
    return max(math.fabs(old - now) / math.sqrt(tokens) for old, now, tokens in sums)
