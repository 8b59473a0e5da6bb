"""Samples continuations of prompts."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from logprobe.aliases import Json
from logprobe.results.samples import Sample
from logprobe.scoring.prompts import characters_in
from logprobe.transport.connection import Connection

_CHARACTERS_PER_ID = 4


@dataclass(frozen=True)
class Prompt:
    """Either a text or ids, or messages."""

    prompt: str | list[int] | None = None
    messages: list[Json] | None = None
    seed: int | None = None

    @property
    def characters(self) -> int:
        if self.messages is not None:
            return characters_in(self.messages)
        return len(self.prompt or "") * (1 if isinstance(self.prompt, str) else _CHARACTERS_PER_ID)


def seed_of(seed: int | None, position: int) -> int | None:
    """A prompt's own seed. With one seed for all, equal prompts would get equal samples, and others
    the same noise. The first prompt keeps it, and so gets what the server's other routes give."""
    return None if seed is None else (int(seed) + (position << 32)) % 2**64


def are_ids(given: Iterable[Any]) -> bool:
    return all(isinstance(token, Integral) and not isinstance(token, bool) for token in given)


@dataclass(frozen=True)
class Sampler:
    connection: Connection
    fields: Json  # of the request

    async def sample(self, prompts: list[Prompt]) -> list[list[Sample]]:
        """Returns each prompt's samples."""
        given = list(map(vars, prompts))
        reply = await self.connection.post_across_versions(
            "/v1/rollouts", prompts=given, **self.fields
        )
        samples, count = reply["samples"], self.fields["n"]
        return [
            [_sample(ids, own) for own in samples[at * count : (at + 1) * count]]
            for at, ids in enumerate(reply["prompt_ids"])
        ]


def _sample(prompt_ids: list[int], given: Json) -> Sample:
    return Sample(
        text=given["text"],
        finish_reason=given["finish_reason"],
        prompt_ids=np.array(prompt_ids, np.int32),
        ids=np.array(given["ids"], np.int32),
        logprobs=np.array(given["logprobs"], np.float32),
        sampling_logprobs=np.array(given["sampling_logprobs"], np.float32),
        sampling_mask=given["sampling_mask"],
        weight_versions=given.get("weight_versions"),
    )
