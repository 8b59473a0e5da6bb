"""What a number depends on, besides the tokens before it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Namespace:
    """The root of one prefix tree: sequences share work only within it."""

    model: str = ""  # the engine's identity
    adapter: str | None = None  # its digest
    salt: str = ""
    is_long: bool = False  # beyond the length at which the model changes its RoPE
    adapter_number: int = field(default=0, compare=False)  # the runner's number for it while loaded
