"""Everything that needs the tokenizer itself, as one call per request."""

import numpy as np

from workers.checkpoint import open_checkpoint
from workers.messages.errors import RequestError, too_long
from workers.messages.jobs import Ids, Question
from workers.messages.options import ModelOptions
from workers.text.chat_template import ChatTemplate
from workers.text.decoding import Prompt, decode_prompt
from workers.text.encoding import Encoder
from workers.text.joining import join_choices
from workers.text.loading import load_tokenizer
from workers.text.requests import (
    Conversation,
    EncodeRequest,
    JoinedQuestion,
    JoinRequest,
    QuestionText,
    TokenizerInfo,
)
from workers.text.series import PromptSeries


class TextService:
    def __init__(self, options: ModelOptions) -> None:
        checkpoint = open_checkpoint(options, weights=False)
        tokenizer, vocabulary = load_tokenizer(checkpoint, options)
        self._encoder = Encoder(tokenizer, vocabulary)
        self._template = ChatTemplate(tokenizer, options.chat_template)
        self._eos_id: int | None = tokenizer.eos_token_id
        self.info = TokenizerInfo(
            vocabulary=vocabulary,
            window=checkpoint.window,
            commit=checkpoint.commit,
            version=checkpoint.version,
            start_id=self._encoder.start_id,
            bos_token=tokenizer.bos_token,
            eos_token=tokenizer.eos_token,
            pad_token=tokenizer.pad_token,
            chat_template=self._template.source,
        )

    def encode(self, request: EncodeRequest) -> list[Prompt]:
        must_fit = request.model_input and request.keep_last is None
        texts = [self._text(s, request.param, request.max_chars, must_fit) for s in request.sources]
        prompts = []
        for prompt in self._encoder.encode(
            texts, special_tokens=request.special_tokens, offsets=request.offsets
        ):
            self._check_known(prompt.ids, request.param)
            prompts.append(self._fit(prompt, request) if request.model_input else prompt)
        return prompts

    def join(self, request: JoinRequest) -> list[JoinedQuestion]:
        prompts, answer, ids = PromptSeries(self._encoder), [], 0
        for question in request.questions:
            answer.append(joined := self._join_question(question, request, prompts))
            ids += joined.tokens
            if request.most_ids is not None and ids >= request.most_ids:
                break
        return answer

    def _text(self, source: str | Conversation, param: str, max_chars: int, must_fit: bool) -> str:
        text = source if isinstance(source, str) else self._template.render(source)
        if must_fit and (fewest := self._encoder.fewest_tokens(text)) > self.info.window:
            raise too_long(f"at least {fewest}", self.info.window, param)
        if len(text) > max_chars:
            raise RequestError(
                f"`{param}` has {len(text)} characters; the limit is {max_chars}.", param
            )
        return text

    def _check_known(self, ids: Ids, param: str) -> None:
        if len(ids) and ids.max() >= len(self.info.vocabulary):
            raise RequestError(
                f"`{param}` contains token {ids.max()}, which the tokenizer has but the model "
                "lacks.",
                param,
            )

    def _fit(self, prompt: Prompt, request: EncodeRequest) -> Prompt:
        if not len(prompt.ids):
            start = np.zeros(1, np.int64)
            return Prompt(self._start(request.param), prompt.text, start, start, prompt.byte_length)
        if request.keep_last is not None and len(prompt.ids) > request.keep_last:
            prompt = decode_prompt(prompt.ids[-request.keep_last :], self.info.vocabulary)
        if len(prompt.ids) > self.info.window:
            raise too_long(len(prompt.ids), self.info.window, request.param)
        return prompt

    def _start(self, param: str) -> Ids:
        if self._encoder.start_id is None:
            raise RequestError(
                f"`{param}` leaves no token to start from, and the model has no BOS or EOS.", param
            )
        return np.array([self._encoder.start_id], np.int64)

    def _join_question(
        self, question: QuestionText, request: JoinRequest, prompts: PromptSeries
    ) -> JoinedQuestion:
        source, is_chat = question.whole_prompt(), isinstance(question.prompt, Conversation)
        param = "messages" if is_chat else "prompt"
        special = not is_chat if request.special_tokens is None else request.special_tokens
        texts = [
            self._text(choice + request.terminator, "choices", request.max_chars, must_fit=True)
            for choice in question.choices
            if isinstance(choice, str)
        ]
        if isinstance(source, np.ndarray):
            prompt = Prompt(source)
        else:
            text = self._text(source, param, request.max_chars, must_fit=True)
            prompt = prompts.encode(text, special)
        if len(prompt.ids) > self.info.window:
            raise too_long(len(prompt.ids), self.info.window, param)

        if isinstance(source, np.ndarray) or len(texts) < len(question.choices):
            context, tail = prompt.ids, ""
            choices = [self._choice_ids(choice, request) for choice in question.choices]
        else:
            context, choices, tail = join_choices(
                self._encoder, prompt, texts, special, self.info.window
            )
        if not all(map(len, choices)):
            raise RequestError("A choice has no tokens once it is normalised.", "choices")
        if request.require_eos:
            end = self._end_id(is_chat)
            choices = [np.append(choice, end) for choice in choices]
        context = context if len(context) else self._start(param)
        self._check_known(context, param)
        self._check_known(np.concatenate(choices), "choices")
        if (longest := len(context) + max(map(len, choices))) > self.info.window:
            raise too_long(f"(with its prompt) {longest}", self.info.window, "choices")
        return JoinedQuestion(Question(context, tuple(choices), request.require_eos), tail)

    def _choice_ids(self, choice: str | Ids, request: JoinRequest) -> Ids:
        given, text = ([], choice) if isinstance(choice, str) else (choice.tolist(), "")
        text = self._text(text + request.terminator, "terminator", request.max_chars, True)
        return np.array(given + (self._encoder.encode_continuation(text) if text else []), np.int64)

    def _end_id(self, is_chat: bool) -> int:
        """The token that ends a reply: in a chat, the one the template closes a turn with."""
        eos_ids = self.info.vocabulary.eos_ids
        candidates = [] if self._eos_id is None else [self._eos_id]
        if is_chat:
            turns = ({"role": "user", "content": "?"}, {"role": "assistant", "content": "!"})
            _, closing = self._template.around_final_message(Conversation(turns, False))
            candidates = self._encoder.encode_continuation(closing) + candidates
        for token in (*candidates, *sorted(eos_ids)):
            if token in eos_ids:
                return token
        raise RequestError("This model has no end-of-text token.", "require_eos")
