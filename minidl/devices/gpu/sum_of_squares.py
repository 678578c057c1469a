"""The sum of the squares of many tensors in two launches, by kernels/sum_of_squares.cu."""

import itertools
import struct
from collections.abc import Iterator, Sequence

from minidl.core.device import Buffer, Launch, in_order
from minidl.core.sum_of_squares import MOST_TENSORS, SumOfSquares
from minidl.devices.gpu.solver import KernelSolver
from minidl.devices.gpu.sources import specialised
from minidl.ir.dtypes import FLOATS
from minidl.ir.operation import Problem
from minidl.support.sizes import ceil_div
from minidl.tuning.solver import Candidate, Context

THREADS = 256
CHUNK = 2**14  # Elements: four rounds of loads for each thread, against the eight barriers of the block's sum.


def _ends(problem: Problem) -> list[int]:
    """Return the number of the block after each tensor's last."""
    return list(itertools.accumulate(ceil_div(x.size, CHUNK) for x in problem.inputs))


class SumsOfSquares(KernelSolver):
    ops = (SumOfSquares,)

    def suits(self, problem: Problem, context: Context) -> bool:
        return problem.inputs[0].dtype in FLOATS

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        yield Candidate("many tensors", 8 * _ends(problem)[-1])

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        constants = {"THREADS": THREADS, "CHUNK": CHUNK, "TENSORS": MOST_TENSORS}
        return [specialised("sum_of_squares.cu", problem.inputs[0].dtype, constants)]

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        (source,), ends = self.sources(problem, context, candidate), _ends(problem)
        unused = MOST_TENSORS - len(inputs)
        addresses = [buffer.address for buffer in (workspace, *outputs, *inputs)] + [0] * unused
        counts = [x.size for x in problem.inputs] + [0] * unused + ends + ends[-1:] * unused
        job = struct.pack(f"{len(addresses)}Q{len(counts)}I", *addresses, *counts)
        grids = {"sum_chunks": (ends[-1], 1), "sum_partials": (1, 1)}
        return in_order([self.runner.launcher(source, name, grid, THREADS, job) for name, grid in grids.items()])
