"""The tokenizer's routes, in the forms of both vLLM and llama.cpp."""

from collections.abc import Callable
from typing import Annotated, NotRequired, TypeVar

import numpy as np
from typing_extensions import TypedDict

from logprobe_workers.messages.errors import RequestError, invalid
from logprobe_workers.messages.jobs import Ids
from logprobe_workers.text.chat.conversation import Conversation
from logprobe_workers.text.tokens.decoding import Prompt
from serve_app.api.dialects.fields.messages import (
    Messages,
    ToolFields,
    note_unrendered,
    to_conversation,
)
from serve_app.api.dialects.fields.prompts import TokenIds
from serve_app.api.http.body import Body, NeutralValues, length_at_most
from serve_app.api.http.endpoint import Query
from serve_app.api.planning.limits import check_ids, check_limit, check_reply_size
from serve_app.api.planning.offload import off_loop_if_large
from serve_app.api.planning.prompts import encode_prompts
from serve_app.api.planning.requests import PromptInput, ReplySize, TextOptions
from serve_app.api.planning.service import ServedModel, Service
from serve_app.api.replies.lazy_json import LazyList, blocks, encode_items
from serve_app.api.replies.spelling import NumberedToken

_VALUES_PER_PIECE = 5
_BYTES_PER_CHARACTER = 4  # at most, in UTF-8
_NOT_FOR_THE_TEMPLATE: NeutralValues = {"chat_template": (), "documents": ([],), "functions": ([],)}


class TokenizeBody(Body, ToolFields):
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
    return_offsets: bool = False
    # llama.cpp
    content: str | None = None
    add_special: bool = False
    with_pieces: bool = False

    unsupported = _NOT_FOR_THE_TEMPLATE | {"parse_special": (True,)}


class TemplateBody(Body, ToolFields):
    model: str | None = None
    messages: Messages

    unsupported = _NOT_FOR_THE_TEMPLATE


class DetokenizeBody(Body):
    model: str | None = None
    tokens: Annotated[TokenIds, length_at_most("max_text_chars", "ids")]
    return_pieces: bool = False


class PlacedPiece(NumberedToken):
    text_offset: int
    byte_offset: int


class Tokenized(TypedDict):
    count: int
    max_model_len: int
    tokens: LazyList[int]
    token_strs: LazyList[str] | None
    pieces: NotRequired[LazyList[PlacedPiece]]
    stop_token_ids: NotRequired[list[int]]
    spaces_replies: NotRequired[bool]


class LlamaPiece(TypedDict):
    id: int
    piece: str | list[int]


class LlamaTokenized(TypedDict):
    """The reply to a request with `content`."""

    tokens: LazyList[int | LlamaPiece]


class Templated(TypedDict):
    prompt: str


class Detokenized(TypedDict):
    prompt: str
    content: str
    pieces: NotRequired[LazyList[NumberedToken]]


class TokenizerInfo(TypedDict):
    eos_token: str | None
    bos_token: str | None
    pad_token: str | None
    chat_template: str | None


async def tokenize(body: TokenizeBody, service: Service) -> Tokenized | LlamaTokenized:
    """Turn text or messages into token ids."""
    model = await service.resolve(body.model)
    given = [name for name in ("prompt", "messages", "content") if getattr(body, name) is not None]
    if len(given) != 1:
        raise RequestError("Give exactly one of `prompt`, `messages` and `content`.", "prompt")
    if body.tools and body.messages is None:
        raise invalid("tools", "needs `messages`")
    source = to_conversation(body, body.messages) if body.messages else getattr(body, given[0])
    special = body.add_special_tokens
    special = (body.prompt is not None or body.add_special) if special is None else special
    options = TextOptions(special, body.special_tokens_as_text, body.return_offsets)
    note_unrendered(source, model.tokenizer)
    prompt = await _encode(source, given[0], options, model, service)
    if body.return_offsets or body.with_pieces:
        check_reply_size(ReplySize(_VALUES_PER_PIECE * len(prompt.ids)), service.settings, given[0])
    if body.content is None:
        return _tokenized(prompt, body, model)

    def with_piece(token: int) -> int | LlamaPiece:
        return LlamaPiece(id=token, piece=_text_or_bytes(model.vocabulary.pieces[token]))

    return LlamaTokenized(tokens=_each(with_piece if body.with_pieces else int, prompt.ids))


