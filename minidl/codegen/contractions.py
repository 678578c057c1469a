"""Convolutions and matrix products as plain nests: right for every shape and type, and fast only when small."""

import functools
import math

from minidl.codegen.elements import digits, undo_stride
from minidl.codegen.index import At, Index, ravel
from minidl.codegen.nest import Nest, Result
from minidl.codegen.scalars import TRUE, both, load, loop, select, within
from minidl.ir import expr
from minidl.ir.expr import Expr
from minidl.ir.operation import Problem
from minidl.ops.convolution import ConvBackwardFilter, ConvForward, Convolve
from minidl.ops.products import Matmul


def _read(problem: Problem, slot: int, at: At, valid: Expr = TRUE) -> Expr:
    spec = problem.inputs[slot]
    return load(slot, spec, ravel(at, spec.strides), valid)


def matmul_nest(problem: Problem) -> Nest:
    op = problem.op
    assert isinstance(op, Matmul)
    (y,), inner = problem.outputs, op.sizes(*problem.inputs)[1]

    def body(at: At) -> list[Result]:
        *stack, row, column, along = at
        a = _read(problem, 0, (*stack, along, row) if op.transpose_a else (*stack, row, along))
        b = _read(problem, 1, (*stack, column, along) if op.transpose_b else (*stack, along, column))
        return [Result("sum", (0,), a * b)]

    kept, summed = tuple(range(len(y.shape))), len(y.shape)
    return Nest((*y.shape, inner), (*kept, summed) if op.transpose_b else (summed, *kept), (summed,), body)


def convolution_nest(problem: Problem) -> Nest:
    op, (result,) = problem.op, problem.outputs
    assert isinstance(op, Convolve)
    (stride, _, dilation, groups), before = op.geometry, op.geometry.before
    (x, w, y), axes = op.shapes(*problem.inputs), range(op.geometry.rank)
    outputs_per_group, zero = w[0] // groups, expr.const(0, result.dtype)

    def input_cell(sample: Index, output: At, tap: At) -> Expr:
        """Return what the filter's element `tap` meets at a position of the output, which is 0 in the padding."""
        cell = [output[n] * stride[n] + tap[2 + n] * dilation[n] - before[n] for n in axes]
        valid = functools.reduce(both, map(within, cell, x[2:]))
        channel = tap[1] + (tap[0] // outputs_per_group * w[1] if groups > 1 else 0)
        return select(valid, _read(problem, 0, (sample, channel, *cell), valid), 0)

    def filter_gradient(at: At) -> list[Result]:
        tap, sample, output = at[: len(w)], at[len(w)], at[len(w) + 1 :]
        return [Result("sum", (0,), input_cell(sample, output, tap) * _read(problem, 1, (sample, tap[0], *output)))]

    def forward(at: At, cell: At, channel: Index) -> Expr:
        tap = (at[1], channel, *cell)
        return input_cell(at[0], at[2:], tap) * _read(problem, 1, tap)

    def data_gradient(at: At, cell: At, channel: Index) -> Expr:
        output = channel + (at[1] // w[1] * outputs_per_group if groups > 1 else 0)
        found = [undo_stride(at[2 + n] + before[n] - cell[n] * dilation[n], stride[n], y[2 + n]) for n in axes]
        valid = functools.reduce(both, (exists for _, exists in found))
        gradient = _read(problem, 0, (at[0], output, *(index for index, _ in found)), valid)
        return select(valid, gradient, 0) * _read(problem, 1, (output, at[1] % w[1], *cell))

    if isinstance(op, ConvBackwardFilter):
        shape = (*w, y[0], *y[2:])
        summed = tuple(range(len(w), len(shape)))
        return Nest(shape, (*summed, *result.order), summed, filter_gradient)
    term, channels = (forward, w[1]) if isinstance(op, ConvForward) else (data_gradient, outputs_per_group)

    def body(at: At) -> list[Result]:
        def step(position: Index, total: Expr) -> tuple[Expr]:
            *cell, channel = digits(position, (*w[2:], channels))
            return (total + term(at, tuple(cell), channel),)

        (total,) = loop(channels * math.prod(w[2:]), (zero,), step)
        return [Result("store", (0,), total, at)]

    return Nest(result.shape, result.order, None, body)
