"""The solver that writes a few rows into a tensor. If the result takes that tensor's buffer, it does no more."""

import math
from collections.abc import Iterator, Sequence

from minidl.core.device import Buffer, Launch
from minidl.devices.cpu import kernel_cache, threads
from minidl.devices.cpu.builder import I8, I64, Builder, Pointer, Value
from minidl.devices.cpu.isa import Isa
from minidl.ir.operation import Problem
from minidl.ops.gathering import Overwrite
from minidl.tuning.solver import Candidate, Context, Solver


def _source(isa: Isa) -> str:
    """Return the kernel, in which a task has one position of the axes before the rows'.

    Its arguments are the three inputs, the output, the number of rows in `x` and in `rows`, and the bytes in a row.
    """
    b = Builder(isa)
    size, count, row_bytes = (b.integer(slot) for slot in (4, 5, 6))
    x, rows, y = (b.pointer(slot, I8) + b.task * n * row_bytes for slot, n in ((0, size), (1, count), (3, size)))

    def copy(target: Pointer, source: Pointer, nbytes: Value) -> None:
        whole = nbytes & -isa.vector_bytes
        for first, end, step in ((b.constant(I64, 0), whole, isa.vector_bytes), (whole, nbytes, 1)):
            with b.loop("bytes", first, end, step) as at:
                b.store(target + at.index, b.load(source + at.index, step))

    with b.when(~b.integer(0).equals(b.integer(3))):
        copy(y, x, size * row_bytes)
    start = b.minimum(b.maximum(b.load(b.pointer(2, I64)), 0 - count), size)
    first, end = b.maximum(start, 0), b.minimum(start + count, size)
    copy(y + first * row_bytes, rows + (first - start) * row_bytes, (end - first) * row_bytes)
    return b.source()


class RowWriter(Solver):
    engine = "jit"
    ops = (Overwrite,)

    def __init__(self, isa: Isa) -> None:
        self.isa = isa

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        yield Candidate("copy of rows", 0)

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        assert isinstance(problem.op, Overwrite)
        (x, rows, _), axis, buffers = problem.inputs, problem.op.axis, (*inputs, *outputs)
        sizes = x.shape[axis], rows.shape[axis], math.prod(x.shape[axis + 1 :]) * x.dtype.itemsize
        arguments = [*(buffer.address for buffer in buffers), *sizes]
        return threads.launch(kernel_cache.kernel(_source, self.isa), arguments, math.prod(x.shape[:axis]), buffers)
