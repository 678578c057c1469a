"""Activations, each one formula over the table of primitives, so that it fuses with whatever is around it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidl.core.conversion import as_floats, operands
from minidl.core.dispatch import apply
from minidl.core.elementwise import compute
from minidl.core.op import Call, Gradients, Op
from minidl.core.tensor import Tensor
from minidl.ir import expr
from minidl.ir.dtypes import BFLOAT16, FLOAT64, HALVES, DType
from minidl.ir.expr import Expr
from minidl.ir.spec import Spec, broadcast
from minidl.support.arguments import one_of, real
from minidl.support.errors import ShapeError

GELU_FORMS = ("none", "tanh")
_TANH_CUBIC, _TANH_SCALE = 0.044715, math.sqrt(8 / math.pi)
_NEGLIGIBLE_TAIL = 6.0  # Here erfc is 2e-17.


@dataclass(frozen=True)
class Activation(Op):
    """A function of each value that solvers and ONNX may know by name. Its decomposition is one elementwise op."""

    family = "elementwise"

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (Spec(inputs[0].shape, inputs[0].dtype),)

    def mixed_axes(self, position: int, *inputs: Spec) -> tuple[int, ...] | None:
        return ()


def _between_0_and_6(x: Expr) -> Expr:
    return expr.where(x <= 0, 0, expr.where(x >= 6, 6, x))


@dataclass(frozen=True)
class Relu6(Activation):
    @property
    def output_serves_as_input(self) -> bool:
        return True

    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        return [compute(_between_0_and_6, *inputs)]


def relu6(x: Any) -> Tensor:
    """`x` held between 0 and 6. Unlike `clip`, it has no gradient at the bounds themselves."""
    return apply(Relu6(), *operands(x))[0]


@dataclass(frozen=True)
class HardSwish(Activation):
    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        return [compute(lambda x: x * _between_0_and_6(x + 3.0) * (1 / 6), *inputs)]


def hard_swish(x: Any) -> Tensor:
    """`x * relu6(x + 3) / 6`."""
    return apply(HardSwish(), as_floats(x))[0]


def _leaky(x: Expr, slope: Expr) -> Expr:
    return expr.where(x > 0, x, x * slope)


@dataclass(frozen=True)
class LeakyRelu(Activation):
    negative_slope: float

    @property
    def output_serves_as_input(self) -> bool:
        return self.negative_slope > 0

    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        return [compute(_leaky, *inputs, self.negative_slope)]


def leaky_relu(x: Any, negative_slope: float = 0.01) -> Tensor:
    """`x` where it is positive, and `x * negative_slope` elsewhere."""
    return apply(LeakyRelu(real("negative_slope", negative_slope, least=-math.inf)), as_floats(x))[0]


@dataclass(frozen=True)
class PRelu(Activation):
    """Its second input holds the negative slopes, and broadcasts to the first."""

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        x, slopes = inputs
        if broadcast(x.shape, slopes.shape) != x.shape:
            raise ShapeError(f"slopes of shape {slopes.shape} do not fit an input of shape {x.shape}.")
        return super().infer(x)

    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        return [compute(_leaky, *inputs, dtype=inputs[0].dtype)]


def prelu(x: Any, weight: Any) -> Tensor:
    """A leaky ReLU whose slope is a tensor: one value, or one for each channel of (batch, channels, ...)."""
    x, weight = map(as_floats, operands(x, weight))
    if weight.size != 1 and weight.shape != x.shape[1:2]:
        raise ShapeError(f"expected {weight.size} channels, as in (batch, channels, ...), but got shape {x.shape}.")
    return apply(PRelu(), x, weight.reshape(() if weight.size == 1 else (-1, *(1,) * (x.ndim - 2))))[0]


def soft_plus(x: Expr) -> Expr:
    """Return `log(1 + exp(x))`, without overflow."""
    small = expr.call("exp", expr.where(x > 0, -x, x))  # With abs, the gradient at 0 would be 0 and not a half.
    return expr.where(x > 0, x, 0) + expr.call("log1p", small)


def softplus(x: Any) -> Tensor:
    """`log(1 + exp(x))`, without overflow."""
    return compute(soft_plus, as_floats(x))


def _polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    total = expr.const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = expr.multiply_add(total, x, coefficient)
    return total


@functools.cache
def _tail_coefficients(degree: int) -> list[float]:
    """Return a polynomial for erfc(z) * exp(z²) in u, which runs from 1 to -1 as z goes from 0 to the tail's end."""

    def scaled_tail(u: float) -> float:
        z = 3 * (1 - u) / (2 + u)
        return math.erfc(z) * math.exp(z * z)

    series = np.polynomial.chebyshev.chebinterpolate(np.vectorize(scaled_tail), degree)
    return list(map(float, np.polynomial.chebyshev.cheb2poly(series)))


