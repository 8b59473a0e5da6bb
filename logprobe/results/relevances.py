"""What `rerank` gives for each document."""

from dataclasses import dataclass, field
from typing import Any

from logprobe.aliases import Json
from logprobe.results import display
from logprobe.results.frames import Result


@dataclass(frozen=True)
class Relevance(Result):
    index: int  # of the document, among those given
    document: Any  # as it was given
    relevance_score: float  # the share of yes, between yes and no
    log_odds: float
    total_prob: float  # of yes and no together
    prompt: str | None = field(default=None, repr=False)

    def to_dict(self) -> Json:
        result = {name: getattr(self, name) for name in Relevance.__annotations__}
        return {name: value for name, value in result.items() if value is not None}

    def _row(self) -> Json:
        return self.to_dict()

    def _repr_html_(self) -> str:
        shown = self.document if isinstance(self.document, str) else f"image {self.index}"
        note = f"relevance {self.relevance_score:.3f}; yes and no have {self.total_prob:.3g}"
        return display.block_html(display.text_html(shown), note)
