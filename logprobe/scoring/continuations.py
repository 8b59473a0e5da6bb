"""Scores the last tokens of sequences of ids, and says whether greedy decoding would write them."""

import math

from logprobe.aliases import Ids
from logprobe.scoring.batches import gather_ordered
from logprobe.scoring.columns import ColumnReader, Columns, Details

Continued = tuple[Ids, int]  # a sequence, and how many of its tokens are scored
Outcome = tuple[float, bool]

_WITH_THE_BEST = Details(top_k=1)


async def score_continuations(reader: ColumnReader, sequences: list[Continued]) -> list[Outcome]:
    """Returns each sum, and whether all its tokens are the best ones. A sequence may be a token
    longer than the window, since the model does not read its last."""
    window = reader.connection.model.window
    fitting = [{"ids": ids, "start": len(ids) - n} for ids, n in sequences if len(ids) <= window]
    within = map(_outcome, await reader.read(fitting, _WITH_THE_BEST))
    work = (_beyond_the_window(reader, ids, n) for ids, n in sequences if len(ids) > window)
    beyond = iter(await gather_ordered(work, reader.connection.concurrency))
    return [next(within if len(ids) <= window else beyond) for ids, _ in sequences]


async def _beyond_the_window(reader: ColumnReader, ids: Ids, count: int) -> Outcome:
    """Has the last token generated. The cache still holds the others, so only the head runs."""
    if not count:
        return 0.0, True
    [columns] = await reader.read([{"ids": ids[:-1], "start": len(ids) - count}], _WITH_THE_BEST)
    reply = await reader.connection.post(
        "/v1/completions",
        prompt=ids[:-1],
        allow_full_window=True,
        allowed_token_ids=ids[-1:],
        ignore_eos=True,
        max_tokens=1,
        temperature=0,
        logprobs=1,
        logprobs_mode="raw_logprobs",
        return_tokens_as_token_ids=True,
    )
    scores, (total, is_greedy) = reply["choices"][0]["logprobs"], _outcome(columns)
    [last], [alternatives] = scores["token_logprobs"], scores["top_logprobs"]
    return total + last, is_greedy and last >= max(alternatives.values())


def _outcome(columns: Columns) -> Outcome:
    is_greedy = bool((columns["top_ids"][:, 0] == columns["ids"]).all())
    return math.fsum(columns["logprobs"].tolist()), is_greedy
