"""The sums of runs of rows in two launches, by kernels/segments.cu."""

import math
import struct
from collections.abc import Iterator, Sequence

from minidl.core.device import Buffer, Launch, in_order
from minidl.devices.gpu.generated import size_refusal
from minidl.devices.gpu.kernel_cache import Runner
from minidl.devices.gpu.sources import specialised
from minidl.ir.operation import Problem
from minidl.ops.indexing import SegmentSum
from minidl.support.sizes import ceil_div
from minidl.tuning.solver import Candidate, Context, Solver

THREADS = 256
CHUNK = 64
MOST_ROWS = 2**20  # One thread may have to add all their chunks.


def _lanes(problem: Problem) -> int:
    return math.gcd(problem.inputs[0].shape[1], 4)


class SegmentSums(Solver):
    engine = "cuda"
    ops = (SegmentSum,)

    def __init__(self, runner: Runner) -> None:
        self.runner = runner

    def refusal(self, problem: Problem, context: Context) -> str | None:
        return size_refusal(problem)

    def beats_decomposition(self, problem: Problem) -> bool:
        return problem.inputs[0].shape[0] <= MOST_ROWS

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        (length, width), (sums,) = problem.inputs[0].shape, problem.outputs
        yield Candidate("sorted runs", length // CHUNK * width * sums.dtype.itemsize)

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        constants = {"THREADS": THREADS, "LANES": _lanes(problem), "CHUNK": CHUNK}
        return [specialised("segments.cu", problem.inputs[0].dtype, constants)]

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        (source,), (count, width) = self.sources(problem, context, candidate), problem.outputs[0].shape
        length, addresses = problem.inputs[0].shape[0], [buffer.address for buffer in (*inputs, *outputs, workspace)]
        job = struct.pack("5Q3i0Q", *addresses, length, count, width)
        launches = [
            self.runner.launcher(source, name, (ceil_div(rows * width, THREADS * _lanes(problem)), 1), THREADS, job)
            for name, rows in (("sum_chunks", length // CHUNK), ("sum_runs", count))
            if rows
        ]
        return in_order(launches)
