"""The elementwise functions that are formulas over the primitives, written to keep their accuracy at the extremes."""

import math
from typing import Any

import ml_dtypes

from minidl.core.conversion import as_floats, operands
from minidl.core.elementwise import compute
from minidl.core.tensor import Tensor
from minidl.ir.dtypes import FLOAT64, FLOATS
from minidl.ir.expr import Expr, call, is_finite, where
from minidl.ops.pointwise import has_sign_bit


def _size(x: Expr) -> Expr:
    """Return `abs(x)` with a slope of 1 at 0, for an odd function that puts the sign back."""
    return where(x < 0, -x, x)


def _floating(x: Expr) -> Expr:
    return x if x.dtype in FLOATS else x * 1.0


def tan(x: Any) -> Tensor:
    """The tangent, of radians."""
    return compute(lambda x: call("sin", x) / call("cos", x), x)


def _other_side(x: Expr) -> Expr:
    return call("sqrt", (1 - x) * (1 + x))


def arcsin(x: Any) -> Tensor:
    """The inverse of the sine, from -π/2 to π/2."""
    return compute(lambda x: call("arctan2", x, _other_side(x)), as_floats(x))


def arccos(x: Any) -> Tensor:
    """The inverse of the cosine, from 0 to π."""
    return compute(lambda x: call("arctan2", _other_side(x), x), as_floats(x))


def arctan(x: Any) -> Tensor:
    """The inverse of the tangent, from -π/2 to π/2."""
    return compute(lambda x: call("arctan2", x, 1.0), x)


def _half_exp(x: Expr) -> Expr:
    """Return `exp(x) / 2`, which is finite a little beyond where `exp(x)` is."""
    root = call("exp", x * 0.5)
    return root * (root * 0.5)


def sinh(x: Any) -> Tensor:
    """The hyperbolic sine."""

    def formula(x: Expr) -> Expr:
        return where(_size(x) < 1, (call("expm1", x) - call("expm1", -x)) * 0.5, _half_exp(x) - _half_exp(-x))

    return compute(formula, as_floats(x))


def cosh(x: Any) -> Tensor:
    """The hyperbolic cosine."""
    return compute(lambda x: _half_exp(x) + _half_exp(-x), as_floats(x))


def _log1p_unless_huge(growth: Expr, x: Expr) -> Expr:
    """Return an inverse hyperbolic function. For a huge `x` that is `log(2 * x)`, and `growth` may overflow."""
    return where(x > 2.0**28, call("log", x) + math.log(2), call("log1p", growth))


def arcsinh(x: Any) -> Tensor:
    """The inverse of the hyperbolic sine."""

    def formula(x: Expr) -> Expr:
        size = _size(x)
        y = _log1p_unless_huge(size + x * x / (1 + call("sqrt", 1 + x * x)), size)
        return where(x < 0, -y, y)

    return compute(formula, as_floats(x))


def arccosh(x: Any) -> Tensor:
    """The inverse of the hyperbolic cosine."""
    return compute(lambda x: _log1p_unless_huge(x - 1 + call("sqrt", x - 1) * call("sqrt", x + 1), x), as_floats(x))


def arctanh(x: Any) -> Tensor:
    """The inverse of the hyperbolic tangent."""
    return compute(lambda x: (call("log1p", x) - call("log1p", -x)) * 0.5, as_floats(x))


def hypot(x1: Any, x2: Any) -> Tensor:
    """`sqrt(x1**2 + x2**2)`, without overflow. Its gradient at the origin is 0."""

    def formula(a: Expr, b: Expr) -> Expr:
        a, b = _floating(a), _floating(b)
        larger = call("maximum", call("abs", a), call("abs", b))
        far, one = 2.0 ** (500 if larger.dtype == FLOAT64 else 60), larger.equals(larger).cast(larger.dtype)
        scale = where(larger > far, one * far**-1.5, where(larger < 1 / far, one * far**1.5, one))
        length = call("sqrt", (a * scale) * (a * scale) + (b * scale) * (b * scale)) / scale
        is_infinite = call("abs", a).equals(math.inf) | call("abs", b).equals(math.inf)
        return where(is_infinite, math.inf, where(larger.equals(0), 0, length))

    return compute(formula, x1, x2)


def logaddexp(x1: Any, x2: Any) -> Tensor:
    """`log(exp(x1) + exp(x2))`, without overflow."""

    def formula(a: Expr, b: Expr) -> Expr:
        a, b = _floating(a), _floating(b)
        high, low = where(a > b, a, b), where(a > b, b, a)
        return where(a.equals(b) & ~is_finite(a), a, high + call("log1p", call("exp", low - high)))

    return compute(formula, x1, x2)


def copysign(x1: Any, x2: Any) -> Tensor:
    """The size of `x1` with the sign of `x2`."""
    return compute(lambda a, b: call("abs", _floating(a)) * where(has_sign_bit(b), -1.0, 1.0), x1, x2)


def nextafter(x1: Any, x2: Any) -> Tensor:
    """The next float of its own type after `x1`, in the direction of `x2`."""
    x = as_floats(operands(x1, x2)[0] if isinstance(x2, Tensor) else x1)
    limits = ml_dtypes.finfo(x.dtype)  # type: ignore[no-untyped-call]
    unit, least, largest = float(limits.eps), float(limits.smallest_subnormal), float(limits.max)

    def formula(a: Expr, b: Expr) -> Expr:
        # A step of a little over half a unit in the last place rounds to the neighbour. A small value is scaled up
        # meanwhile, so that this step does not underflow.
        a, b = a.cast(FLOAT64), b.cast(FLOAT64)
        scale = where(call("abs", a) < 1, 2.0**100, 1.0).cast(FLOAT64)
        step = call("maximum", call("abs", a) * scale * (unit / 2 * (1 + unit)), scale * least)
        moved = (a * scale + where(b > a, step, -step)) / scale
        moved = where(call("abs", a) > largest, call("minimum", call("maximum", a, -largest), largest), moved)
        return where((b > a) | (b < a), where(moved.equals(0), a * 0, moved), where(a.equals(b), b, math.nan))

    return compute(formula, x, x2, dtype=x.dtype)


def nan_to_num(x: Any, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Tensor:
    """`x` with numbers in place of NaN and the infinities. Those default to the largest of its type."""
    (x,) = operands(x)
    if x.dtype not in FLOATS:
        return x  # type: ignore[no-any-return]
    largest = float(ml_dtypes.finfo(x.dtype).max)  # type: ignore[no-untyped-call]

    def formula(x: Expr, nan: Expr, high: Expr, low: Expr) -> Expr:
        return where(is_finite(x), x, where(x > 0, high, where(x < 0, low, nan)))

    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    return compute(formula, x, nan, high, low, dtype=x.dtype, masks=True)
