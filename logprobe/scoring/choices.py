"""Scores the choices that may follow a prompt, with `/v1/choices`."""

import re
from dataclasses import dataclass
from typing import Literal

from logprobe.aliases import Json
from logprobe.results.scores import Answer, Choice
from logprobe.results.tokens import Token
from logprobe.scoring.conversations import text_of
from logprobe.scoring.spacing import spacing_warnings
from logprobe.scoring.start_token import StartToken
from logprobe.transport.connection import Connection

Start = StartToken | Literal["auto"] | None  # auto: only what the tokenizer adds

_CHOICE_NUMBER = re.compile(r"(?<=[Cc]hoice )\d+")


@dataclass(frozen=True)
class Question:
    prompt: str | list[Json]  # a text, or messages
    choices: list[str]

    @property
    def characters(self) -> int:
        texts = [self.prompt] if isinstance(self.prompt, str) else map(text_of, self.prompt)
        return sum(map(len, texts)) + sum(map(len, self.choices))

    @property
    def distinct(self) -> list[str]:
        return list(dict.fromkeys(self.choices))


@dataclass(frozen=True)
class ChoiceScorer:
    connection: Connection
    chat: bool
    terminator: str
    require_eos: bool
    start: Start
    tokens: bool
    time: str  # the current time, for the chat template

    async def score(self, questions: list[Question]) -> list[Answer]:
        reply = await self.connection.post(
            "/v1/choices",
            items=[self._request_item(question) for question in questions],
            terminator=self.terminator,
            require_eos=self.require_eos,
            add_special_tokens=None if self.start == "auto" else False,
            start_token_id=self.start.id if isinstance(self.start, StartToken) else None,
            chat_template_kwargs={"template_time": self.time},
            token_details=self.tokens,
        )
        return list(map(self._answer, questions, reply["data"]))

    def _request_item(self, question: Question) -> Json:
        key = "prompt" if isinstance(prompt := self._prompt(question), str) else "messages"
        return {key: prompt, "choices": question.distinct}

    def _prompt(self, question: Question) -> str | list[Json]:
        is_message = self.chat and isinstance(question.prompt, str)
        return [{"role": "user", "content": question.prompt}] if is_message else question.prompt

    def _answer(self, question: Question, answer: Json) -> Answer:
        """Builds the answer. The server got each choice once, so its indexes are mapped back."""
        distinct = question.distinct
        by_text = dict(zip(distinct, map(self._choice, answer["choices"]), strict=True))

        def original_index(number: int | str) -> int:
            return question.choices.index(distinct[int(number)])

        warnings = [
            _CHOICE_NUMBER.sub(lambda n: str(original_index(n[0])), warning)
            for warning in answer["warnings"]
        ]
        return Answer(
            answer["best_text"],
            original_index(answer["best_index"]),
            answer["total_prob"],
            answer["prompt_tail"],
            warnings + spacing_warnings(self._prompt(question), distinct, answer["total_prob"]),
            [by_text[text] for text in question.choices],
            self.start.name if isinstance(self.start, StartToken) else None,
        )

    def _choice(self, choice: Json) -> Choice:
        tokens = [
            Token(t["token"], t["id"], t["logprob"], t["text_offset"], bytes(t["bytes"]))
            for t in (choice["tokens"] if self.tokens else ())
        ]
        probs = choice["absolute_prob"], choice["relative_prob"]
        return Choice(choice["text"], choice["logprob"], *probs, tokens or None)
