"""The solver that writes a few rows into a tensor, by kernels/overwrite.cu."""

import math
import struct
from collections.abc import Iterator, Sequence

from minidl.core.device import Buffer, Launch, in_order
from minidl.devices.gpu.solver import KernelSolver
from minidl.devices.gpu.sources import specialised
from minidl.ir.operation import Problem
from minidl.ops.gathering import Overwrite
from minidl.support.sizes import ceil_div
from minidl.tuning.solver import Candidate, Context

THREADS = 128
VECTOR_BYTES = 16


def _axis(problem: Problem) -> int:
    assert isinstance(problem.op, Overwrite)
    return problem.op.axis


def _pieces(problem: Problem) -> tuple[int, int]:
    """Return into how many pieces a row is cut, and the bytes of each."""
    x = problem.inputs[0]
    row_bytes = math.prod(x.shape[_axis(problem) + 1 :]) * x.dtype.itemsize
    piece_bytes = math.gcd(row_bytes, VECTOR_BYTES)
    return row_bytes // piece_bytes, piece_bytes


class RowWriter(KernelSolver):
    """If the result takes the tensor's buffer, it touches only the rows."""

    ops = (Overwrite,)

    def suits(self, problem: Problem, context: Context) -> bool:
        return problem.inputs[1].size > 0

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        yield Candidate("copy of rows", 0)

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        copied_bytes = math.gcd(problem.inputs[0].nbytes, VECTOR_BYTES)
        constants = {"THREADS": THREADS, "PIECE_BYTES": _pieces(problem)[1], "COPIED_BYTES": copied_bytes}
        return [specialised("overwrite.cu", problem.inputs[0].dtype, constants)]

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        (x, rows, places), axis, (pieces, _) = problem.inputs, _axis(problem), _pieces(problem)
        matrices, size, count = math.prod(x.shape[:axis]), x.shape[axis], rows.shape[axis]
        sizes = matrices, size, count, pieces, count // places.size
        job = struct.pack("4Q5q", *(buffer.address for buffer in (*inputs, *outputs)), *sizes)
        (source,), threads = self.sources(problem, context, candidate), {"overwrite": matrices * count * pieces}
        if inputs[0].address != outputs[0].address:
            threads = {"copy": x.nbytes // math.gcd(x.nbytes, VECTOR_BYTES)} | threads
        grids = {name: (ceil_div(number, THREADS), 1) for name, number in threads.items()}
        return in_order([self.runner.launcher(source, name, grid, THREADS, job) for name, grid in grids.items()])
