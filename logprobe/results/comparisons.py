"""The result of `compare`. `to_dict` gives the command's JSON."""

from dataclasses import asdict, dataclass, field

from logprobe.aliases import Json


@dataclass(frozen=True, kw_only=True)
class Place:
    """One scored token, and what the base and another model predicted there."""

    kl: float
    line: int  # where its row begins in the input, from 1
    message: int | None  # its turn's index, in a conversation
    position: int  # among the scored tokens of its text or turn, from 0
    context: str  # the text just before it
    token: str
    base_prob: float
    prob: float
    base_top_token: str
    top_token: str


@dataclass(frozen=True, kw_only=True)
class Divergence:
    """How far one model is from the base. Divergences are from the base to it, in nats."""

    model: str
    size_bytes: int
    mean_kl: float
    mean_kl_standard_error: float | None  # over windows; None if there is only one
    median_kl: float
    p99_kl: float
    max_kl: float
    same_top_token: float
    perplexity: float
    base_perplexity: float
    mean_prob_change: float  # of the true token: this model's probability less the base's
    rms_prob_change: float
    worst_places: list[Place] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Comparison:
    base: str
    base_size_bytes: int
    token_count: int
    window_count: int
    window: int
    stride: int | None  # None for conversations, which are not cut
    start_token: str | None
    models: list[Divergence]
    warnings: list[str] = field(default_factory=list)  # about the text and the models

    def to_dict(self) -> Json:
        return asdict(self)
