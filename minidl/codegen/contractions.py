"""Convolutions and matrix products as plain nests: right for every shape and type, and fast only when small."""

from minidl.codegen.elements import undo_stride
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
    (stride, padding, dilation, groups), (x, w, y) = op.geometry, op.shapes(*problem.inputs)
    outputs_per_group, zero = w[0] // groups, expr.const(0, result.dtype)

    def image_cell(sample: Index, output: At, tap: At) -> tuple[Expr, Expr]:
        """What the filter's element `tap` meets at a row and column of the output."""
        cell = [output[n] * stride[n] + tap[2 + n] * dilation[n] - padding[n][0] for n in (0, 1)]
        valid = both(within(cell[0], x[2]), within(cell[1], x[3]))
        channel = tap[1] + (tap[0] // outputs_per_group * w[1] if groups > 1 else 0)
        return _read(problem, 0, (sample, channel, *cell), valid), valid

    def filter_gradient(at: At) -> list[Result]:
        value, valid = image_cell(at[4], at[5:], at[:4])
        return [Result("sum", (0,), select(valid, value, 0) * _read(problem, 1, (at[4], at[0], *at[5:])))]

    def forward(at: At, turn: Index) -> Expr:
        tap = (at[1], turn % w[1], turn // (w[1] * w[3]), turn.digit(w[1], w[3]))
        value, valid = image_cell(at[0], at[2:], tap)
        return select(valid, value, 0) * _read(problem, 1, tap)

    def data_gradient(at: At, turn: Index) -> Expr:
        output = turn % outputs_per_group + (at[1] // w[1] * outputs_per_group if groups > 1 else 0)
        tap = (output, at[1] % w[1], turn // (outputs_per_group * w[3]), turn.digit(outputs_per_group, w[3]))
        (row, in_rows), (column, in_columns) = (
            undo_stride(at[2 + n] + padding[n][0] - tap[2 + n] * dilation[n], stride[n], y[2 + n]) for n in (0, 1)
        )
        valid = both(in_rows, in_columns)
        return select(valid, _read(problem, 0, (at[0], output, row, column), valid), 0) * _read(problem, 1, tap)

    if isinstance(op, ConvBackwardFilter):
        return Nest((*w, y[0], *y[2:]), (4, 5, 6, *result.order), (4, 5, 6), filter_gradient)
    term, channels = (forward, w[1]) if isinstance(op, ConvForward) else (data_gradient, outputs_per_group)

    def body(at: At) -> list[Result]:
        (total,) = loop(channels * w[2] * w[3], (zero,), lambda turn, total: (total + term(at, turn),))
        return [Result("store", (0,), total, at)]

    return Nest(result.shape, result.order, None, body)
