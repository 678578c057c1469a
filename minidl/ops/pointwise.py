"""Elementwise functions. Operands broadcast, and a Python number takes the dtype of the tensor beside it."""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes

from minidl.core import status
from minidl.core.conversion import array_or_tensor, as_floats, operands
from minidl.core.dispatch import apply
from minidl.core.elementwise import beyond_a_byte, compute, is_number, primitive
from minidl.core.movement import StopGradient
from minidl.core.tensor import Tensor
from minidl.ir import expr
from minidl.ir.dtypes import BOOL, FLOAT16, FLOAT64, FLOATS, INT64
from minidl.ir.expr import Expr
from minidl.support.arguments import integer, is_integer

LARGEST_FLOAT16 = 65504.0


def _unary(name: str, doc: str) -> Callable[[Any], Tensor]:
    def function(x: Any) -> Tensor:
        return primitive(name, x)

    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return function


def _binary(name: str, doc: str) -> Callable[[Any, Any], Tensor]:
    def function(x1: Any, x2: Any) -> Tensor:
        return primitive(name, x1, x2)

    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return function


abs = _unary("abs", "The absolute value.")
negative = _unary("negative", "`-x`.")
sqrt = _unary("sqrt", "The square root.")
exp = _unary("exp", "The exponential.")
log = _unary("log", "The natural logarithm.")
expm1 = _unary("expm1", "`exp(x) - 1`, accurate near 0.")
log1p = _unary("log1p", "`log(1 + x)`, accurate near 0.")
log2 = _unary("log2", "The logarithm to base 2.")
log10 = _unary("log10", "The logarithm to base 10.")
invert = _unary("invert", "`~x`: each bit of an integer or a bool reversed.")
sin = _unary("sin", "The sine, of radians.")
cos = _unary("cos", "The cosine, of radians.")
tanh = _unary("tanh", "The hyperbolic tangent.")
sigmoid = _unary("sigmoid", "`1 / (1 + exp(-x))`.")
relu = _unary("relu", "`x` where it is positive, and 0 elsewhere.")
add = _binary("add", "`x1 + x2`.")
subtract = _binary("subtract", "`x1 - x2`.")
multiply = _binary("multiply", "`x1 * x2`.")
divide = _binary("divide", "`x1 / x2`, as floats.")
maximum = _binary("maximum", "The larger of two values. If they tie they share the gradient.")
minimum = _binary("minimum", "The smaller of two values. If they tie they share the gradient.")
floor_divide = _binary("floor_divide", "`x1 // x2`. An integer divided by 0 gives 0.")
remainder = _binary("remainder", "`x1 % x2`, which has the sign of `x2`.")
arctan2 = _binary("arctan2", "The angle of the point (x2, x1), from -π to π.")
equal = _binary("equal", "`x1 == x2`.")
not_equal = _binary("not_equal", "`x1 != x2`.")
less = _binary("less", "`x1 < x2`.")
less_equal = _binary("less_equal", "`x1 <= x2`.")
bitwise_and = _binary("bitwise_and", "`x1 & x2`, of integers or bools.")
bitwise_or = _binary("bitwise_or", "`x1 | x2`, of integers or bools.")
bitwise_xor = _binary("bitwise_xor", "`x1 ^ x2`, of integers or bools.")
left_shift = _binary("left_shift", "`x1 << x2`, of integers.")
right_shift = _binary("right_shift", "`x1 >> x2`, of integers.")


def greater(x1: Any, x2: Any) -> Tensor:
    """`x1 > x2`."""
    return less(x2, x1)


def greater_equal(x1: Any, x2: Any) -> Tensor:
    """`x1 >= x2`."""
    return less_equal(x2, x1)


def logical_and(x1: Any, x2: Any) -> Tensor:
    """Whether both are other than 0."""
    return compute(lambda a, b: a.cast(BOOL) & b.cast(BOOL), x1, x2)


def logical_or(x1: Any, x2: Any) -> Tensor:
    """Whether either is other than 0."""
    return compute(lambda a, b: a.cast(BOOL) | b.cast(BOOL), x1, x2)


def logical_xor(x1: Any, x2: Any) -> Tensor:
    """Whether just one is other than 0."""
    return compute(lambda a, b: ~a.cast(BOOL).equals(b.cast(BOOL)), x1, x2)


def logical_not(x: Any) -> Tensor:
    """Whether `x` is 0."""
    return compute(lambda x: ~x.cast(BOOL), x)


def isnan(x: Any) -> Tensor:
    """Whether `x` is NaN."""
    return compute(lambda x: ~x.equals(x), x)


def isinf(x: Any) -> Tensor:
    """Whether `x` is infinite, of either sign."""
    return compute(lambda x: x.equals(math.inf) | x.equals(-math.inf), x)


def isfinite(x: Any) -> Tensor:
    """Whether `x` is neither infinite nor NaN."""
    return compute(lambda x: (x > -math.inf) & (x < math.inf), x)


def has_sign_bit(x: Expr) -> Expr:
    """Return whether `x` is negative or -0.0. NaN is neither."""
    return (x < 0) | (1 / x < 0)


