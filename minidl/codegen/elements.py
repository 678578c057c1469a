"""For each op that a nest can hold: one element of its output, in terms of elements of its inputs."""

import functools
import math
from collections.abc import Sequence
from typing import Protocol

from minidl.codegen.index import ZERO, At, Index, digits, position_of, ravel, unravel
from minidl.codegen.scalars import FALSE, TRUE, below, both, clamped, divides, gather, loop, number, select, within
from minidl.core.elementwise import Elementwise
from minidl.core.fill import Arange, Fill
from minidl.core.movement import Broadcast, Concatenate, Reshape, Slice, Stored, Transpose, Unslice
from minidl.ir import expr
from minidl.ir.dtypes import FLOAT32, INT32, widened
from minidl.ir.expr import Expr
from minidl.ir.layout import matching_axes
from minidl.ir.operation import Operation
from minidl.ir.spec import Shape, Spec
from minidl.ops.gathering import Gather
from minidl.ops.pooling import (
    AtWinners,
    AveragePool,
    AveragePoolBackward,
    MaxPool,
    MaxPoolBackward,
    PoolBackward,
    Window,
)
from minidl.ops.random import Uniform
from minidl.ops.resampling import Resample, band_of
from minidl.support.sizes import ceil_div

Elements = tuple[Expr, ...]


class Read(Protocol):
    def __call__(self, position: int, at: At, valid: Expr = TRUE) -> Expr:
        """Return an input's element. Where `valid` is false, `at` may lie outside it and the result is anything."""


@functools.singledispatch
def element(op: Operation, at: At, read: Read, inputs: Sequence[Spec]) -> Elements:
    """Return each output's element at `at`, before it is rounded to the output's type."""
    raise NotImplementedError


def _broadcast_from(at: At, shape: Shape) -> At:
    if len(at) == len(shape) and min(shape, default=2) > 1:
        return at
    return tuple(index if size > 1 else ZERO for index, size in zip(at[len(at) - len(shape) :], shape, strict=True))


@element.register
def _elementwise(op: Elementwise, at: At, read: Read, inputs: Sequence[Spec]) -> Elements:
    operands = [node for node in expr.nodes_of(op.formula) if node.op == "arg"]
    values = {x: read(x.value, _broadcast_from(at, inputs[x.value].shape)) for x in operands}
    return (expr.substitute(op.formula, values),)


@element.register
def _fill(op: Fill, at: At, read: Read, inputs: Sequence[Spec]) -> Elements:
    return (op.constant,)


@element.register
def _arange(op: Arange, at: At, read: Read, inputs: Sequence[Spec]) -> Elements:
    return (number(at[0]),)


@element.register
def _uniform(op: Uniform, at: At, read: Read, inputs: Sequence[Spec]) -> Elements:
    return (Expr("philox", (read(0, ()), read(1, ()), number(position_of(at, op.shape))), FLOAT32),)


@element.register
def _broadcast(op: Broadcast, at: At, read: Read, inputs: Sequence[Spec]) -> Elements:
    return (read(0, _broadcast_from(at, inputs[0].shape)),)


@element.register
def _reshape(op: Reshape, at: At, read: Read, inputs: Sequence[Spec]) -> Elements:
    x = inputs[0]
    if x.is_dense and op.is_view(x):  # Going by memory order gives the same element, in a form that simplifies.
        source = unravel(ravel(at, op.infer(x)[0].strides), x.shape, x.order)
    else:
        source = dict.fromkeys(range(len(x.shape)), ZERO)
        for before, after in matching_axes(x.shape, op.shape):
            position = position_of(tuple(at[axis] for axis in after), tuple(op.shape[axis] for axis in after))
            source |= unravel(position, x.shape, before)
    return (read(0, tuple(source[axis] for axis in range(len(x.shape)))),)


@element.register
def _stored(op: Stored, at: At, read: Read, inputs: Sequence[Spec]) -> Elements:
    return (read(0, at),)


@element.register
def _transpose(op: Transpose, at: At, read: Read, inputs: Sequence[Spec]) -> Elements:
    return (read(0, tuple(at[op.axes.index(axis)] for axis in range(len(at)))),)


@element.register
def _slice(op: Slice, at: At, read: Read, inputs: Sequence[Spec]) -> Elements:
    return (read(0, tuple(index * taken.step + taken.start for index, taken in zip(at, op.ranges, strict=True))),)


def undo_stride(distance: Index, stride: int, count: int) -> tuple[Index, Expr]:
    """Return the number below `count` that, times the stride, gives this distance, and whether there is one."""
    return distance // stride, both(within(distance, (count - 1) * stride + 1), divides(stride, distance))


@element.register
def _unslice(op: Unslice, at: At, read: Read, inputs: Sequence[Spec]) -> Elements:
    found = [
        undo_stride((index - taken.start) * (1 if taken.step > 0 else -1), abs(taken.step), len(taken))
        for index, taken in zip(at, op.ranges, strict=True)
    ]
    valid = functools.reduce(both, (inside for _, inside in found), TRUE)
    value = read(0, tuple(index for index, _ in found), valid)
    return (select(valid, value, expr.const(0, value.dtype)),)


