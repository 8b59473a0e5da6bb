"""Scores documents by their relevance to a query, with `/v1/score`."""

import math
from dataclasses import dataclass
from typing import Any

from logprobe.aliases import Json
from logprobe.results.relevances import Relevance
from logprobe.scoring.images import image_weight
from logprobe.scoring.provenance import provenance_of
from logprobe.transport.connection import Connection


@dataclass(frozen=True)
class Document:
    index: int
    given: Any
    content: str | Json  # a text, or an image's part

    @property
    def characters(self) -> int:
        return len(self.content) if isinstance(self.content, str) else image_weight(self.content)


@dataclass(frozen=True)
class Reranker:
    connection: Connection
    query: str
    fields: Json  # of the request

    async def score(self, documents: list[Document]) -> list[Relevance]:
        reply = await self.connection.post(
            "/v1/score",
            queries=self.query,
            documents=[document.content for document in documents],
            use_activation=False,  # the log-odds still order documents whose shares round to 1
            **self.fields,
        )
        provenance = provenance_of(self.connection)
        return [
            Relevance(
                index=document.index,
                document=document.given,
                relevance_score=_sigmoid(scored["score"]),
                log_odds=scored["score"],
                total_prob=scored["total_prob"],
                prompt=scored.get("prompt"),
                provenance=provenance,
            )
            for document, scored in zip(documents, reply["data"], strict=True)
        ]


def _sigmoid(log_odds: float) -> float:
    return math.exp(min(log_odds, 0)) / (1 + math.exp(-abs(log_odds)))
