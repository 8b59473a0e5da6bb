"""Turns one request's prompts and choices into ids, each choice where a reply would stand."""

from dataclasses import replace

import numpy as np

from logprobe_workers.messages.errors import RequestError, invalid, too_long
from logprobe_workers.messages.jobs import Ids, Question, shared_length
from logprobe_workers.text.chat.conversation import Conversation, without_thinking
from logprobe_workers.text.chat.probes import PromptAdjustment
from logprobe_workers.text.preprocessor import Preprocessor
from logprobe_workers.text.requests import (
    EncodeChoicesRequest,
    JoinedQuestion,
    QuestionText,
    images_of,
)
from logprobe_workers.text.tokens.decoding import Prompt
from logprobe_workers.text.tokens.joining import join_choices
from logprobe_workers.text.tokens.prefix_reuse import PrefixReusingEncoder


class QuestionJoiner:
    def __init__(
        self,
        request: EncodeChoicesRequest,
        processor: Preprocessor,
        end_ids: tuple[int | None, ...],
    ) -> None:
        """`end_ids` are the tokens that end a text, and a chat's reply."""
        self._request, self._processor, self._end_ids = request, processor, end_ids
        self._prompts = PrefixReusingEncoder(processor.encoder)
        self._adjustment: PromptAdjustment | None = None

    def join(self, question: QuestionText) -> JoinedQuestion:
        request, processor, window = self._request, self._processor, self._processor.window
        source, is_chat = question.whole_prompt(), isinstance(question.prompt, Conversation)
        param, choices_param = question.param, question.choices_param
        special = not is_chat if request.special_tokens is None else request.special_tokens
        special &= request.start_id is None
        if isinstance(source, Conversation):
            processor.check_size(source, param)
        if not question.choices:
            return JoinedQuestion(self._whole_text(source, special, param), "")
        given = [
            processor.text(choice, is_reply=is_chat) if isinstance(choice, str) else choice
            for choice in question.choices
        ]
        texts = [choice + request.terminator for choice in given if isinstance(choice, str)]
        for text in texts:
            processor.check_size(text, choices_param)
        space = ""
        if isinstance(source, np.ndarray):
            prompt = Prompt(source)
        else:
            text, space = self._before_choices(source)
            processor.check_size(text, param)
            prompt = self._prompts.encode(text, special)
        if len(prompt.ids) > window:
            raise too_long(len(prompt.ids), window, param)

        if isinstance(source, np.ndarray) or len(texts) < len(given):
            context, tail = prompt.ids, ""
            choices = [self._choice_ids(choice, space) for choice in given]
        else:
            spaced = [_after(space, text) for text in texts]
            context, choices, tail = join_choices(
                processor.encoder, prompt, spaced, special, window, (param, choices_param)
            )
        if not all(map(len, choices)):
            raise invalid(choices_param, "has a choice with no tokens once it is normalised")
        if request.require_eos:
            if (end := self._end_ids[is_chat]) is None:
                raise RequestError("This model has no end-of-text token.", "require_eos")
            choices = [np.append(choice, end) for choice in choices]
        if request.start_id is not None:
            context = np.insert(context, 0, request.start_id)
        context = context if len(context) else processor.start(param)
        processor.check_known(context, param)
        processor.check_known(np.concatenate(choices), choices_param)
        if (longest := len(context) + max(map(len, choices))) > window:
            raise too_long(longest, window, choices_param, f" with `{param}`")
        images = processor.place(context, images_of(source), param)
        joined = Question(context, tuple(choices), request.require_eos, images)
        return JoinedQuestion(joined, processor.encoder.restore(tail))

    def _whole_text(self, source: str | Conversation | Ids, special: bool, param: str) -> Question:
        processor, start = self._processor, 1
        if isinstance(source, Conversation):
            whole = replace(source, add_generation_prompt=False)
            ids = self._through_last_turn(self._encode(whole, special, param, closed=False))
            before = replace(source, messages=source.messages[:-1], add_generation_prompt=True)
            start = max(1, shared_length(ids, self._encode(before, special, param, closed=False)))
        else:
            ids = source if isinstance(source, np.ndarray) else self._encode(source, special, param)
        ids = ids if len(ids) else processor.start(param)
        if len(ids) > processor.window:
            raise too_long(len(ids), processor.window, param)
        processor.check_known(ids, param)
        images = processor.place(ids, images_of(source), param)
        start = max(start, images[-1].stop) if images else start
        return Question(ids[:start], (ids[start:],), images=images)

    def _encode(
        self, source: str | Conversation, special: bool, param: str, closed: bool = True
    ) -> Ids:
        self._processor.check_size(text := self._processor.text(source), param)
        encoder = self._processor.encoder
        return next(
            encoder.encode([text], special_tokens=special, offsets=False, closed=closed)
        ).ids

    def _through_last_turn(self, ids: Ids) -> Ids:
        """Cuts after the last turn's end token, counted from the end: a reply may spell one."""
        processor = self._processor
        ends = [*processor.encoder.vocabulary.eos_ids, *(t for t in self._end_ids if t is not None)]
        closing = processor.encoder.encode_continuation(processor.renderer.probes.closing)
        count, places = int(np.isin(closing, ends).sum()), np.flatnonzero(np.isin(ids, ends))
        return ids[: places[-count] + 1] if 0 < count <= len(places) else ids

    def _before_choices(self, source: str | Conversation) -> tuple[str, str]:
        """The text up to where a choice stands, and a last space, which is scored with the choice.
        In a chat that is the place of a reply, after no thought unless the caller wants one."""
        if isinstance(source, str) or not source.awaits_reply:
            return self._processor.text(source), ""
        variables = without_thinking(source.template_arguments)
        text = self._processor.text(replace(source, template_arguments=variables))
        adjustment = self._adjustment = (
            self._adjustment or self._processor.renderer.probes.prompt_adjustment(variables)
        )
        text = adjustment.after(text)
        return (
            (text[:-1], " ") if adjustment.added.endswith(" ") and text[-1:] == " " else (text, "")
        )

    def _choice_ids(self, choice: str | Ids, space: str) -> Ids:
        given, text = (
            ([], _after(space, choice)) if isinstance(choice, str) else (choice.tolist(), "")
        )
        text += self._request.terminator
        self._processor.check_size(text, "terminator")
        encoded = self._processor.encoder.encode_continuation(text) if text else []
        return np.array(given + encoded, np.int64)


def _after(space: str, choice: str) -> str:
    """Puts the space before a choice, unless that already begins with white space."""
    return choice if choice[:1].isspace() else space + choice
