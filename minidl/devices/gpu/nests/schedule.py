"""How a table is cut into tiles, and a tile is shared among a block's threads. kernels/nest.cu explains the terms."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from minidl.devices.gpu.nests.table import Table, Transfer
from minidl.devices.gpu.nests.tiling import MOST_BLOCKS, THREADS, Tiling
from minidl.devices.gpu.nests.transposes import transposed_tilings
from minidl.devices.gpu.target import Target
from minidl.support.sizes import ceil_div, even_block, power_of_two_above, power_of_two_below, round_up

# These were chosen on an H100, with benchmarks/reductions.py.
WORDS_IN_FLIGHT = 32  # A thread may fill this many registers with loads before it uses any.
MOST_POINTS = 16  # of a thread in one tile
BYTES_IN_FLIGHT = 2**15  # A multiprocessor needs this many under way to keep memory busy.
RESIDENT_THREADS = 512  # At least this many share a multiprocessor, which bounds the registers of each.

RUN_BYTES, RUN_THREADS = 256, 64  # Blocks this wide suit memory, and narrow ones leave few partial results.
SECTOR_BYTES = 32  # The caches move no less at a time, so one thread may take a whole row of this size.
SEGMENT_BYTES = 16  # The threads of a longer row take at least this much together.
THREADS_IN_A_GRID = 4096  # With this many for each multiprocessor, rows need not be shared to make more.
MOST_PADDING = 1.2  # The tiles down a row should cover at most this many times its length.

FEW_ROW_TILES, FEW_TRANSPOSED_ROW_TILES = 4, 8  # So few are not worth a second launch.
ROWS_OF_A_SPLIT = 16  # With fewer, its partial results would be a large part of the traffic.
MOST_SPLITS = 2**16 - 1  # The limit of a grid's second axis.

# The ways to hold whole rows in registers, best first: a block's threads, the words in each, and the bytes of a run.
HOLDING = ((256, 16, 256), (512, 32, 256), (1024, 32, 256), (1024, 32, 128))
REREADING_THREADS, REREADING_RUN_BYTES = 1024, 128  # Few tall blocks leave more of their rows in the cache.

# Where sizes are open, tiles are shaped for a nominal table, which stands for all of about the same proportions.
NOMINAL_POINTS = 2**22  # So many fill the GPU.
SHORTEST_ROW, SHORT_ROW = 4, 128  # In a small table a reduced axis counts as one of these, or as a larger power of two.
WIDEST_STREAM = 32  # threads, across the channels of a table that reduces nothing


class Schedule(NamedTuple):
    """A kernel's tiles and its grid."""

    tiling: Tiling
    transposes: list[tuple[Transfer, Tiling]]  # How each transposed tensor covers the same tile, in its own order.
    tiles: int  # across the columns
    row_tiles: int  # The number of tiles down the rows.
    splits: int  # The number of blocks that share those.
    resident_blocks: int
    has_one_row_tile: bool = False  # Whether the code may rely on that.
    always_merges: bool = False  # Whether blocks leave partial results even if there is only one split.

    @property
    def threads(self) -> int:
        return math.prod(self.tiling.threads)


class Demand(NamedTuple):
    """What a thread needs for one point."""

    words: int  # of registers, for its loads
    loaded_bytes: int
    most_points: int  # More in one tile would only lengthen the code.


