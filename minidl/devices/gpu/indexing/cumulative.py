"""Running totals by kernels/cumulative.cu."""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from minidl.core.device import Buffer, Launch, in_order
from minidl.devices.gpu.solver import KernelSolver
from minidl.devices.gpu.sources import specialised
from minidl.ir.operation import Problem
from minidl.ir.spec import Shape
from minidl.ops.cumulative import Cumulative
from minidl.support.sizes import aligned, ceil_div, even_block, power_of_two_above
from minidl.tuning.solver import Candidate, Context

THREADS = 256
ITEMS = 8
SIDE_BY_SIDE = 32  # Lines in a block, where those are neighbours in memory.
BLOCKS_EACH = 8  # As many as fill a multiprocessor.
FEWEST_STEPS = 4  # In a part of a line.


class _Plan(NamedTuple):
    """How a launch divides its lines. The kernel's `Job` has the same fields."""

    lines: int
    length: int
    inner: int
    team: int
    parts: int
    part_length: int

    @classmethod
    def of(cls, shape: Shape, wanted_blocks: int) -> "_Plan":
        outer, length, inner = shape
        team = min(power_of_two_above(ceil_div(length, ITEMS)), THREADS // min(power_of_two_above(inner), SIDE_BY_SIDE))
        parts = ceil_div(wanted_blocks, ceil_div(outer * inner * team, THREADS))
        part_length = even_block(length, max(ceil_div(length, parts), FEWEST_STEPS * team * ITEMS), team * ITEMS)
        return cls(outer * inner, length, inner, team, ceil_div(length, part_length), part_length)


class RunningTotals(KernelSolver):
    """Where lines have several parts, the workspace holds the parts' totals, and the running totals of those."""

    ops = (Cumulative,)

    def _plan(self, problem: Problem) -> _Plan:
        return _Plan.of(problem.inputs[0].shape, BLOCKS_EACH * self.target.multiprocessors)

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        plan = self._plan(problem)
        totals = plan.lines * plan.parts if plan.parts > 1 else 0
        yield Candidate("in parts", 2 * aligned(totals * problem.inputs[0].dtype.itemsize))

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        assert isinstance(problem.op, Cumulative)
        constants = {"THREADS": THREADS, "ITEMS": ITEMS}
        source = specialised("cumulative.cu", problem.inputs[0].dtype, constants)
        return [f"#define COMBINE op::{problem.op.combine}\n{source}"]

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        (source,), plan = self.sources(problem, context, candidate), self._plan(problem)

        def launch(plan: _Plan, x: int, before: int = 0, y: int = 0, totals: int = 0) -> Launch:
            grid = ceil_div(plan.lines * plan.team, THREADS), plan.parts
            job = struct.pack("4Q6I", x, before, y, totals, *plan)
            return self.runner.launcher(source, "running_totals", grid, THREADS, job)

        x, y = inputs[0].address, outputs[0].address
        if plan.parts == 1:
            return launch(plan, x, y=y)
        totals, before = workspace.address, workspace.address + candidate.workspace_bytes // 2
        of_parts = _Plan.of((plan.lines // plan.inner, plan.parts, plan.inner), wanted_blocks=1)
        return in_order(
            [launch(plan, x, totals=totals), launch(of_parts, totals, y=before), launch(plan, x, before, y)]
        )
