"""Any Contraction in NumPy: its prologues, its core and its epilogue, one after another."""

from collections.abc import Iterator, Sequence

from minidl.codegen.contraction import Contraction, Formula
from minidl.core.device import Buffer, Launch, in_order
from minidl.core.elementwise import Elementwise
from minidl.devices.base import host_buffer
from minidl.devices.reference.functions import NumpyFunctions
from minidl.devices.reference.solver import Located
from minidl.ir.operation import Operation, Problem
from minidl.ir.spec import Spec
from minidl.tuning.solver import Candidate, Context, Solver


def _temporary(spec: Spec) -> Located:
    return host_buffer(spec.nbytes), spec


class WithEpilogue(Solver):
    """Has another solver run the core. The values between the steps are NumPy's temporaries, and not workspace."""

    engine = "numpy"
    ops = (Contraction,)

    def __init__(self, plain: Solver) -> None:
        self.plain = plain

    def suits(self, problem: Problem, context: Context) -> bool:
        return isinstance(problem.core.op, self.plain.ops)

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        return self.plain.candidates(problem.core, context)

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        op, core, launches = problem.op, problem.core, list[Launch]()
        assert isinstance(op, Contraction)
        arguments = list(zip(inputs, problem.inputs, strict=True))
        targets = iter(zip(outputs, problem.outputs, strict=True))

        def evaluate(formula: Formula, sources: Sequence[Located], target: Located) -> Located:
            run(Elementwise(formula.value, formula.dtype), sources, [target])
            return target

        def run(step: Operation, sources: Sequence[Located], results: Sequence[Located]) -> None:
            launches.append(NumpyFunctions().launch(step, sources, results, workspace))

        operands = [
            evaluate(prologue, arguments, _temporary(spec))[0] if prologue else buffer
            for prologue, spec, buffer in zip(op.prologues, core.inputs, inputs, strict=False)
        ]
        result = _temporary(core.outputs[0])
        launches.append(self.plain.bind(core, context, candidate, operands, [result[0]], workspace))
        for formula in op.epilogue:
            spec = result[1]._replace(dtype=formula.dtype)
            values = evaluate(
                formula, [result, *arguments[1:]], _temporary(spec) if formula.reduction else next(targets)
            )
            if formula.reduction:
                run(formula.reduction, [values], [next(targets) for _ in formula.reduction.infer(spec)])
        return in_order(launches)
