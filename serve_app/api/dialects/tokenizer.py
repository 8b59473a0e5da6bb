"""The tokenizer's routes, in both vLLM's and llama.cpp's spelling."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.jobs import Ids
from logprobe_workers.text.chat.conversation import Conversation
from logprobe_workers.text.requests import EncodeRequest
from logprobe_workers.text.tokens.decoding import Prompt
from serve_app.api.fields.body import Body, check_limit
from serve_app.api.fields.messages import Messages, ToolFields
from serve_app.api.fields.prompts import TokenIds, check_ids
from serve_app.api.http.request_log import current_request
from serve_app.api.planning.generation import check_reply_size
from serve_app.api.planning.offload import off_loop_if_large
from serve_app.api.planning.service import ServedModel, Service
from serve_app.api.replies.entries import Json
from serve_app.api.replies.lazy_json import LazyList, as_run, blocks

_VALUES_PER_PIECE = 5
_BYTES_PER_CHARACTER = 4  # at most, in UTF-8
_NOT_FOR_THE_TEMPLATE: dict[str, tuple[object, ...]] = {
    "chat_template": (),
    **dict.fromkeys(("documents", "functions"), ([],)),
}


class TokenizeRequest(Body, ToolFields):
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


class TemplateRequest(Body, ToolFields):
    model: str | None = None
    messages: Messages

    unsupported = _NOT_FOR_THE_TEMPLATE


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: TokenIds
    return_pieces: bool = False


async def tokenize(body: TokenizeRequest, service: Service) -> Json:
    """Turn text or messages into token ids."""
    model = await service.resolve(body.model)
    given = [name for name in ("prompt", "messages", "content") if getattr(body, name) is not None]
    if len(given) != 1:
        raise RequestError("Give exactly one of `prompt`, `messages` and `content`.", "prompt")
    source: str | Conversation = body.prompt or body.content or ""
    special = body.prompt is not None or body.add_special
    if body.messages is not None:
        source = body.conversation(body.messages)
        current_request().ignored += body.left_out(body.messages, model)
    elif body.tools:
        raise RequestError("`tools` needs `messages`.", "tools")
    request = EncodeRequest(
        (source,),
        given[0],
        service.settings.max_text_chars,
        special_tokens=special if body.add_special_tokens is None else body.add_special_tokens,
        offsets=body.return_offsets,
        model_input=False,
        as_text=body.takes_as_text(body.messages is not None),
    )
    [prompt] = await model.workers.encode(request)
    if body.return_offsets or body.with_pieces:
        check_reply_size(_VALUES_PER_PIECE * len(prompt.ids), service, given[0])
    return _tokens_reply(prompt, body, model)


def _tokens_reply(prompt: Prompt, body: TokenizeRequest, model: ServedModel) -> Json:
    ids, names, pieces = prompt.ids, model.spelling.names, model.vocabulary.pieces

    def with_piece(token: int) -> Json:
        return {"id": token, "piece": _text_or_bytes(pieces[token])}

    def with_place(token: int, text_offset: int, byte_offset: int) -> Json:
        spelled = model.spelling.numbered(token)
        return spelled | {"text_offset": text_offset, "byte_offset": byte_offset}

    if body.content is not None:
        return {"tokens": _each(with_piece if body.with_pieces else int, ids)}
    reply: Json = {
        "count": len(ids),
        "max_model_len": model.window,
        "tokens": _each(int, ids),
        "token_strs": _each(names.__getitem__, ids) if body.return_token_strs else None,
    }
    if prompt.text_offsets is not None and prompt.byte_offsets is not None:
        reply["pieces"] = _each(with_place, ids, prompt.text_offsets, prompt.byte_offsets)
    if body.messages is not None:  # what a client needs to write the reply on /v1/completions
        info = model.tokenizer
        ends = {info.turn_end_id, *info.reply_format.end_ids}
        reply["stop_token_ids"] = sorted(token for token in ends if token is not None)
        reply["spaces_replies"] = info.spaces_replies
    return reply


def _each(write: Callable[..., object], *columns: Ids) -> LazyList:
    return LazyList(
        as_run(list(map(write, *(column[rows].tolist() for column in columns))))
        for rows in blocks(len(columns[0]), len(columns))
    )


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)


async def detokenize(body: DetokenizeRequest, service: Service) -> Json:
    """Turn token ids into text."""
    model = await service.resolve(body.model)
    check_limit(len(body.tokens), service.settings.max_text_chars, "tokens", "ids")
    check_ids(body.tokens, model, "tokens")

    def decode() -> str:
        ids, pieces = body.tokens.tolist(), model.vocabulary.pieces
        size = sum(len(pieces[token]) for token in ids)  # one id can spell a hundred bytes
        limit = _BYTES_PER_CHARACTER * service.settings.max_text_chars
        check_limit(size, limit, "tokens", "bytes of text")
        return model.vocabulary.decode(ids)

    text = await off_loop_if_large(len(body.tokens), decode)
    reply: Json = {"prompt": text, "content": text}
    if body.return_pieces:
        check_reply_size(_VALUES_PER_PIECE * len(body.tokens), service, "tokens")
        reply["pieces"] = _each(model.spelling.numbered, body.tokens)
    return reply


async def apply_template(body: TemplateRequest, service: Service) -> Json:
    """Give the prompt that the chat template makes of messages."""
    request = EncodeRequest(
        (body.conversation(body.messages),),
        "messages",
        service.settings.max_text_chars,
        special_tokens=False,
        offsets=True,  # they come with the text
        model_input=False,
        as_text=body.takes_as_text(),
    )
    model = await service.resolve(body.model)
    current_request().ignored += body.left_out(body.messages, model)
    [prompt] = await model.workers.encode(request)
    if request.as_text:
        as_a_prompt = replace(request, sources=(prompt.text,), offsets=False, as_text=False)
        [reread] = await model.workers.encode(as_a_prompt)
        if not np.array_equal(reread.ids, prompt.ids):
            raise RequestError(
                "`messages` spell a control token, which a prompt's text cannot tell from the "
                "template's own. /tokenize gives the ids in which it is plain text; with "
                "`special_tokens_as_text: false` it is that token.",
                "messages",
            )
    return {"prompt": prompt.text}


async def tokenizer_info(parameters: dict[str, str], service: Service) -> Json:
    """Give the tokenizer's special tokens and chat template."""
    info = (await service.resolve(parameters.get("model"))).tokenizer
    names = ("eos_token", "bos_token", "pad_token", "chat_template")
    return {name: getattr(info, name) for name in names}
