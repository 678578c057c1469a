"""Generated kernels with a dense convolution inside them, by convolution.cuh."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from minidl.devices.cuda.hopper import patches
from minidl.devices.cuda.hopper.frames import LANES, SIDE
from minidl.devices.cuda.hopper.patches import (
    PIXEL_BYTES,
    SHORTEST_TILE,
    STRIP,
    TALLEST_TILE,
    TEAM,
    patch_bytes,
    tile_of,
)
from minidl.devices.gpu.convolution.volume import Volume
from minidl.devices.gpu.nests.coordinates import Coordinates
from minidl.devices.gpu.nests.emit import Block, indented
from minidl.devices.gpu.nests.kernel import GeneratedKernel, kernel_of
from minidl.devices.gpu.nests.schedule import Schedule
from minidl.devices.gpu.nests.table import Order, Table
from minidl.devices.gpu.nests.tiling import Tiling
from minidl.devices.gpu.nests.with_cores import (
    CoreWriter,
    NestsWithCores,
    cores_of,
    other_operands,
    table_with_products,
)
from minidl.devices.gpu.target import RESERVED_BYTES, Target
from minidl.ir.expr import Expr
from minidl.ir.operation import Problem
from minidl.support.sizes import ceil_div, round_up
from minidl.tuning.solver import Context

PIECES = SIDE // LANES
MOST_PHASES = 4
SPARE_REGISTERS = 30  # of a thread's, for addresses and counters
FEWEST_TILES = 1  # For each team. With fewer, fetching the filter would take most of its time.

# A shape's cost is its time over that of the tensor cores alone. These figures fit some 30 kernels on an H200.
ROWS_LOST = 5  # Each tile takes as long as if it were this much taller.
TWO_TEAMS = 1.07  # With only two, the tensor cores are idle now and then.
MOST_COST = 1.7  # Beyond this, cuDNN and a kernel after it are as fast.


class Shape(NamedTuple):
    height: int  # of a tile
    teams: int

    def __str__(self) -> str:
        return f"a Hopper convolution, {self.height}x{STRIP} by {self.teams} teams"

    def shared_bytes(self, volume: Volume) -> int:
        window = patch_bytes(*volume.box(tile_of(self.height))[1:])
        return ceil_div(volume.inputs, SIDE) * (volume.taps * SIDE * PIXEL_BYTES + self.teams * window)

    def tiles(self, volume: Volume) -> int:
        """Return the tiles of one block of channels."""
        return volume.tiles(tile_of(self.height)) * volume.phases

    def cost(self, volume: Volume) -> float:
        covered = self.tiles(volume) * (self.height + ROWS_LOST) * STRIP * round_up(volume.outputs, SIDE)
        elements = math.prod(axis.tiled for axis in volume.axes) * volume.outputs
        return covered / elements * (TWO_TEAMS if self.teams == 2 else 1)


def _volume(problem: Problem, target: Target) -> Volume | None:
    """Return the volume of a ProductNest's core, if it has only one, and convolution.cuh can run that."""
    core, *others = cores_of(problem)
    volume = None if others else patches.dense_images(core, target)
    if volume is None or volume.inputs % LANES or volume.outputs % LANES or volume.phases > MOST_PHASES:
        return None
    every_phase_has_taps = all(any(r is not None for r in phase) for axis in volume.axes for phase in axis.reaches)
    return volume if every_phase_has_taps and volume.axes[-1].box(STRIP) * PIECES <= TEAM else None


