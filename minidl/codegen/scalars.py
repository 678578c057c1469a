"""The expression nodes that exist only inside a nest.

| `op`     | `args`                     | `value`  | meaning                                                    |
|----------|----------------------------|----------|------------------------------------------------------------|
| "index"  |                            | an Index | its value, as int32                                        |
| "load"   | a condition, or nothing    | an Access| an input's element; anything at all if the condition fails |
| "gather" | an int32 offset            | an Access| an input's element at that offset, which is always inside  |
| "bit"    | a byte, a bit's number     |          | that bit                                                   |
| "philox" | seed, draw, position       |          | the element of a Uniform                                   |
| "loop"   | first values, next values  | a Counter| runs the counter, carrying values between iterations       |
| "carry"  |                            | (counter's name, position) | a carried value, inside the loop         |
| "result" | a loop                     | position | a carried value, after the loop                            |
| "total"  |                            | a number | what an earlier stage's reduction gave for this row        |
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from minidl.codegen.index import Counter, Index, simplified
from minidl.ir import expr
from minidl.ir.dtypes import BOOL, HALVES, INT32, UINT8, DType, widened
from minidl.ir.expr import Expr
from minidl.ir.spec import Spec

UNROLLED_ITERATIONS = 16
INNER_COUNTER = "t"  # The name of the counter of a "loop" node.
TRUE, FALSE = expr.const(True, BOOL), expr.const(False, BOOL)


class Access(NamedTuple):
    """Where a load reads: an input, by its position, and an offset in elements."""

    slot: int
    offset: Index
    dtype: DType  # As it is stored.


def number(index: Index) -> Expr:
    """Return an index as an expression."""
    index = simplified(index)
    return Expr("index", (), INT32, index) if index.terms else expr.const(index.constant, INT32)


def both(a: Expr, b: Expr) -> Expr:
    """Return `a & b`, or just one of them if that decides it."""
    if a is TRUE or b is FALSE or a is b:
        return b
    return a if b is TRUE or a is FALSE else a & b


def select(condition: Expr, then: expr.Term, otherwise: expr.Term) -> Expr:
    """Return `where`, or one of its branches if the condition is a constant."""
    choice = expr.where(condition, then, otherwise)
    return choice.args[1] if condition is TRUE else choice.args[2] if condition is FALSE else choice


@functools.lru_cache(maxsize=2**12)
def below(index: Index, limit: int) -> Expr:
    """Return `index < limit`, without the small terms that cannot change the answer, so that all lanes often agree."""
    index = simplified(index - limit)
    if index.high < 0 or index.low >= 0:
        return TRUE if index.high < 0 else FALSE
    for unit in (abs(factor) for _, factor in index.terms):
        if parts := index.split(unit):
            return number(parts[0]) < 0
    return number(index) < 0


@functools.lru_cache(maxsize=2**12)
def within(index: Index, size: int) -> Expr:
    """Return `0 <= index < size`."""
    return both(below(index * -1, 1), below(index, size))


def divides(divisor: int, index: Index) -> Expr:
    return below(index % divisor, 1)


@functools.lru_cache(maxsize=2**12)
def load(slot: int, spec: Spec, offset: Index, valid: Expr) -> Expr:
    """Return an input's element. Where `valid` is false the offset may lie outside it, and the result is anything."""
    if spec.bits:
        byte = load(slot, Spec((spec.nbytes,), UINT8), offset // 8, valid)
        return Expr("bit", (byte, number(offset % 8)), BOOL)
    offset = simplified(offset + spec.offset)
    safe = valid is TRUE or (offset.low >= 0 and offset.high < spec.span)
    return Expr("load", () if safe else (valid,), widened(spec.dtype), Access(slot, offset, spec.dtype))


def gather(first: Expr, spec: Spec, offset: Expr) -> Expr:
    """Return the element `offset` beyond `first`, which loads a tensor's first element, or the nearest one inside."""
    assert first.op == "load", "an op that gathers needs its input in memory"
    reaches = [(size - 1) * stride for size, stride in zip(spec.shape, spec.strides, strict=True)]
    behind = -sum(reach for reach in reaches if reach < 0)
    inside = clamped(offset + behind if behind else offset, sum(map(abs, reaches)) + 1)
    lowest = first.value.offset.constant - behind
    return Expr("gather", (inside + lowest if lowest else inside,), first.dtype, first.value)


def clamped(value: Expr, size: int) -> Expr:
    return expr.call("minimum", expr.call("maximum", value, 0), size - 1).cast(INT32)


def _holds_only(value: Expr, dtype: DType) -> bool:
    """Return whether every value that it can take is exact in this 16-bit type."""
    if value.op in ("where", "relu", "maximum", "minimum", "negative", "abs"):
        return all(_holds_only(operand, dtype) for operand in value.args[value.op == "where" :])
    if value.op == "const":
        return bool(float(dtype.type(float(value.value))) == float(value.value))
    return value.value.dtype == dtype if value.op in ("load", "gather") else value.op == "cast" and value.value == dtype


def as_stored(value: Expr, dtype: DType) -> Expr:
    """Return the value that a tensor of this type would hold. Fusion keeps every rounding, so it changes no result."""
    return _rounded(value, dtype) if dtype in HALVES else value.cast(dtype)


@functools.lru_cache(maxsize=2**12)
def _rounded(value: Expr, half: DType) -> Expr:
    value = value.cast(widened(half))
    return value if _holds_only(value, half) else value.cast(half)


def loop(iterations: int, first: tuple[Expr, ...], step: Callable[..., tuple[Expr, ...]]) -> tuple[Expr, ...]:
    """Run `carried = step(iteration, *carried)`. Short loops are written out, and loops may not be nested."""
    if iterations <= UNROLLED_ITERATIONS:
        for iteration in range(iterations):
            first = step(Index(constant=iteration), *first)
        return first
    counter = Counter(INNER_COUNTER, iterations)
    carried = [Expr("carry", (), value.dtype, (counter.name, position)) for position, value in enumerate(first)]
    whole = Expr("loop", (*first, *step(Index([(counter, 1)]), *carried)), BOOL, counter)
    return tuple(Expr("result", (whole,), value.dtype, position) for position, value in enumerate(first))
