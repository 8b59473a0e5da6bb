"""What a number depends on, besides the tokens before it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Namespace:
    """The root of one prefix tree: sequences share work only within it."""

    weights: str = ""  # the checkpoint's version
    adapter: str | None = None  # its digest
    salt: str = ""
    is_long: bool = False  # beyond the length at which the model changes its RoPE
    adapter_number: int = field(default=0, compare=False)  # by which the runner knows it for now

    @property
    def model_facts(self) -> tuple[str, ...]:
        """Its part in a fingerprint. Stored runs hold fingerprints, so a base model's is fixed."""
        return (self.weights,) if self.adapter is None else (self.weights, self.adapter)
