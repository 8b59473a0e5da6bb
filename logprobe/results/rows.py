"""Flattens a result's JSON into a row for each word or token."""

import math

from logprobe.aliases import Json

WORD_COLUMNS = (
    *("index", "text", "offset", "token_count"),
    *("logprob", "corrected_logprob", "surprisal_bits"),
)
TOKEN_COLUMNS = ("index", "text", "offset", "id", "logprob", "surprisal_bits")
_TOKEN_DETAILS = ("entropy", "variance", "rank", "top_logprobs", "message")
_NATS_PER_BIT = math.log(2)


def word_rows(result: Json) -> list[Json]:
    """A word's surprisal is that of its corrected logprob, which is the word's own probability."""
    return [
        {"index": index, **word, "surprisal_bits": _bits(word["corrected_logprob"])}
        for index, word in enumerate(result.get("words") or ())
    ]


def token_rows(result: Json) -> list[Json]:
    tokens = result.get("tokens") or ()
    details = [name for name in _TOKEN_DETAILS if tokens and name in tokens[0]]
    return [
        {
            "index": index,
            "text": token["token"],
            "offset": token["text_offset"],
            "id": token["id"],
            "logprob": token["logprob"],
            "surprisal_bits": _bits(token["logprob"]),
            **{name: token[name] for name in details},
        }
        for index, token in enumerate(tokens)
    ]


def _bits(logprob: float | None) -> float | None:
    return None if logprob is None else 0.0 - logprob / _NATS_PER_BIT  # never a negative zero
