"""Finds a row that kills its worker, which Ray would otherwise start again without end."""

from collections.abc import Callable

import orjson

from logprobe.aliases import Json
from logprobe.corpus.outputs import Outputs
from logprobe.files.items.rows import Row
from logprobe.files.readers.locations import Location

_DEATHS = 2  # one may be chance, as when a node is lost
_KILLS = "Its worker died twice while it scored only this row, perhaps for lack of memory."


def score_after_crash(
    score: Callable[[list[Row]], list[Json]], rows: list[Row], trail: Location, outputs: Outputs
) -> list[Json]:
    """Scores a part in a worker that has died before, and that scores nothing else meanwhile.

    The `trail` lists the rows that were under way when it died again. The first try is of all rows
    together, and the later ones are of each alone."""
    if not trail.is_file():
        outputs.write(trail, b"[]")
        return score(rows)
    suspects, results = orjson.loads(trail.read()), list[Json]()
    for index, row in enumerate(rows):
        if suspects.count(index) < _DEATHS:
            outputs.write(trail, orjson.dumps([*suspects, index]))
            results += score([row])
        else:
            results.append({"error": _KILLS, "line": row.line})
    return results
