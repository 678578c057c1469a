"""Whether a fused subgraph can run row by row, with later stages reading the reductions of earlier ones.

A row is all the points of a loop that share one result of its reductions. A kernel that works on one row knows that
row's results and no others. So each value that depends on a reduction is followed forwards, through elementwise ops,
broadcasts, reshapes and transposes, to the one element of it that a point of the loop can compute.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from minidl.codegen.fused import REDUCTIONS, Fused, numbered, specs_within
from minidl.codegen.index import ZERO, At, Digit, counters_of, reshaped
from minidl.core.elementwise import Elementwise
from minidl.core.movement import Broadcast, Reshape, Slice, Transpose
from minidl.ir.operation import Operation, Problem
from minidl.ir.spec import Shape

_KEEPING_ROWS = (Elementwise, *REDUCTIONS, Broadcast, Reshape, Transpose)
_Name = TypeVar("_Name")  # Of a value: its number in a fused op, or the Value itself in a graph.


class Staging(NamedTuple, Generic[_Name]):
    """How the values of a staged subgraph lie in its loop."""

    shape: Shape
    reduced: tuple[int, ...]
    # The first stage that knows each value that depends on a reduction. All other values are known in stage 0.
    stages: dict[_Name, int]
    # The element of each such value, and of each output, that the point `counters_of(shape)` computes.
    points: dict[_Name, At]


@functools.lru_cache(maxsize=1024)
def staging_of(problem: Problem) -> Staging[int] | None:
    """Return the `staging_among` the members of a fused op."""
    fused = Fused.of(problem)
    members = [(op, inputs, outputs) for (op, inputs), outputs in numbered(fused, problem.inputs)]
    shapes = {number: spec.shape for number, spec in enumerate(specs_within(fused, problem.inputs))}
    return staging_among(members, shapes, fused.outputs)


def staging_among(
    members: Sequence[tuple[Operation, Sequence[_Name], Sequence[_Name]]],
    shapes: Mapping[_Name, Shape],
    results: Sequence[_Name],
) -> Staging[_Name] | None:
    """Return how a subgraph with reductions runs row by row, or None if a row would need another row's results.

    Each member is an op with its inputs and its outputs.
    """
    loops = {(shapes[inputs[0]], op.axes) for op, inputs, _ in members if isinstance(op, REDUCTIONS)}
    if len(loops) != 1:
        return None
    (loop, reduced), stages, points = loops.pop(), dict[_Name, int](), dict[_Name, At]()
    own_point = counters_of(loop)
    own_row, written = row_of(own_point, reduced), set(results)  # What follows from those is known only within the row.
    for op, inputs, outputs in members:
        known = [name for name in inputs if name in stages]
        if known or not written.isdisjoint(inputs):
            if not _keeps_rows(op, shapes[inputs[0]]):
                return None
            written.update(outputs)
        stage = max(map(stages.__getitem__, known)) if known else 0
        point: At | None
        if isinstance(op, REDUCTIONS):
            if known and points[known[0]] != own_point:
                return None
            stage, point = stage + 1, own_row
        elif not known:
            continue
        else:
            operands = tuple([(points[name], shapes[name]) for name in known])
            if (point := _forwards(op, operands, shapes[outputs[0]], loop, reduced)) is None:
                return None
        for name in outputs:
            stages[name], points[name] = stage, point

    # An output that needs no reduction, such as a residual sum before a norm, is written where it is read.
    for op, inputs, outputs in reversed(members) if set(results) - stages.keys() else ():
        for name in inputs:
            if isinstance(op, REDUCTIONS):
                points.setdefault(name, own_point)
            elif outputs[0] in points and name not in points and _keeps_rows(op, shapes[name]):
                shape, operand_shape = shapes[outputs[0]], shapes[name]
                if math.prod(operand_shape) == math.prod(shape) == math.prod(loop):
                    points[name] = _backwards(op, points[outputs[0]], shape, operand_shape)
    points.update({name: own_point for name in results if name not in points and shapes[name] == loop})
    writable = all(name in points and not _splits_row(points[name], loop, reduced) for name in results)
    return Staging(loop, reduced, stages, points) if writable else None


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


def _splits_row(at: At, loop: Shape, reduced: tuple[int, ...]) -> bool:
    """Return whether a reshape has cut a row into several axes, after which its cells are seldom neighbours."""
    digits = [atom for index in at for atom, _ in index.terms if isinstance(atom, Digit)]
    return any(digit.base.counters & _row_counters(loop, reduced) for digit in digits)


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
    return at if shape == operand_shape else reshaped(at, shape, operand_shape)
