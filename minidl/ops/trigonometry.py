"""The circular and hyperbolic functions that are no primitives, as formulas that stay accurate at the extremes."""

import math
from typing import Any

from minidl.core.conversion import as_floats
from minidl.core.elementwise import compute
from minidl.core.tensor import Tensor
from minidl.ir import expr
from minidl.ir.dtypes import FLOAT64
from minidl.ir.expr import Expr
from minidl.ops.pointwise import floating, has_sign_bit


def _size(x: Expr) -> Expr:
    """Return `abs(x)` with a slope of 1 at 0, for an odd function that puts the sign back."""
    return expr.where(has_sign_bit(x), -x, x)


def tan(x: Any) -> Tensor:
    """The tangent, of radians."""
    return compute(lambda x: expr.call("sin", x) / expr.call("cos", x), x)


def _other_side(x: Expr) -> Expr:
    return expr.call("sqrt", 1 - x) * expr.call("sqrt", 1 + x)


def arcsin(x: Any) -> Tensor:
    """The inverse of the sine, from -π/2 to π/2."""
    return compute(lambda x: expr.call("arctan2", x, _other_side(x)), as_floats(x))


def arccos(x: Any) -> Tensor:
    """The inverse of the cosine, from 0 to π."""
    return compute(lambda x: expr.call("arctan2", _other_side(x), x), as_floats(x))


def arctan(x: Any) -> Tensor:
    """The inverse of the tangent, from -π/2 to π/2."""
    return compute(lambda x: expr.call("arctan2", x, 1.0), x)


def _half_exp(x: Expr) -> Expr:
    """Return `exp(x) / 2`, which is finite a little beyond where `exp(x)` is."""
    root = expr.call("exp", x * 0.5)
    return root * (root * 0.5)


def sinh(x: Any) -> Tensor:
    """The hyperbolic sine."""

    def formula(x: Expr) -> Expr:
        return expr.where(
            _size(x) < 1, (expr.call("expm1", x) - expr.call("expm1", -x)) * 0.5, _half_exp(x) - _half_exp(-x)
        )

    return compute(formula, as_floats(x))


def cosh(x: Any) -> Tensor:
    """The hyperbolic cosine."""
    return compute(lambda x: _half_exp(x) + _half_exp(-x), as_floats(x))


def _log1p_unless_huge(growth: Expr, x: Expr) -> Expr:
    """Return an inverse hyperbolic function. For a huge `x` that is `log(2 * x)`, and `growth` may overflow."""
    return expr.where(x > 2.0**28, expr.call("log", x) + math.log(2), expr.call("log1p", growth))


def arcsinh(x: Any) -> Tensor:
    """The inverse of the hyperbolic sine."""

    def formula(x: Expr) -> Expr:
        size = _size(x)
        y = _log1p_unless_huge(size + x * x / (1 + expr.call("sqrt", 1 + x * x)), size)
        return expr.where(has_sign_bit(x), -y, y)

    return compute(formula, as_floats(x))


def arccosh(x: Any) -> Tensor:
    """The inverse of the hyperbolic cosine."""
    return compute(
        lambda x: _log1p_unless_huge(x - 1 + expr.call("sqrt", x - 1) * expr.call("sqrt", x + 1), x), as_floats(x)
    )


def arctanh(x: Any) -> Tensor:
    """The inverse of the hyperbolic tangent."""
    return compute(lambda x: (expr.call("log1p", x) - expr.call("log1p", -x)) * 0.5, as_floats(x))


def hypot(x1: Any, x2: Any) -> Tensor:
    """`sqrt(x1**2 + x2**2)`, without overflow. Its gradient at the origin is 0."""

    def formula(a: Expr, b: Expr) -> Expr:
        a, b = floating(a), floating(b)
        larger = expr.call("maximum", expr.call("abs", a), expr.call("abs", b))
        far, one = 2.0 ** (500 if larger.dtype == FLOAT64 else 60), larger.equals(larger).cast(larger.dtype)
        scale = expr.where(larger > far, one * far**-1.5, expr.where(larger < 1 / far, one * far**1.5, one))
        length = expr.call("sqrt", (a * scale) * (a * scale) + (b * scale) * (b * scale)) / scale
        is_infinite = expr.call("abs", a).equals(math.inf) | expr.call("abs", b).equals(math.inf)
        return expr.where(is_infinite, math.inf, expr.where(larger.equals(0), 0, length))

    return compute(formula, x1, x2)
