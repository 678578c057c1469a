"""Generated kernels with matrix products inside them, on tensor cores, by kernels/products.cuh."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from minidl.codegen.dependence import dependence
from minidl.codegen.fused import ProductNest
from minidl.codegen.matrices import Gemm, gemm_of, is_gemm
from minidl.devices.gpu.nests.emit import LANE, Block, indented
from minidl.devices.gpu.nests.kernel import GeneratedKernel, kernel_of
from minidl.devices.gpu.nests.schedule import Schedule
from minidl.devices.gpu.nests.table import Table
from minidl.devices.gpu.nests.tiling import Tiling
from minidl.devices.gpu.nests.with_cores import CoreWriter, NestsWithCores, cores_of, table_with_products
from minidl.devices.gpu.sources import c_type
from minidl.devices.gpu.target import RESERVED_BYTES, Target
from minidl.ir.dtypes import HALVES
from minidl.ir.expr import Expr
from minidl.ir.operation import Problem
from minidl.support.sizes import ceil_div, round_up
from minidl.tuning.solver import Context

PIECE, PIECE_BYTES, FRAGMENT_ROWS = 8, 16, 16
FEWEST_THREADS, MOST_THREADS, RESIDENT_THREADS = 128, 512, 512
WIDEST, MOST_PADDING = 32, 1.15  # A tile is at most this many pieces wide, and may stick out of the columns a little.
LONGEST_INNER = 512
FEWEST_ROW_TILES = 2  # For each block. With fewer, fetching the second operand would take most of its time.

# Times are estimated in bytes of traffic. These figures fit some 70 kernels, timed both ways on an H200.
OWN_OPERATIONS, LIBRARY_OPERATIONS, INSTRUCTIONS = 100, 190, 9  # These take as long as a byte.
OWN_LAUNCH, OTHER_LAUNCH = 45e6, 18e6
LONE_BLOCK = 1.25  # With one block on a multiprocessor, nothing runs while it waits.


class Tile(NamedTuple):
    """A block of `width` × `height` threads, each with `points` pieces, and how many such share a multiprocessor."""

    width: int
    height: int
    points: int
    resident: int

    def __str__(self) -> str:
        return f"products, {self.rows}x{self.width * PIECE} by {self.threads} threads"

    @property
    def rows(self) -> int:
        return self.height * self.points

    @property
    def threads(self) -> int:
        return self.width * self.height

    @functools.lru_cache(maxsize=512)  # noqa: B019 - there are only so many tiles
    def part_of_a_warp(self, warp_width: int) -> tuple[int, int] | None:
        """Return the fragments down and across that one warp multiplies, if the tile can be shared evenly."""
        if self.threads % warp_width or self.rows % FRAGMENT_ROWS:
            return None
        fragments = self.rows // FRAGMENT_ROWS * self.width * warp_width // self.threads
        parts = [(fragments // across, across) for across in range(1, fragments + 1) if fragments % across == 0]
        even = [part for part in parts if self.rows % (part[0] * FRAGMENT_ROWS) == self.width % part[1] == 0]
        return min(even, key=lambda part: 2 * part[0] + part[1], default=None)  # That is the fewest loads.

    def shared_bytes(self, gemms: Sequence[Gemm]) -> int:
        matrices = []
        for gemm in gemms:
            depth = round_up(gemm.inner, 2 * PIECE) // PIECE
            second = (self.width * PIECE, depth) if gemm.b.down == 1 else (depth * PIECE, self.width)
            matrices += [(self.rows, depth), second, (self.rows, self.width)]
        return PIECE_BYTES * sum(rows * (pieces | 1 if pieces % 8 else pieces) for rows, pieces in matrices)


def _gemms(problem: Problem) -> tuple[Gemm, ...]:
    return tuple(map(gemm_of, cores_of(problem)))


def _is_simple(gemm: Gemm) -> bool:
    """Whether a product's rows are whole pieces, and those of its first operand short enough to be held whole."""
    sizes = gemm.inner, gemm.columns, gemm.a.down, max(gemm.b)
    by_rows = gemm.a.across == 1 and gemm.y == (gemm.columns, 1) and not (gemm.swapped or gemm.stack)
    return by_rows and gemm.inner <= LONGEST_INNER and all(size > 0 and size % PIECE == 0 for size in sizes)