def _shapes(problem: Problem, volume: Volume, target: Target) -> list[Shape]:
    """Return the shapes that fit a multiprocessor, the likely fastest first."""
    large, small = other_operands(problem)
    point_words = LANES + sum(1 if spec.bits else LANES * spec.dtype.itemsize // 4 for spec in large)
    column_words = LANES * (len(small) + sum(spec.size == volume.outputs for spec in problem.outputs))

    def fits(shape: Shape) -> bool:
        words = shape.height // 2 * point_words + column_words + SPARE_REGISTERS
        has_registers = words * shape.teams * TEAM <= target.registers
        return has_registers and shape.shared_bytes(volume) + RESERVED_BYTES <= target.product_bytes

    shapes = (Shape(height, teams) for height in range(SHORTEST_TILE, TALLEST_TILE + 1, 2) for teams in (3, 2))
    return sorted(filter(fits, shapes), key=lambda shape: shape.cost(volume))


class _Pixels(Coordinates):
    """Coordinates in which a step down the rows is a tile of pixels for each team."""

    copies_whole_tiles = False

    def corner(self, number: str, dimensions: Order) -> list[str]:
        if dimensions != self.table.rows:
            return super().corner(number, dimensions)
        return [f"const hopper::Tile pixels = team.tile({number});"]

    def each_point(self, lines: Sequence[str], whole: Order = ()) -> list[str]:
        header = f"EACH(u, {self.points}) if (pixels.holds(u){' && left0 > 0' * self._is_bounded(0)})"
        return indented(header, ["const int c = 0, x0 = first0, x1 = pixels.pixel(u);", *lines]) if lines else []


class _ConvolutionWriter(CoreWriter):
    product = "product[u]"

    def __init__(self, problem: Problem, volume: Volume, table: Table, shape: Shape, target: Target) -> None:
        self.volume, self.shape = volume, shape
        super().__init__(problem, table, target)
        self.main = _Pixels(self.table, self.schedule.tiling, holds_whole_rows=False)

    def _schedule(self, target: Target, may_split: bool) -> Schedule:
        (height, teams), tiles = self.shape, ceil_div(self.volume.outputs, SIDE)
        row_tiles = ceil_div(self.shape.tiles(self.volume), teams)
        splits = min(max(target.multiprocessors // tiles, 1), row_tiles)
        tiling = Tiling((0, 1), LANES, (PIECES, teams * TEAM // PIECES), (1, height // 2))
        return Schedule(tiling, [], tiles, row_tiles, splits, resident_blocks=1)

    def _fetch(self, loads: Sequence[Expr], body: Block) -> list[str]:
        return [
            "team.await_patch();",
            *super()._fetch(loads, body),
            "Pack<hopper::T, LANES> product[hopper::POINTS];",
            "team.convolve(pixels, product);",
            f"if (step + job.splits < job.row_tiles) team.fetch({self._row_tile('step + job.splits')});",
        ]

    def _pass(self, stage: int) -> None:
        super()._pass(stage)
        self.scope.lines.append("__syncthreads();")  # Reductions are merged in the filter's memory.

    def body(self) -> list[str]:
        operands = f"in{self.slots[0]}, in{len(self.problem.inputs) - 1}, job.extent"
        return [f"const hopper::Team team({operands}, tile * {SIDE}, {self._row_tile('split')});", *super().body()]


@functools.lru_cache(maxsize=512)
def _kernel(problem: Problem, shape: Shape, target: Target) -> GeneratedKernel:
    volume, table, dtype = _volume(problem, target), table_with_products(problem, LANES), problem.core.inputs[0].dtype
    assert volume is not None and table is not None
    kernel = kernel_of(_ConvolutionWriter(problem, volume, table, shape, target), target)
    constants = {"BY_DATA": problem.core.op.direction == "backward_data", "SHARED_BYTES": shape.shared_bytes(volume)}
    header = patches.source("convolution.cuh", dtype, volume, shape.height, shape.height * STRIP, constants)
    return kernel._replace(sections=kernel.sections | {"headers": [header]}, shared_bytes=shape.shared_bytes(volume))


class HopperConvolutionNests(NestsWithCores):
    """Runs a ProductNest whose one core is a convolution with a filter that fits in shared memory."""

    def suits(self, problem: Problem, context: Context) -> bool:
        volume = _volume(problem, self.target) if context.fixed_sizes else None
        if volume is None or volume.taps == 1 or not (shapes := self.configurations(problem)):
            return False
        best = shapes[0]
        tiles = best.tiles(volume) * ceil_div(volume.outputs, SIDE)
        pays = tiles >= FEWEST_TILES * best.teams * self.target.multiprocessors and best.cost(volume) <= MOST_COST
        return pays and table_with_products(problem, LANES) is not None

    def configurations(self, problem: Problem) -> list[Shape]:
        volume = _volume(problem, self.target)
        return _shapes(problem, volume, self.target) if volume else []

    def kernel(self, problem: Problem, context: Context, configuration: object) -> GeneratedKernel:
        assert isinstance(configuration, Shape)
        return _kernel(problem, configuration, self.target)
