"""How one request's text is read, and the checks on it."""

from dataclasses import dataclass

import numpy as np

from workers.messages.errors import RequestError, too_long
from workers.messages.jobs import Ids
from workers.text.conversations import Renderer
from workers.text.encoding import Encoder
from workers.text.escaping import Escaper
from workers.text.requests import Conversation


@dataclass(frozen=True)
class Reader:
    renderer: Renderer
    encoder: Encoder
    escaper: Escaper | None  # if control tokens that the user spells are plain text
    start_id: int | None
    window: int
    max_chars: int
    only_tools: bool = False  # whether that holds for nothing but tools, calls and results

    def text(self, source: str | Conversation) -> str:
        if isinstance(source, Conversation):
            return self.renderer.render(self._escaped(source))
        if self.escaper is None or len(source) > self.max_chars:  # it is about to be refused
            return source
        return self.escaper.unchanged(source) if self.only_tools else self.escaper.text(source)

    def begun(self, conversation: Conversation) -> str:
        return self.renderer.begun(self._escaped(conversation))

    def _escaped(self, source: Conversation) -> Conversation:
        return self.escaper.conversation(source, self.only_tools) if self.escaper else source

    def check_size(self, text: str, param: str, must_fit: bool = True) -> None:
        if must_fit and (fewest := self.encoder.fewest_tokens(text)) > self.window:
            raise too_long(f"at least {fewest}", self.window, param)
        if len(text) > self.max_chars:
            raise RequestError(
                f"`{param}` has {len(text)} characters; the limit is {self.max_chars}.", param
            )

    def check_known(self, ids: Ids, param: str) -> None:
        if len(ids) and ids.max() >= len(self.encoder.vocabulary):
            raise RequestError(
                f"`{param}` contains token {ids.max()}, which the tokenizer has but the model "
                "lacks.",
                param,
            )

    def start(self, param: str) -> Ids:
        if self.start_id is None:
            raise RequestError(
                f"`{param}` leaves no token to start from, and the model has no BOS or EOS.", param
            )
        return np.array([self.start_id], np.int64)