@element.register
def _concatenate(op: Concatenate, at: At, read: Read, inputs: Sequence[Spec]) -> Elements:
    def among(positions: range, start: int) -> Expr:
        """Return the element among some of the parts. It chooses by halves, to keep the expression shallow."""
        index = at[op.axis] - start
        if len(positions) == 1:
            valid = within(index, inputs[positions[0]].shape[op.axis])
            return read(positions[0], _with(at, op.axis, index), valid)
        left, right = positions[: len(positions) // 2], positions[len(positions) // 2 :]
        length = sum(inputs[position].shape[op.axis] for position in left)
        is_left = below(index, length)
        if is_left in (TRUE, FALSE):
            return among(left, start) if is_left is TRUE else among(right, start + length)
        return select(is_left, among(left, start), among(right, start + length))

    return (among(range(len(inputs)), 0),)


def _cell_of_window(window: Window, at: At, cell: Index, shape: Shape) -> tuple[At, Expr]:
    """Return where in the input a cell of the window at `at` lies, and whether that is inside it."""
    axes = zip(at[2:], window.stride, digits(cell, window.kernel), window.padding, strict=True)
    source = [index * stride + offset - pad for index, stride, offset, pad in axes]
    return (*at[:2], *source), functools.reduce(both, map(within, source, shape[2:]))


def _divisor(op: AveragePool | AveragePoolBackward, at: At, image: Shape) -> Expr:
    counts = []
    for index, size, kernel, stride, pad in zip(at[2:], image[2:], *op.window[:3], strict=True):
        start, margin = index * stride - pad, pad if op.count_include_pad else 0
        before = select(below(start, -margin), number(start * -1 - margin), 0)
        after = select(below(start, size + margin - kernel + 1), 0, number(start + (kernel - size - margin)))
        counts.append(kernel - before - after)
    return functools.reduce(Expr.__mul__, counts)


@element.register
def _max_pool(op: MaxPool, at: At, read: Read, inputs: Sequence[Spec]) -> Elements:
    def step(iteration: Index, best: Expr, winner: Expr) -> Elements:
        # The cells are visited backwards, so that the first of several equal ones is the last to win.
        cell = iteration * -1 + (op.window.cells - 1)
        source, valid = _cell_of_window(op.window, at, cell, inputs[0].shape)
        value = read(0, source, valid)
        wins = both(valid, (value >= best) | ~value.equals(value))
        return select(wins, value, best), select(wins, number(cell), winner)

    return loop(op.window.cells, (expr.const(-math.inf, inputs[0].dtype), expr.const(0, INT32)), step)


@element.register
def _at_winners(op: AtWinners, at: At, read: Read, inputs: Sequence[Spec]) -> Elements:
    def step(cell: Index, found: Expr) -> Elements:
        source, valid = _cell_of_window(op.window, at, cell, inputs[0].shape)
        return (select(both(valid, read(1, at).equals(number(cell))), read(0, source, valid), found),)

    return loop(op.window.cells, (expr.const(0, inputs[0].dtype),), step)


@element.register
def _average_pool(op: AveragePool, at: At, read: Read, inputs: Sequence[Spec]) -> Elements:
    def step(cell: Index, total: Expr) -> Elements:
        source, valid = _cell_of_window(op.window, at, cell, inputs[0].shape)
        return (total + select(valid, read(0, source, valid), 0),)

    (total,) = loop(op.window.cells, (expr.const(0, inputs[0].dtype),), step)
    return (total / _divisor(op, at, inputs[0].shape),)


def overlapping_windows(window: Window) -> tuple[int, ...]:
    """Return how many windows along each axis can hold one cell of the input."""
    return tuple(map(ceil_div, window.kernel, window.stride))


@element.register
def _pool_backward(op: PoolBackward, at: At, read: Read, inputs: Sequence[Spec]) -> Elements:
    window, overlaps = op.window, overlapping_windows(op.window)

    def step(iteration: Index, total: Expr) -> Elements:
        source, cell, valid = at[:2], ZERO, TRUE
        for n, back in enumerate(digits(iteration, overlaps)):
            padded = at[2 + n] + window.padding[n]
            index, offset = padded // window.stride[n] - back, padded % window.stride[n] + back * window.stride[n]
            valid = both(valid, both(within(index, inputs[0].shape[2 + n]), below(offset, window.kernel[n])))
            source, cell = (*source, index), cell * window.kernel[n] + offset
        gradient = read(0, source, valid)
        if isinstance(op, AveragePoolBackward):
            return (total + select(valid, gradient / _divisor(op, source, op.input_shape), 0),)
        assert isinstance(op, MaxPoolBackward)
        return (total + select(read(1, source, valid).equals(select(valid, number(cell), -1)), gradient, 0),)

    return loop(math.prod(overlaps), (expr.const(0, widened(inputs[0].dtype)),), step)


def _with(at: At, axis: int, index: Index) -> At:
    return (*at[:axis], index, *at[axis + 1 :])


@element.register
def _resample(op: Resample, at: At, read: Read, inputs: Sequence[Spec]) -> Elements:
    band = band_of(op.stencil)

    def step(tap: Index, total: Expr) -> Elements:
        source = band.first(at[op.axis]) + tap
        valid = within(source, op.stencil.inputs)
        value = read(0, _with(at, op.axis, source), valid)
        if band.common_weight is not None:
            return (total + select(valid, value * band.common_weight, 0),)
        weight = read(1, (at[op.axis], tap))
        return (total + select(weight.equals(0), 0, value * weight),)

    return loop(band.taps, (expr.const(0, inputs[0].dtype),), step)


@element.register
def _gather(op: Gather, at: At, read: Read, inputs: Sequence[Spec]) -> Elements:
    x, others = inputs[0], _broadcast_from(at, inputs[0].shape)
    offset = number(ravel([ZERO if axis in op.axes else index for axis, index in enumerate(others)], x.strides))
    for position, axis in enumerate(op.axes, 1):
        place = read(position, _broadcast_from(at, inputs[position].shape))
        offset += clamped(place, x.shape[axis]) * x.strides[axis]
    return (gather(read(0, (ZERO,) * len(at)), x, offset),)
