"""The matrix product."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from minidl.core import conversion, elementwise, shapes
from minidl.core.dispatch import apply
from minidl.core.op import Call, Gradients, Op
from minidl.core.settings import current_scope
from minidl.core.tensor import Tensor
from minidl.ir import expr
from minidl.ir.dtypes import FLOAT32, FLOATS, DType, widened
from minidl.ir.layout import Order, row_major
from minidl.ir.scope import LOW_PRECISION
from minidl.ir.spec import Shape, Spec, broadcast
from minidl.support.errors import DTypeError, ShapeError


def require_one_float_type(what: str, a: Spec, b: Spec) -> None:
    if a.dtype != b.dtype or a.dtype not in FLOATS:
        wanted = b.dtype if b.dtype in FLOATS else "float32"
        raise DTypeError(
            f"{what} needs both operands in one float type, but got {a.dtype} and {b.dtype}. Try astype('{wanted}')."
        )


def product_type(dtype: DType) -> DType:
    """The type that the current `precision` gives an operand of a product or a convolution."""
    return LOW_PRECISION.get(current_scope().settings.precision, dtype) if dtype == FLOAT32 else dtype


def factors(a: Any, b: Any) -> list[Tensor]:
    """The operands of a product or a convolution. A float32 one, such as a sum, widens a 16-bit one beside it.

    Under a 16-bit `precision` they are left as they are if `apply` is about to give them one type.
    """
    pair = conversion.operands(a, b)
    dtypes = {product_type(x.dtype) for x in pair}
    if len(dtypes) == 2 and all(widened(dtype) == FLOAT32 for dtype in dtypes):
        return [x.astype(FLOAT32) for x in pair]
    return pair


def has_gradient(g: Tensor, axis: int | tuple[int, ...]) -> Tensor:
    """Whether a gradient is anything but 0 along an axis, which stays with size 1."""
    return (g != 0).sum(axis, keepdims=True) > 0


def zero_unless(used: Tensor, x: Tensor) -> Tensor:
    """A factor with zeros where it is not used. A product's sums would multiply a NaN there by 0, and give NaN."""
    return elementwise.compute(expr.where, used, x, 0)


class MatrixLayout(NamedTuple):
    """How each matrix of a stack lies, in the terms of BLAS."""

    by_columns: bool  # Whether the elements of a column are neighbours, rather than those of a row.
    leading: int  # The distance from one row, or with `by_columns` one column, to the next.


def matrix_layout(spec: Spec) -> MatrixLayout:
    """Return how the matrices of an operand or the result of a `Matmul` lie."""
    (rows, columns), (down, across) = spec.shape[-2:], spec.strides[-2:]
    if columns == 1 or across == 1:
        return MatrixLayout(False, down if rows > 1 else columns)
    return MatrixLayout(True, across)


@dataclass(frozen=True)
class Matmul(Op):
    """Two matrices, or two equally long stacks of them. Either can be read transposed, at no cost."""

    family = "matmul"
    contraction = True
    transpose_a: bool = False
    transpose_b: bool = False
    order: Order | None = None  # Of the result in memory. The innermost axis is that of its rows or of its columns.

    def factors(self, a: Spec, b: Spec) -> tuple[Spec, Spec]:
        """Return the operands as (..., rows, inner) and (..., inner, columns)."""
        swap = (*range(len(a.shape) - 2), len(a.shape) - 1, len(a.shape) - 2)
        return a.transposed(swap) if self.transpose_a else a, b.transposed(swap) if self.transpose_b else b

    def sizes(self, a: Spec, b: Spec) -> tuple[int, int, int]:
        """Rows, inner length and columns."""
        rows, inner = a.shape[:-3:-1] if self.transpose_a else a.shape[-2:]
        return rows, inner, b.shape[-2 if self.transpose_b else -1]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        a, b = inputs
        require_one_float_type("a matrix product", a, b)
        rows, inner, columns = self.sizes(a, b)
        if inner != b.shape[-1 if self.transpose_b else -2] or a.shape[:-2] != b.shape[:-2]:
            raise ShapeError(f"matrices of shapes {a.shape} and {b.shape} cannot be multiplied.")
        return (Spec.dense((*a.shape[:-2], rows, columns), a.dtype, self.order or row_major(len(a.shape))),)

    def writing_in(self, order: Order) -> Self | None:
        return self if order == row_major(len(order)) else None

    def operations(self, *inputs: Spec) -> int:
        return 2 * math.prod(inputs[0].shape[:-2]) * math.prod(self.sizes(*inputs))

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return (0, 1)

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        a, b, g = call.saved[0], call.saved[1], outputs[0]
        if call.selected and call.needs_grad[1]:
            rows = has_gradient(g, -1)
            a = zero_unless(rows.reshape(*g.shape[:-2], 1, g.shape[-2]) if self.transpose_a else rows, a)
        if call.selected and call.needs_grad[0]:
            columns = has_gradient(g, -2)
            b = zero_unless(columns.reshape(*g.shape[:-2], g.shape[-1], 1) if self.transpose_b else columns, b)
        for_a = (
            (Matmul(self.transpose_b, True), b, g) if self.transpose_a else (Matmul(False, not self.transpose_b), g, b)
        )
        for_b = (
            (Matmul(True, self.transpose_a), g, a) if self.transpose_b else (Matmul(not self.transpose_a, False), a, g)
        )
        return [
            apply(*rule)[0] if wanted else None for rule, wanted in zip((for_a, for_b), call.needs_grad, strict=True)
        ]


def stacked(x: Tensor, stack: Shape) -> Tensor:
    """The matrices of `x`, broadcast to the leading axes `stack`, along one axis."""
    return shapes.broadcast_to(x, (*stack, *x.shape[-2:])).reshape(math.prod(stack), *x.shape[-2:])


def matmul(a: Any, b: Any) -> Tensor:
    """NumPy's `a @ b` for floats: vectors, matrices, and stacks of matrices that broadcast."""
    x, y = factors(a, b)
    if not x.ndim or not y.ndim or x.shape[-1] != y.shape[-2 if y.ndim > 1 else 0]:
        raise ShapeError(f"shapes {x.shape} and {y.shape} cannot be multiplied: the inner sizes must be equal.")
    if y.ndim == 1:
        return matmul(x, y.reshape(y.size, 1)).reshape(x.shape[:-1])
    if y.ndim == 2:
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        return apply(Matmul(), rows, y)[0].reshape(*x.shape[:-1], y.shape[1])
    if x.ndim == 1:
        return matmul(x.reshape(1, x.size), y).reshape(*y.shape[:-2], y.shape[-1])
    stack = broadcast(x.shape[:-2], y.shape[:-2])
    return apply(Matmul(), stacked(x, stack), stacked(y, stack))[0].reshape(*stack, x.shape[-2], y.shape[-1])
