"""What was run, as a paper would state it."""

from dataclasses import asdict, dataclass

from logprobe.aliases import Json


@dataclass(frozen=True)
class Provenance:
    model: str
    revision: str | None  # the commit, for a model from the Hub
    fingerprint: str
    start_token: str | None  # "auto" where the tokenizer or the chat template decides
    window: int
    stride: int | None  # None where nothing is scored in windows

    def to_dict(self) -> Json:
        return asdict(self)
