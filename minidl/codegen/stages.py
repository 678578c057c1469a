"""Whether a fused subgraph can run row by row, with later stages reading the reductions of earlier ones.

A row is all the points of a loop that share one result of its reductions. A kernel that works on one row knows that
row's results and no others. So each value that depends on a reduction is followed forwards, through elementwise ops,
broadcasts, reshapes and transposes, to the one element of it that a point of the loop can compute.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from minidl.codegen.fused import REDUCTIONS, Fused, numbered, specs_within
from minidl.codegen.index import ZERO, At, Digit, counters_of, reshaped
from minidl.core.elementwise import Elementwise
from minidl.core.movement import Broadcast, Reshape, Slice, Transpose
from minidl.ir.operation import Operation, Problem
from minidl.ir.spec import Shape

_KEEPING_ROWS = (Elementwise, *REDUCTIONS, Broadcast, Reshape, Transpose)


class Staging(NamedTuple):
    """How the values of a staged subgraph, known by their numbers, lie in its loop."""

    shape: Shape
    reduced: tuple[int, ...]
    # The first stage that knows each value that depends on a reduction. All other values are known in stage 0.
    stages: dict[int, int]
    # The element of each such value, and of each output, that the point `counters_of(shape)` computes.
    points: dict[int, At]


@functools.lru_cache(maxsize=1024)
def staging_of(problem: Problem) -> Staging | None:
    """Return how a subgraph with reductions runs row by row, or None if a row would need another row's results."""
    fused = Fused.of(problem)
    members, shapes = numbered(fused, problem.inputs), [spec.shape for spec in specs_within(fused, problem.inputs)]
    loops = {(shapes[inputs[0]], op.axes) for (op, inputs), _ in members if isinstance(op, REDUCTIONS)}
    if len(loops) != 1:
        return None
    staging = Staging(*loops.pop(), stages={}, points={})
    stages, points, own_point = staging.stages, staging.points, counters_of(staging.shape)
    written = set(fused.outputs)  # These, and what follows from them, are known only within the row.
    for (op, inputs), outputs in members:
        known = [number for number in inputs if number in stages]
        if known or not written.isdisjoint(inputs):
            if not _keeps_rows(op, shapes[inputs[0]]):
                return None
            written.update(outputs)
        stage = max(map(stages.__getitem__, known)) if known else 0
        point: At | None
        if isinstance(op, REDUCTIONS):
            if known and points[known[0]] != own_point:
                return None
            stage, point = stage + 1, row_of(own_point, staging.reduced)
        elif not known:
            continue
        else:
            operands = tuple([(points[n], shapes[n]) for n in known])
            if (point := _forwards(op, operands, shapes[outputs[0]], staging.shape, staging.reduced)) is None:
                return None
        for number in outputs:
            stages[number], points[number] = stage, point

    # An output that needs no reduction, such as a residual sum before a norm, is written where it is read.
    for (op, inputs), outputs in reversed(members):
        for number in inputs:
            if isinstance(op, REDUCTIONS):
                points.setdefault(number, own_point)
            elif outputs[0] in points and number not in points and _keeps_rows(op, shapes[number]):
                shape, operand_shape = shapes[outputs[0]], shapes[number]
                if math.prod(operand_shape) == math.prod(shape) == math.prod(staging.shape):
                    points[number] = _backwards(op, points[outputs[0]], shape, operand_shape)
    points.update({n: own_point for n in fused.outputs if n not in points and shapes[n] == staging.shape})
    writable = all(number in points and not _splits_row(points[number], staging) for number in fused.outputs)
    return staging if writable else None


def row_of(at: At, reduced: Sequence[int]) -> At:
    """Return where the result for the row of a point lies, in a tensor whose reduced axes have size 1."""
    return tuple(ZERO if axis in reduced else index for axis, index in enumerate(at))


def _keeps_rows(op: Operation, operand_shape: Shape) -> bool:
    """Return whether a row can be followed through an op."""
    if isinstance(op, _KEEPING_ROWS):
        return True
    return isinstance(op, Slice) and op.ranges == tuple(map(range, operand_shape))  # `top[:, None]` makes one.


def _row_counters(loop: Shape, reduced: tuple[int, ...]) -> frozenset[str]:
    own_point = counters_of(loop)
    return frozenset[str]().union(*(own_point[axis].counters for axis in reduced))


def _splits_row(at: At, staging: Staging) -> bool:
    """Return whether a reshape has cut a row into several axes, after which its cells are seldom neighbours."""
    digits = [atom for index in at for atom, _ in index.terms if isinstance(atom, Digit)]
    return any(digit.base.counters & _row_counters(staging.shape, staging.reduced) for digit in digits)


def _forwards(
    op: Operation, operands: tuple[tuple[At, Shape], ...], shape: Shape, loop: Shape, reduced: tuple[int, ...]
) -> At | None:
    """Return the element of an op's output that these elements of its operands give, if there is just one."""
    if isinstance(op, Reshape):
        return reshaped(*operands[0], shape)
    if isinstance(op, Transpose):
        return tuple(operands[0][0][axis] for axis in op.axes)
    return _broadcast_to(operands, shape, loop, reduced)


@functools.lru_cache(maxsize=1024)
def _broadcast_to(
    operands: tuple[tuple[At, Shape], ...], shape: Shape, loop: Shape, reduced: tuple[int, ...]
) -> At | None:
    """Return the element of a shape that these elements of operands are broadcast to, if there is just one."""
    found = {axis: ZERO for axis, size in enumerate(shape) if size == 1}
    for at, operand_shape in operands:
        for axis, (index, size) in enumerate(zip(at, operand_shape, strict=True), len(shape) - len(at)):
            if size > 1 and found.setdefault(axis, index) != index:
                return None
    if math.prod(shape[axis] for axis in found) > max(math.prod(operand_shape) for _, operand_shape in operands):
        return None  # The operands are broadcast across each other, as in `m[:, None] - m`, and so pair different rows.
    spread = [axis for axis in range(len(shape)) if axis not in found]
    if not spread:
        return tuple(found[axis] for axis in range(len(shape)))

    # A row's result may be broadcast along the row, and along nothing else.
    own_point, along = counters_of(loop), [axis for axis in reduced if loop[axis] > 1]
    fits = [shape[axis] for axis in spread] == [loop[axis] for axis in along]
    if not fits or any(index.counters & _row_counters(loop, reduced) for index in found.values()):
        return None
    found.update(zip(spread, (own_point[axis] for axis in along), strict=True))
    point = tuple(found[axis] for axis in range(len(shape)))
    return point if shape != loop or point == own_point else None


def _backwards(op: Operation, at: At, shape: Shape, operand_shape: Shape) -> At:
    """Return the element that an op reads, for its own element `at`, of an operand as large as its output."""
    if isinstance(op, Transpose):
        return tuple(at[op.axes.index(axis)] for axis in range(len(at)))
    return reshaped(at, shape, operand_shape)
