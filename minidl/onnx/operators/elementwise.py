"""Arithmetic, comparisons, activations, casts and random values."""

import functools
import math
from typing import Any

import numpy as np

from minidl import ops
from minidl.core import shapes
from minidl.core.dispatch import apply
from minidl.core.elementwise import compute
from minidl.core.tensor import Tensor
from minidl.ir.dtypes import BOOL, FLOAT64, FLOATS, INT64
from minidl.ir.expr import Expr, call, where
from minidl.onnx.operators.table import Operand, among, enter, operator
from minidl.onnx.reading import TYPES
from minidl.ops.activations import PRelu
from minidl.ops.pointwise import whole_power


def _number(value: Any) -> Any:
    """Return one value that is known on the host as a Python number, which leaves the other operand its type."""
    return value.item() if isinstance(value, np.ndarray) and value.size == 1 else value


def _below_zero(x: Expr, scale: float = 1.0) -> Expr:
    """Return `exp(x * scale) - 1` for negative `x`. Above 0 an infinity would spoil the gradient, so it is 0."""
    return call("expm1", where(x > 0, 0, x) * scale)


def _towards_zero(a: Expr, b: Expr) -> Expr:
    """Whether flooring a quotient of integers took it one further from zero."""
    return ~call("remainder", a, b).equals(0) & ~(a < 0).equals(b < 0)


_NAMED_AS_OURS = """Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Equal Erf Exp Expm1 Floor Greater IsNaN Less
    Log Log1p Reciprocal Relu Round Sigmoid Sign Sin Sinh Softplus Sqrt Tan Tanh Where"""
enter(**{name: getattr(ops, name.lower()) for name in _NAMED_AS_OURS.split()})
enter(
    And=ops.logical_and,
    BitwiseAnd=ops.bitwise_and,
    BitwiseNot=ops.invert,
    BitwiseOr=ops.bitwise_or,
    BitwiseXor=ops.bitwise_xor,
    Celu=lambda x, *, alpha: compute(lambda x: where(x > 0, x, alpha * _below_zero(x, 1 / alpha)), x),
    Elu=lambda x, *, alpha: compute(lambda x: where(x > 0, x, alpha * _below_zero(x)), x),
    GeGLU=lambda gate, x, *, approximate: ops.gelu(gate, approximate) * x,
    Gelu=lambda x, *, approximate: ops.gelu(x, approximate),
    GreaterOrEqual=ops.greater_equal,
    HardSigmoid=lambda x, *, alpha, beta: ops.clip(x * alpha + beta, 0, 1),
    HardSwish=ops.hard_swish,
    Identity=lambda x: x,
    LeakyRelu=lambda x, *, alpha: ops.leaky_relu(x, alpha),
    LessOrEqual=ops.less_equal,
    Max=lambda *terms: functools.reduce(ops.maximum, terms),
    Mean=lambda *terms: functools.reduce(ops.add, terms) / len(terms),
    Min=lambda *terms: functools.reduce(ops.minimum, terms),
    Mish=lambda x: x * ops.tanh(ops.softplus(x)),
    Mul=ops.multiply,
    Neg=ops.negative,
    Not=ops.logical_not,
    Or=ops.logical_or,
    PRelu=lambda x, slope: apply(PRelu(), x, slope)[0],
    Selu=lambda x, *, alpha, gamma: compute(lambda x: gamma * where(x > 0, x, alpha * _below_zero(x)), x),
    Shrink=lambda x, *, bias, lambd: ops.where(abs(x) > lambd, x - ops.sign(x) * bias, 0).astype(x.dtype),
    Softsign=lambda x: x / (1 + abs(x)),
    Sub=ops.subtract,
    Sum=lambda *terms: functools.reduce(ops.add, terms),
    SwiGLU=lambda gate, x, *, alpha: gate * ops.sigmoid(gate * alpha) * x,
    Swish=lambda x, *, alpha: x * ops.sigmoid(x * alpha),
    ThresholdedRelu=lambda x, *, alpha: ops.where(x > alpha, x, 0),
    Xor=ops.logical_xor,
)


