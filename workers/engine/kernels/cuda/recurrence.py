"""Launches the recurrent kernels, with a step's independent sequences side by side."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from logprobe_workers.engine.kernels.cuda import recurrence_kernels as kernels

_MOST_SIDE_BY_SIDE = 64  # runs
_TILE_NUMBERS = 1024  # of a state, which one warp keeps in its registers


class Recurrences:
    """The recurrent stages of one step."""

    def __init__(self, moves: Tensor, states: int) -> None:
        """`moves` is `Context.states`, and `states` how many there are."""
        self._tokens = moves.shape[1]
        self._plan = moves.contiguous(), _run_bounds(moves, states), _stops(moves), self._tokens
        self._side_by_side = min(self._tokens, _MOST_SIDE_BY_SIDE)

    def history(self, states: Tensor, inputs: Tensor, length: int) -> Tensor:
        """[tokens, channels] -> [tokens, length, channels]"""
        channels, padded_length = inputs.shape[1], next_power_of_2(length)
        outputs = inputs.new_empty((self._tokens, length, channels))
        tile = _tile(channels, padded_length)
        kernels.history[cdiv(channels, tile), self._side_by_side](
            *(inputs, outputs, states, *self._plan, inputs.stride(0)),
            *(length, channels, padded_length, tile),
            num_warps=1,
        )
        return outputs

    def scan(
        self,
        states: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        decay: Tensor,
        beta: Tensor | None = None,
    ) -> Tensor:
        """The inputs and the result are a `Scan`'s, after an axis of tokens."""
        _, heads, keys, values = decay.shape
        outputs = query.new_empty((self._tokens, heads, values))
        tile = _tile(values, padded_keys := next_power_of_2(keys))
        kernels.scan[heads * cdiv(values, tile), self._side_by_side](
            *(query, key, value, decay, beta, outputs, states, *self._plan),
            *(0 if x is None else x.stride(0) for x in (query, key, value, decay, beta)),
            *(*decay.stride()[1:], heads, heads // query.shape[1], keys, values, padded_keys, tile),
            num_warps=1,
            enable_fp_fusion=False,  # or a loop's first turn might fuse other operations
        )
        return outputs


def _tile(columns: int, rows: int) -> int:
    return int(min(next_power_of_2(columns), max(_TILE_NUMBERS // rows, 1)))


def _stops(moves: Tensor) -> Tensor:
    """For each token, the next one that follows a save or has a load, or else their number."""
    tokens = moves.shape[1]
    following = torch.arange(1, tokens + 1, device=moves.device)
    has_move = (moves[1] >= 0) | (moves[0].roll(-1) >= 0)
    return torch.where(has_move, following, tokens).flip(0).cummin(0).values.flip(0)


def _run_bounds(moves: Tensor, states: int) -> Tensor:
    """[tokens + 1]: each run's first token, and then the number of tokens. A run begins with a
    load, if no state that is saved on one side of it is used on the other."""
    tokens = moves.shape[1]
    places = torch.arange(tokens, device=moves.device)
    used = torch.where(moves < 0, states, moves)
    # The last token to load each state, and the last to save it.
    last = moves.new_zeros((2, states + 1)).scatter_reduce_(1, used, places * (moves >= 0), "amax")
    reach = torch.maximum(last.amax(0)[used[1]] * (moves[1] >= 0), last[1][used[0]])
    is_free = reach.cummax(0).values.roll(1) < places
    firsts = torch.where((is_free & (moves[0] >= 0)) | (places == 0), places, tokens)
    return torch.nn.functional.pad(firsts.sort().values, (0, 1), value=tokens)
