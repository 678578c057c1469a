"""Running totals. A lane walks down each line, and holds floats in 64 bits, so that a long line loses no accuracy."""

from minidl.devices.cpu import kernel_cache
from minidl.devices.cpu.isa import LINE, Isa
from minidl.devices.cpu.llvm.builder import Builder
from minidl.devices.cpu.llvm.primitives import cast, primitive, stored_as
from minidl.devices.cpu.solver import Kernel, KernelSolver
from minidl.ir.dtypes import FLOAT64, FLOATS, DType
from minidl.ir.operation import Problem
from minidl.ops.cumulative import Cumulative
from minidl.support.sizes import ceil_div, power_of_two_above
from minidl.tuning.solver import Candidate

TASK_ELEMENTS = 2**14


def _source(isa: Isa, combine: str, dtype: DType, lanes: int) -> str:
    """Return the kernel, in which a task has some strips of `lanes` neighbouring lines."""
    b, held = Builder(isa), FLOAT64 if dtype in FLOATS else dtype
    x, y = (b.pointer(slot, stored_as(dtype)) for slot in range(2))
    length, inner, strips, task_strips = map(b.integer, range(3, 7))
    across = b.blocks(inner, lanes)
    with b.loop("strips", b.task * task_strips, b.minimum((b.task + 1) * task_strips, strips)) as strip:
        column = strip.index % across * lanes
        top, mask = strip.index // across * length * inner + column, inner - column if lanes > 1 else None
        first = b.load(x + top, lanes, mask)
        b.store(y + top, first, mask)
        with b.loop("steps", top + inner, top + length * inner, inner, [cast(first, dtype, held)]) as at:
            at.carried = [primitive(combine, held, at.carried[0], cast(b.load(x + at.index, lanes, mask), dtype, held))]
            b.store(y + at.index, cast(at.carried[0], held, dtype), mask)
    return b.source()


class RunningTotals(KernelSolver):
    ops = (Cumulative,)
    algorithm = "in order"

    def kernel(self, problem: Problem, candidate: Candidate, fixed_sizes: bool) -> Kernel:
        assert isinstance(problem.op, Cumulative)
        (outer, length, inner), dtype = problem.inputs[0].shape, problem.inputs[0].dtype
        lanes = min(power_of_two_above(inner), LINE // dtype.itemsize)
        source = kernel_cache.source(_source, self.isa, problem.op.combine, dtype, lanes)
        strips, task_strips = outer * ceil_div(inner, lanes), ceil_div(TASK_ELEMENTS, length * lanes)
        return Kernel(source, ceil_div(strips, task_strips), (length, inner, strips, task_strips))
