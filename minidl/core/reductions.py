"""Sums, extremes and moments along axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from minidl.core import conversion, elementwise, shapes
from minidl.core.dispatch import apply, untaped
from minidl.core.op import Call, Gradients, Op
from minidl.core.tensor import Tensor
from minidl.ir import expr
from minidl.ir.dtypes import FLOAT32, FLOATS, INT64, UINT64, DType, widened
from minidl.ir.spec import Shape, Spec
from minidl.support.arguments import Axes, axis_number, axis_numbers, integer, real
from minidl.support.errors import ArgumentError, ShapeError


def _collapsed(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def _count(shape: Shape, axes: Sequence[int]) -> int:
    return math.prod(shape[axis] for axis in axes)


@dataclass(frozen=True)
class Reduce(Op):
    """The "sum", "max" or "min" along axes, which stay with size 1."""

    family = "reduce"
    takes_views = True
    kind: str
    axes: tuple[int, ...]
    dtype: DType

    @property
    def name(self) -> str:
        return self.kind

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        shape = inputs[0].shape
        if self.kind != "sum" and not _count(shape, self.axes):
            raise ShapeError(f"{self.kind} needs at least one value, but shape {shape} has none along {self.axes}.")
        return (Spec.like(_collapsed(shape, self.axes), self.dtype, *inputs),)

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return () if self.kind == "sum" else (0, 1)

    def drops_infinities(self) -> bool:
        return self.kind != "sum"

    def fuses_gradient(self, call: Call) -> bool:
        return self.kind != "sum"

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        spec = call.specs[0]
        if self.kind == "sum":
            return [shapes.broadcast_to(outputs[0].astype(spec.dtype), spec.shape)]
        ties = elementwise.compute(expr.attains, call.saved[0], call.saved[1])  # They share the gradient evenly.
        each = outputs[0] / ties.sum(self.axes, keepdims=True)
        return [elementwise.compute(lambda tie, g: expr.where(tie, g, 0), ties, each)]


@dataclass(frozen=True)
class Moments(Op):
    """The mean and the biased variance along axes, accurate however large the mean is."""

    family = "reduce"
    takes_views = True
    kind = "moments"
    axes: tuple[int, ...]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        shape = inputs[0].shape
        if not _count(shape, self.axes):
            raise ShapeError(f"a variance needs at least one value, but shape {shape} has none along {self.axes}.")
        return (Spec.like(_collapsed(shape, self.axes), widened(inputs[0].dtype), *inputs),) * 2

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return (0, 1)

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        x, mean = call.saved[0], call.saved[1]
        by_mean, by_variance = (0.0 if g is None else g / _count(x.shape, self.axes) for g in outputs)

        def formula(x: expr.Expr, mean: expr.Expr, a: expr.Expr, b: expr.Expr) -> expr.Expr:
            return a + expr.unless_zero(b, 2 * b * (x - mean))

        return [elementwise.compute(formula, x, mean, by_mean, by_variance, dtype=x.dtype)]


@dataclass(frozen=True)
class Mean(Op):
    """The mean along axes, which stay with size 1, in at least 32 bits."""

    family = "reduce"
    axes: tuple[int, ...]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        (x,) = inputs
        return (Spec(_collapsed(x.shape, self.axes), widened(x.dtype) if x.dtype in FLOATS else FLOAT32),)

    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        (x,) = inputs
        (total,) = apply(Reduce("sum", self.axes, self.infer(x._spec)[0].dtype), x)
        return [total / _count(x.shape, self.axes)]

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return ()


def _operand(x: Any, axis: Axes) -> tuple[Tensor, tuple[int, ...]]:
    (tensor,) = conversion.operands(x)
    return tensor, tuple(sorted(axis_numbers(axis, tensor.ndim)))


def _finished(y: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    return y if keepdims else y.reshape([size for axis, size in enumerate(y.shape) if axis not in axes])


def sum(x: Any, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The sum along axes. Without a `dtype`, 16-bit floats give float32, and bools and integers int64. uint64 stays."""
    x, axes = _operand(x, axis)
    x = x if dtype is None else x.astype(dtype)
    y = _finished(apply(Reduce("sum", axes, widened(x.dtype) if x.dtype in FLOATS else INT64), x)[0], axes, keepdims)
    return y if dtype is None and x.dtype != UINT64 else y.astype(x.dtype)


def mean(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The mean along axes. 16-bit floats, integers and bools give float32."""
    x, axes = _operand(x, axis)
    return _finished(apply(Mean(axes), x)[0], axes, keepdims)


def var(x: Any, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False, correction: float = 0) -> Tensor:
    """The variance along axes, in at least 32 bits: the sum of squared deviations over their count less `ddof`.

    `correction` is another name for `ddof`.
    """
    if ddof and correction:
        raise ArgumentError("ddof and correction mean the same. Give one of them.")
    x, axes = _operand(conversion.as_floats(x), axis)
    count, lost = _count(x.shape, axes), integer("ddof", ddof, least=0) + real("correction", correction)
    factor = count / (count - lost) if count > lost else math.inf
    return _finished(apply(Moments(axes), x)[1] * factor, axes, keepdims)


def max(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest value along axes. Values that tie share the gradient."""
    x, axes = _operand(x, axis)
    return _finished(apply(Reduce("max", axes, x.dtype), x)[0], axes, keepdims)


def min(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The smallest value along axes. Values that tie share the gradient."""
    x, axes = _operand(x, axis)
    return _finished(apply(Reduce("min", axes, x.dtype), x)[0], axes, keepdims)


def _position_of(extreme: Callable[..., Tensor], x: Any, axis: int | None, keepdims: bool) -> Tensor:
    (x,) = conversion.operands(x)
    if axis is None:
        return _position_of(extreme, x.reshape(x.size), 0, False).reshape((1,) * x.ndim if keepdims else ())
    axis = axis_number(axis, x.ndim)
    with untaped():
        positions = shapes.positions(x, axis)
        where_best = elementwise.compute(
            lambda x, best, at: expr.where(expr.attains(x, best), at, 2**62),
            *(x, extreme(x, axis, keepdims=True), positions),
        )
        return min(where_best, axis, keepdims=keepdims)


def argmax(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the largest value, or of the first one if several tie."""
    return _position_of(max, x, axis, keepdims)


def argmin(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the smallest value, or of the first one if several tie."""
    return _position_of(min, x, axis, keepdims)


def sum_to(gradient: Tensor, spec: Spec) -> Tensor:
    """Return the gradient of a tensor of this spec, from the gradient of what it was broadcast to."""
    padded = (1,) * (gradient.ndim - len(spec.shape)) + spec.shape
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1 and gradient.shape[axis] != 1)
    total = apply(Reduce("sum", axes, spec.dtype), gradient)[0] if axes else gradient.astype(spec.dtype)
    return total.reshape(spec.shape)
