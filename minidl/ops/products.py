"""The matrix product."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from minidl.core import conversion, elementwise, shapes
from minidl.core.dispatch import apply, are_on_one_device, open_tapes
from minidl.core.op import Call, Gradients, Op
from minidl.core.settings import current_scope
from minidl.core.tensor import Tensor
from minidl.ir import expr
from minidl.ir.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, DType, promoted, widened
from minidl.ir.layout import Order, row_major
from minidl.ir.scope import LOW_PRECISION
from minidl.ir.spec import Shape, Spec, broadcast
from minidl.ops.manipulation import matrix_transpose
from minidl.support.errors import DTypeError, ShapeError


def require_one_float_type(what: str, a: Spec, b: Spec) -> None:
    if a.dtype != b.dtype or a.dtype not in FLOATS:
        wanted = b.dtype if b.dtype in FLOATS else "float32"
        raise DTypeError(
            f"{what} needs both operands in one float type, but got {a.dtype} and {b.dtype}. Try astype('{wanted}')."
        )


def product_type(dtype: DType) -> DType:
    """Return the type that the current `precision` gives an operand of a product or a convolution."""
    return LOW_PRECISION.get(current_scope().settings.precision, dtype) if dtype == FLOAT32 else dtype


def factors(a: Any, b: Any) -> list[Tensor]:
    """Return the operands of a product or a convolution. A float32 one, such as a sum, widens a 16-bit one beside it.

    Under a 16-bit `precision` they are left as they are if `apply` is about to give them one type.
    """
    pair = [a, b] if are_on_one_device((a, b)) else conversion.operands(a, b)
    first, second = pair[0]._spec.dtype, pair[1]._spec.dtype
    if first is not second and _are_widened(first, second, current_scope().settings.precision):
        return [x.astype(FLOAT32) for x in pair]
    return pair


@functools.cache
def _are_widened(first: DType, second: DType, precision: str) -> bool:
    """Whether two factors become float32. `precision` is the current one."""
    return product_type(first) != product_type(second) and widened(first) == widened(second) == FLOAT32


def has_gradient(g: Tensor, axis: int | tuple[int, ...]) -> Tensor:
    """Whether a gradient is anything but 0 along an axis, which stays with size 1."""
    return (g != 0).sum(axis, keepdims=True) > 0


def zero_unless(used: Tensor, x: Tensor, instead: int = 0) -> Tensor:
    """Return a factor with zeros where it is not used. A product would multiply a NaN there by 0, and give NaN.

    If a tape records this, what is finite stays: a gradient that is 0 by chance has it as its second derivative.
    """
    if open_tapes.get():
        return elementwise.compute(lambda used, x: expr.where(used | expr.is_finite(x), x, instead), used, x)
    return elementwise.compute(expr.where, used, x, instead)


@dataclass(frozen=True)
class UsedLines(Op):
    """From a product's factor and its output's gradient to the factor with only finite values in its unused lines.

    A line is a row or a column, and is unused if the same line of the gradient is all zeros. Its finite values add
    nothing to a product with the gradient, so a solver may keep them, and need not read the gradient to do that.
    """

    family = "reduce"
    axis: int  # Of a matrix: 0 if the lines are rows, and 1 if they are columns.

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (inputs[0].in_order(inputs[0].order),)

    def operand_order(self, position: int, *inputs: Spec) -> Order | None:
        return None if position or inputs[0].is_dense else inputs[0].order

    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        return [zero_unless(has_gradient(inputs[1], -1 - self.axis), inputs[0])]


def _used_lines(x: Tensor, g: Tensor, axis: int) -> Tensor:
    op = UsedLines(axis)
    return (op.decompose(x, g) if open_tapes.get() else apply(op, x, g))[0]


def _has_blas_layout(spec: Spec) -> bool:
    """Return whether each matrix of a stack is whole rows or columns a fixed distance apart, as BLAS takes it."""
    if spec.layout == "native":
        return True
    rank, moving = len(spec.shape), spec.moving_axes
    axes = sorted((axis for axis in (rank - 2, rank - 1) if spec.shape[axis] > 1), key=spec.strides.__getitem__)
    if spec.offset or min(spec.strides) < 0 or not axes or not set(axes) <= set(moving):
        return False
    return spec.strides[axes[0]] == 1 and all(spec.strides[outer] >= spec.shape[axes[0]] for outer in axes[1:])


def _dense_matrices(shape: Shape, dtype: DType, order: Order) -> Spec:
    """Return the dense spec in this order if BLAS takes that, and otherwise the row-major one."""
    spec = Spec.dense(shape, dtype, order)
    return spec if _has_blas_layout(spec) else Spec(shape, dtype)


@dataclass(frozen=True)
class Matmul(Op):
    """The product of (..., rows, inner) and (..., inner, columns), whose leading axes are equal.

    The operands are read through their strides, so either may be transposed, sliced, or broadcast along those axes.
    The result lies in `order`. By default it lies like the second operand, unless that is transposed: heads that were
    split by a view can then be joined by one.
    """

    family = "matmul"
    contraction = True
    takes_views = True
    order: Order | None = None

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        a, b = inputs
        require_one_float_type("a matrix product", a, b)
        if a.shape[-1] != b.shape[-2] or a.shape[:-2] != b.shape[:-2]:
            raise ShapeError(f"matrices of shapes {a.shape} and {b.shape} cannot be multiplied.")
        rank = len(b.shape)
        order = self.order or (b.order if b.moving_axes[-1:] == (rank - 1,) else row_major(rank))
        return (_dense_matrices((*a.shape[:-1], b.shape[-1]), a.dtype, order),)

    def operand_order(self, position: int, *inputs: Spec) -> Order | None:
        x = inputs[position]
        return None if _has_blas_layout(x) else _dense_matrices(x.shape, x.dtype, x.order).order

    def writing_in(self, order: Order) -> Self:
        return replace(self, order=order)

    def operations(self, *inputs: Spec) -> int:
        return 2 * inputs[0].size * inputs[1].shape[-1]

    def mixed_axes(self, position: int, *inputs: Spec) -> tuple[int, ...] | None:
        return (-1,) if position == 0 else (-2,)

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return (0, 1)

    def fuses_gradient(self, call: Call) -> bool:
        return call.selected

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        """Return gradients that lie like their operands, so that the views that made those are undone for nothing."""
        a, b, g = call.saved[0], call.saved[1], outputs[0]
        if call.selected and call.needs_grad[1]:
            a = _used_lines(a, g, 0)
        if call.selected and call.needs_grad[0]:
            b = _used_lines(b, g, 1)
        return [
            apply(Matmul(call.specs[0].order), g, matrix_transpose(b))[0] if call.needs_grad[0] else None,
            apply(Matmul(call.specs[1].order), matrix_transpose(a), g)[0] if call.needs_grad[1] else None,
        ]


def _times_matrix(x: Tensor, matrix: Tensor) -> Tensor:
    """Return `x @ matrix` as one product of all the rows of `x`, which are taken in the order that they lie in."""
    order = x._spec.order
    if x._spec.is_dense and order[-1] == x.ndim - 1 and order != row_major(x.ndim):
        return _times_matrix(x.transpose(order), matrix).transpose([order.index(axis) for axis in range(x.ndim)])
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return apply(Matmul(), rows, matrix)[0].reshape(*x.shape[:-1], matrix.shape[1])


def matmul(a: Any, b: Any) -> Tensor:
    """NumPy's `a @ b`: vectors, matrices, and stacks of matrices that broadcast. Integers give exact integers."""
    x, y = factors(a, b)
    if not x.ndim or not y.ndim or x.shape[-1] != y.shape[-2 if y.ndim > 1 else 0]:
        raise ShapeError(f"shapes {x.shape} and {y.shape} cannot be multiplied: the inner sizes must be equal.")
    if x.dtype not in FLOATS or y.dtype not in FLOATS:
        dtype = promoted([x.dtype, y.dtype])
        return matmul(x.astype(dtype), y.astype(dtype)) if dtype in FLOATS else _integer_product(x, y, dtype)
    if y.ndim == 1:
        return matmul(x, y.reshape(y.size, 1)).reshape(x.shape[:-1])
    if y.ndim == 2:
        return _times_matrix(x, y)
    if x.ndim == 1:
        return matmul(x.reshape(1, x.size), y).reshape(*y.shape[:-2], y.shape[-1])
    stack = broadcast(x.shape[:-2], y.shape[:-2])
    # The casts come first, since one of a broadcast operand would store every repeat.
    x, y = (shapes.broadcast_to(each.astype(product_type(each.dtype)), (*stack, *each.shape[-2:])) for each in (x, y))
    return apply(Matmul(), x, y)[0]


def _integer_product(a: Tensor, b: Tensor, dtype: DType) -> Tensor:
    """Return `a @ b` by long multiplication in float64, with digits so short that their sums never round."""
    bits = (53 - a.shape[-1].bit_length()) // 2
    count = math.ceil(8 * dtype.itemsize / bits)

    def digits(x: Tensor) -> list[Tensor]:
        rests = itertools.accumulate(range(count - 1), lambda rest, _: rest // (1 << bits), initial=x.astype(INT64))
        return [(rest % (1 << bits)).astype(FLOAT64) for rest in rests]

    of_a, of_b = digits(a), digits(b)
    places = [
        functools.reduce(Tensor.__add__, [matmul(of_a[n], of_b[place - n]).astype(INT64) for n in range(place + 1)])
        for place in reversed(range(count))
    ]
    return functools.reduce(lambda total, place: total * (1 << bits) + place, places).astype(dtype)
