"""Scores the choices that may follow a prompt, with `/v1/choices`."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

from more_itertools import map_reduce

from logprobe.aliases import Json
from logprobe.errors import InputError, LogprobeError
from logprobe.results.answers import Answer, Choice, Wording
from logprobe.results.provenance import BY_TEMPLATE
from logprobe.results.tokens import Token
from logprobe.scoring.batches import gather_ordered
from logprobe.scoring.choice_sets import ChoiceSet
from logprobe.scoring.prompts import TextOrMessages, as_chat, characters_in
from logprobe.scoring.provenance import provenance_of
from logprobe.scoring.shares import LengthNormalization, Weights
from logprobe.scoring.spacing import spacing_warnings
from logprobe.scoring.start_token import StartToken
from logprobe.transport.connection import Connection

Start = StartToken | Literal["auto"] | None  # auto: only what the tokenizer adds

_CHOICE_NUMBER = re.compile(r"(?<=[Cc]hoice )\d+")
_SAME_TEXT = "Two labels have the same text, so they tie, and the first of them wins."


@dataclass(frozen=True)
class Question:
    prompt: TextOrMessages  # an empty text scores the choices as whole texts
    choices: ChoiceSet
    content_free: TextOrMessages | None = None  # the prompt whose answer calibrates this one's
    variables: Json = field(default_factory=dict)  # of the chat template

    @property
    def characters(self) -> int:
        return characters_in(self.prompt) + sum(map(len, self.choices.distinct))


@dataclass(frozen=True)
class ChoiceScorer:
    connection: Connection
    chat: bool
    terminator: str
    require_eos: bool
    start: Start
    tokens: bool
    time: str  # the current time, for the chat template
    system: str | None = None
    prefill: str | None = None  # the beginning of the reply, which the choices continue
    length_normalization: LengthNormalization = "none"

    def __post_init__(self) -> None:
        if self.length_normalization not in get_args(LengthNormalization):
            raise LogprobeError('`length_normalization` must be "none", "token" or "byte".')

    @property
    def is_chat(self) -> bool:
        """Whether a text is the user's message."""
        return self.chat or self.system is not None or bool(self.prefill)

    async def score(self, questions: list[Question]) -> list[Answer]:
        groups = map_reduce(questions, lambda question: repr(question.variables))
        scored = await gather_ordered(map(self._score_group, groups.values()), len(groups))
        answers = dict(zip(groups, map(iter, scored), strict=True))
        return [next(answers[repr(question.variables)]) for question in questions]

    async def _score_group(self, questions: list[Question]) -> list[Answer]:
        """Scores questions with the same variables, and each content-free one among them once."""
        keys = [_calibration_key(question) for question in questions]
        content_free = {
            key: replace(question, prompt=question.content_free)
            for key, question in zip(keys, questions, strict=True)
            if question.content_free is not None
        }
        asked = [*questions, *content_free.values()]
        reply = await self.connection.post(
            "/v1/choices",
            items=list(map(self._request_item, asked)),
            terminator=self.terminator,
            require_eos=self.require_eos,
            add_special_tokens=None if self.start == "auto" else False,
            start_token_id=self.start.id if isinstance(self.start, StartToken) else None,
            chat_template_kwargs={"template_time": self.time} | questions[0].variables,
            token_details=self.tokens,
        )
        weights = [
            Weights.of(own.choices, data["choices"], self.length_normalization, self.require_eos)
            for own, data in zip(asked, reply["data"], strict=True)
        ]
        priors = dict(zip(content_free, weights[len(questions) :], strict=True))
        return [
            self._answer(question, data, own, own.shares(priors.get(key)))
            for question, key, data, own in zip(
                questions, keys, reply["data"], weights, strict=False
            )
        ]

    def _request_item(self, question: Question) -> Json:
        prompt = self._prompt(question)
        if prompt == "" and self.start is None:
            raise InputError("Without a prompt or a start token, no first token can be scored.")
        key = "prompt" if isinstance(prompt, str) else "messages"
        return {key: prompt, "choices": question.choices.distinct}

    def _prompt(self, question: Question) -> TextOrMessages:
        if self.is_chat:
            return as_chat(question.prompt, self.system, self.prefill)
        return question.prompt

    def _answer(
        self, question: Question, data: Json, weights: Weights, shares: dict[str, float]
    ) -> Answer:
        given, label = question.choices, max(shares, key=shares.__getitem__)
        best, total = given.names.index(label), math.fsum(map(math.exp, weights.wordings.values()))
        expected = None
        if given.values is not None:
            expected = math.fsum(shares[name] * value for name, value in given.values.items())
        warnings = _renumbered(data["warnings"], given)
        warnings += spacing_warnings(prompt := self._prompt(question), given.distinct, total)
        if len(given.distinct) < len(given.labels):
            warnings.append(_SAME_TEXT)
        return Answer(
            label=label,
            confidence=shares[label],
            total_prob=total,
            probs=shares,
            expected=expected,
            best_text=given.texts[best],
            best_index=best,
            prompt_tail=data["prompt_tail"],
            warnings=warnings,
            choices=self._choices(given, data["choices"], weights, shares),
            start_token=self.start.name if isinstance(self.start, StartToken) else None,
            _columns=given.columns,
            provenance=provenance_of(self.connection, self._start_of(prompt)),
        )

    def _start_of(self, prompt: TextOrMessages) -> str | None:
        """Returns the token that the prompt was scored after."""
        if not isinstance(prompt, str):
            return BY_TEMPLATE
        if isinstance(self.start, StartToken):
            return self.start.name
        model = self.connection.model
        return self.start and (model.opening or (None if prompt else model.start_token))

    def _choices(
        self, given: ChoiceSet, scored: list[Json], weights: Weights, shares: dict[str, float]
    ) -> list[Choice]:
        tokens = dict(zip(given.distinct, map(_tokens, scored), strict=True)) if self.tokens else {}
        choices = []
        for text, name, own in zip(given.texts, given.names, given.wordings, strict=True):
            numbers = weights.labels[name], math.exp(weights.labels[name]), shares[name]
            if given.has_wordings:
                wordings = [Wording(w, weights.wordings[w], tokens.get(w)) for w in own]
                choices.append(Choice(text, *numbers, wordings=wordings))
            else:
                choices.append(Choice(text, *numbers, tokens.get(text)))
        return choices


def _calibration_key(question: Question) -> str:
    return "" if question.content_free is None else repr((question.content_free, question.choices))


def _renumbered(warnings: list[str], given: ChoiceSet) -> list[str]:
    """The server got each text once, so its indexes are mapped back. They stand only in warnings
    of an overlap, which exclusive choices do not have."""
    if given.is_exclusive:
        return [warning for warning in warnings if not _CHOICE_NUMBER.search(warning)]
    return [
        _CHOICE_NUMBER.sub(lambda n: str(given.texts.index(given.distinct[int(n[0])])), warning)
        for warning in warnings
    ]


def _tokens(choice: Json) -> list[Token]:
    return [
        Token(t["token"], t["id"], t["logprob"], t["text_offset"], bytes(t["bytes"]))
        for t in choice["tokens"]
    ]
