"""Running totals. A lane walks down each line, and holds floats in 64 bits, so that a long line loses no accuracy."""

from collections.abc import Iterator, Sequence

from minidl.core.device import Buffer, Launch
from minidl.devices.cpu import kernel_cache, threads
from minidl.devices.cpu.builder import Builder
from minidl.devices.cpu.isa import LINE, Isa
from minidl.devices.cpu.primitives import cast, primitive, stored_as
from minidl.ir.dtypes import FLOAT64, FLOATS, DType
from minidl.ir.operation import Problem
from minidl.ops.cumulative import Cumulative
from minidl.support.sizes import ceil_div, power_of_two_above
from minidl.tuning.solver import Candidate, Context, Solver

TASK_ELEMENTS = 2**14


def _source(isa: Isa, combine: str, dtype: DType, lanes: int) -> str:
    """Return the kernel, in which a task has some strips of `lanes` neighbouring lines."""
    b, held = Builder(isa), FLOAT64 if dtype in FLOATS else dtype
    x, y = (b.pointer(slot, stored_as(dtype)) for slot in range(2))
    length, inner, strips, task_strips = map(b.integer, range(2, 6))
    across = (inner + (lanes - 1)) // lanes
    with b.loop("strips", b.task * task_strips, b.minimum((b.task + 1) * task_strips, strips)) as strip:
        column = strip.index % across * lanes
        top, mask = strip.index // across * length * inner + column, inner - column if lanes > 1 else None
        first = b.load(x + top, lanes, mask)
        b.store(y + top, first, mask)
        with b.loop("steps", top + inner, top + length * inner, inner, [cast(first, dtype, held)]) as at:
            at.carried = [primitive(combine, held, at.carried[0], cast(b.load(x + at.index, lanes, mask), dtype, held))]
            b.store(y + at.index, cast(at.carried[0], held, dtype), mask)
    return b.source()


class RunningTotals(Solver):
    engine = "jit"
    ops = (Cumulative,)

    def __init__(self, isa: Isa) -> None:
        self.isa = isa

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        yield Candidate("in order")

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        assert isinstance(problem.op, Cumulative)
        (outer, length, inner), dtype, buffers = problem.inputs[0].shape, problem.inputs[0].dtype, (*inputs, *outputs)
        lanes = min(power_of_two_above(inner), LINE // dtype.itemsize)
        kernel = kernel_cache.kernel(_source, self.isa, problem.op.combine, dtype, lanes)
        strips, task_strips = outer * ceil_div(inner, lanes), ceil_div(TASK_ELEMENTS, length * lanes)
        arguments = [*(buffer.address for buffer in buffers), length, inner, strips, task_strips]
        return threads.launch(kernel, arguments, ceil_div(strips, task_strips), buffers)
