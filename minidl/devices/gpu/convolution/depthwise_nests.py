"""Generated kernels with a depthwise convolution inside them. A thread's points are the cells of one of its tiles."""

import functools
import math
from collections.abc import Sequence

from minidl.codegen.nest import reductions_among
from minidl.devices.gpu.convolution import depthwise
from minidl.devices.gpu.convolution.depthwise import Blocking, Registers, best_blocking, is_depthwise, tile_constants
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
from minidl.devices.gpu.sources import definitions
from minidl.devices.gpu.target import Target
from minidl.ir.expr import Expr
from minidl.ir.operation import Problem
from minidl.support.sizes import ceil_div, round_up
from minidl.tuning.planar import planar
from minidl.tuning.solver import Context

LANES = 4
RESIDENT_BLOCKS = (3, 2)  # of `depthwise.THREADS`
FEWEST_CELLS = 4  # With smaller tiles, the convolution loses more than fusing gains.


def _taken(problem: Problem, table: Table) -> Registers:
    """Return about how many registers a nest needs beside the convolution's."""
    large, small = other_operands(problem)
    accumulators = sum(1 + (terms[0].kind == "moments") for terms in reductions_among(table.results))
    words = sum(1 if spec.bits else ceil_div(LANES * spec.dtype.itemsize, 4) for spec in large)
    return Registers(by_lane=accumulators + len(small), by_cell=words)


@functools.lru_cache(maxsize=512)
def _blockings(problem: Problem, target: Target) -> list[Blocking]:
    core, *others = cores_of(problem)
    if others or not is_depthwise(core) or any(spec.bits for spec in problem.outputs):
        return []
    core, table = planar(core), table_with_products(problem, LANES)
    if table is None or depthwise.has_many_taps(core):
        return []
    load_bytes, taken = LANES * core.inputs[0].dtype.itemsize, _taken(problem, table)
    found = filter(None, (best_blocking(core, target, load_bytes, blocks, taken) for blocks in RESIDENT_BLOCKS))
    return [each for each in found if each.lanes == LANES and each.cells >= FEWEST_CELLS]


def _block(team: int, target: Target) -> tuple[int, int]:
    """Return a block's threads along the channels and along the tiles. Few should be idle, and runs should be long."""

    def waste(width: int) -> float:
        threads = depthwise.THREADS // width * width
        return round_up(team, width) / team * depthwise.THREADS / threads * (1 + 1 / width)

    width = min(range(1, min(team, target.warp_width) + 1), key=waste)
    return width, depthwise.THREADS // width


class _Cells(Coordinates):
    """Coordinates in which a step down the rows is a tile of the convolution's for each thread."""

    copies_whole_tiles = False

    def corner(self, number: str, dimensions: Order) -> list[str]:
        if dimensions != self.table.rows:
            return super().corner(number, dimensions)
        within = " && left0 > 0" if self._is_bounded(0) else ""
        return [
            f"const u32 number = {number} * {self.tiling.threads[1]} + {self._thread[1]};",
            f"if (!(number < job.extent / (TILED_D * TILED_H * TILED_W) * TILES{within})) continue;",
            "const Tile cells(number, first0 * LANES);",
        ]

    def each_point(self, lines: Sequence[str], whole: Order = ()) -> list[str]:
        names = "const int u = (h * TILE_H + i) * TILE_W + j, c = 0, x0 = first0;"
        row = "const int x1 = cells.corner() + (h * TILED_H + i) * TILED_W + j;"
        return indented("EACH_CELL(h, i, j) if (cells.holds(h, i, j))", [names, row, *lines]) if lines else []


class _DepthwiseWriter(CoreWriter):
    product = "product"

    def __init__(self, problem: Problem, table: Table, blocking: Blocking, target: Target) -> None:
        self.batch, self.blocking = planar(problem.core).outputs[0].shape[0], blocking
        super().__init__(problem, table, target)
        self.main = _Cells(self.table, self.schedule.tiling, holds_whole_rows=False)

    def _schedule(self, target: Target, may_split: bool) -> Schedule:
        table, blocking = self.table, self.blocking
        (width, height), resident = _block(table.counts[0], target), blocking.resident_blocks
        cells = self.batch * math.prod(span.tiles for span in blocking.spans)
        tiles, row_tiles = ceil_div(table.counts[0], width), ceil_div(cells, height)
        splits = min(max(target.multiprocessors * resident // tiles, 1), row_tiles)
        tiling = Tiling((0, 1), LANES, (width, height), (1, blocking.cells))
        return Schedule(tiling, [], tiles, row_tiles, splits, resident)

    def _fetch(self, loads: Sequence[Expr], body: Block) -> list[str]:
        lines = [*super()._fetch(loads, body), "f32 sums[TILE_D][TILE_H][TILE_W][LANES] = {};"]
        body.lines += ["Cell product;", "product.fill(sums[h][i][j]);"]
        return [*lines, f"filter.convolve(cells, in{self.slots[0]}, sums);"]

    def body(self) -> list[str]:
        width, last = self.schedule.tiling.threads[0], len(self.problem.inputs) - 1
        return [f"const Filter filter(in{last}, (tile * {width} + thread % {width}) % TEAM * LANES);", *super().body()]


@functools.lru_cache(maxsize=512)
def _kernel(problem: Problem, blocking: Blocking, target: Target) -> GeneratedKernel:
    core, table = planar(problem.core), table_with_products(problem, LANES)
    assert table is not None
    kernel = kernel_of(_DepthwiseWriter(problem, table, blocking, target), target)
    constants = definitions(core.inputs[0].dtype, tile_constants(core, blocking))
    return kernel._replace(sections=kernel.sections | {"headers": [*constants, '#include "depthwise.cuh"']})


class DepthwiseNests(NestsWithCores):
    """Runs a ProductNest whose one core is a depthwise convolution with a small filter."""

    def suits(self, problem: Problem, context: Context) -> bool:
        return context.fixed_sizes and bool(self.configurations(problem))

    def configurations(self, problem: Problem) -> list[Blocking]:
        return _blockings(problem, self.target)

    def kernel(self, problem: Problem, context: Context, configuration: object) -> GeneratedKernel:
        assert isinstance(configuration, Blocking)
        return _kernel(problem, configuration, self.target)
