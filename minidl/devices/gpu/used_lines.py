"""Keeping dropped values out of a product's gradient without a pass over that gradient, by kernels/used_lines.cu."""

import struct
from collections.abc import Iterator, Sequence

from minidl.core.device import Buffer, Launch
from minidl.devices.gpu.solver import KernelSolver
from minidl.devices.gpu.sources import specialised
from minidl.ir.operation import Problem
from minidl.ir.spec import ALIGNMENT
from minidl.ops.products import UsedLines
from minidl.support.sizes import ceil_div
from minidl.tuning.solver import Candidate, Context

THREADS, AHEAD = 256, 4
SMALLEST_GRADIENT = 2**18  # Elements. The decomposition of less mostly joins kernels that run anyway.


class UsedLineCopies(KernelSolver):
    ops = (UsedLines,)
    whole_at_open_sizes = True

    def suits(self, problem: Problem, context: Context) -> bool:
        x, g = problem.inputs
        return len(x.shape) == 2 and x.dtype == g.dtype and x.size > 0 and g.size > 0

    def beats_decomposition(self, problem: Problem) -> bool:
        return problem.inputs[1].size >= SMALLEST_GRADIENT

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        yield Candidate("checked copy")

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        return [specialised("used_lines.cu", problem.inputs[0].dtype, {"THREADS": THREADS, "AHEAD": AHEAD})]

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        assert isinstance(problem.op, UsedLines)
        (x, g), (source,), axis = problem.inputs, self.sources(problem, context, candidate), problem.op.axis
        addresses = inputs[0].address, inputs[1].address + g.offset * g.dtype.itemsize, outputs[0].address
        sizes = x.size, x.shape[axis], max(x.strides[axis], 1), g.shape[1 - axis]
        job = struct.pack("3Q2q4I", *addresses, g.strides[axis], g.strides[1 - axis], *sizes)
        blocks = ceil_div(x.size * x.dtype.itemsize, THREADS * AHEAD * ALIGNMENT)
        return self.runner.launcher(source, "copy_used", (blocks, 1), THREADS, job)
