"""Gemm: a matrix product as the sizes and strides that its solvers work from."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from minidl.core.op import Op
from minidl.ir.dtypes import widened
from minidl.ir.layout import Order
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec
from minidl.ops.convolution import ConvBackwardData, ConvForward, Convolve, Geometry
from minidl.ops.products import Matmul


@dataclass(frozen=True)
class WideMatmul(Op):
    """The product of two matrices, with its sums left in at least 32 bits. Only the compiler applies it."""

    family = "matmul"
    contraction = True
    takes_views = True

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        (product,) = Matmul().infer(*inputs)
        return (Spec(product.shape, widened(product.dtype)),)

    def operand_order(self, position: int, *inputs: Spec) -> Order | None:
        return Matmul().operand_order(position, *inputs)

    def operations(self, *inputs: Spec) -> int:
        return Matmul().operations(*inputs)


class Steps(NamedTuple):
    """The distance, in elements, to a matrix's next row and to its next column."""

    down: int
    across: int

    @classmethod
    def of(cls, spec: Spec) -> Steps:
        """Return a spec's steps. That along an axis of size 1 means nothing, and is set to what a library accepts."""
        (rows, columns), (down, across) = spec.shape[-2:], spec.strides[-2:]
        if columns == 1:
            return cls(down if rows > 1 else 1, 1)
        if rows == 1:
            return cls(columns if across == 1 else 1, across)
        return cls(down, across)

    def transposed(self) -> Steps:
        return Steps(self.across, self.down)


class StackAxis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # These are the strides of `a`, `b` and `y`.


class Gemm(NamedTuple):
    """`y = a @ b` for each matrix of a stack. The elements of a row of `y` are neighbours.

    Where the problem's result lies by columns, this is its transpose, so `a` is input 1 and `b` is input 0.
    """

    rows: int
    inner: int
    columns: int
    a: Steps
    b: Steps
    y: Steps
    stack: tuple[StackAxis, ...]  # Outermost first, with neighbouring axes merged where all three operands allow.
    swapped: bool

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def of(problem: Problem) -> Gemm:
        specs = (*problem.inputs, *problem.outputs)
        (rows, inner), columns, result = specs[0].shape[-2:], specs[1].shape[-1], specs[2]
        a, b, y = map(Steps.of, specs)
        swapped = columns > 1 and y.across != 1
        if swapped:
            rows, columns, a, b, y = columns, rows, b.transposed(), a.transposed(), y.transposed()
            specs = (specs[1], specs[0], result)
        stack: list[StackAxis] = []
        for axis in result.order:
            if axis < len(result.shape) - 2 and (size := result.shape[axis]) > 1:
                strides = tuple(spec.strides[axis] for spec in specs)
                continues = stack and stack[-1].strides == tuple(stride * size for stride in strides)
                stack.append(StackAxis(size * stack.pop().size if continues else size, strides))
        return Gemm(rows, inner, columns, a, b, y, tuple(stack), swapped)

    @property
    def matrices(self) -> int:
        return math.prod(axis.size for axis in self.stack)


def is_gemm(problem: Problem) -> bool:
    """Whether a problem is a matrix product, as a plain 1×1 convolution of channels-last images is too."""
    op, inputs = problem
    if not isinstance(op, Convolve):
        return isinstance(op, Matmul)
    return op.geometry == Geometry.plain(op.geometry.rank) and math.prod(op.shapes(*inputs)[1][2:]) == 1


def gemm_of(problem: Problem) -> Gemm:
    """Return the Gemm of a problem whose core `is_gemm`."""
    op, inputs = core = problem.core
    if not isinstance(op, Convolve):
        return Gemm.of(core)
    _, (outputs, channels, *_), y = op.shapes(*inputs)
    pixels, x, gradient = math.prod(y) // outputs, Steps(channels, 1), Steps(outputs, 1)
    if isinstance(op, ConvForward):
        return Gemm(pixels, channels, outputs, x, x.transposed(), gradient, (), swapped=False)
    if isinstance(op, ConvBackwardData):
        return Gemm(pixels, outputs, channels, gradient, x, x, (), swapped=False)
    return Gemm(outputs, pixels, channels, gradient.transposed(), x, x, (), swapped=True)
