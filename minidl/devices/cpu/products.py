"""Matrix products, and products of 16-bit floats, by way of the kernels that exist for other problems.

NumPy's BLAS is left alone: its threads spin for many milliseconds after each call, on the cores that ours need.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from minidl.codegen.contraction import Contraction, Formula
from minidl.codegen.contraction_nests import is_small_product
from minidl.codegen.matrices import Gemm
from minidl.core.device import Buffer, Launch, in_order
from minidl.core.elementwise import Elementwise
from minidl.devices.cpu.generated import Generated
from minidl.devices.cpu.isa import LINE
from minidl.devices.cpu.tiled_products import reads_large_operand_once
from minidl.ir import expr
from minidl.ir.dtypes import FLOAT32, HALVES, widened
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec
from minidl.ops.convolution import ConvForward, Geometry
from minidl.ops.products import Matmul
from minidl.support.sizes import round_up
from minidl.tuning.solver import Candidate, Context, Solver

SMALL_PRODUCT = 2**16  # Multiplications, in the whole stack.
SMALL_MATRICES = 2**6  # Multiplications, for one matrix of a stack of any length.
FEW_ROWS = 2
LARGE_PRODUCT = 2**29  # Operations. From here on, packing an operand once for all tasks gains a sixth or more.


class SmallProducts(Generated):
    """A plain nest, where packing an operand would cost more than it saves."""

    ops = (Matmul, Contraction)

    def suits(self, problem: Problem, context: Context) -> bool:
        if not isinstance(problem.core.op, Matmul):
            return False
        gemm = Gemm.of(problem.core)
        thin = min(gemm.rows, gemm.inner, gemm.columns) <= FEW_ROWS
        # With open sizes the tiles' kernel is there already, and one more would not repay compiling it.
        most = max(SMALL_PRODUCT * context.fixed_sizes, gemm.matrices * SMALL_MATRICES)
        return is_small_product(problem, problem.operations if thin else most)


class _Delegating(Solver):
    """Has `inner` solve a related problem."""

    engine = "jit"

    def __init__(self, inner: Solver) -> None:
        self.inner = inner

    def related(self, problem: Problem) -> Problem:
        raise NotImplementedError

    def refusal(self, problem: Problem, context: Context) -> str | None:
        return self.inner.refusal(self.related(problem), context)

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        return self.inner.candidates(self.related(problem), context)

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        return self.inner.sources(self.related(problem), context, candidate)


def _direction(gemm: Gemm) -> str | None:
    """Return the direction of the 1×1 convolution that is this product, if its matrices lie as one's operands do."""
    rows, inner, columns = gemm.rows, gemm.inner, gemm.columns
    directions = {
        ((inner, 1), (1, inner)): "forward",
        ((inner, 1), (columns, 1)): "backward_data",
        ((1, rows), (columns, 1)): "backward_filter",
    }
    return None if gemm.stack or min(rows, inner, columns) == 1 else directions.get((gemm.a, gemm.b))


class MatrixProducts(_Delegating):
    """One product of dense matrices as a 1×1 convolution, whose pixels are the rows.

    All threads then share one packed operand, and a long inner axis is split among them.
    """

    ops = (Matmul, Contraction)

    def suits(self, problem: Problem, context: Context) -> bool:
        if not isinstance(problem.core.op, Matmul) or not _direction(gemm := Gemm.of(problem.core)):
            return False
        if not context.fixed_sizes and problem.operations < LARGE_PRODUCT:
            return False
        if (gemm.swapped and isinstance(problem.op, Contraction)) or reads_large_operand_once(gemm):
            return False
        related = self.related(problem)
        # A convolution's channels are in its kernel's code. With open sizes, odd ones may well be lengths.
        has_round_channels = all(spec.shape[1] % 8 == 0 for spec in (*related.core.inputs, *related.core.outputs))
        return (context.fixed_sizes or has_round_channels) and self.inner.suits(related, context)

    def related(self, problem: Problem) -> Problem:
        core, forward = problem.core, ConvForward(Geometry())
        gemm, direction = Gemm.of(core), _direction(Gemm.of(core))
        pixels, channels, outputs = {
            "forward": (gemm.rows, gemm.inner, gemm.columns),
            "backward_data": (gemm.rows, gemm.columns, gemm.inner),
            "backward_filter": (gemm.inner, gemm.columns, gemm.rows),
        }[str(direction)]
        specs = tuple(Spec.channels_last((count, channels, 1, 1), core.inputs[0].dtype) for count in (pixels, outputs))
        convolution = forward.in_direction(direction, *specs)
        if not isinstance(problem.op, Contraction):
            return convolution
        others = (_as_pixels(spec, core.outputs[0]) for spec in problem.inputs[2:])
        return Problem(dataclasses.replace(problem.op, core=convolution.op), (*convolution.inputs, *others))

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        related = self.related(problem)
        exchanged = Gemm.of(problem.core).swapped != (related.op.direction == "backward_filter")
        operands = [inputs[exchanged], inputs[not exchanged], *inputs[2:]]
        return self.inner.bind(related, context, candidate, operands, outputs, workspace)


def _as_pixels(operand: Spec, result: Spec) -> Spec:
    """Return an operand of a product's epilogue as one of a 1×1 convolution's."""
    shape, strides = (1, 1, *operand.shape)[-2:], operand.broadcast_strides(len(result.shape))[-2:]
    return Spec.strided((*shape, 1, 1), operand.dtype, (*strides, 1, 1), operand.offset)


class Widened(_Delegating):
    """The product of float32 copies, which are workspace. The passes that make them apply any prologues."""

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
