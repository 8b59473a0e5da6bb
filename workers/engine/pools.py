"""What a runner keeps between steps: how much of each kind, and what one of each costs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Costs:
    """In bytes."""

    slot: int
    near_slot: int = 0  # a token's keys and values in the sliding layers, which `slot` leaves out
    state: int = 0  # of all recurrent layers, for one place in one sequence


@dataclass(frozen=True)
class Pools:
    slots: int
    rows: int  # of the table of running sequences
    window: int
    near_slots: int = 0  # with none, the sliding layers use the slots as the others do
    states: int = 0

    def seats(self, max_sequences: int) -> int:
        """In a step each sequence may read one state and write another."""
        return min(max_sequences, self.states // 2 - 1) if self.states else max_sequences


@dataclass(frozen=True)
class Traits:
    """What the scheduler must allow for."""

    whole_prompts: bool = False  # a prompt is computed from its beginning, in one piece
    shares_prefixes: bool = True
    rope_switch: int | None = None  # a longer sequence has other values at all its positions
    span: int = 0  # positions that a sliding layer sees, if the model has any


def table_rows(max_sequences: int, window: int) -> int:
    """Sequences that only score take no seat, but they need rows: as many as 64 MiB hold."""
    return max_sequences + min(1024, max(64, (1 << 24) // window))
