"""What was run, as a paper would state it."""

from dataclasses import asdict, dataclass

from logprobe.aliases import Json

BY_TEMPLATE = "set by the template"


@dataclass(frozen=True)
class Provenance:
    model: str
    revision: str | None  # the commit, for a model from the Hub that takes no updates
    fingerprint: str
    dtype: str
    start_token: str | None  # its text, None for no token, or `BY_TEMPLATE`
    window: int
    stride: int | None  # None where nothing is scored in windows

    def to_dict(self) -> Json:
        return asdict(self)