def _tail(x: Expr, gaussian: Expr | None = None) -> Expr:
    """Return erfc(|x|), to the precision of its type. `gaussian` is exp(-x²), if the caller computes that anyway."""
    magnitude = expr.where(x < 0, -x, x)  # The gradient of abs is 0 at 0, which would halve GELU's curvature there.
    z = expr.call("minimum", magnitude, _NEGLIGIBLE_TAIL)
    coefficients = _tail_coefficients(18 if x.dtype == FLOAT64 else 8)
    gaussian = expr.call("exp", -(x * x)) if gaussian is None else gaussian
    return gaussian * _polynomial(coefficients, expr.multiply_add(z, -2, 3) / (3 + z))


@functools.cache
def _log_tail_coefficients(stored: DType) -> list[float]:
    """Return a polynomial for the binary logarithm of the normal tail, which falls ever after the range that it fits.

    Up to 5, the tail's relative error is below a tenth of the type's rounding.
    """
    log_tail = np.vectorize(lambda x: math.log2(math.erfc(x * math.sqrt(0.5)) / 2))
    series = np.polynomial.Chebyshev.interpolate(log_tail, 5 if stored == BFLOAT16 else 7, (0, 5))
    return list(map(float, series.convert(kind=np.polynomial.Polynomial).coef))


def _normal_below(x: Expr, stored: DType) -> Expr:
    """Return the probability that a normal value lies below `x`, closely enough for a result of the type `stored`."""
    if stored in HALVES:  # This takes half the instructions, few enough to keep up with a GPU's matrix product.
        logarithm = _polynomial(_log_tail_coefficients(stored), expr.where(x < 0, -x, x))
        half_tail = expr.call("exp", logarithm * math.log(2))
    else:
        half_tail = _tail(x * math.sqrt(0.5), expr.call("exp", x * x * -0.5)) * 0.5
    return expr.where(x < 0, half_tail, 1 - half_tail)


@dataclass(frozen=True)
class Approximated(Activation):
    """A function whose derivative is written out, as differentiating its formula would be less exact or longer.

    Its formulas are told the type in which their result is stored.
    """

    def value(self, x: Expr, stored: DType) -> Expr:
        raise NotImplementedError

    def derivative(self, x: Expr, stored: DType) -> Expr:
        raise NotImplementedError

    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        return [compute(lambda x: self.value(x, inputs[0].dtype), *inputs)]

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return (0,)

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        g, x = outputs[0], call.saved[0]
        return [compute(lambda g, x: expr.unless_zero(g, g * self.derivative(x, call.specs[0].dtype)), g, x)]


@dataclass(frozen=True)
class Erf(Approximated):
    def value(self, x: Expr, stored: DType) -> Expr:
        taylor = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(7)]
        far = expr.where(x < 0, _tail(x) - 1, 1 - _tail(x))
        return expr.where(x * x < 1 / 64, x * _polynomial(taylor, x * x), far)

    def derivative(self, x: Expr, stored: DType) -> Expr:
        return expr.call("exp", -(x * x)) * (2 / math.sqrt(math.pi))


def erf(x: Any) -> Tensor:
    """The error function."""
    return apply(Erf(), as_floats(x))[0]


@dataclass(frozen=True)
class Gelu(Approximated):
    def value(self, x: Expr, stored: DType) -> Expr:
        return x * _normal_below(x, stored)

    def derivative(self, x: Expr, stored: DType) -> Expr:
        return _normal_below(x, stored) + x * expr.call("exp", x * x * -0.5) * (1 / math.sqrt(2 * math.pi))


def _tanh_gate(x: Expr) -> Expr:
    return expr.call("sigmoid", x * (1 + x * x * _TANH_CUBIC) * _TANH_SCALE)


@dataclass(frozen=True)
class TanhGelu(Approximated):
    def value(self, x: Expr, stored: DType) -> Expr:
        return x * _tanh_gate(x)

    def derivative(self, x: Expr, stored: DType) -> Expr:
        gate, slope = _tanh_gate(x), x * x * (3 * _TANH_CUBIC * _TANH_SCALE) + _TANH_SCALE
        return gate + (gate - gate * gate) * x * slope


def gelu(x: Any, approximate: str = "none") -> Tensor:
    """`x` times the probability that a normal value lies below it; `approximate="tanh"` is the usual approximation."""
    is_exact = one_of("approximate", approximate, GELU_FORMS) == "none"
    return apply(Gelu() if is_exact else TanhGelu(), as_floats(x))[0]