def signbit(x: Any) -> Tensor:
    """Whether `x` is negative or -0.0."""
    return compute(has_sign_bit, x)


def sign(x: Any) -> Tensor:
    """-1, 0 or 1. NaN stays."""
    (x,) = operands(x)
    return compute(lambda x: expr.where(x.equals(x), (x > 0).cast(x.dtype) - (x < 0), x), x, dtype=x.dtype)


def _floor(x: Expr) -> Expr:
    return expr.call("floor", x)


def nearest_whole(x: Expr) -> Expr:
    """Return the nearest whole number, and of two the even one."""
    below = _floor(x)
    is_odd = ~(_floor(below * 0.5) * 2).equals(below)
    return expr.where((x - below > 0.5) | ((x - below).equals(0.5) & is_odd), -_floor(-x), below)


def _whole(formula: Callable[[Expr], Expr], x: Any) -> Tensor:
    """Return floats rounded by a formula. Integers are whole already, and a float might not hold them."""
    return compute(lambda x: formula(x) if x.dtype in FLOATS else x, x)


def floor(x: Any) -> Tensor:
    """The largest whole number that is not above `x`."""
    return _whole(_floor, x)


def ceil(x: Any) -> Tensor:
    """The smallest whole number that is not below `x`."""
    return _whole(lambda x: -_floor(-x), x)


def trunc(x: Any) -> Tensor:
    """`x` without its fraction."""
    return _whole(lambda x: expr.where(x < 0, -_floor(-x), _floor(x)), x)


def round(x: Any, decimals: int = 0) -> Tensor:
    """`x` rounded to a number of decimal places, with halves to the even neighbour."""
    (x,), scale = operands(x), 10.0 ** math.fabs(integer("decimals", decimals, least=-308))
    if decimals < 0:
        wide = x if x.dtype in FLOATS else x.astype("float64")
        return compute(lambda x, scale: nearest_whole(x / scale) * scale, wide, scale, dtype=x.dtype)
    if decimals > 0 and x.dtype in FLOATS:
        return compute(lambda x, scale: nearest_whole(x * scale) / scale, x, scale)
    return _whole(nearest_whole, x)


def positive(x: Any) -> Tensor:
    """`+x`."""
    return operands(x)[0]


def reciprocal(x: Any) -> Tensor:
    """`1 / x`, as floats."""
    return compute(lambda x: 1 / x, x)


def rsqrt(x: Any) -> Tensor:
    """`1 / sqrt(x)`."""
    return compute(lambda x: 1 / expr.call("sqrt", x), x)


