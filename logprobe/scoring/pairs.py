"""Scores a prompt's chosen and rejected completions, over the tokens that TRL's DPOTrainer sums."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from more_itertools import chunked

from logprobe.aliases import Ids, Json
from logprobe.errors import InputError, LogprobeError
from logprobe.results.provenance import BY_TEMPLATE, Provenance
from logprobe.results.scores import measures
from logprobe.scoring.batches import gather_ordered
from logprobe.scoring.columns import ColumnReader, Columns, Details
from logprobe.scoring.messages import has_padding, read_messages, read_tools, read_variables
from logprobe.scoring.prompts import characters_in, images_in
from logprobe.scoring.provenance import provenance_of
from logprobe.scoring.special_tokens import SpecialTokens, find_special_tokens
from logprobe_workers.messages.jobs import shared_length

Side = str | list[Json]  # a text, or messages


@dataclass(frozen=True)
class Pair:
    prompt: Side
    chosen: Side  # this and the next begin with the prompt
    rejected: Side
    tools: list[Json]
    variables: Json  # of the chat template

    @classmethod
    def of(cls, prompt: Any, chosen: Any, rejected: Any, tools: object, variables: object) -> Self:
        """Without a `prompt` of their kind, it is what the two have in common."""
        is_chat = not isinstance(chosen, str)
        if is_chat == isinstance(rejected, str) or not (is_chat or isinstance(prompt, str | None)):
            raise InputError("The prompt and the pair must all be texts, or all be messages.")
        template: tuple[list[Json], Json] = [], {}
        if is_chat:
            # Data sets such as UltraFeedback repeat the first message of both as a text.
            prompt = None if isinstance(prompt, str) and _is_whole(chosen) else prompt
            if isinstance(prompt, str):
                raise InputError("The prompt is a text, and the pair are messages without it.")
            given = [side for side in (prompt, chosen, rejected) if isinstance(side, list)]
            is_padded = any(map(has_padding, given))
            template = read_tools(tools, is_padded), read_variables(variables)
            if prompt is None:
                chosen, rejected = read_messages(chosen), read_messages(rejected)
            elif len(given) < 3:
                raise InputError("A conversation must be a list of messages.")
            else:
                chosen, rejected = (read_messages(prompt + side) for side in (chosen, rejected))
                return cls(chosen[: len(prompt)], chosen, rejected, *template)
        if prompt is None:
            length = _prompt_length(chosen, rejected)
            prompt, chosen, rejected = chosen[:length], chosen[length:], rejected[length:]
        return cls(prompt, prompt + chosen, prompt + rejected, *template)

    @property
    def characters(self) -> int:
        return characters_in(self.chosen) + characters_in(self.rejected)


@dataclass(frozen=True)
class PairScore:
    prompt_token_count: int
    chosen: Columns
    rejected: Columns

    def to_dict(self) -> Json:
        sides = {"chosen": _sum(self.chosen), "rejected": _sum(self.rejected)}
        return {"prompt_token_count": self.prompt_token_count} | sides


@dataclass(frozen=True)
class PairScorer:
    reader: ColumnReader
    special: SpecialTokens
    longest: int | None  # tokens, after which a sequence is cut as by TRL's `max_length`
    time: str  # the current time, for the chat template

    @classmethod
    async def create(cls, reader: ColumnReader, longest: int | None, time: str) -> Self:
        connection = reader.connection
        if (longest or 0) > connection.model.window:
            raise LogprobeError(f"`window` must be at most the model's {connection.model.window}.")
        return cls(reader, await find_special_tokens(connection), longest, time)

    @property
    def provenance(self) -> Provenance:
        connection = self.reader.connection
        start = f"{connection.model.opening or 'none'} for texts, {BY_TEMPLATE} for messages"
        return provenance_of(connection, start, self.longest)

    async def score(self, pairs: list[Pair]) -> list[PairScore]:
        tokenized = await gather_ordered(map(self._tokenize, pairs), len(pairs))
        sequences = (
            {"ids": ids, "start": max(start, 1)} for start, *sides in tokenized for ids in sides
        )
        scored = chunked(await self.reader.read(sequences, Details()), 2)
        return [PairScore(own[0], *sides) for own, sides in zip(tokenized, scored, strict=True)]

    async def _tokenize(self, pair: Pair) -> tuple[int, Ids, Ids]:
        """Returns the position at which both completions begin, and the two whole sequences."""
        prompt = await self._ids(pair.prompt, pair, is_prompt=True)
        chosen = await self._ids(pair.chosen, pair, is_prompt=False)
        rejected = await self._ids(pair.rejected, pair, is_prompt=False)
        start = min(shared_length(prompt, chosen), shared_length(prompt, rejected))
        if self.longest is not None and start >= self.longest:
            raise InputError(f"The prompt alone fills the window of {self.longest} tokens.")
        return start, chosen[: self.longest], rejected[: self.longest]

    async def _ids(self, side: Side, pair: Pair, is_prompt: bool) -> Ids:
        ends: tuple[list[int], list[int]] = [], []
        if isinstance(side, str):
            is_closed = is_prompt or side[len(pair.prompt) :].endswith(self.special.eos)
            fields: Json = {"prompt": side if is_closed else side + self.special.eos}
            ends = self.special.opening, self.special.closing
        elif not side:
            raise InputError("The pair has no prompt: its first messages differ.")
        elif images_in(side):  # pairs are scored as ids, which say nothing of an image
            raise InputError("A pair cannot have images.")
        else:
            fields = {
                "messages": side,
                "tools": pair.tools,
                "chat_template_kwargs": {"template_time": self.time} | pair.variables,
                "add_generation_prompt": is_prompt,
                "special_tokens_as_text": False,  # as in transformers
            }
        reply = await self.reader.connection.post("/tokenize", add_special_tokens=False, **fields)
        return np.array(ends[0] + reply["tokens"] + ends[1], np.int64)


def _sum(columns: Columns) -> Json:
    all_four = measures(columns["logprobs"], 0)
    return {name: all_four[name] for name in ("log_likelihood", "token_count")}


def _is_whole(messages: object) -> bool:
    return any(message["role"] == "user" for message in read_messages(messages))


def _prompt_length(chosen: Side, rejected: Side) -> int:
    """Returns where TRL splits a pair: at the first difference, or at a space just before it."""
    if not (chosen and rejected):
        raise InputError("One of the pair is empty, and there is no prompt.")
    for index, (ours, theirs) in enumerate(zip(chosen, rejected, strict=False)):
        if ours != theirs:
            return index - (chosen[index - 1] == " ")
    return index
