"""The tokenizer's replies."""

from typing import NotRequired

from typing_extensions import TypedDict

from serve_app.web.replies.entries import NumberedToken


class PlacedPiece(NumberedToken):
    text_offset: int
    byte_offset: int


class Tokenized(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None
    pieces: NotRequired[list[PlacedPiece]]
    stop_token_ids: NotRequired[list[int]]
    spaces_replies: NotRequired[bool]


class LlamaPiece(TypedDict):
    id: int
    piece: str | list[int]


class LlamaTokenized(TypedDict):
    """The reply to a request with `content`."""

    tokens: list[int | LlamaPiece]


class Templated(TypedDict):
    prompt: str


class Detokenized(TypedDict):
    prompt: str
    content: str
    pieces: NotRequired[list[NumberedToken]]


class TokenizerInfo(TypedDict):
    eos_token: str | None
    bos_token: str | None
    pad_token: str | None
    chat_template: str | None