async def _encode(
    source: str | Conversation,
    param: str,
    options: TextOptions,
    model: ServedModel,
    service: Service,
) -> Prompt:
    inputs = [PromptInput(source, param)]
    return (await encode_prompts(inputs, options, model, service.settings, must_fit=False))[0]


def _tokenized(prompt: Prompt, body: TokenizeBody, model: ServedModel) -> Tokenized:
    def placed(token: int, text_offset: int, byte_offset: int) -> PlacedPiece:
        spelled = model.spelling.numbered(token)
        return PlacedPiece(**spelled, text_offset=text_offset, byte_offset=byte_offset)

    ids, names = prompt.ids, model.spelling.names
    reply = Tokenized(
        count=len(ids),
        max_model_len=model.window,
        tokens=_each(int, ids),
        token_strs=_each(names.__getitem__, ids) if body.return_token_strs else None,
    )
    if prompt.text_offsets is not None and prompt.byte_offsets is not None:
        reply["pieces"] = _each(placed, ids, prompt.text_offsets, prompt.byte_offsets)
    if body.messages is not None:  # what a client needs to write the reply on /v1/completions
        reply["stop_token_ids"] = sorted(model.tokenizer.reply_end_ids)
        reply["spaces_replies"] = model.tokenizer.adds_leading_space
    return reply


Item = TypeVar("Item")


def _each(write: Callable[..., Item], *columns: Ids) -> LazyList[Item]:
    return LazyList(
        encode_items(list(map(write, *(column[rows].tolist() for column in columns))))
        for rows in blocks(len(columns[0]), len(columns))
    )


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)


async def detokenize(body: DetokenizeBody, service: Service) -> Detokenized:
    """Turn token ids into text."""
    model = await service.resolve(body.model)
    check_ids(body.tokens, model, "tokens")

    def decode() -> str:
        ids, pieces = body.tokens.tolist(), model.vocabulary.pieces
        size = sum(len(pieces[token]) for token in ids)  # one id can spell a hundred bytes
        limit = _BYTES_PER_CHARACTER * service.settings.max_text_chars
        check_limit(size, limit, "tokens", "bytes of text")
        return model.vocabulary.decode(ids)

    text = await off_loop_if_large(len(body.tokens), decode)
    reply = Detokenized(prompt=text, content=text)
    if body.return_pieces:
        check_reply_size(
            ReplySize(_VALUES_PER_PIECE * len(body.tokens)), service.settings, "tokens"
        )
        reply["pieces"] = _each(model.spelling.numbered, body.tokens)
    return reply


async def apply_template(body: TemplateBody, service: Service) -> Templated:
    """Give the prompt that the chat template makes of messages."""
    model, conversation = await service.resolve(body.model), to_conversation(body, body.messages)
    if conversation.images:
        raise invalid(conversation.images[0].param, "is an image, which a text cannot carry")
    note_unrendered(conversation, model.tokenizer)
    options = TextOptions(False, body.special_tokens_as_text, offsets=True)  # text comes with them
    prompt = await _encode(conversation, "messages", options, model, service)
    if body.special_tokens_as_text is not False:
        reread = await _encode(prompt.text, "messages", TextOptions(False), model, service)
        if not np.array_equal(reread.ids, prompt.ids):
            raise invalid(
                "messages",
                "spell a control token, which a prompt's text cannot tell from the template's own. "
                "/tokenize gives the ids in which it is plain text; with "
                "`special_tokens_as_text: false` it is that token",
            )
    return {"prompt": prompt.text}


async def tokenizer_info(query: Query, service: Service) -> TokenizerInfo:
    """Give the tokenizer's special tokens and chat template."""
    info = (await service.resolve(query.get("model"))).tokenizer
    return TokenizerInfo(
        eos_token=info.eos_token,
        bos_token=info.bos_token,
        pad_token=info.pad_token,
        chat_template=info.chat_template,
    )
