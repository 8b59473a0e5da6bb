"""Triton functions that read the quantised weights of `codes.py`, and multiply by them.

A code's value is exact in float16. So a tensor core multiplies the rows' pieces by the values
alone, for as many columns as share their factors, and the scale is applied in float32 where that
product is added. An offset meets the sum of the row's numbers in those columns. No weight is ever
rounded, and no scale has to fit float16.
"""

import triton
import triton.language as tl

from logprobe_workers.checkpoints.packing.codes import TABLES
from logprobe_workers.engine.kernels.cuda import codes, pieces

BLOCK, VECTOR = tl.constexpr(pieces.BLOCK), tl.constexpr(codes.VECTOR)
SPANS = tl.constexpr(16)  # whose offsets a tensor core sums at a time
_TWICE = tl.constexpr(0x10001)  # puts a number into both halves of a word
# The table's entries plus 128, as the bytes of two numbers.
_IQ4_LOW, _IQ4_HIGH = (
    tl.constexpr(int.from_bytes([int(x) + 128 for x in half], "little", signed=True))
    for half in (TABLES["iq4"][:8], TABLES["iq4"][8:])
)


@triton.jit
def _holder(at, WITHIN: tl.constexpr, REACH: tl.constexpr):
    """Which word or vector holds the column `WITHIN` the block that begins `at`. Columns that share
    one get the same expression, so that it is loaded once."""
    ALIGNED: tl.constexpr = REACH & -REACH
    return ((at + WITHIN // ALIGNED * ALIGNED) // REACH).to(tl.int32)


@triton.jit
def _plane(vectors, width, at, WITHIN: tl.constexpr, COUNT: tl.constexpr, PLANE: tl.constexpr):
    """uint32 [rows, vectors, levels, VECTOR]: the plane's bits of two codes in each word.

    It joins where it could shift by a range: only then does Triton unpack in the registers that the
    tensor core reads, and not through shared memory."""
    ROWS: tl.constexpr = vectors.shape[0]
    VECTORS: tl.constexpr = (COUNT + PLANE.reach - 1) // PLANE.reach
    chosen = PLANE.first + _holder(at, WITHIN, PLANE.reach) + tl.arange(0, VECTORS)
    vectors = vectors[:, None, None, None] + (chosen * width * VECTOR)[None, :, None, None]
    words = tl.arange(0, VECTOR)[None, None, None, :]
    if PLANE.bits == 1:
        halves = vectors.to(tl.pointer_type(tl.uint16)) + (at // BLOCK % 2 * VECTOR).to(tl.int32)
        bits = tl.load(halves + words).to(tl.uint32)
        bits = (bits | bits << 8) & 0x00FF00FF
    else:
        bits = tl.load(vectors + words).to(tl.uint32, bitcast=True)
    bits >>= WITHIN % PLANE.reach // 8 * PLANE.bits
    for doubling in tl.static_range(3):
        if (8 * VECTORS << doubling) < COUNT:
            both = tl.permute(tl.join(bits, bits >> (PLANE.bits << doubling)), 0, 1, 4, 2, 3)
            bits = tl.reshape(both, [ROWS, VECTORS, 2 << doubling, VECTOR])
    bits = (bits & ((1 << PLANE.bits) - 1) * _TWICE) << PLANE.lowest
    return tl.reshape(bits, [ROWS, COUNT // 2])


@triton.jit
def _halves(words):
    """uint32 [rows, count] -> float16 [rows, 2 * count]"""
    halves = tl.interleave(words.to(tl.uint16), (words >> 16).to(tl.uint16))
    return halves.to(tl.float16, bitcast=True)


@triton.jit
def _iq4(code):
    entries = tl.where(code & 8 == 0, _IQ4_LOW, _IQ4_HIGH) >> ((code & 7) * 8).to(tl.int64)
    return entries.to(tl.uint32) & 255


@triton.jit
def _values(vectors, width, at, WITHIN: tl.constexpr, COUNT: tl.constexpr, HELD: tl.constexpr):
    """float16 [rows, COUNT]: what the codes stand for. Their bits are moved into a float16's, since
    conversions are slow. Under the exponent of 1024, the lowest bit counts 1."""
    bits = _plane(vectors, width, at, WITHIN, COUNT, HELD.planes[0])
    for number in tl.static_range(1, len(HELD.planes)):
        bits |= _plane(vectors, width, at, WITHIN, COUNT, HELD.planes[number])
    if HELD.kind == "e4m3":
        values = _halves((bits & 128 * _TWICE) << 8 | (bits & 127 * _TWICE) << 7) * 256.0
    elif HELD.kind == "e2m1":
        values = _halves((bits & 8 * _TWICE) << 12 | (bits & 7 * _TWICE) << 9) * 16384.0
    elif HELD.kind == "iq4":
        values = _halves(_iq4(bits) | _iq4(bits >> 16) << 16 | 0x6400 * _TWICE) - (1024.0 + 128)
    else:
        values = _halves(bits | 0x6400 * _TWICE) - (1024.0 + HELD.zero)
    return values


@triton.jit
def _factor(factors, width, at, WITHIN: tl.constexpr, FIELD: tl.constexpr):
    """Its float32 values, in the shape that `factors` and `at` have together."""
    word = tl.load(factors + (FIELD.first + _holder(at, WITHIN, FIELD.reach)) * width)
    if FIELD.reach > FIELD.span:
        word >>= ((at + WITHIN) % FIELD.reach // FIELD.span * FIELD.bits).to(tl.int32)
    if FIELD.kind == "float32":
        value = word.to(tl.float32, bitcast=True)
    elif FIELD.kind == "bfloat16":
        value = (word << 16).to(tl.float32, bitcast=True)
    elif FIELD.kind == "float16":
        value = word.to(tl.int16).to(tl.float16, bitcast=True)
    elif FIELD.kind == "int8":
        value = word.to(tl.int8)
    else:
        value = word & 255
    return value.to(tl.float32)


@triton.jit
def _product(factors, width, at, WITHIN: tl.constexpr, HELD: tl.constexpr, FIRST: tl.constexpr):
    """The scale, or with `FIRST` at the first offset, the offset or the zero point."""
    product = _factor(factors, width, at, WITHIN, HELD.fields[FIRST])
    END: tl.constexpr = len(HELD.fields) if FIRST else HELD.scales
    for number in tl.static_range(FIRST + 1, END):
        product *= _factor(factors, width, at, WITHIN, HELD.fields[number])
    return product


@triton.jit
def add_coded_block(
    part,  # [tile's width, tile's rows]
    vectors,  # [tile's width]: each one's first
    factors,  # likewise
    pieces,  # [tile's rows]: each one's first number
    is_row,  # [tile's rows]
    at,
    width,
    depth,
    PIECES: tl.constexpr,
    HELD: tl.constexpr,
):
    """Adds the product, without the offsets, of the block of columns that begins `at`."""
    SPAN: tl.constexpr = HELD.span
    unsigned = tl.cast(at, tl.uint32)  # whose quotients are shifts
    for within in tl.static_range(0, BLOCK, SPAN):
        values = _values(vectors, width, unsigned, within, SPAN, HELD)
        if HELD.has_zero_points:
            zero = _product(factors, width, unsigned, within, HELD, HELD.scales)
            values -= zero.to(tl.float16)[:, None]
        # Padding is not loaded: in decoding it would be more bytes than the codes.
        numbers = pieces[:, None] + (at + within + tl.arange(0, SPAN))
        piece = tl.load(numbers, is_row[:, None], 0.0).T
        if PIECES == 2:
            small = tl.dot(values, tl.load(numbers + depth, is_row[:, None], 0.0).T)
            product = tl.dot(values, piece, small)
        else:
            product = tl.dot(values, piece)
        scale = _product(factors, width, unsigned, within, HELD, 0)[:, None]
        part = tl.fma(product, tl.broadcast_to(scale, part.shape), part)
    return part


@triton.jit
def add_offsets(part, factors, sums, width, depth, HELD: tl.constexpr):
    """Adds what `add_coded_block` leaves out of all blocks. `sums` has each row's first, from
    `sum_spans`. This product is 16 to 64 times shallower, and three of TF32 are exact enough."""
    for first in tl.range(0, depth // HELD.span, SPANS, num_stages=3):
        spans = first + tl.arange(0, SPANS)[None, :]
        at = tl.minimum(spans * HELD.span, depth - 1).to(tl.uint32)  # beyond it the sums are 0
        rest = _product(factors[:, None], width, at, 0, HELD, 0) * HELD.zero
        rest -= _product(factors[:, None], width, at, 0, HELD, HELD.scales)
        part += tl.dot(rest, tl.load(sums[:, None] + spans).T, input_precision="tf32x3")
    return part


@triton.jit
def sum_spans(pieces, sums, depth, PIECES: tl.constexpr, SPAN: tl.constexpr):
    """[rows, 2, depth] -> float32 [rows, runs, SPANS]. The grid is [rows, runs]."""
    row, spans = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPANS + tl.arange(0, SPANS)
    inside = (spans * SPAN < depth)[:, None]
    pieces += row * 2 * depth + spans[:, None] * SPAN + tl.arange(0, SPAN)
    numbers = tl.load(pieces, inside, 0.0).to(tl.float32)
    if PIECES == 2:
        numbers += tl.load(pieces + depth, inside, 0.0).to(tl.float32)
    tl.store(sums + row * tl.num_programs(1) * SPANS + spans, tl.sum(numbers, 1))


@triton.jit
def look_up(
    indices,  # float32 [tokens], with the stride below
    vectors,
    factors,
    order,  # [depth], or None
    outputs,  # [tokens, depth]
    token_stride,
    width,
    depth,
    HELD: tl.constexpr,
):
    """The grid is [tokens, blocks]."""
    token, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    index = tl.load(indices + token * token_stride + tl.arange(0, 1))
    row = tl.where(index > 0, tl.minimum(index, width - 1), 0).to(tl.int32)  # NaN is 0
    vectors, factors = vectors + row * VECTOR, factors + row
    SPAN: tl.constexpr = HELD.span
    for within in tl.static_range(0, BLOCK, SPAN):
        values = _values(vectors, width, at, within, SPAN, HELD).to(tl.float32)
        scale = _product(factors, width, at, within, HELD, 0)
        if len(HELD.fields) > HELD.scales:
            offset = _product(factors, width, at, within, HELD, HELD.scales)
            if HELD.has_zero_points:
                offset *= scale
            values = (values + HELD.zero) * scale - offset
        else:
            values *= scale
        columns = at + within + tl.arange(0, SPAN)[None, :]
        inside = columns < depth
        if order is not None:
            columns = tl.load(order + columns, inside, 0)
        tl.store(outputs + token * depth + columns, values, inside)
