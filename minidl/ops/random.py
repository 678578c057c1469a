"""Random floats, integers, permutations and classes. All are made from the draws of one op, `Uniform`."""

import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from minidl.core import status
from minidl.core.conversion import as_floats, operands
from minidl.core.device import Device
from minidl.core.dispatch import apply, untaped
from minidl.core.elementwise import compute
from minidl.core.op import Op
from minidl.core.random import next_draw
from minidl.core.tensor import Tensor
from minidl.ir import expr
from minidl.ir.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, INTEGERS, UINT64, DType, as_dtype, widened
from minidl.ir.expr import Expr
from minidl.ir.spec import Shape, Spec
from minidl.ops.creation import Place, Sizes, home_of
from minidl.ops.cumulative import cumsum
from minidl.ops.gathering import taken
from minidl.ops.pointwise import isfinite
from minidl.ops.searching import searchsorted
from minidl.ops.softmax import largest, shifted_exp
from minidl.ops.sorting import argsort, top_k
from minidl.support.arguments import flag, integer, is_integer, sizes
from minidl.support.errors import ArgumentError, DTypeError, ShapeError

WEIGHT_BITS = 32  # A class whose probability is this many halvings below the likeliest's is never drawn.


@dataclass(frozen=True)
class Uniform(Op):
    """Multiples of 2⁻²⁴ in [0, 1), from the seed and the number of the draw.

    The element at row-major position i is the top 24 bits of word i % 4 of Philox-4x32-10, keyed by the seed, at the
    counter (i // 4, draw).
    """

    family = "random"
    shape: Shape

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (Spec(self.shape, FLOAT32),)


def uniform_draw(shape: Sizes, home: Device | None) -> Tensor:
    """Return a new draw of `Uniform`."""
    op = Uniform(sizes("a shape", shape))
    with untaped():
        return apply(op, *next_draw(home), device=home)[0]


def _float_type(dtype: Any) -> DType:
    if as_dtype(dtype) not in FLOATS:
        raise DTypeError(f"random tensors hold floats, but got dtype {dtype}. For integers, use ops.random_integers.")
    return as_dtype(dtype)


def _gap(y: expr.Expr, dtype: DType) -> expr.Expr:
    """Return a step from `y` that rounds to its neighbour in `dtype`: a little over half a unit in the last place."""
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    half_unit = float(limits.eps) / 2
    least = max(float(limits.smallest_subnormal), float(np.finfo(y.dtype).tiny))
    return expr.call("maximum", expr.call("abs", y) * (half_unit * (1 + 2 * half_unit)), least)


def random_uniform(
    shape: Sizes, low: float = 0.0, high: float = 1.0, *, dtype: Any = "float32", device: Place = None, like: Any = None
) -> Tensor:
    """Uniform values from `low` up to, but not including, `high`, on `device`, that of `like`, or else the CPU."""
    dtype = _float_type(dtype)

    def scaled(u: expr.Expr, low: expr.Expr, high: expr.Expr) -> expr.Expr:
        y = (low + u * (high - low)).cast(dtype)  # This rounding may reach `high`, or pass `low`.
        gap = _gap(y, dtype)
        return expr.where(low < high, expr.where(y >= high, y - gap, expr.where(y < low, y + gap, y)), y)

    return compute(scaled, uniform_draw(shape, home_of(device, like)).astype(widened(dtype)), low, high, dtype=dtype)


def random_normal(
    shape: Sizes, mean: float = 0.0, std: float = 1.0, *, dtype: Any = "float32", device: Place = None, like: Any = None
) -> Tensor:
    """Normal values, on `device`, that of `like`, or else the CPU."""

    def box_muller(u: expr.Expr, v: expr.Expr, mean: expr.Expr, std: expr.Expr) -> expr.Expr:
        return mean + std * expr.call("sqrt", -2 * expr.call("log", 1 - u)) * expr.call("cos", 2 * math.pi * v)

    dtype, home = _float_type(dtype), home_of(device, like)
    u, v = (uniform_draw(shape, home).astype(widened(dtype)) for _ in range(2))
    return compute(box_muller, u, v, mean, std, dtype=dtype)


