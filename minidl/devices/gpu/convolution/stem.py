"""A network's first convolution, which has a few input channels and many pixels, by kernels/stem.cu."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from minidl.codegen.contraction import Contraction
from minidl.core.device import Buffer, Launch, in_order
from minidl.devices.gpu.convolution.few_channels import (
    MERGE_THREADS,
    MOST_WORKSPACE,
    FewChannels,
    is_standard_in_16_bits,
    job_of,
    volume_constants,
)
from minidl.devices.gpu.convolution.few_channels_plans import FRAGMENT, PIECE
from minidl.devices.gpu.convolution.volume import Volume, best_tile
from minidl.devices.gpu.sources import specialised
from minidl.devices.gpu.target import RESERVED_BYTES, Target
from minidl.ir.operation import Problem
from minidl.ops.convolution import ConvBackwardFilter, ConvForward
from minidl.support.sizes import ceil_div, power_of_two_above, round_up
from minidl.tuning.solver import Candidate, Context

WARPS, RESIDENT_BLOCKS, MERGE_COLUMNS = 4, 4, 8
MOST_OWN = 5  # A warp has registers for the gradient of this many pieces of a window, with 64 outputs.
MOST_STAGED = 6144  # The elements of a box, each of which passes through a register.
FEWEST_TILES = 1  # For each block that can run at once.


class _Plan(NamedTuple):
    volume: Volume
    outputs: int  # of a block
    down: int  # A tile has this many fragments of 16 cells for each warp.

    @classmethod
    def all_of(cls, volume: Volume, target: Target) -> list["_Plan"]:
        """Return the plans whose sums fit in registers, with the largest tile first."""
        outputs = next(count for count in (64, 48, 32, 16) if volume.outputs % count == 0)
        plans = [cls(volume, outputs, down) for down in (4, 2) if down * outputs <= 128 or volume.by_filter]
        return [plan for plan in plans if plan.staged <= MOST_STAGED and plan.shared_bytes() <= target.shared_bytes]

    @property
    def tile(self) -> tuple[int, ...]:
        return best_tile(self.volume, WARPS * self.down * FRAGMENT)

    @property
    def inner(self) -> int:
        return self.volume.taps * self.volume.inputs

    @property
    def staged(self) -> int:
        return math.prod(self.volume.box(self.tile)) * self.volume.inputs

    def shared_bytes(self) -> int:
        rows = WARPS * self.down * FRAGMENT if self.volume.by_filter else round_up(self.inner, FRAGMENT)
        return 2 * (rows * (self.outputs + PIECE) + self.staged)

    def resident(self, target: Target) -> int:
        return min(target.product_bytes // (self.shared_bytes() + RESERVED_BYTES), RESIDENT_BLOCKS)

    def blocks(self, target: Target) -> tuple[int, int]:
        across = self.volume.outputs // self.outputs
        down = max(target.multiprocessors * self.resident(target) // across, 1)
        return across, min(down, self.volume.tiles(self.tile))

    def workspace_bytes(self, target: Target) -> int:
        return 4 * self.blocks(target)[1] * self.volume.outputs * self.inner * self.volume.by_filter


def _plan(problem: Problem, candidate: Candidate, target: Target) -> _Plan:
    return next(plan for plan in _Plan.all_of(Volume.of(problem), target) if plan.down == candidate.configuration)


def _source(problem: Problem, plan: _Plan, target: Target) -> str:
    pieces = ceil_div(plan.inner, PIECE)
    sets = power_of_two_above(ceil_div(pieces, MOST_OWN))
    constants = volume_constants(problem, plan.tile) | {
        "BY_FILTER": plan.volume.by_filter,
        "UNIT_OUT": plan.outputs,
        "DOWN": plan.down,
        "OWN": ceil_div(pieces, sets),
        "SHARES": WARPS // sets,
        "THREADS": WARPS * target.warp_width,
        "RESIDENT_BLOCKS": plan.resident(target),
        "MERGE_THREADS": MERGE_THREADS,
        "MERGE_COLUMNS": MERGE_COLUMNS,
    }
    return specialised("stem.cu", problem.inputs[0].dtype, constants)


class Stem(FewChannels):
    """Runs the output and the filter's gradient of a 16-bit convolution with fewer than 8 input channels."""

    ops = (ConvForward, ConvBackwardFilter, Contraction)

    def suits(self, problem: Problem, context: Context) -> bool:
        target = self.target
        if not (is_standard_in_16_bits(problem) and target.product_bytes) or problem.op.direction == "backward_data":
            return False
        volume = Volume.of(problem)
        has_short_windows = volume.inputs < PIECE and volume.taps * volume.inputs <= WARPS * MOST_OWN * PIECE
        if volume.groups > 1 or not has_short_windows or volume.outputs % FRAGMENT:
            return False
        if not (plans := _Plan.all_of(volume, target)):
            return False
        is_large = volume.tiles(plans[0].tile) >= FEWEST_TILES * target.multiprocessors * RESIDENT_BLOCKS
        return is_large and plans[0].workspace_bytes(target) <= MOST_WORKSPACE * sum(x.nbytes for x in problem.inputs)

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        for plan in _Plan.all_of(Volume.of(problem), self.target):
            yield Candidate(f"stem {'x'.join(map(str, plan.tile))}", plan.workspace_bytes(self.target), plan.down)

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        return [_source(problem, _plan(problem, candidate, self.target), self.target)]

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        plan, runner = _plan(problem, candidate, self.target), self.runner
        source, grid = _source(problem, plan, runner.target), plan.blocks(runner.target)
        job = job_of(plan.volume, plan.tile, grid[1], inputs, outputs[0], workspace)
        main = runner.launcher(source, "stem", grid, WARPS * runner.target.warp_width, job)
        if not plan.volume.by_filter:
            return main
        blocks = ceil_div(problem.outputs[0].size, MERGE_COLUMNS)
        return in_order([main, runner.launcher(source, "merge", (blocks, 1), MERGE_THREADS, job)])
