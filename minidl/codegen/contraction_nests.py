"""Convolutions and matrix products as plain nests: right for every shape and type, and fast only when small."""

import functools
import math
from collections.abc import Callable

from minidl.codegen.contraction import Contraction, Formula
from minidl.codegen.elements import Read, undo_stride
from minidl.codegen.index import At, Index, digits, ravel
from minidl.codegen.matrices import Gemm
from minidl.codegen.nest import Nest, Result
from minidl.codegen.scalars import TRUE, UNROLLED_ITERATIONS, as_stored, both, load, loop, select, within
from minidl.codegen.stages import row_of
from minidl.ir import expr
from minidl.ir.dtypes import widened
from minidl.ir.expr import Expr
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec
from minidl.ops.convolution import ConvBackwardFilter, ConvForward, Convolve
from minidl.ops.products import Matmul

# Under a reduction each point adds up its terms one after another, and a GPU has few points running at once.
MOST_SERIAL_TERMS, MOST_SERIAL_MULTIPLICATIONS = 64, 2**14


def is_small_product(problem: Problem, multiplications: int) -> bool:
    """Whether a problem is a matrix product of at most this size, with an epilogue that a nest runs well."""
    core, op = problem.core, problem.op
    if not isinstance(core.op, Matmul):
        return False
    if isinstance(op, Contraction) and op.reduces:
        return Gemm.of(core).inner <= MOST_SERIAL_TERMS and core.operations <= 2 * MOST_SERIAL_MULTIPLICATIONS
    return core.operations <= 2 * multiplications


def contraction_nest(problem: Problem) -> Nest:
    """Return the nest of a matrix product, a convolution, or any Contraction of one."""
    op, core = problem.op, problem.core

    def read(position: int, at: At, valid: Expr = TRUE) -> Expr:
        operand = core.inputs[position]
        if isinstance(op, Contraction) and (prologue := op.prologues[position]):
            return _evaluate(prologue, problem, operand, at, valid)
        return load(position, operand, ravel(at, operand.strides), valid)

    nest = _matmul_nest(core, read) if isinstance(core.op, Matmul) else _convolution_nest(core, read)
    return _with_epilogue(nest, problem) if isinstance(op, Contraction) else nest


def _evaluate(
    formula: Formula, problem: Problem, domain: Spec, at: At, valid: Expr, result: Expr | None = None
) -> Expr:
    """Return a formula's value at a point of `domain`. An epilogue is given the core's result there."""
    values = {}
    for position in formula.arguments:
        spec = problem.inputs[position]
        if position == 0 and result is not None:
            values[expr.arg(0, result.dtype)] = result
        else:
            offset = ravel(at, spec.broadcast_strides(len(domain.shape)))
            values[expr.arg(position, spec.dtype)] = load(position, spec, offset, valid)
    return expr.substitute(formula.value, values)


def epilogue_results(problem: Problem, at: At, total: Expr) -> list[Result]:
    """Return what a Contraction does at one element of its core's result, whose sum is `total`."""
    op, (spec,) = problem.op, problem.core.outputs
    assert isinstance(op, Contraction)
    results: list[Result] = []
    for formula in op.epilogue:
        slot = results[-1].outputs[-1] + 1 if results else 0
        value = _evaluate(formula, problem, spec, at, TRUE, as_stored(total, spec.dtype))
        if (reduction := formula.reduction) is None:
            results.append(Result("store", (slot,), value, at))
        else:
            slots = (slot, slot + 1) if reduction.kind == "moments" else (slot,)
            term = value.cast(widened(problem.outputs[slot].dtype))
            results.append(Result(reduction.kind, slots, term, row_of(at, reduction.axes)))
    return results