@functools.lru_cache(maxsize=512)
def _tiles(gemms: tuple[Gemm, ...], target: Target) -> list[Tile]:
    """Return the tiles that fit, the likely fastest first. Tiles side by side must not share a sector of memory."""
    pieces, found = gemms[0].columns // PIECE, []
    widths = {*range(2, WIDEST + 1, 2), min(pieces, WIDEST)}
    for width in sorted(width for width in widths if round_up(pieces, width) <= MOST_PADDING * pieces):
        for height, points in itertools.product((8, 16, 32, 64, 128), (4, 2)):
            if not FEWEST_THREADS <= width * height <= MOST_THREADS:
                continue
            if (tile := Tile(width, height, points, 1)).part_of_a_warp(target.warp_width):
                fitting = target.product_bytes // (tile.shared_bytes(gemms) + RESERVED_BYTES)
                found.append(tile._replace(resident=min(fitting, RESIDENT_THREADS // tile.threads)))

    def cost(tile: Tile) -> float:
        work = ceil_div(pieces, tile.width) * (sum(gemm.inner for gemm in gemms) / 128 + tile.width + 0.2)
        waits = LONE_BLOCK if tile.resident == 1 else 1
        idle = math.pow(RESIDENT_THREADS / (tile.threads * tile.resident), 0.15) * waits
        return work * idle * (1 + 1.4 / tile.points) * math.pow(tile.threads, 0.06) * (1.05 if tile.width % 4 else 1)

    return sorted((tile for tile in found if tile.resident), key=cost)


def _last_product_pays(problem: Problem, table: Table, target: Target) -> bool:
    """Whether the kernel is likely to be faster than one without its last product, and a library's launch for that."""
    assert isinstance(problem.op, ProductNest)
    gemms, products = _gemms(problem), cores_of(problem)
    (a, _), (y,) = products[-1].inputs, products[-1].outputs
    values = dependence((result.value for result in table.results), LANE, lambda total: frozenset())
    arithmetic = y.size * sum({"x1", LANE} <= counters for counters in values.values()) / INSTRUCTIONS

    def time(count: int, nbytes: int) -> float:
        if not count:
            return math.hypot(nbytes, arithmetic) + OTHER_LAUNCH
        multiplying = sum(each.operations for each in products[:count]) / OWN_OPERATIONS
        waits = LONE_BLOCK if _tiles(gemms[:count], target)[0].resident == 1 else 1
        return math.hypot(nbytes, (multiplying + arithmetic) * waits) + OWN_LAUNCH

    nbytes = sum(spec.distinct_bytes for spec in (*problem.inputs, *problem.outputs))
    library = max(1.15 * (a.distinct_bytes + y.nbytes), products[-1].operations / LIBRARY_OPERATIONS) + OTHER_LAUNCH
    without = nbytes - a.distinct_bytes + (0 if problem.op.stores_last else y.nbytes)
    return time(len(gemms), nbytes) < time(len(gemms) - 1, without) + library


class _ProductWriter(CoreWriter):
    product = "product{}"

    def __init__(self, problem: Problem, table: Table, tile: Tile, target: Target) -> None:
        self.tile = tile
        super().__init__(problem, table, target)
        self.gemms = dict(zip(self.slots, _gemms(problem), strict=True))

    def _schedule(self, target: Target, may_split: bool) -> Schedule:
        tile, (pieces, rows) = self.tile, self.table.counts
        tiling = Tiling((0, 1), PIECE, (tile.width, tile.height), (1, tile.points))
        tiles, row_tiles = ceil_div(pieces, tile.width), ceil_div(rows, tile.rows)
        splits = min(max(target.multiprocessors * tile.resident // tiles, 1), row_tiles)
        return Schedule(tiling, [], tiles, row_tiles, splits, tile.resident)

    def _fetch_rows(self, step: str) -> list[str]:
        """Return the statements that start to fetch the first operands for a step down the rows, if there is one."""
        lines = [f"products.of{slot}.fetch_rows(in{slot}, {self._row_tile(step)}, job.extent);" for slot in self.slots]
        return indented(f"if ({step} < job.row_tiles)", lines)

    def _fetch(self, loads: Sequence[Expr], body: Block) -> list[str]:
        lines = super()._fetch(loads, body)
        body.lines += [f"const auto product{slot} = products.of{slot}.point(u);" for slot in self.slots]
        lines += ["await_copies();", "__syncthreads();", *(f"products.of{slot}.multiply();" for slot in self.gemms)]
        return [*lines, "__syncthreads();", *self._fetch_rows("step + job.splits")]

    def _pass(self, stage: int) -> None:
        super()._pass(stage)
        self.scope.lines.append("__syncthreads();")  # Reductions are merged in the products' memory.

    def body(self) -> list[str]:
        members, starts = [], []
        for b, (slot, gemm) in enumerate(self.gemms.items(), len(self.problem.inputs) - len(self.gemms)):
            sizes = f"{gemm.inner}, {gemm.a.down}, {max(gemm.b)}, {int(gemm.b.down == 1)}"
            members.append(f"Product<{c_type(self.problem.inputs[slot].dtype)}, {sizes}> of{slot};")
            starts.append(f"products.of{slot}.fetch_columns(in{b}, tile, {gemm.columns});")
        declared = [f"struct Products {{ {' '.join(members)} }};", "Products& products = *(Products*)dynamic_shared();"]
        return [*declared, *starts, *self._fetch_rows("split"), *super().body()]


@functools.lru_cache(maxsize=512)
def _kernel(problem: Problem, tile: Tile, target: Target, fixed_sizes: bool) -> GeneratedKernel:
    table, part = table_with_products(problem, PIECE), tile.part_of_a_warp(target.warp_width)
    assert table is not None and part is not None
    kernel = kernel_of(_ProductWriter(problem, table._replace(fixed_sizes=fixed_sizes), tile, target), target)
    shared_bytes = tile.shared_bytes(_gemms(problem))
    constants = {"TILE_ROWS": tile.rows, "TILE_PIECES": tile.width, "WARP_DOWN": part[0], "WARP_ACROSS": part[1]}
    constants["SCRATCH_BYTES"] = min(kernel.constants["SCRATCH_BYTES"], shared_bytes)
    sections = kernel.sections | {"headers": ['#include "products.cuh"']}
    return kernel._replace(sections=sections, constants=kernel.constants | constants, shared_bytes=shared_bytes)


class ProductNests(NestsWithCores):
    """Runs the ProductNests that are likely to beat a library's product and a kernel after it."""

    def suits(self, problem: Problem, context: Context) -> bool:
        if not all(is_gemm(each) and each.inputs[0].dtype in HALVES for each in cores_of(problem)):
            return False
        gemms, target = _gemms(problem), self.target
        if not all(map(_is_simple, gemms)) or not (tiles := _tiles(gemms, target)):
            return False
        count = ceil_div(gemms[0].rows, tiles[0].rows) * ceil_div(gemms[0].columns, tiles[0].width * PIECE)
        if count < FEWEST_ROW_TILES * target.multiprocessors * tiles[0].resident:
            return False
        table = table_with_products(problem, PIECE)
        return table is not None and _last_product_pays(problem, table, target)

    def configurations(self, problem: Problem) -> list[Tile]:
        return _tiles(_gemms(problem), self.target)

    def kernel(self, problem: Problem, context: Context, configuration: object) -> GeneratedKernel:
        assert isinstance(configuration, Tile)
        return _kernel(problem, configuration, self.target, context.fixed_sizes)
