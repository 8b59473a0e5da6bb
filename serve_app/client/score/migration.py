"""Takes up a run whose marker is of version 1.

Such a marker names its model by a fingerprint that says too little, and holds neither the start
token nor the date. So its first stored rows are scored again, and what gives their numbers is kept.
"""

import math
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime

from serve_app.client.connection import Connection, Json
from serve_app.client.conversations import Conversation
from serve_app.client.errors import InputError, LogprobeError
from serve_app.client.score.marker import START_AGAIN, Kept, Marker
from serve_app.client.score.rows import Row
from serve_app.client.score.scoring import scoring_for
from serve_app.client.start_token import find_start_token

_ROWS = 8
# How far a token's logprob may move with the batch or the machine. A sum moves by √tokens as much.
_FLOAT32_NOISE, _HALF_NOISE = 0.005, 0.3


async def migrate(
    stored: Iterator[tuple[Row, Json]], fresh: Kept, flags: Namespace, connection: Connection
) -> Kept:
    if not (first := _first_rows(stored)):
        return fresh
    is_exact = (await connection.get("/info", model=connection.model.name))[
        "model_dtype"
    ] == "torch.float32"
    noise = _FLOAT32_NOISE if is_exact else _HALF_NOISE
    for kept in await _candidates(fresh, flags, connection):
        scoring = await scoring_for(flags, connection, kept, tokens=True)
        with suppress(InputError):
            items = [row.item for row, _ in first]
            if not any(isinstance(item, InputError) for item in items):
                again = [result.to_dict() for result in await scoring.score(items)]
                if all(_agree(own, new, noise) for (_, own), new in zip(first, again, strict=True)):
                    return kept
    raise LogprobeError(
        f"{flags.output} is from an interrupted run whose first rows get other numbers now: the "
        f"model differs, or CHANGELOG.md names a fault that was mended in them. {START_AGAIN}"
    )


def _first_rows(stored: Iterator[tuple[Row, Json]]) -> list[tuple[Row, Json]]:
    """The first that have numbers, and the first with tools or variables, which went unscored."""
    first: dict[bool, list[tuple[Row, Json]]] = {False: [], True: []}
    for row, result in stored:
        has_more = isinstance(row.item, Conversation) and bool(row.item.tools or row.item.variables)
        if "error" not in result and len(first[has_more]) < _ROWS:
            first[has_more].append((row, result))
    return first[False] + first[True]


async def _candidates(fresh: Kept, flags: Namespace, connection: Connection) -> list[Kept]:
    if flags.chat or flags.messages_field:
        # The marker was written as the run began, and the server may have kept another time zone.
        began = Marker.beside(flags.output).stat().st_mtime
        times = (datetime.fromtimestamp(began, zone).replace(tzinfo=None) for zone in (None, UTC))
        return [Kept(time.isoformat(timespec="seconds"), None) for time in dict.fromkeys(times)]
    if fresh.start_id is None:
        return [fresh]
    tokenizer = await connection.get("/props", model=connection.model.name)
    names = ("auto", *filter(None, (tokenizer["bos_token"], tokenizer["eos_token"])))
    starts = dict.fromkeys([await find_start_token(connection, name) for name in names])
    return [Kept(fresh.time, start.id) for start in starts if start is not None]


def _agree(stored: Json, new: Json, noise: float) -> bool:
    if "choices" in new:
        pairs = zip(stored["choices"], new["choices"], strict=False)
        sums = [(old["logprob"], own["logprob"], len(own["tokens"])) for old, own in pairs]
    else:
        sums = [(stored["log_likelihood"], new["log_likelihood"], new["token_count"])]
    is_close = all(abs(old - own) <= noise * math.sqrt(tokens) for old, own, tokens in sums)
    return is_close and stored.get("token_count") == new.get("token_count")