def _random_bits(shape: Sizes, device: Device | None, draws: int) -> Tensor:
    """Return int64 with 24 random bits from each draw. Those beyond the 63rd are dropped."""

    def joined(*uniforms: Expr) -> Expr:
        bits = expr.const(0, INT64)
        for uniform in uniforms:
            bits = expr.call("remainder", bits, 2**39) * 2**24 + (uniform * 2.0**24).cast(INT64)
        return bits

    return compute(joined, *(uniform_draw(shape, device) for _ in range(draws)))


def _fine_uniform(shape: Sizes, device: Device | None) -> Tensor:
    """Return float64 strictly between 0 and 1, in steps of 2⁻⁴⁸."""
    return compute(lambda bits: (bits.cast(FLOAT64) + 0.5) * 2.0**-48, _random_bits(shape, device, 2))


def random_integers(
    shape: Sizes, low: int, high: int | None = None, *, dtype: Any = "int64", device: Place = None, like: Any = None
) -> Tensor:
    """Uniform integers from `low` up to, but not including, `high`. With one bound, they are from 0 up to that."""
    if (dtype := as_dtype(dtype)) not in INTEGERS:
        raise DTypeError(f"random_integers gives integers, but got dtype {dtype}. Draw them, then use astype.")
    low, high = (0, low) if high is None else (low, high)
    least, most = np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**63 - 1)
    if not (is_integer(low) and is_integer(high) and least <= low < high <= min(most + 1, int(low) + 2**63)):
        raise ArgumentError(f"random_integers needs whole numbers low < high that fit {dtype}, not {low!r}, {high!r}.")
    home, last = home_of(device, like), int(high) - int(low) - 1

    def drawn(low: Expr, last: Expr, bits: Expr, *more: Expr) -> Expr:
        """Return `low` plus a remainder. The random number has 24 bits more than the span, to favour none."""
        span = last.cast(UINT64) + 1
        rest = expr.call("remainder", bits.cast(UINT64), span)
        for bit in (expr.call("right_shift", word, n) for word in more for n in range(24)):
            rest = rest * 2 + expr.call("bitwise_and", bit, 1).cast(UINT64)
            rest = expr.where(rest < span, rest, rest - span)
        return low + rest.cast(INT64)

    draws = (2,) if last < 2**24 else (3,) if last < 2**39 else (3, 1)
    return compute(drawn, int(low), last, *(_random_bits(shape, home, count) for count in draws), dtype=dtype)


def random_permutation(x: Any, *, device: Place = None, like: Any = None) -> Tensor:
    """The integers below `x` in a random order or, if `x` is a tensor, its entries along the first axis."""
    if is_integer(x):
        return argsort(_random_bits(integer("the length", x, least=0), home_of(device, like), 2))
    (x,) = operands(x)
    return taken(x, random_permutation(len(x), like=x))


def random_categorical(logits: Any, samples: int | None = None, *, replace: bool = True) -> Tensor:
    """A class for each row of `logits`, drawn with the probabilities `softmax(logits)` along the last axis.

    With `samples`, that many are drawn along a new last axis, and without `replace` they all differ. A class whose
    logit is -inf is never drawn.
    """
    x, count = as_floats(logits), 1 if samples is None else integer("samples", samples, least=0)
    if not x.ndim or x.shape[-1] < (1 if flag("replace", replace) else count):
        raise ShapeError(f"logits of shape {x.shape} have too few classes along their last axis to draw {count}.")
    with untaped():
        top, possible = largest(x, -1), (x > -np.inf).sum(-1, keepdims=True)
        message = "random_categorical got a row with NaN, with infinity, or with too few logits above -inf ({value})."
        status.forbid(~isfinite(top) | (possible < (1 if replace else count)), possible, message)
        if replace:  # Whole weights have exact running sums, so a weight of 0 leaves no sliver to be drawn from.
            ends = cumsum((shifted_exp(x, top) * 2.0**WEIGHT_BITS).astype(INT64), -1)
            targets = _fine_uniform((*x.shape[:-1], count), x._device) * ends[..., -1:]
            drawn = searchsorted(ends, targets.astype(INT64), "right")
        else:  # The best few of the logits plus Gumbel's noise are a draw without replacement.
            noise = _fine_uniform(x.shape, x._device)
            drawn = top_k(compute(lambda x, u: x - expr.call("log", -expr.call("log", u)), x, noise), count)[1]
    return drawn[..., 0] if samples is None else drawn
