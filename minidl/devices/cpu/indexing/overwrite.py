"""The solver that writes a few rows into a tensor. If the result takes that tensor's buffer, it does no more."""

import math

from minidl.devices.cpu import kernel_cache
from minidl.devices.cpu.isa import Isa
from minidl.devices.cpu.llvm.builder import Builder, Pointer
from minidl.devices.cpu.llvm.values import I8, I64, Value
from minidl.devices.cpu.solver import Kernel, KernelSolver
from minidl.ir.operation import Problem
from minidl.ops.gathering import Overwrite
from minidl.support.sizes import ceil_div
from minidl.tuning.solver import Candidate

TASK_BYTES = 2**20  # A tensor that must be copied is shared out in parts of this size.
MOST_PARTS = 16  # Each part reads all the places, even where nothing is copied.


def _source(isa: Isa) -> str:
    """Return the kernel, in which a task has one position of the axes before the rows', and a part of the rows.

    Its numbers are those of the rows in `x` and in `rows`, the bytes in a row, the places, the rows from each place on,
    the parts, and the rows in a part.
    """
    b = Builder(isa)
    size, count, row_bytes, places, run, parts, part_rows = map(b.integer, range(5, 12))
    matrix, low = b.task // parts, b.minimum(b.task % parts * part_rows, size)
    x, rows, y = (b.pointer(slot, I8) + matrix * n * row_bytes for slot, n in ((0, size), (1, count), (3, size)))
    high = b.minimum(low + part_rows, size)

    def copy(target: Pointer, source: Pointer, nbytes: Value) -> None:
        whole = nbytes & -isa.vector_bytes
        for first, end, step in ((b.constant(I64, 0), whole, isa.vector_bytes), (whole, nbytes, 1)):
            with b.loop("bytes", first, end, step) as at:
                b.store(target + at.index, b.load(source + at.index, step))

    with b.when(~b.integer(0).equals(b.integer(3))):
        copy(y + low * row_bytes, x + low * row_bytes, (high - low) * row_bytes)
    with b.loop("places", 0, places) as place:
        start = b.minimum(b.maximum(b.load(b.pointer(2, I64) + place.index), 0 - run), size)
        first, end = b.maximum(start, low), b.minimum(start + run, high)
        with b.when(first < end):
            source = rows + (place.index * run + first - start) * row_bytes
            copy(y + first * row_bytes, source, (end - first) * row_bytes)
    return b.source()


class RowWriter(KernelSolver):
    ops = (Overwrite,)
    algorithm = "copy of rows"

    def kernel(self, problem: Problem, candidate: Candidate, fixed_sizes: bool) -> Kernel:
        assert isinstance(problem.op, Overwrite)
        (x, rows, places), axis = problem.inputs, problem.op.axis
        matrices, size, count = math.prod(x.shape[:axis]), x.shape[axis], rows.shape[axis]
        row_bytes = math.prod(x.shape[axis + 1 :]) * x.dtype.itemsize
        parts = min(ceil_div(size * row_bytes, TASK_BYTES), MOST_PARTS)
        sizes = size, count, row_bytes, places.size, count // max(places.size, 1), parts, ceil_div(size, parts)
        return Kernel(kernel_cache.source(_source, self.isa), matrices * parts, sizes)