@operator("BitShift", direction=among("LEFT", "RIGHT"))
def _shift(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    return x << count if direction == "LEFT" else x >> count


@operator("Clip")
def _clip(x: Tensor, *, min: Operand = None, max: Operand = None) -> Tensor:
    low, high = _number(min), _number(max)
    if isinstance(low, float) and isinstance(high, float) and (low, high) == (0, 6):
        return ops.relu6(x)
    return ops.clip(x, low, high).astype(x.dtype)


@operator("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype in FLOATS:
        return a / b
    return compute(lambda a, b: call("floor_divide", a, b) + _towards_zero(a, b).cast(a.dtype), a, b)


@operator("Mod")
def _remainder(a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    if not fmod:
        return a % b
    if a.dtype in FLOATS:
        return ops.where(a < 0, -(-a % abs(b)), a % abs(b))
    return compute(lambda a, b: call("remainder", a, b) - where(_towards_zero(a, b), b, 0), a, b)


def _whole_power(base: Expr, exponent: Expr) -> Expr:
    """Return an integer's power to a whole exponent. A negative exponent gives the quotient, cut to zero."""
    base, exponent = base.cast(INT64), exponent.cast(INT64)
    return where((exponent < 0) & ((base > 1) | (base < -1)), 0, whole_power(base, exponent))


def _power_of_integer(base: Expr, exponent: Expr) -> Expr:
    if exponent.dtype not in FLOATS:
        return _whole_power(base, exponent).cast(base.dtype)
    inexact = call("power", base.cast(FLOAT64), exponent.cast(FLOAT64))
    nearest = call("floor", inexact + 0.5)  # A whole number must not be cut from just below itself.
    fractional = where(call("abs", inexact - nearest) <= inexact * 2.0**-50, nearest, inexact).cast(base.dtype)
    return where(call("floor", exponent).equals(exponent), _whole_power(base, exponent).cast(base.dtype), fractional)


@operator("Pow")
def _power(base: Tensor, exponent: Operand) -> Tensor:
    power = _number(exponent) if exponent is not None and not exponent.ndim else exponent
    if isinstance(power, int | float) and power in range(1, 65):
        return ops.power(base, int(power)).astype(base.dtype)
    if base.dtype not in FLOATS:
        return compute(_power_of_integer, base, exponent, dtype=base.dtype)
    if exponent.dtype not in FLOATS:  # float32 would lose whether a large one is odd
        return ops.power(base.astype(FLOAT64), power).astype(base.dtype)
    return ops.power(base, power).astype(base.dtype)


@operator("IsInf")
def _is_infinite(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    return ((x == math.inf) & bool(detect_positive)) | ((x == -math.inf) & bool(detect_negative))


@operator("Dropout", outputs=2)
def _dropout(
    x: Tensor, *, ratio: float = 0.5, training_mode: bool = False, seed: int = 0, training: bool, count: int
) -> tuple[Tensor, ...]:
    p = ratio if training or training_mode else 0
    if count == 1:
        return (ops.dropout(x, p),)
    scales = ops.dropout(shapes.full(x.shape, 1, x.dtype, x._device), p)
    return x * scales if p else x, scales.astype(BOOL)


@operator("RandomUniform", "RandomUniformLike")
def _uniform(
    x: Any = None,
    *,
    shape: Any = (),
    low: float,
    high: float,
    dtype: int = 0,
    seed: float = 0,
    training: bool,
    device: Any,
) -> Tensor:
    shape, kind = (shape, TYPES[dtype]) if x is None else (x.shape, TYPES.get(dtype, x.dtype))
    return ops.random_uniform(shape, low, high, dtype=kind, device=device)


@operator("RandomNormal", "RandomNormalLike")
def _normal(
    x: Any = None,
    *,
    shape: Any = (),
    mean: float,
    scale: float,
    dtype: int = 0,
    seed: float = 0,
    training: bool,
    device: Any,
) -> Tensor:
    shape, kind = (shape, TYPES[dtype]) if x is None else (x.shape, TYPES.get(dtype, x.dtype))
    return ops.random_normal(shape, mean, scale, dtype=kind, device=device)


@operator("Bernoulli")
def _bernoulli(x: Tensor, *, dtype: int = 0, seed: float = 0, training: bool) -> Tensor:
    return (ops.random_uniform(x.shape, device=x._device) < x).astype(TYPES.get(dtype, x.dtype))
