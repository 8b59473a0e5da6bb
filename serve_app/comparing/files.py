"""What a comparison learns of a model before any weights are loaded: its tokens and its size."""

import re
import sys
from itertools import zip_longest
from typing import Any

import numpy as np

from logprobe_workers.checkpoints.checkpoint import fetch
from logprobe_workers.checkpoints.contents import weight_bytes
from logprobe_workers.messages.errors import StartupError
from logprobe_workers.messages.jobs import Ids, Question
from logprobe_workers.messages.options import ModelOptions
from logprobe_workers.text.requests import EncodeChoicesRequest, EncodeRequest, QuestionText
from logprobe_workers.text.service import TextService
from logprobe_workers.text.tokens.decoding import Prompt
from serve_app.api.dialects.logprobs import LogprobsBody, to_request
from serve_app.api.http.body import validate
from serve_app.api.planning.adapter_files import read_adapter
from serve_app.api.replies.spelling import Spelling, id_name

_ANY_LENGTH = sys.maxsize  # the server's limit on characters protects its other clients
_PADDING = re.compile(rb"(\[PAD\d+\])?")  # llama.cpp names the ids that the tokenizer lacks


class ComparedTokenizer:
    def __init__(self, options: ModelOptions) -> None:
        self._text = TextService(options)
        info = self._text.info
        self.vocabulary, self.window, self.start_id = info.vocabulary, info.window, info.start_id
        self.shows_tools, self.chat_template = info.shows_tools, info.chat_template
        self.token_names = Spelling(self.vocabulary).names

    def name_of(self, token: int) -> str:
        """Spells an id, which may be padding that only another model has."""
        return self.token_names[token] if token < len(self.vocabulary) else id_name(token)

    def vocabulary_difference(self, other: "ComparedTokenizer") -> str | None:
        """Describes the first id that means something else to the other model, if any does. An id
        that one of them only has as padding may mean anything."""
        pairs = zip_longest(self.vocabulary.pieces, other.vocabulary.pieces)
        for token, pieces in enumerate(pairs):
            if pieces[0] != pieces[1] and not _are_compatible(*pieces):
                ours, theirs = (
                    "missing" if piece is None else repr(piece.decode(errors="backslashreplace"))
                    for piece in pieces
                )
                return f"token {token} is {ours} in the first and {theirs} in the second"
        return None

    def encode_text(self, text: str, offsets: bool) -> Prompt:
        """Tokenises a text as `/tokenize` does, with no special tokens."""
        request = EncodeRequest(
            (text,), ("text",), _ANY_LENGTH, special_tokens=False, offsets=offsets, must_fit=False
        )
        return self._text.encode(request)[0]

    def encode_token(self, text: str) -> Ids:
        """Tokenises a token's text, which gets no space in front from a SentencePiece tokenizer."""
        question = QuestionText(np.zeros(1, np.int64), (text,))
        return self._join(question, self.window, as_text=False).choices[0]

    def encode_turn(self, messages: Any, window: int, **fields: Any) -> tuple[Ids, int]:
        """Returns a conversation's ids, and where its last turn starts, as `/v1/logprobs` scores
        it. `fields` are that route's."""
        request = to_request(
            validate(LogprobsBody, {"sequences": [{"messages": messages}]} | fields)
        )
        [prompt] = request.prompts
        assert isinstance(prompt.source, QuestionText)
        question = self._join(prompt.source, window, request.text.as_text)
        return np.concatenate([question.context, *question.choices]), len(question.context)

    def _join(self, question: QuestionText, window: int, as_text: bool | None) -> Question:
        request = EncodeChoicesRequest(
            (question,), _ANY_LENGTH, special_tokens=False, as_text=as_text, window=window
        )
        return self._text.encode_choices(request)[0].question


def fetch_weights(options: ModelOptions, adapter_folder: str | None) -> int:
    """Downloads the weights if need be, checks any adapter, and returns the bytes of both."""
    adapter_bytes = len(read_adapter(adapter_folder).weights) if adapter_folder else 0
    if not (size := weight_bytes(fetch(options, weights=True))):
        raise StartupError(f"{options.model!r} has no file of weights.")
    return size + adapter_bytes


def _are_compatible(first: bytes | None, second: bytes | None) -> bool:
    """Whether two spellings of an id can be one token. None is an id beyond a model's logits."""
    if any(piece is not None and _PADDING.fullmatch(piece) for piece in (first, second)):
        return True
    if first is None or second is None:
        return False
    # A SentencePiece tokenizer's special tokens keep its marker for a space.
    marker = "▁".encode()
    return first.replace(marker, b" ") == second.replace(marker, b" ")
