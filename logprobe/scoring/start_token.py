"""The token after which a text's first token is scored."""

import re
from numbers import Integral
from typing import NamedTuple

from logprobe.errors import InputError, LogprobeError
from logprobe.transport.connection import Connection

_BY_ID = re.compile(r"token_id:(\d{1,9})")  # as the API writes a token on request


class StartToken(NamedTuple):
    id: int
    name: str


def check_start_token(given: object) -> None:
    if isinstance(given, bool) or not isinstance(given, str | Integral) or given == "":
        raise LogprobeError('`start_token` must be "auto", "none", a token or its id.')


def id_or_text(given: str | int, default_id: int) -> str | int:
    """Returns the id that `given` names, or else `given` as the text of a token."""
    if given == "auto":
        return default_id
    by_id = _BY_ID.fullmatch(given) if isinstance(given, str) else None
    return int(by_id[1]) if by_id else given


async def find_start_token(connection: Connection, given: str | int) -> StartToken | None:
    """Looks up the token for `given`: "auto", "none", an id, or the text of one token."""
    default_id = connection.model.start_id
    if given == "none":
        return None
    given = id_or_text(given, default_id)
    try:
        # As a choice after ids, a text gets no space in front from a SentencePiece tokenizer.
        choice = given if isinstance(given, str) else [int(given)]
        reply = await connection.post(
            "/v1/choices", prompt=[default_id], choices=[choice], token_details=True
        )
    except InputError as error:
        raise LogprobeError(f"`start_token`: the model has no token {given!r}.") from error
    tokens = reply["data"][0]["choices"][0]["tokens"]
    if len(tokens) != 1:
        raise LogprobeError(f"`start_token` must be one token, but {given!r} is {len(tokens)}.")
    return StartToken(tokens[0]["id"], tokens[0]["token"])
