"""A tokenizer's special tokens, for a client that must build sequences as transformers does."""

from dataclasses import dataclass

from logprobe.transport.connection import Connection


@dataclass(frozen=True)
class SpecialTokens:
    bos: str  # empty if there is none
    eos: str
    # What the tokenizer puts around a text. The server leaves them out where a text spells them
    # itself, and transformers does not.
    opening: list[int]
    closing: list[int]
    adds_leading_space: bool
    chat_template: str | None


async def find_special_tokens(connection: Connection) -> SpecialTokens:
    named = await connection.get("/props", model=connection.model.name)
    plain = await connection.post(
        "/tokenize", prompt="a", add_special_tokens=False, return_offsets=True
    )
    ids, whole = plain["tokens"], (await connection.post("/tokenize", prompt="a"))["tokens"]
    at = next(start for start in range(len(whole)) if whole[start : start + len(ids)] == ids)
    return SpecialTokens(
        named["bos_token"],
        named["eos_token"],
        opening=whole[:at],
        closing=whole[at + len(ids) :],
        adds_leading_space=bytes(plain["pieces"][0]["bytes"]).startswith(b" "),
        chat_template=named["chat_template"] or None,
    )
