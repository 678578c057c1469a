"""Matrix products, and products of 16-bit floats, by way of the kernels that exist for other problems.

NumPy's BLAS is left alone: its threads spin for many milliseconds after each call, on the cores that ours need.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

from minidl.core.device import Buffer, Launch, in_order
from minidl.core.elementwise import Elementwise
from minidl.devices.base import HostDevice
from minidl.devices.cpu.generated import Generated
from minidl.ir import expr
from minidl.ir.dtypes import FLOAT32, HALVES
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec
from minidl.ops.convolution import ConvForward, Geometry
from minidl.ops.products import Matmul
from minidl.tuning.solver import Candidate, Context, Solver

SMALL_PRODUCT = 2**16  # multiplications for one matrix
FEW_ROWS = 2


class SmallProducts(Generated):
    """A plain nest, where packing an operand would cost more than it saves."""

    ops = (Matmul,)

    def suits(self, problem: Problem, context: Context) -> bool:
        assert isinstance(problem.op, Matmul)
        sizes, both = problem.op.sizes(*problem.inputs), problem.op.transpose_a and problem.op.transpose_b
        return both or math.prod(sizes) <= SMALL_PRODUCT or min(sizes) <= FEW_ROWS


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


class MatrixProducts(_Delegating):
    """Each way of transposing the operands is one direction of a 1×1 convolution, whose pixels are the rows."""

    ops = (Matmul,)

    def suits(self, problem: Problem, context: Context) -> bool:
        return problem.op != Matmul(True, True) and problem.inputs[0].dtype not in HALVES

    def related(self, problem: Problem) -> Problem:
        op, dtype = problem.op, problem.inputs[0].dtype
        assert isinstance(op, Matmul)
        rows, inner, columns = op.sizes(*problem.inputs)
        pixels, outputs = (inner, rows) if op.transpose_a else (rows, columns if op.transpose_b else inner)
        channels, forward = inner if op.transpose_b else columns, ConvForward(Geometry())
        specs = Spec((pixels, channels, 1, 1), dtype), Spec((outputs, channels, 1, 1), dtype)
        return Problem(forward, specs) if op.transpose_b else forward.backward_problems(*specs)[op.transpose_a]

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        related, stack, launches = self.related(problem), math.prod(problem.inputs[0].shape[:-2]), []
        sizes = [spec.nbytes // stack for spec in (*problem.inputs, *problem.outputs)]
        for n in range(stack):
            a, b, y = (whole.part(n * size, size) for whole, size in zip((*inputs, *outputs), sizes, strict=True))
            operands = [b, a] if related.op.direction == "backward_filter" else [a, b]
            launches.append(self.inner.bind(related, context, candidate, operands, [y], workspace))
        return in_order(launches)


class Widened(_Delegating):
    """The product of float32 copies, which are workspace."""

    def __init__(self, inner: Solver, generated: Generated) -> None:
        self.inner, self.generated, self.ops = inner, generated, inner.ops

    def suits(self, problem: Problem, context: Context) -> bool:
        return problem.inputs[0].dtype in HALVES and self.inner.suits(self.related(problem), context)

    def related(self, problem: Problem) -> Problem:
        return problem._replace(inputs=tuple(spec._replace(dtype=FLOAT32) for spec in problem.inputs))

    def _offsets(self, problem: Problem) -> list[int]:
        """Of each copy, and then of the inner solver's workspace."""
        line = HostDevice.ALIGNMENT
        sizes = (-(-spec.size * FLOAT32.itemsize // line) * line for spec in (*problem.inputs, *problem.outputs))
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

        def conversion(source: Buffer, target: Buffer, spec: Spec, narrowing: bool = False) -> Launch:
            old, new = (FLOAT32, spec.dtype) if narrowing else (spec.dtype, FLOAT32)
            copy = Problem(Elementwise(expr.arg(0, old), new), (Spec((spec.size,), old),))
            return self.generated.bind(copy, context, candidate, [source], [target], rest)

        own = candidate._replace(workspace_bytes=rest.nbytes)
        product = self.inner.bind(self.related(problem), context, own, copies, [result], rest)
        widening = map(conversion, inputs, copies, problem.inputs)
        return in_order([*widening, product, conversion(result, outputs[0], problem.outputs[0], narrowing=True)])
