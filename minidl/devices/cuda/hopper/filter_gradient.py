"""The gradient of a 3×3 filter, with each pixel fetched once for all the taps, where cuDNN fetches it for each."""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from minidl.core.device import Buffer, Launch, in_order
from minidl.devices.cuda.hopper import patches
from minidl.devices.cuda.hopper.frames import SIDE
from minidl.devices.cuda.hopper.patches import SHORTEST_TILE, STRIP, TALLEST_TILE, TEAM, patch_bytes, tile_of
from minidl.devices.gpu.convolution.volume import Volume
from minidl.devices.gpu.solver import KernelSolver
from minidl.devices.gpu.target import Target
from minidl.ir.operation import Problem
from minidl.ops.convolution import ConvBackwardFilter
from minidl.support.sizes import ceil_div, power_of_two_above, round_up
from minidl.tuning.solver import Candidate, Context

KERNEL, STAGES = 3, 5
MERGE_THREADS, MERGE_AHEAD = 256, 16
FEWEST_PIXELS = 128  # of a block, for each part of the filter. With fewer, cuDNN's smaller tiles and fewer sums win.
LEAST_BUSY = 0.85  # If its blocks keep a smaller share of the multiprocessors busy, cuDNN is as fast.


class _Plan(NamedTuple):
    volume: Volume
    height: int  # of a tile
    splits: int

    @property
    def parts(self) -> int:
        """The filter's parts of 64 outputs by 64 inputs, each of which has its own blocks."""
        return self.volume.inputs * self.volume.outputs // SIDE**2

    @property
    def tiles(self) -> int:
        return self.volume.tiles(tile_of(self.height))

    @property
    def shared_bytes(self) -> int:
        return STAGES * (patch_bytes(*self.volume.box(tile_of(self.height))[1:]) + patch_bytes(self.height, STRIP))

    @property
    def merge_columns(self) -> int:
        """The sums that a block merges. With many splits, several threads share each."""
        return max(MERGE_THREADS // power_of_two_above(ceil_div(self.splits, MERGE_AHEAD)), 32)


def _plan(problem: Problem, target: Target) -> _Plan | None:
    """Return the plan, if tiles cover the output exactly. Past its edge, zeros would meet what may not be finite."""
    volume = patches.dense_images(problem, target)
    if volume is None or volume.inputs % SIDE or volume.outputs % SIDE:
        return None
    _, rows, columns = volume.axes
    if any(len(axis.reaches[0]) != KERNEL or axis.box(1) != KERNEL for axis in (rows, columns)):
        return None
    heights = [height for height in range(SHORTEST_TILE, TALLEST_TILE + 1, 2) if rows.tiled % height == 0]
    if not heights or columns.tiled % STRIP:
        return None
    plan = _Plan(volume, max(heights), 1)
    return plan._replace(splits=max(min(target.multiprocessors // plan.parts, plan.tiles), 1))


class HopperFilterGradient(KernelSolver):
    """Runs filter_gradient.cu. Each block leaves the sums over its split of the pixels in the workspace."""

    ops = (ConvBackwardFilter,)
    sliceable = False

    def suits(self, problem: Problem, context: Context) -> bool:
        plan = _plan(problem, self.target)
        if plan is None or plan.tiles * plan.height * STRIP < FEWEST_PIXELS * plan.parts * plan.splits:
            return False
        blocks = plan.parts * plan.splits
        return blocks >= LEAST_BUSY * round_up(blocks, self.target.multiprocessors)

    def _planned(self, problem: Problem) -> _Plan:
        plan = _plan(problem, self.target)
        assert plan is not None
        return plan

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        yield Candidate("Hopper filter gradient", 4 * self._planned(problem).splits * problem.outputs[0].size)

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        plan, dtype = self._planned(problem), problem.inputs[0].dtype
        constants = {"STAGES": STAGES, "SHARED_BYTES": plan.shared_bytes}
        constants |= {"MERGE_THREADS": MERGE_THREADS, "MERGE_AHEAD": MERGE_AHEAD, "MERGE_COLUMNS": plan.merge_columns}
        return [patches.source("filter_gradient.cu", dtype, plan.volume, plan.height, KERNEL * SIDE, constants)]

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        plan, (source,) = self._planned(problem), self.sources(problem, context, candidate)
        job = struct.pack("4Q2I", *(each.address for each in (*inputs, *outputs, workspace)), plan.tiles, plan.splits)
        grid, merging = (plan.parts, plan.splits), (problem.outputs[0].size // plan.merge_columns, 1)
        first = self.runner.launcher(source, "correlate", grid, KERNEL * TEAM, job, shared_bytes=plan.shared_bytes)
        return in_order([first, self.runner.launcher(source, "merge", merging, MERGE_THREADS, job, early=True)])
