"""Work of the tower that can pause between any two operations, while the engine's steps go on."""

from collections.abc import Callable

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor


class TowerRun(greenlet):  # type: ignore[misc]
    """Its stack is kept while it pauses, so it belongs to the thread that made it."""

    def __init__(self, work: Callable[[], Tensor], token_cost: int) -> None:
        """`token_cost` is how many multiplications the language model makes for one token."""
        super().__init__(work)
        self._token_cost = token_cost
        self.budget = 0.0  # what is left of it, in such tokens

    def advance(self, budget: float) -> Tensor | None:
        """Runs until an operation has exceeded the budget. Returns the result once there is one."""
        self.parent, self.budget = getcurrent(), budget
        with torch.inference_mode():
            result: Tensor | None = self.switch()
        return result


def spend(multiplications: int) -> None:
    """Charges the present run, if there is one, and pauses it when its budget is used up."""
    if isinstance(run := getcurrent(), TowerRun):
        run.budget -= multiplications / run._token_cost
        if run.budget < 0:
            run.parent.switch(None)
