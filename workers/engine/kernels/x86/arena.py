"""Gives each of a program's buffers its place in memory. Two that never live at once may share."""

from bisect import insort
from collections.abc import Mapping

from logprobe_workers.engine.kernels.adapter_tables import Sites
from logprobe_workers.engine.kernels.program import Buffer, Program, Rows, View, buffers_of
from logprobe_workers.engine.kernels.x86.stages import ABSOLUTE, ARENA, PARAMETER, SCRATCH, Place

_LINE, _PAGE = 64, 4096


class Arena:
    """A buffer that only one run of row operations uses lies in the thread's scratch memory, and
    every other one in the arena."""

    def __init__(self, program: Program, sites: Sites) -> None:
        self._sites = sites
        self._places: dict[Buffer, Place] = {}
        shared, self.scratch_bytes = program.lifetimes(), 0
        for number, stage in enumerate(program.stages):
            if isinstance(stage, Rows):
                own: dict[Buffer, tuple[int, int]] = {}
                for place, node in enumerate(stage.nodes):
                    for buffer in buffers_of(node):
                        if shared[buffer] == (number, number):
                            own[buffer] = own.get(buffer, (place,))[0], place
                starts, size = _first_fit(own)
                self._places |= {buffer: Place(SCRATCH, start) for buffer, start in starts.items()}
                self.scratch_bytes = max(self.scratch_bytes, size)
        starts, self.token_bytes = _first_fit(
            {x: shared[x] for x in shared if x not in self._places}
        )
        self._places |= {x: Place(ARENA, 0, start, _stride(x)) for x, start in starts.items()}

    def place_of(self, view: View) -> Place:
        if (constant := view.buffer.constant) is not None:
            address = constant.data_ptr() + 4 * view.offset
            if view.buffer.parameter:
                return Place(PARAMETER, address, self._sites.word_of(view.buffer))
            return Place(ABSOLUTE, address)
        place = self._places[view.buffer]
        return place._replace(offset=place.offset + 4 * view.offset)


def _stride(buffer: Buffer) -> int:
    size = 4 * buffer.size + -4 * buffer.size % _LINE
    return size + _LINE * (size % _PAGE == 0)  # or all tokens' rows would share a set of the cache


def _first_fit(lifetimes: Mapping[Buffer, tuple[int, int]]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's start, and the size of all. They come in the order of their first use."""
    starts, total = {}, 0
    live: list[tuple[int, int, int]] = []  # start, end and last use
    for buffer, (first, last) in lifetimes.items():
        live, start, size = [span for span in live if span[2] >= first], 0, _stride(buffer)
        for begin, end, _ in live:
            if start + size <= begin:
                break
            start = end
        insort(live, (start, start + size, last))
        starts[buffer], total = start, max(total, start + size)
    return starts, total
