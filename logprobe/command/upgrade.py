"""Gives the rows of an interrupted run the keys that results have gained since it began, so that
all rows of its output are alike. No row is scored again."""

from bisect import bisect_left
from collections.abc import Iterable
from contextlib import aclosing

from logprobe.aliases import Json
from logprobe.files.items.rows import Row
from logprobe.files.resuming.output import Output
from logprobe.scoring.batches import iterate_ordered
from logprobe.scoring.choices import Question
from logprobe.scoring.texts import Passage
from logprobe.transport.connection import Connection


async def upgrade(
    output: Output, rows: Iterable[Row], start_token: str | None, connection: Connection
) -> None:
    scored = (stored for stored in output.stored_rows(iter(rows)) if "error" not in stored[1])
    if (first := next(scored, None)) is None or not _is_outdated(*first):
        return

    async def upgraded(row: Row, result: Json) -> tuple[Row, Json]:
        if "error" not in result and isinstance(row.item, Question):
            result = row.item.choices.label_keys(result) | result
        elif "error" not in result and isinstance(row.item, Passage):
            lists = {name: result.pop(name) for name in ("tokens", "words") if name in result}
            result |= {"start_token": start_token} | lists
            if "words" in result:
                result["words"] = await _placed_words(result, row.item, connection)
        return row, result

    work = (upgraded(*stored) for stored in output.stored_rows(iter(rows)))
    with output.rewriting() as new:
        async with aclosing(iterate_ordered(work, connection.concurrency)) as results:
            async for stored in results:
                new.write([stored])


def _is_outdated(row: Row, result: Json) -> bool:
    if isinstance(row.item, Passage):
        words = result.get("words", ())
        return "start_token" not in result or any("offset" not in word for word in words)
    return isinstance(row.item, Question) and "label" not in result


async def _placed_words(result: Json, passage: Passage, connection: Connection) -> list[Json]:
    """Returns the words with their offsets and their counts of tokens."""
    prompt = passage.context + passage.text
    asked = {"prompt": prompt, "add_special_tokens": False, "return_offsets": True}
    pieces = (await connection.post("/tokenize", **asked))["pieces"][-result["token_count"] :]
    starts = [piece["text_offset"] - len(passage.context) for piece in pieces]
    words, end, first = [], 0, 0
    for word in result["words"]:
        offset = passage.text.index(word["text"], end)
        last = bisect_left(starts, end := offset + len(word["text"]))
        count = last - first + (word["logprob"] is None)  # only a first token goes unscored
        words.append({"text": word["text"], "offset": offset, "token_count": count} | word)
        first = last
    return words
