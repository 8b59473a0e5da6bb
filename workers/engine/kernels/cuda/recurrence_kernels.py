"""Triton kernels that carry a recurrent state from token to token, as decoding would.

A program owns a part of the state. It takes whole runs of tokens, which `bounds` delimits and which
share no state that either saves. `moves` is [2, tokens]: the state to load before a token, and
where to save the one after it, or negative. The barriers keep a program's threads from reading a
state while others write it. Triton loads nothing ahead in a loop that has one, so the tokens from
one move to the next have a loop of their own.
"""

import triton
import triton.language as tl

STAGES = tl.constexpr(4)  # tokens whose inputs are on their way


@triton.jit(do_not_specialize=["tokens"])
def history(
    inputs,  # [tokens, CHANNELS], with the stride below
    outputs,  # [tokens, LENGTH, CHANNELS]
    states,  # [states, LENGTH - 1, CHANNELS]
    moves,
    bounds,  # [tokens + 1]: each run's first token, and then `tokens`
    stops,  # [tokens]: the next token that follows a save or has a load, or else `tokens`
    tokens,
    token_stride,
    LENGTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    PADDED_LENGTH: tl.constexpr,
    TILE: tl.constexpr,
):
    """The grid is [tiles of the channels, programs that share the runs]."""
    rows = tl.arange(0, PADDED_LENGTH)[:, None]
    channels = tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
    inside = (rows < LENGTH) & (channels < CHANNELS)
    for run in range(tl.program_id(1), tokens, tl.num_programs(1)):
        # A ring: each row has its place in the output, and the oldest takes the new token.
        ring, places = tl.zeros([PADDED_LENGTH, TILE], tl.float32), rows
        first, end = tl.load(bounds + run), tl.load(bounds + run + 1)
        while first < end:
            stop = tl.load(stops + first)
            source, target = tl.load(moves + first), tl.load(moves + tokens + stop - 1)
            if source >= 0:
                cells = (source * (LENGTH - 1) + places - 1) * CHANNELS + channels
                ring = tl.load(states + cells, inside & (places > 0))
            for token in tl.range(first, stop, num_stages=STAGES):
                new = tl.load(inputs + token * token_stride + channels, channels < CHANNELS)
                ring = tl.where(places == 0, new, ring)
                places = tl.where(places == 0, LENGTH, places) - 1
                tl.store(outputs + (token * LENGTH + places) * CHANNELS + channels, ring, inside)
            if target >= 0:
                cells = (target * (LENGTH - 1) + places - 1) * CHANNELS + channels
                tl.debug_barrier()
                tl.store(states + cells, ring, inside & (places > 0))
                tl.debug_barrier()
            first = stop


@triton.jit(do_not_specialize=["tokens"])
def scan(
    queries,  # [tokens, HEADS / GROUP, KEYS]; all five have the token strides below
    keys,
    values,  # [tokens, HEADS, VALUES]
    decays,  # [tokens, HEADS, KEYS, VALUES]
    betas,  # [tokens, HEADS], or None
    outputs,  # [tokens, HEADS, VALUES]
    states,  # [states, HEADS, KEYS, VALUES]
    moves,
    bounds,
    stops,
    tokens,
    query_stride,
    key_stride,
    value_stride,
    decay_stride,
    beta_stride,
    DECAY_HEAD_STRIDE: tl.constexpr,
    DECAY_KEY_STRIDE: tl.constexpr,
    DECAY_VALUE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    PADDED_KEYS: tl.constexpr,
    TILE: tl.constexpr,
):
    """The grid is [HEADS * tiles of the values, programs that share the runs]."""
    head, rows = tl.program_id(0) % HEADS, tl.arange(0, PADDED_KEYS)[:, None]
    columns = tl.program_id(0) // HEADS * TILE + tl.arange(0, TILE)[None, :]
    in_keys, in_values = rows < KEYS, columns < VALUES
    inside, cells = in_keys & in_values, (head * KEYS + rows) * VALUES + columns
    key_places, value_places = head // GROUP * KEYS + rows, head * VALUES + columns
    decays += head * DECAY_HEAD_STRIDE
    if DECAY_KEY_STRIDE != 0:
        decays += tl.minimum(rows, KEYS - 1) * DECAY_KEY_STRIDE
    if DECAY_VALUE_STRIDE != 0:
        decays += tl.minimum(columns, VALUES - 1) * DECAY_VALUE_STRIDE
    for run in range(tl.program_id(1), tokens, tl.num_programs(1)):
        state = tl.zeros([PADDED_KEYS, TILE], tl.float32)
        first, end = tl.load(bounds + run), tl.load(bounds + run + 1)
        while first < end:
            stop = tl.load(stops + first)
            source, target = tl.load(moves + first), tl.load(moves + tokens + stop - 1)
            if source >= 0:
                state = tl.load(states + source * (HEADS * KEYS * VALUES) + cells, inside, 0.0)
            for token in tl.range(first, stop, num_stages=STAGES):
                query = tl.load(queries + token * query_stride + key_places, in_keys, 0.0)
                key = tl.load(keys + token * key_stride + key_places, in_keys, 0.0)
                value = tl.load(values + token * value_stride + value_places, in_values, 0.0)
                state *= tl.load(decays + token * decay_stride)
                if betas is not None:
                    beta = tl.load(betas + token * beta_stride + head)
                    value = beta * (value - tl.sum(key * state, 0)[None, :])
                state = tl.fma(key, value, state)
                output = tl.sum(query * state, 0)[None, :]
                tl.store(outputs + token * (HEADS * VALUES) + value_places, output, in_values)
            if target >= 0:
                tl.debug_barrier()
                tl.store(states + target * (HEADS * KEYS * VALUES) + cells, state, inside)
                tl.debug_barrier()
            first = stop
