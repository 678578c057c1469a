"""Contraction: a matrix product or a convolution, fused with the work before and after it."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

from minidl.core.reductions import Moments, Reduce
from minidl.ir import expr
from minidl.ir.dtypes import DType
from minidl.ir.expr import Expr
from minidl.ir.operation import Operation, Problem
from minidl.ir.spec import Spec


class Formula(NamedTuple):
    """An elementwise function of a Contraction's inputs, with every rounding of the ops that it replaced."""

    value: Expr  # Its argument n is the Contraction's input n, broadcast.
    dtype: DType
    reduction: Reduce | Moments | None = None  # In an epilogue, what is stored may be a reduction of the values.

    @property
    def arguments(self) -> tuple[int, ...]:
        return expr.compact(self.value)[1]


@dataclass(frozen=True)
class Contraction(Operation):
    """A matrix product or a convolution, its `core`, with elementwise work on its operands and a nest over its result.

    Inputs 0 and 1 have the shapes and layouts of the core's operands, and any others are read by the formulas. An
    operand's prologue, if it has one, gives the values that the core multiplies. The epilogue has a formula for each
    output, or for the two of a `Moments`. In those, argument 0 stands for the core's result, rounded to its dtype.
    Outputs that are not reductions lie as that result does, and all reductions are along the same axes.
    """

    contraction = True
    takes_views = True
    core: Operation
    prologues: tuple[Formula | None, Formula | None]
    epilogue: tuple[Formula, ...]
    folded: bool = False  # Whether this is a convolution for inference, with a constant filter and a constant bias.

    @property
    def name(self) -> str:
        before = [formula.value for formula in self.prologues if formula]
        after = [formula.value for formula in self.epilogue]
        steps = [*_primitives(before, casts=True), self.core.name, *_primitives(after)]
        steps += dict.fromkeys(formula.reduction.name for formula in self.epilogue if formula.reduction)
        return "+".join(steps[:6]) + ("+…" if steps[6:] else "")

    @property
    def family(self) -> str:  # type: ignore[override]
        return self.core.family

    @property
    def direction(self) -> str | None:  # type: ignore[override]
        return self.core.direction

    @property
    def reduces(self) -> bool:
        return any(formula.reduction for formula in self.epilogue)

    def core_problem(self, *inputs: Spec) -> Problem:
        pairs = zip(inputs, self.prologues, strict=False)
        return Problem(self.core, tuple(x._replace(dtype=prologue.dtype) if prologue else x for x, prologue in pairs))

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        (result,), outputs = self.core_problem(*inputs).outputs, list[Spec]()
        for formula in self.epilogue:
            values = result._replace(dtype=formula.dtype)
            outputs += formula.reduction.infer(values) if formula.reduction else [values]
        return tuple(outputs)

    def operations(self, *inputs: Spec) -> int:
        return self.core_problem(*inputs).operations


def _primitives(values: list[Expr], casts: bool = False) -> list[str]:
    return list(dict.fromkeys(node.op for node in expr.walk(values) if node.args and (casts or node.op != "cast")))


def no_epilogue(dtype: DType) -> tuple[Formula]:
    """Return the epilogue that stores the core's result as it is."""
    return (Formula(expr.arg(0, dtype), dtype),)


class StandardEpilogue(NamedTuple):
    """The epilogue that libraries know: a bias for each channel or column, then a residual, then ReLU.

    Each of the three is optional. The bias and the residual are the inputs after the operands, in that order.
    """

    bias: bool = False
    residual: bool = False
    relu: bool = False

    def attached_to(self, core: Problem, bias_dtype: DType | None = None, folded: bool = False) -> Problem:
        """Return the problem of a product or a convolution with this epilogue."""
        (result,), inputs = core.outputs, list(core.inputs)
        if self.bias:
            axis = _channel_axis(core)
            shape = tuple(size if each == axis else 1 for each, size in enumerate(result.shape))
            inputs.append(Spec(shape, bias_dtype or result.dtype))
        if self.residual:
            inputs.append(result)
        value = expr.arg(0, result.dtype)
        for position, spec in enumerate(inputs[2:], 2):
            value = (value + expr.arg(position, spec.dtype)).cast(result.dtype)
        epilogue = (Formula(expr.call("relu", value) if self.relu else value, result.dtype),)
        return Problem(Contraction(core.op, (None, None), epilogue, folded), tuple(inputs))


def _channel_axis(core: Problem) -> int:
    return 1 if core.op.family == "conv" else len(core.outputs[0].shape) - 1


def _standard_steps(problem: Problem) -> dict[Expr, StandardEpilogue]:
    """Return each part of the epilogue that is a standard one by itself, the longest last."""
    assert isinstance(problem.op, Contraction)
    core = problem.core
    (result,), axis = core.outputs, _channel_axis(core)
    bias_strides = tuple(int(each == axis and size > 1) for each, size in enumerate(result.shape))
    steps = {expr.arg(0, result.dtype): StandardEpilogue()}
    for node in expr.walk(formula.value for formula in problem.op.epilogue):
        earlier = next((operand for operand in node.args if operand in steps), None)
        if earlier is None:
            continue
        form = steps[earlier]
        if node.op == "cast" and node.value == result.dtype:
            steps[node] = form
        elif node.op == "relu":
            steps[node] = form._replace(relu=True)
        elif node.op == "add" and not (form.residual or form.relu):
            term = node.args[node.args[0] is earlier]
            if term.op != "arg" or term.value != 2 + form.bias:
                continue
            spec = problem.inputs[term.value]
            is_vector = spec.broadcast_strides(len(result.shape)) == bias_strides and not spec.offset
            if not form.bias and is_vector and spec.dtype in (result.dtype, node.dtype):
                steps[node] = form._replace(bias=True)
            elif spec == result:
                steps[node] = form._replace(residual=True)
    return steps


@functools.lru_cache(maxsize=4096)
def standard_epilogue(problem: Problem) -> StandardEpilogue | None:
    """Return all that a problem does besides its core, or None if that is more than libraries know."""
    op = problem.op
    if not isinstance(op, Contraction):
        return StandardEpilogue()
    first, *others = op.epilogue
    if any(op.prologues) or others or first.reduction or first.dtype != problem.inputs[0].dtype:
        return None
    return _standard_steps(problem).get(first.value)


def standard_part(problem: Problem) -> Problem:
    """Return a Contraction's core with as much of its epilogue as is standard."""
    assert isinstance(problem.op, Contraction)
    core, form = problem.core, max(_standard_steps(problem).values(), key=sum)
    if not any(form):
        return core
    return form.attached_to(core, problem.inputs[2].dtype if form.bias else None, problem.op.folded)
