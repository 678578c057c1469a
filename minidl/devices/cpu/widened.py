"""Convolutions and large products of 16-bit floats, by way of the solvers for float32."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from minidl.codegen.contraction import Contraction, Formula
from minidl.core.device import Buffer, Launch, in_order
from minidl.core.elementwise import Elementwise
from minidl.devices.cpu.isa import LINE
from minidl.devices.cpu.nests.solver import Generated
from minidl.devices.cpu.solver import Delegating
from minidl.ir import expr
from minidl.ir.dtypes import FLOAT32, HALVES, widened
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec
from minidl.support.sizes import round_up
from minidl.tuning.solver import Candidate, Context, Solver


class Widened(Delegating):
    """Multiplies float32 copies, which are workspace. The passes that make them apply any prologues."""

    def __init__(self, inner: Solver, generated: Generated) -> None:
        self.inner, self.generated, self.ops = inner, generated, inner.ops

    def suits(self, problem: Problem, context: Context) -> bool:
        if problem.core.inputs[0].dtype not in HALVES or widened(problem.outputs[0].dtype) != FLOAT32:
            return False
        for operand, formula in zip(problem.inputs, _operand_formulas(problem), strict=False):
            sources = [problem.inputs[position] for position in formula.arguments]
            if not all(x == Spec((), x.dtype) or x._replace(dtype=operand.dtype) == operand for x in sources):
                return False
        return self.inner.suits(self.related(problem), context)

    def related(self, problem: Problem) -> Problem:
        op, operands = problem.op, (spec._replace(dtype=FLOAT32) for spec in problem.inputs[:2])
        if isinstance(op, Contraction):
            result = expr.arg(0, FLOAT32)
            rounding = {result: result.cast(problem.core.inputs[0].dtype)}
            first, *others = (each._replace(value=expr.substitute(each.value, rounding)) for each in op.epilogue)
            op = dataclasses.replace(op, prologues=(None, None), epilogue=(first._replace(dtype=FLOAT32), *others))
        return Problem(op, (*operands, *problem.inputs[2:]))

    def _offsets(self, problem: Problem) -> list[int]:
        """Return where the copies of the operands and the result start, and then the inner solver's workspace."""
        specs = (*problem.inputs[:2], problem.outputs[0])
        sizes = (round_up(spec.size * FLOAT32.itemsize, LINE) for spec in specs)
        return list(itertools.accumulate(sizes, initial=0))

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        for candidate in super().candidates(problem, context):
            yield candidate._replace(workspace_bytes=candidate.workspace_bytes + self._offsets(problem)[-1])

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        ends = itertools.pairwise([*self._offsets(problem), workspace.nbytes])
        *copies, result, rest = (workspace.part(start, end - start) for start, end in ends)

        def convert(op: Elementwise, specs: Sequence[Spec], sources: Sequence[Buffer], target: Buffer) -> Launch:
            flat = Problem(op, tuple(Spec((spec.size,), spec.dtype) for spec in specs))
            return self.generated.bind(flat, context, candidate, sources, [target], rest)

        launches = []
        for formula, copy in zip(_operand_formulas(problem), copies, strict=True):
            value, used = expr.compact(formula.value)
            specs, sources = [problem.inputs[n] for n in used], [inputs[n] for n in used]
            launches.append(convert(Elementwise(value, FLOAT32), specs, sources, copy))
        related, own = self.related(problem), candidate._replace(workspace_bytes=rest.nbytes)
        launches.append(self.inner.bind(related, context, own, [*copies, *inputs[2:]], [result, *outputs[1:]], rest))
        narrowing = Elementwise(expr.arg(0, FLOAT32), problem.outputs[0].dtype)
        return in_order([*launches, convert(narrowing, related.outputs[:1], [result], outputs[0])])


def _operand_formulas(problem: Problem) -> list[Formula]:
    prologues = problem.op.prologues if isinstance(problem.op, Contraction) else (None, None)
    operands = enumerate(zip(prologues, problem.inputs, strict=False))
    return [prologue or Formula(expr.arg(slot, spec.dtype), spec.dtype) for slot, (prologue, spec) in operands]
