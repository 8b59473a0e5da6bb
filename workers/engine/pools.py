"""What a runner keeps between steps: how much of each kind, and what one of each costs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Costs:
    """In bytes."""

    slot: int
    sliding_slot: int = 0  # a token's keys and values in sliding layers, which `slot` leaves out
    state: int = 0  # of all recurrent layers, for one place in one sequence
    float32_cache: int = 0  # the part of `slot` that half precision would halve

    def in_half_precision(self) -> "Costs":
        return Costs(self.slot - self.float32_cache // 2, self.sliding_slot // 2, self.state)


@dataclass(frozen=True)
class Pools:
    slots: int  # the KV cache's size in tokens
    rows: int  # of the table of running sequences
    window: int
    sliding_slots: int = 0  # the sliding-window pool; with 0, those layers use `slots` too
    states: int = 0  # of recurrent layers
    feature_tokens: int = 0  # of images, whose features are cached

    def max_running(self, max_sequences: int) -> int:
        """The limit on running sequences: each may read one recurrent state and write another."""
        return min(max_sequences, self.states // 2 - 1) if self.states else max_sequences


@dataclass(frozen=True)
class Traits:
    """Properties of a model and its runner that the scheduler must allow for."""

    whole_prompts: bool = False  # a prompt is computed from its beginning, in one piece
    shares_prefixes: bool = True
    rope_switch: int | None = None  # a longer sequence has other values at all its positions
    sliding_window: int = 0  # positions that a sliding layer sees, if the model has any


def table_rows(max_sequences: int, window: int) -> int:
    """Rows for `max_sequences`, and for sequences that only score as many more as 64 MiB hold."""
    return max_sequences + min(1024, max(64, (1 << 24) // window))
