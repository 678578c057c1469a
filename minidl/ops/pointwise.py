"""Elementwise functions. Operands broadcast, and a Python number takes the dtype of the tensor beside it."""

from collections.abc import Callable
from typing import Any

from minidl.core.conversion import operands
from minidl.core.dispatch import apply
from minidl.core.elementwise import compute, power, primitive
from minidl.core.movement import StopGradient
from minidl.core.tensor import Tensor
from minidl.ir import expr
from minidl.ir.dtypes import BOOL

__all__ = ["power"]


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
floor = _unary("floor", "The largest whole number that is not above `x`.")
sqrt = _unary("sqrt", "The square root.")
exp = _unary("exp", "The exponential.")
log = _unary("log", "The natural logarithm.")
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


def square(x: Any) -> Tensor:
    """`x * x`."""
    return power(x, 2)


def silu(x: Any) -> Tensor:
    """`x * sigmoid(x)`."""
    return compute(lambda x: x * expr.call("sigmoid", x), x)


def where(condition: Any, x: Any, y: Any) -> Tensor:
    """`x` where the condition holds, and `y` elsewhere."""
    if getattr(condition, "dtype", BOOL) != BOOL:  # so that its type has no say in the result's
        condition = condition.astype(BOOL)
    return compute(expr.where, condition, x, y, masks=True)


def clip(x: Any, min: Any = None, max: Any = None) -> Tensor:
    """`x` held between two bounds, either of which may be None."""
    if min is not None:
        x = compute(lambda x, low: expr.where(x < low, low, x), x, min)
    if max is not None:
        x = compute(lambda x, high: expr.where(x > high, high, x), x, max)
    return operands(x)[0]


def stop_gradient(x: Any) -> Tensor:
    """The same values, as a constant for the Tape."""
    (tensor,) = operands(x)
    return apply(StopGradient(tensor.shape), tensor)[0]