def _by_squaring(x: Expr, n: int) -> Expr:
    return x if n == 1 else _by_squaring(x * x, n // 2) if n % 2 == 0 else x * _by_squaring(x, n - 1)


def whole_power(base: Expr, exponent: Expr) -> Expr:
    """Return an integer's power in int64, wrapped round as a product would be. It takes a step for each bit."""
    result, square = expr.const(1, INT64), base.cast(INT64)
    for bit in range(8 * exponent.dtype.itemsize):
        is_set = expr.call("bitwise_and", expr.call("right_shift", exponent, bit), 1)
        result, square = expr.where(is_set, result * square, result), square * square
    return result


def _is_whole(x: Any) -> bool:
    return is_integer(x) or (type(x) is not float and array_or_tensor(x).dtype not in FLOATS)


def power(base: Any, exponent: Any) -> Tensor:
    """`base ** exponent`. Integers give exact integers, so an integer tensor of exponents may hold no negative one.

    A negative Python integer as the exponent gives floats.
    """
    if not isinstance(exponent, Tensor | bool) and isinstance(exponent, int) and 1 <= exponent <= 64:
        count = int(exponent)
        return compute(lambda x: _by_squaring(beyond_a_byte(x), count), base)
    if not (_is_whole(exponent) and _is_whole(base)) or (is_integer(exponent) and exponent < 0):
        return primitive("power", base, exponent)
    if not is_integer(exponent):
        exponents = operands(base, exponent)[1]
        message = "an integer has no whole power of {value}. Make the base a float, as in 2.0 ** x."
        status.forbid(exponents < 0, exponents, message)
    has_number = is_integer(base) or is_integer(exponent)

    def formula(base: Expr, exponent: Expr) -> Expr:
        product = base * exponent  # The result has its type.
        return whole_power(base, exponent).cast((beyond_a_byte(product) if has_number else product).dtype)

    return compute(formula, base, exponent)


def square(x: Any) -> Tensor:
    """`x * x`."""
    return power(x, 2)


def silu(x: Any) -> Tensor:
    """`x * sigmoid(x)`."""
    return compute(lambda x: x * expr.call("sigmoid", x), x)


def floating(x: Expr) -> Expr:
    """Return a float as it is, and anything else as float32."""
    return x if x.dtype in FLOATS else x * 1.0


def logaddexp(x1: Any, x2: Any) -> Tensor:
    """`log(exp(x1) + exp(x2))`, without overflow."""

    def formula(a: Expr, b: Expr) -> Expr:
        a, b = floating(a), floating(b)
        high, low = expr.where(a > b, a, b), expr.where(a > b, b, a)
        return expr.where(a.equals(b) & ~expr.is_finite(a), a, high + expr.call("log1p", expr.call("exp", low - high)))

    return compute(formula, x1, x2)


def copysign(x1: Any, x2: Any) -> Tensor:
    """The size of `x1` with the sign of `x2`."""
    return compute(lambda a, b: expr.call("abs", floating(a)) * expr.where(has_sign_bit(b), -1.0, 1.0), x1, x2)


def nextafter(x1: Any, x2: Any) -> Tensor:
    """The next float of its own type after `x1`, in the direction of `x2`."""
    x = as_floats(operands(x1, x2)[0] if isinstance(x2, Tensor) else x1)
    limits = ml_dtypes.finfo(x.dtype)  # type: ignore[no-untyped-call]
    unit, least, largest = float(limits.eps), float(limits.smallest_subnormal), float(limits.max)

    def formula(a: Expr, b: Expr) -> Expr:
        # A step of a little over half a unit in the last place rounds to the neighbour. A small value is scaled up
        # meanwhile, so that this step does not underflow.
        a, b = a.cast(FLOAT64), b.cast(FLOAT64)
        scale = expr.where(expr.call("abs", a) < 1, 2.0**100, 1.0).cast(FLOAT64)
        step = expr.call("maximum", expr.call("abs", a) * scale * (unit / 2 * (1 + unit)), scale * least)
        moved = (a * scale + expr.where(b > a, step, -step)) / scale
        moved = expr.where(
            expr.call("abs", a) > largest, expr.call("minimum", expr.call("maximum", a, -largest), largest), moved
        )
        return expr.where(
            (b > a) | (b < a), expr.where(moved.equals(0), a * 0, moved), expr.where(a.equals(b), b, math.nan)
        )

    return compute(formula, x, x2, dtype=x.dtype)


def nan_to_num(x: Any, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Tensor:
    """`x` with numbers in place of NaN and the infinities. Those default to the largest of its type."""
    (x,) = operands(x)
    if x.dtype not in FLOATS:
        return x  # type: ignore[no-any-return]
    largest = float(ml_dtypes.finfo(x.dtype).max)  # type: ignore[no-untyped-call]

    def formula(x: Expr, nan: Expr, high: Expr, low: Expr) -> Expr:
        return expr.where(expr.is_finite(x), x, expr.where(x > 0, high, expr.where(x < 0, low, nan)))

    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    return compute(formula, x, nan, high, low, dtype=x.dtype, masks=True)


def where(condition: Any, x: Any, y: Any) -> Tensor:
    """`x` where the condition holds, and `y` elsewhere. A number such as -1e9 stays finite beside float16."""
    if not isinstance(condition, bool):  # Its own type must have no say in the result's.
        condition = array_or_tensor(condition)
        condition = condition if condition.dtype == BOOL else condition.astype(BOOL)
    if _is_float16(x) and is_number(y):
        return compute(lambda kept, x, y: expr.where(kept, x, finite_in_float16(y)), condition, x, y, masks=True)
    if _is_float16(y) and is_number(x):
        return compute(lambda kept, x, y: expr.where(kept, finite_in_float16(x), y), condition, x, y, masks=True)
    return compute(expr.where, condition, x, y, masks=True)


def _is_float16(x: Any) -> bool:
    """Return whether a value makes a result float16. A NumPy scalar does not, as it counts as a number."""
    return getattr(x, "dtype", None) == FLOAT16 and not is_number(x)


def finite_in_float16(number: Expr) -> Expr:
    """Clip a finite number to float16's range. A mask's -1e9 would become -inf, and a padded row's softmax NaN."""
    held = expr.call("minimum", expr.call("maximum", number, -LARGEST_FLOAT16), LARGEST_FLOAT16)
    return expr.where(expr.is_finite(number), held, number)


def clip(x: Any, min: Any = None, max: Any = None) -> Tensor:
    """`x` held between two bounds, either of which may be None."""
    if min is not None:
        x = _bounded(x, min, lambda x, low: expr.where(x < low, low, x))
    if max is not None:
        x = _bounded(x, max, lambda x, high: expr.where(x > high, high, x))
    return operands(x)[0]


def _bounded(x: Any, bound: Any, formula: Callable[[expr.Expr, expr.Expr], expr.Expr]) -> Tensor:
    """Apply one of `clip`'s formulas. A bound that is NaN gives NaN, which a plain number is spared the test for."""
    if type(bound) is int or (type(bound) is float and not math.isnan(bound)):
        return compute(formula, x, bound)
    return compute(lambda x, bound: expr.where(bound.equals(bound), formula(x, bound), bound), x, bound)


def stop_gradient(x: Any) -> Tensor:
    """The same values, as a constant for the Tape."""
    (tensor,) = operands(x)
    return apply(StopGradient(tensor.shape), tensor)[0]