def _width(table: Table, d: int, most: int) -> int:
    """Return how many threads to put along a column dimension. Along a short innermost one, few or none are idle."""
    count = table.counts[d]
    if d or count >= 16 * most:
        return min(power_of_two_above(count), most)
    for width in range(min(count, most), most // 2, -1):
        if count % width == 0:
            return width
    return even_block(count, most) if count < 4 * most else most


def _tiles_along(table: Table, tiling: Tiling, dimensions: Iterable[int]) -> int:
    return math.prod(ceil_div(table.counts[d], tiling.span(d)) for d in dimensions)


def _streaming(table: Table, points: int, target: Target) -> Tiling:
    """Return the tiling of a table that reduces nothing, which has rows and perhaps channels."""
    width = _width(table, 0, THREADS) if table.columns else 1
    height, rows = THREADS // width, table.counts[-1]
    tiles, points = ceil_div(math.prod(table.counts[:-1]), width), min(points, ceil_div(rows, height))
    while points > 1 and tiles * rows < 2 * target.multiprocessors * height * points:
        points //= 2
    if table.columns:
        return Tiling((0, 1), table.lanes, (width, height), (1, points))
    return Tiling((0,), table.lanes, (height,), (points,))


def _filling(count: int, most: int, points: int, target: Target) -> int:
    """Return the most threads, down to a warp, that are idle for little of a row which takes them only a few tiles."""

    def covered(threads: int) -> int:
        return round_up(count, threads * even_block(ceil_div(count, threads), points))

    choices = [threads for threads in (most, most // 2, most // 4) if threads >= target.warp_width]
    return next((threads for threads in choices if covered(threads) <= MOST_PADDING * count), min(choices, key=covered))


def _reducing(table: Table, points: int, block: int, row_threads: int, run_bytes: int, target: Target) -> Tiling:
    """Return a tiling of at most `block` threads, which read runs of `run_bytes`, with about `row_threads` a column."""
    counts = table.counts
    itemsize = table.transfers[0].spec.dtype.itemsize if table.transfers else 4
    step_bytes = [table.lanes * itemsize * math.prod(counts[:d]) for d in range(len(counts))]
    threads, unroll = [1] * len(counts), [1] * len(counts)

    # Columns first get the threads that it takes to read whole runs.
    for d in table.columns:
        wanted = min(ceil_div(run_bytes, step_bytes[d]), max(RUN_THREADS // math.prod(threads), 1))
        threads[d] = _width(table, d, power_of_two_above(wanted) if d else wanted)

    # Rows take what they want of the other threads, the innermost dimension first.
    for d in table.rows:
        spare, points_left = block // math.prod(threads), points // math.prod(unroll)
        for_one_tile = power_of_two_above(ceil_div(counts[d], points_left))
        wanted = ceil_div(row_threads, math.prod(threads[row] for row in table.rows))
        wanted = wanted if d == table.rows[-1] else min(wanted, for_one_tile)
        if step_bytes[d] < run_bytes and step_bytes[d] * counts[d] > SECTOR_BYTES:
            # Neighbours in a row are close in memory, so they should be neighbours in a warp too.
            in_a_warp = power_of_two_below(target.warp_width // math.prod(threads[:d]))
            wanted = max(wanted, ceil_div(SEGMENT_BYTES, step_bytes[d]), min(for_one_tile, in_a_warp))
        threads[d] = min(power_of_two_above(min(wanted, counts[d])), spare if d else power_of_two_below(spare))
        if not table.nest.staged and threads[d] > target.warp_width and counts[d] < 4 * threads[d] * points_left:
            threads[d] = _filling(counts[d], threads[d], points_left, target)
        unroll[d] = even_block(ceil_div(counts[d], threads[d]), points_left)

    for d in table.columns:  # They get any threads that are left.
        threads[d] = _width(table, d, block // (math.prod(threads) // threads[d]))

    # Where the rows are too short to keep enough loads in flight, each thread takes several columns.
    for d in table.columns:
        tiling = Tiling(tuple(range(len(counts))), table.lanes, tuple(threads), tuple(unroll))
        spare_tiles = _tiles_along(table, tiling, table.columns) // (2 * target.multiprocessors)
        unroll[d] = even_block(ceil_div(counts[d], threads[d]), min(points // math.prod(unroll), spare_tiles))
    return Tiling(tuple(range(len(counts))), table.lanes, tuple(threads), tuple(unroll))


def _one_stage(table: Table, points: int, target: Target) -> Tiling:
    """Return the tiling of plain reductions, in which threads share a column only enough to fill the GPU."""
    if table.columns == (1,) and len(table.counts) == 3:
        inner, columns, outer = table.counts
        height = THREADS // (inner * columns)
        # Short rows and few columns are one run, which a block reads whole.
        if 0 < height * points * FEW_ROW_TILES <= outer:
            return Tiling((0, 1, 2), table.lanes, (inner, columns, height), (1, 1, points))
    rows, columns = (math.prod(table.counts[d] for d in each) for each in (table.rows, table.columns))
    row_threads = min(ceil_div(rows, points), ceil_div(target.multiprocessors * THREADS_IN_A_GRID, columns))
    return _reducing(table, points, THREADS, row_threads, RUN_BYTES, target)


def _staged(table: Table, points: int, demand: Demand, target: Target) -> Tiling:
    """Return a tiling that holds whole rows in registers or, if they are too long, a tall one that reads them again."""
    rows = math.prod(table.counts[d] for d in table.rows)
    for number, (block, words, run_bytes) in enumerate(HOLDING):
        held = max(words // max(demand.words, 1), 1) if number else points
        tiling = _reducing(table, held, min(block, target.block_threads), ceil_div(rows, held), run_bytes, target)
        if _tiles_along(table, tiling, table.rows) == 1:
            return tiling
    block = min(REREADING_THREADS, target.block_threads)
    return _reducing(table, points, block, block, REREADING_RUN_BYTES, target)


def _needs_square_tiles(table: Table) -> bool:
    """Return whether the table was arranged for tensors in several orders."""
    return bool(table.transposed) or (table.nest.reduced is None and len(table.rows) > 1)


def _splits(table: Table, tiling: Tiling, demand: Demand, target: Target) -> int:
    """Return how many blocks should share the rows of one tile of columns."""
    tiles, row_tiles = _tiles_along(table, tiling, table.columns), _tiles_along(table, tiling, table.rows)
    if table.nest.reduced is None:
        wanted = MOST_SPLITS if _needs_square_tiles(table) else max(target.multiprocessors * MOST_BLOCKS // tiles, 1)
    elif table.nest.staged or row_tiles <= (FEW_TRANSPOSED_ROW_TILES if table.transposed else FEW_ROW_TILES):
        wanted = 1
    else:
        tile_bytes = math.prod(tiling.threads) * math.prod(tiling.unroll) * max(demand.loaded_bytes, 1)
        # A transposing block has nothing in flight half of the time. More of them are cheap if no column is kept.
        in_flight = BYTES_IN_FLIGHT * (2 if table.transposed and not table.columns else 1)
        blocks = target.multiprocessors * min(max(round(in_flight / tile_bytes), 2), MOST_BLOCKS)
        falls_short = 4 * (blocks % tiles) > blocks  # Rounding down would leave a quarter of the GPU idle.
        rows = math.prod(table.dimensions[d].extent for d in table.rows)
        wanted = min(blocks // tiles + falls_short, max(rows // ROWS_OF_A_SPLIT, 1))
    return ceil_div(row_tiles, ceil_div(row_tiles, min(row_tiles, wanted)))


def _nominal(table: Table) -> Table:
    """Return the table with each extent rounded up to one of a few, and the outermost as long as fills the GPU."""
    reduces, counts = table.nest.reduced is not None, list(map(power_of_two_above, table.counts))
    for d in (d for d in table.rows if reduces and table.dimensions[d].extent > SHORTEST_ROW):
        padded = max(counts[d], SHORT_ROW // (table.lanes if d == 0 else 1) if d in (0, len(counts) - 1) else 1)
        if math.prod(counts) // counts[d] * padded <= NOMINAL_POINTS:  # In a larger table, idle threads cost time.
            counts[d] = padded
    if not (reduces or _needs_square_tiles(table)) and table.columns:
        counts[0] = min(counts[0], WIDEST_STREAM)
    stretchable = table.columns if table.nest.staged and table.columns else range(len(counts))
    for d in [d for d in stretchable if table.dimensions[d].extent > 1][-1:]:
        counts[d] = max(counts[d], NOMINAL_POINTS * counts[d] // math.prod(counts))
    extents = [counts[0] * table.lanes, *counts[1:]]
    dimensions = tuple(each._replace(extent=extent) for each, extent in zip(table.dimensions, extents, strict=True))
    return table._replace(dimensions=dimensions, row_start=None)


def schedule(table: Table, demand: Demand, target: Target, may_split: bool) -> Schedule:
    """Return the schedule of a table. `may_split` lets several blocks share a reduction, which takes workspace."""
    points = max(min(demand.most_points, WORDS_IN_FLIGHT // max(demand.words, 1)), 1)
    nominal, reduces = table if table.fixed_sizes else _nominal(table), table.nest.reduced is not None
    transposes: list[tuple[Transfer, Tiling]] = []
    if _needs_square_tiles(table):
        tiling, transposes = transposed_tilings(table, nominal, target)
    elif not reduces:
        tiling = _streaming(nominal, points, target)
    else:
        # A table that cannot fill the GPU is done sooner by more threads with fewer points each.
        points = min(points, max(math.prod(nominal.counts) // (target.multiprocessors * 2 * THREADS), 4))
        tiling = _staged(nominal, points, demand, target) if table.nest.staged else _one_stage(nominal, points, target)
    tiles, row_tiles = _tiles_along(table, tiling, table.columns), _tiles_along(table, tiling, table.rows)
    merges = reduces and may_split and _splits(nominal, tiling, demand, target) > 1
    splits = _splits(table, tiling, demand, target) if merges or not reduces else 1
    resident_blocks = max(RESIDENT_THREADS // max(math.prod(tiling.threads), THREADS), 1)
    has_one_row_tile = _tiles_along(nominal, tiling, table.rows) == 1
    return Schedule(tiling, transposes, tiles, row_tiles, splits, resident_blocks, has_one_row_tile, merges)
