"""Softmax and its logarithm. Their gradients read the result alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from minidl.core.conversion import as_floats
from minidl.core.dispatch import apply, untaped
from minidl.core.elementwise import compute
from minidl.core.op import Call, Gradients, Op
from minidl.core.tensor import Tensor
from minidl.ir import expr
from minidl.ir.dtypes import require_floats, widened
from minidl.ir.expr import Expr
from minidl.ir.spec import Spec
from minidl.support.arguments import Axes, axis_numbers
from minidl.support.errors import ShapeError


def largest(x: Tensor, axis: Axes) -> Tensor:
    """Return the value to subtract so that no exponential overflows. It cancels, and so needs no gradient."""
    with untaped():
        return x.max(axis, keepdims=True)


def shifted_exp(x: Tensor, top: Tensor) -> Tensor:
    """Return `exp(x - top)` in at least 32 bits."""
    return compute(lambda x, top: expr.call("exp", x - top), x, top, dtype=widened(x.dtype))


def _times_probability(g: Expr, p: Expr) -> Expr:
    """Return the product, which is 0 if either is 0, even if the other is NaN."""
    return expr.where(p.equals(0), 0, expr.unless_zero(g, g * p))


@dataclass(frozen=True)
class _AlongAxes(Op):
    """An op that normalises along axes, and saves only its result."""

    family = "reduce"
    axes: tuple[int, ...]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (_probabilities(inputs[0], self.axes),)

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return (1,)


@dataclass(frozen=True)
class Softmax(_AlongAxes):
    """Exponentials that sum to 1 along axes, in at least 32 bits."""

    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        powers = shifted_exp(inputs[0], largest(inputs[0], self.axes))
        return [powers / powers.sum(self.axes, keepdims=True)]

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        return [_softmax_gradient(outputs[0], call.saved[1], self.axes, call.specs[0])]


@dataclass(frozen=True)
class MaskedSoftmax(Op):
    """From scores to their softmax along the last axis, and the logarithm of its denominator.

    A row of nothing but minus infinity, which attends to nothing, gets zeros.
    """

    family = "reduce"
    result_count = 2

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        y = _probabilities(inputs[0], (-1,))
        return y, Spec((*y.shape[:-1], 1), y.dtype)

    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        (x,), wide = inputs, widened(inputs[0].dtype)
        top = largest(x, -1)
        powers = compute(
            lambda x, top: expr.call("exp", x - expr.where(top.equals(-math.inf), 0, top)), x, top, dtype=wide
        )
        total = powers.sum(-1, keepdims=True)
        y = compute(lambda p, total: expr.where(p.equals(0), 0, p / total), powers, total)
        return y, compute(lambda top, total: top + expr.call("log", total), top, total)

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return (1,)

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        (dy, d_log_sum), y, x = outputs, call.saved[1], call.specs[0]
        terms = [] if dy is None else [_softmax_gradient(dy, y, -1, x)]
        if d_log_sum is not None:
            terms.append(compute(_times_probability, d_log_sum, y, dtype=x.dtype))
        return [sum(terms[1:], terms[0])]


@dataclass(frozen=True)
class LogSoftmax(_AlongAxes):
    """The logarithm of the softmax along axes, in at least 32 bits."""

    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        x, top = inputs[0], largest(inputs[0], self.axes)
        log_total = compute(lambda total: expr.call("log", total), shifted_exp(x, top).sum(self.axes, keepdims=True))
        return [compute(lambda x, top, log_total: x - top - log_total, x, top, log_total)]

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        def formula(g: Expr, total: Expr, y: Expr) -> Expr:
            return g - expr.unless_zero(total, total * expr.call("exp", y))

        total = outputs[0].sum(self.axes, keepdims=True)
        return [compute(formula, outputs[0], total, call.saved[1], dtype=call.specs[0].dtype)]


def _probabilities(x: Spec, axes: tuple[int, ...]) -> Spec:
    require_floats("softmax", x.dtype)
    if not all(x.shape[axis] for axis in axes):
        raise ShapeError(f"softmax needs at least one value, but shape {x.shape} has none along {axes}.")
    return Spec(x.shape, widened(x.dtype))


def _softmax_gradient(g: Tensor, y: Tensor, axis: Axes, x: Spec) -> Tensor:
    expected = compute(_times_probability, g, y).sum(axis, keepdims=True)
    return compute(lambda g, expected, y: _times_probability(g - expected, y), g, expected, y, dtype=x.dtype)


def softmax(x: Any, axis: int = -1) -> Tensor:
    """Exponentials that sum to 1 along an axis, in at least 32 bits."""
    x = as_floats(x)
    return apply(Softmax(tuple(sorted(axis_numbers(axis, x.ndim)))), x)[0]


def log_softmax(x: Any, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, accurate where that would round to 0."""
    x = as_floats(x)
    return apply(LogSoftmax(tuple(sorted(axis_numbers(axis, x.ndim)))), x)[0]
