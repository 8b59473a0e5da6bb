"""Renders, escapes and checks one request's texts, before and after they are tokenised."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from logprobe_workers.messages.errors import RequestError, too_long
from logprobe_workers.messages.images import ImageFile, Images
from logprobe_workers.messages.jobs import Ids
from logprobe_workers.text.chat.conversation import Conversation
from logprobe_workers.text.chat.escaping import render_escaped
from logprobe_workers.text.chat.rendering import Renderer
from logprobe_workers.text.images.placing import ImagePlacer
from logprobe_workers.text.tokens.decoding import Prompt
from logprobe_workers.text.tokens.encoding import Encoder
from logprobe_workers.text.tokens.escaping import Escaper


@dataclass(frozen=True)
class Preprocessor:
    renderer: Renderer
    encoder: Encoder
    escaper: Escaper | None  # if control tokens that the user spells are plain text
    start_id: int | None
    window: int
    max_chars: int
    only_tools: bool = False  # whether that holds for nothing but tools, calls and results
    placer: ImagePlacer | None = None  # for prompts with images

    def text(self, source: str | Conversation, is_reply: bool = False) -> str:
        """The text to tokenise. Check a conversation's size first."""
        if isinstance(source, Conversation):
            text = self._rendered(self.renderer.render, source)
            if not source.images:
                return text
            alone = self._rendered(self.renderer.render, source.without_images())
            return self.expand(text, alone, source.images, source.param)
        if self.escaper is None or self.only_tools:
            return source
        if len(source) > self.max_chars:  # it is about to be refused
            return source
        return self.escaper.reply(source) if is_reply else self.escaper.text(source)

    def expand(self, text: str, without_images: str, files: Sequence[ImageFile], param: str) -> str:
        assert self.placer is not None
        return self.placer.expand(text, without_images, files, param)

    def place(self, ids: Ids, files: Sequence[ImageFile], param: str) -> Images:
        if not files:
            return ()
        assert self.placer is not None
        return self.placer.place(ids, files, param)

    def reply_prefix(self, conversation: Conversation) -> str:
        return self._rendered(self.renderer.reply_prefix, conversation)

    def _rendered(self, render: Callable[[Conversation], str], source: Conversation) -> str:
        if self.escaper is None:
            return render(source)
        return render_escaped(self.escaper, render, source, self.only_tools)

    def check_size(self, source: str | Conversation, param: str, must_fit: bool = True) -> None:
        """Refuses a long text without tokenising it. A conversation is held only to the limit on
        characters, since the template may leave out some of it, such as earlier thoughts."""
        is_text = isinstance(source, str)
        size = len(source) if isinstance(source, str) else source.characters(self.max_chars)
        if not is_text and size <= self.max_chars:
            return
        if must_fit and (fewest := self.encoder.fewest_tokens(size)) > self.window:
            raise too_long(f"at least {fewest}", self.window, param)
        if size > self.max_chars:
            amount = size if is_text else f"at least {size}"
            raise RequestError(
                f"`{param}` has {amount} characters; the limit is {self.max_chars}.", param
            )

    def encode_alone(self, text: str, offsets: bool = False) -> Prompt:
        """Encodes what `text` gave, and adds no special tokens."""
        return next(self.encoder.encode([text], special_tokens=False, offsets=offsets))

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
