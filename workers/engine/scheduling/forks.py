"""Where a request's sequences branch off from each other, so recurrent states are saved there."""

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import pairwise

from logprobe_workers.messages.jobs import Ids, shared_length


class Forks:
    def __init__(self, paths: Callable[[], Iterable[Ids]]) -> None:
        """`paths` are the tokens to feed, in tree order. Only a model that asks pays for this."""
        self._paths = paths

    def of(self, place: int) -> list[int]:
        """The rising lengths at which later paths leave the part that is new in this one."""
        return self._all[place]

    @cached_property
    def _all(self) -> list[list[int]]:
        shared = [0, *(shared_length(*pair) for pair in pairwise(self._paths()))]
        forks: list[list[int]] = []
        ahead: list[int] = []  # rising: what the later paths share with the present one
        for length in reversed(shared):
            popped = []
            while ahead and ahead[-1] >= length:
                popped.append(ahead.pop())
            forks.append([fork for fork in reversed(popped) if fork > length])
            ahead.append(length)
        return forks[::-1]
