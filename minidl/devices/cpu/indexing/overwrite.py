"""The solver that writes a few rows into a tensor. If the result takes that tensor's buffer, it does no more."""

import math

from minidl.devices.cpu import kernel_cache
from minidl.devices.cpu.isa import Isa
from minidl.devices.cpu.llvm.builder import Builder, Pointer
from minidl.devices.cpu.llvm.values import I8, I64, Value
from minidl.devices.cpu.solver import Kernel, KernelSolver
from minidl.ir.operation import Problem
from minidl.ops.gathering import Overwrite
from minidl.tuning.solver import Candidate


def _source(isa: Isa) -> str:
    """Return the kernel, in which a task has one position of the axes before the rows'.

    Its numbers are those of the rows in `x` and in `rows`, and the bytes in a row.
    """
    b = Builder(isa)
    size, count, row_bytes = (b.integer(slot) for slot in (5, 6, 7))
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


class RowWriter(KernelSolver):
    ops = (Overwrite,)
    algorithm = "copy of rows"

    def kernel(self, problem: Problem, candidate: Candidate, fixed_sizes: bool) -> Kernel:
        assert isinstance(problem.op, Overwrite)
        (x, rows, _), axis = problem.inputs, problem.op.axis
        sizes = x.shape[axis], rows.shape[axis], math.prod(x.shape[axis + 1 :]) * x.dtype.itemsize
        return Kernel(kernel_cache.source(_source, self.isa), math.prod(x.shape[:axis]), sizes)