def _with_epilogue(nest: Nest, problem: Problem) -> Nest:
    """Return a core's nest with the epilogue after it: in a stage of its own after a long sum, unless it reduces."""
    op, (spec,) = problem.op, problem.core.outputs
    assert isinstance(op, Contraction)
    summed = nest.shape[len(spec.shape) :]
    epilogue = functools.partial(epilogue_results, problem)

    def in_stages(at: At) -> list[Result]:
        (term,), total = nest.body(at), Expr("total", (), widened(spec.dtype), 0)
        stores = [store._replace(kind="row", stage=1) for store in epilogue(at[: len(spec.shape)], total)]
        return [Result("sum", (), term.value, (), 0, (total,)), *stores]

    def in_one_stage(at: At) -> list[Result]:
        if not summed:
            return epilogue(at, nest.body(at)[0].value)
        return epilogue(at, _sum(math.prod(summed), spec, lambda n: nest.body((*at, *digits(n, summed)))[0].value))

    if math.prod(summed) > UNROLLED_ITERATIONS and not op.reduces:
        return nest._replace(body=in_stages, staged=True)
    reduced = next((formula.reduction.axes for formula in op.epilogue if formula.reduction), None)
    return Nest(spec.shape, spec.order, reduced, in_one_stage)


def _sum(count: int, result: Spec, term: Callable[[Index], Expr]) -> Expr:
    """Return the sum of `count` terms, as a loop within one point of a nest."""
    return loop(count, (expr.const(0, result.dtype),), lambda number, total: (total + term(number),))[0]


def _matmul_nest(problem: Problem, read: Read) -> Nest:
    (y,), gemm = problem.outputs, Gemm.of(problem)

    def body(at: At) -> list[Result]:
        *stack, row, column, inner = at
        a, b = read(0, (*stack, row, inner)), read(1, (*stack, inner, column))
        return [Result("sum", (0,), a * b, at[:-1])]

    # The innermost loop follows the memory of the operand that changes along the result's innermost axis.
    summed = len(y.shape)
    along_inner = gemm.b.down == 1 and (gemm.columns > 1 or gemm.a.across == 1)
    return Nest((*y.shape, gemm.inner), (*y.order, summed) if along_inner else (summed, *y.order), (summed,), body)


def _convolution_nest(problem: Problem, read: Read) -> Nest:
    op, (result,) = problem.op, problem.outputs
    assert isinstance(op, Convolve)
    (stride, _, dilation, groups), before = op.geometry, op.geometry.before
    (x, w, y), axes = op.shapes(*problem.inputs), range(op.geometry.rank)
    outputs_per_group = w[0] // groups

    def input_cell(sample: Index, output: At, tap: At) -> Expr:
        """Return what the filter's element `tap` meets at a position of the output, which is 0 in the padding."""
        cell = [output[n] * stride[n] + tap[2 + n] * dilation[n] - before[n] for n in axes]
        valid = functools.reduce(both, map(within, cell, x[2:]))
        channel = tap[1] + (tap[0] // outputs_per_group * w[1] if groups > 1 else 0)
        return select(valid, read(0, (sample, channel, *cell), valid), 0)

    def filter_gradient(at: At) -> list[Result]:
        tap, sample, output = at[: len(w)], at[len(w)], at[len(w) + 1 :]
        return [Result("sum", (0,), input_cell(sample, output, tap) * read(1, (sample, tap[0], *output)), tap)]

    def forward(at: At, cell: At, channel: Index) -> Expr:
        tap = (at[1], channel, *cell)
        return input_cell(at[0], at[2:], tap) * read(1, tap)

    def data_gradient(at: At, cell: At, channel: Index) -> Expr:
        output = channel + (at[1] // w[1] * outputs_per_group if groups > 1 else 0)
        found = [undo_stride(at[2 + n] + before[n] - cell[n] * dilation[n], stride[n], y[2 + n]) for n in axes]
        valid = functools.reduce(both, (exists for _, exists in found))
        gradient = read(0, (at[0], output, *(index for index, _ in found)), valid)
        return select(valid, gradient, 0) * read(1, (output, at[1] % w[1], *cell))

    if isinstance(op, ConvBackwardFilter):
        shape = (*w, y[0], *y[2:])
        summed = tuple(range(len(w), len(shape)))
        return Nest(shape, (*summed, *result.order), summed, filter_gradient)
    term, channels = (forward, w[1]) if isinstance(op, ConvForward) else (data_gradient, outputs_per_group)

    def body(at: At) -> list[Result]:
        def numbered(position: Index) -> Expr:
            *cell, channel = digits(position, (*w[2:], channels))
            return term(at, tuple(cell), channel)

        return [Result("store", (0,), _sum(channels * math.prod(w[2:]), result, numbered), at)]

    return Nest(result.shape, result.order, None, body)
