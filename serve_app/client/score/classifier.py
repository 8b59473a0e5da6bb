"""Which of some choices follows a text."""

from dataclasses import dataclass

from serve_app.client.score.client import Client, Json
from serve_app.client.score.errors import BadRowError, ScoreError

_KEPT_OF_ANSWER = ("best_text", "best_index", "total_prob", "prompt_tail", "warnings")
_KEPT_OF_CHOICE = ("text", "logprob", "absolute_prob", "relative_prob")


@dataclass(frozen=True)
class Classifier:
    client: Client
    choices: list[str]
    chat: bool
    terminator: str
    require_eos: bool

    @property
    def options(self) -> Json:
        return {
            "--choices": self.choices,
            "--chat": self.chat,
            "--terminator": self.terminator,
            "--require-eos": self.require_eos,
        }

    async def check(self) -> None:
        """What would fail every row fails the run."""
        try:
            await self.alone("?")
        except BadRowError as error:
            raise ScoreError(str(error)) from error

    async def together(self, texts: list[str]) -> list[Json | None]:
        try:
            return [*await self._classify(texts)]
        except BadRowError:
            return [None] * len(texts)

    async def alone(self, text: str) -> Json:
        return (await self._classify([text]))[0]

    async def _classify(self, texts: list[str]) -> list[Json]:
        reply = await self.client.post(
            "/v1/choices",
            items=[
                {"messages": [{"role": "user", "content": text}]} if self.chat else {"prompt": text}
                for text in texts
            ],
            choices=self.choices,
            terminator=self.terminator,
            require_eos=self.require_eos,
        )
        return [
            _keep(answer, _KEPT_OF_ANSWER)
            | {"choices": [_keep(choice, _KEPT_OF_CHOICE) for choice in answer["choices"]]}
            for answer in reply["data"]
        ]


def _keep(values: Json, names: tuple[str, ...]) -> Json:
    return {name: values[name] for name in names}
