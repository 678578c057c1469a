"""A Gemm as a BLAS library takes it: matrices that lie by columns, and one axis of a stack in each call."""

import itertools
from collections.abc import Iterator

from minidl.codegen.matrices import Gemm, StackAxis, Steps


def split_stack(gemm: Gemm) -> tuple[StackAxis, list[StackAxis]]:
    """Return the one axis of the stack that a call can take, which is the longest, and the others."""
    longest, *others = sorted(gemm.stack, key=lambda axis: -axis.size) or [StackAxis(1, (0, 0, 0))]
    return longest, others


def call_offsets(gemm: Gemm, itemsize: int) -> Iterator[tuple[int, ...]]:
    """Yield, for each call, how many bytes into `a`, `b` and `y` its first matrices lie."""
    _, outer = split_stack(gemm)
    for indices in itertools.product(*(range(axis.size) for axis in outer)):
        steps = list(zip(indices, outer, strict=True))
        yield tuple(itemsize * sum(index * axis.strides[n] for index, axis in steps) for n in range(3))


def leading_dimension(steps: Steps, rows: int, columns: int) -> int:
    """Return the distance between the rows or the columns of a matrix, whichever are contiguous."""
    return max(steps.down, columns) if steps.across == 1 else max(steps.across, rows)
