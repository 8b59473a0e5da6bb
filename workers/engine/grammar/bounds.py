"""Rewrites a number's bounds into ones that llguidance enforces exactly.

It lets an exclusive bound through where both bounds have one integer part, leaves out the short
numbers with which a bound begins (0.2 below 0.25), holds bounds as doubles, and fails beyond 64
bits. So it is given inclusive bounds that a double holds exactly, and those short numbers by name.
"""

from decimal import ROUND_CEILING, ROUND_DOWN, Context, Decimal
from typing import Any

_DIGITS = Context(prec=15, rounding=ROUND_CEILING)  # as many as survive in a double
_WIDEST = Decimal("9.22337203685477e18")  # just within 64 bits
_LONGEST_OPEN = 10**18  # from here on llguidance needs the other bound too
_EXACT = 2**53
_NEAR_ZERO = Decimal("1e-30")
_INTEGER_BITS = {"int32": 32, "int64": 64}  # OpenAPI's formats


def rewrite_bounds(schema: dict[str, Any]) -> list[dict[str, Any]]:
    """Removes the schema's bounds, and returns the schemas that are to hold in their place."""
    # An upper bound is a lower one of the negated number.
    lower = _take(schema, "minimum", "exclusiveMinimum", 1)
    upper = _take(schema, "maximum", "exclusiveMaximum", -1)
    if (bits := _INTEGER_BITS.get(str(schema.get("format")))) and schema.get("type") == "integer":
        lower.append((Decimal(-(2 ** (bits - 1))), False))
        upper.append((Decimal(-(2 ** (bits - 1))), True))
    if not lower and not upper:
        return []
    near_zero = min([_NEAR_ZERO, *(abs(x) / 10**15 for x, _ in lower + upper if x)])
    least, most = (
        max((_inclusive(*bound, near_zero) for bound in side), default=None)
        for side in (lower, upper)
    )
    if any(end is not None and end >= _LONGEST_OPEN for end in (least, most)):
        least, most = (-_WIDEST if end is None else end for end in (least, most))
    most = None if most is None else -most
    bounds = {k: end for k, end in (("minimum", least), ("maximum", most)) if end is not None}
    short = {
        number
        for bound in bounds.values()
        for number in _truncations(bound)
        if bounds.get("minimum", number) <= number <= bounds.get("maximum", number)
    }
    ranged = {keyword: _as_number(bound) for keyword, bound in bounds.items()}
    return [
        {"anyOf": [ranged, {"enum": list(map(_as_number, sorted(short)))}]} if short else ranged
    ]


def _take(
    schema: dict[str, Any], inclusive: str, exclusive: str, sign: int
) -> list[tuple[Decimal, bool]]:
    """Removes one side's bounds, and returns each with whether it is exclusive."""
    is_exclusive = isinstance(schema.get(exclusive), bool) and schema.pop(exclusive)  # draft 4's
    return [
        (Decimal(repr(sign * schema.pop(keyword))), keyword == exclusive or is_exclusive)
        for keyword in (inclusive, exclusive)
        if type(schema.get(keyword)) in (int, float)
    ]


def _inclusive(bound: Decimal, is_exclusive: bool, near_zero: Decimal) -> Decimal:
    """The least number that a lower bound allows, of those that llguidance reads exactly."""
    if bound < -_WIDEST:
        return -_WIDEST
    if 10**14 <= abs(bound) < _EXACT:
        return Decimal(int(bound) + 1 if is_exclusive or bound % 1 else bound)
    if not bound:
        return near_zero if is_exclusive else Decimal(0)
    least = _DIGITS.plus(bound)
    is_outside = abs(bound) >= _EXACT and Decimal(float(least)) < bound
    return _DIGITS.next_plus(least) if is_outside or (is_exclusive and least == bound) else least


def _truncations(bound: Decimal) -> set[Decimal]:
    """The bound cut short after each of its decimals: 0.2 and 0.25 for 0.253."""
    exact = bound.normalize()
    first = max(1, -exact.adjusted())
    places = range(first, -int(exact.as_tuple().exponent))
    return {exact.quantize(Decimal(1).scaleb(-place), ROUND_DOWN) for place in places}


def _as_number(number: Decimal) -> int | float:
    return int(number) if number == int(number) else float(number)
