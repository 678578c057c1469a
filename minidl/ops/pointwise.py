"""Elementwise functions. Operands broadcast, and a Python number takes the dtype of the tensor beside it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from minidl.core import expr
from minidl.core.conversion import operands
from minidl.core.dispatch import apply
from minidl.core.elementwise import compute, power, primitive
from minidl.core.op import Call, Gradients
from minidl.core.shapes import Reshape
from minidl.core.spec import BOOL
from minidl.core.tensor import Tensor

__all__ = ["power"]


def _unary(name: str) -> Callable[[Any], Tensor]:
    def function(x: Any) -> Tensor:
        return primitive(name, x)

    function.__name__ = function.__qualname__ = name
    return function


def _binary(name: str) -> Callable[[Any, Any], Tensor]:
    def function(x1: Any, x2: Any) -> Tensor:
        return primitive(name, x1, x2)

    function.__name__ = function.__qualname__ = name
    return function


abs, negative, floor, sqrt, exp, log = map(_unary, ("abs", "negative", "floor", "sqrt", "exp", "log"))
sin, cos, tanh, sigmoid, relu = map(_unary, ("sin", "cos", "tanh", "sigmoid", "relu"))
add, subtract, multiply, divide = map(_binary, ("add", "subtract", "multiply", "divide"))
maximum, minimum = map(_binary, ("maximum", "minimum"))


def square(x: Any) -> Tensor:
    return power(x, 2)


def silu(x: Any) -> Tensor:
    """`x * sigmoid(x)`."""
    return compute(lambda x: x * expr.call("sigmoid", x), x)


def where(condition: Any, x: Any, y: Any) -> Tensor:
    """`x` where the condition holds, and `y` elsewhere."""
    if getattr(condition, "dtype", BOOL) != BOOL:  # so that its type has no say in the result's
        condition = condition.astype(BOOL)
    return compute(expr.where, condition, x, y)


def clip(x: Any, min: Any = None, max: Any = None) -> Tensor:
    """`x` held between two bounds, either of which may be None."""
    if min is not None:
        x = compute(lambda x, low: expr.where(x < low, low, x), x, min)
    if max is not None:
        x = compute(lambda x, high: expr.where(x > high, high, x), x, max)
    return operands(x)[0]


@dataclass(frozen=True)
class StopGradient(Reshape):
    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        return [None]


def stop_gradient(x: Any) -> Tensor:
    """The same values, as a constant for the Tape."""
    (tensor,) = operands(x)
    return apply(StopGradient(tensor.shape), tensor)[0]
