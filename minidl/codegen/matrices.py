"""Gemm: a matrix product as the sizes and strides that its solvers work from."""

from __future__ import annotations

import math
from typing import NamedTuple

from minidl.ir.operation import Problem
from minidl.ir.spec import Spec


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

    @classmethod
    def of(cls, problem: Problem) -> Gemm:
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
        return cls(rows, inner, columns, a, b, y, tuple(stack), swapped)

    @property
    def matrices(self) -> int:
        return math.prod(axis.size for axis in self.stack)
