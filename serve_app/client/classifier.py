"""Which of some choices follows a prompt."""

import re
from dataclasses import dataclass

from serve_app.client.connection import Connection, Json
from serve_app.client.conversations import text_of
from serve_app.client.results import Answer, Choice, Token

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
class Classifier:
    connection: Connection
    chat: bool
    terminator: str
    require_eos: bool
    has_start_token: bool
    tokens: bool

    async def score(self, questions: list[Question]) -> list[Answer]:
        reply = await self.connection.post(
            "/v1/choices",
            items=[self._prompt(own.prompt) | {"choices": own.distinct} for own in questions],
            terminator=self.terminator,
            require_eos=self.require_eos,
            add_special_tokens=None if self.has_start_token else False,
            token_details=self.tokens,
        )
        return list(map(self._answer, questions, reply["data"]))

    def _prompt(self, prompt: str | list[Json]) -> Json:
        if not isinstance(prompt, str):
            return {"messages": prompt}
        return (
            {"messages": [{"role": "user", "content": prompt}]} if self.chat else {"prompt": prompt}
        )

    def _answer(self, question: Question, answer: Json) -> Answer:
        """The server has seen each choice once. Its numbers for them become the caller's."""
        distinct = question.distinct
        by_text = dict(zip(distinct, map(self._choice, answer["choices"]), strict=True))

        def place(number: int | str) -> int:
            return question.choices.index(distinct[int(number)])

        return Answer(
            answer["best_text"],
            place(answer["best_index"]),
            answer["total_prob"],
            answer["prompt_tail"],
            [_CHOICE_NUMBER.sub(lambda n: str(place(n[0])), text) for text in answer["warnings"]],
            [by_text[text] for text in question.choices],
        )

    def _choice(self, choice: Json) -> Choice:
        tokens = [
            Token(own["token"], own["id"], own["logprob"], own["text_offset"], bytes(own["bytes"]))
            for own in (choice["tokens"] if self.tokens else ())
        ]
        shares = choice["absolute_prob"], choice["relative_prob"]
        return Choice(choice["text"], choice["logprob"], *shares, tokens or None)
