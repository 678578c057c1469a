"""How a nest is spread over threads and blocks. kernels/nest.cu explains columns, rows and lanes."""

import math
from typing import NamedTuple

from minidl.codegen.index import ZERO, At, Index, unravel
from minidl.codegen.nest import Nest
from minidl.ir.dtypes import HALVES
from minidl.ir.operation import Problem
from minidl.support.sizes import ceil_div

THREADS = 256
WIDEST_REDUCING_BLOCK = 16  # columns: 256 contiguous bytes suit memory, and narrow blocks leave few partial results
BYTES_IN_FLIGHT = 128  # a thread
REDUCING_BLOCKS, STREAMING_BLOCKS = 2, 8  # a multiprocessor


class Table(NamedTuple):
    """A nest's axes divided into columns and rows."""

    nest: Nest
    column_axes: tuple[int, ...]
    row_axes: tuple[int, ...]
    lanes: int
    lanes_along_columns: bool

    @property
    def columns(self) -> int:
        return _extent(self.nest, self.column_axes) // (self.lanes if self.lanes_along_columns else 1)

    @property
    def rows(self) -> int:
        return _extent(self.nest, self.row_axes) // (1 if self.lanes_along_columns else self.lanes)

    def point(self) -> At:
        """The nest's coordinates in terms of the kernel's counters."""
        k, r, lane = Index.counting("k", self.columns), Index.counting("r", self.rows), Index.counting("l", self.lanes)
        k, r = (k * self.lanes + lane, r) if self.lanes_along_columns else (k, r * self.lanes + lane)
        found = unravel(k, self.nest.shape, self.column_axes) | unravel(r, self.nest.shape, self.row_axes)
        return tuple(found.get(axis, ZERO) for axis in range(len(self.nest.shape)))


class Schedule(NamedTuple):
    block_columns: int
    block_rows: int
    ahead: int
    tiles: int  # blocks across
    splits: int  # blocks down


def _extent(nest: Nest, axes: tuple[int, ...]) -> int:
    return math.prod(nest.shape[axis] for axis in axes)


def tabulate(nest: Nest, problem: Problem) -> Table:
    specs = (*problem.inputs, *problem.outputs)
    most = 8 if any(spec.dtype in HALVES or spec.bits for spec in specs) else 4  # 16 bytes of floats
    axes = tuple(axis for axis in nest.order if nest.shape[axis] > 1)
    if nest.reduced is not None:
        columns = tuple(axis for axis in axes if axis not in nest.reduced)
    else:
        channels = _extent(nest, axes[-1:])
        per_channel = len(axes) > 1 and any(spec.size == channels for spec in problem.inputs)
        columns = axes[-1:] if per_channel and channels % 4 == 0 else ()
    rows = tuple(axis for axis in axes if axis not in columns)
    along_columns = bool(columns) and axes[-1] == columns[-1]
    contiguous = 1
    for axis in reversed(axes):
        if (axis in columns) != along_columns:
            break
        contiguous *= nest.shape[axis]
    return Table(nest, columns, rows, math.gcd(most, contiguous), along_columns)


def _width(columns: int, most: int) -> int:
    """A block width that leaves no thread idle, if there is a wide one."""
    dividing = max(width for width in range(1, most + 1) if columns % width == 0)
    return dividing if dividing >= min(4, columns) else min(columns, most)


def schedule(table: Table, loaded_bytes: int, multiprocessors: int, may_split: bool) -> Schedule:
    """`loaded_bytes` is what a thread loads for one row."""
    columns, rows, reducing = table.columns, table.rows, table.nest.reduced is not None
    enough_rows = min(1 << (rows - 1).bit_length(), THREADS)
    if not table.lanes_along_columns:
        block_rows = enough_rows if reducing else THREADS
        block_columns = min(THREADS // block_rows, columns)
    else:
        # With few rows, threads are better spent on more columns than on merging.
        block_columns = _width(
            columns, max(WIDEST_REDUCING_BLOCK, min(4 * THREADS // enough_rows, THREADS)) if reducing else THREADS
        )
        block_rows = THREADS // block_columns
    tiles = ceil_div(columns, block_columns)
    ahead = max(1, min(4, BYTES_IN_FLIGHT // max(loaded_bytes, 1), ceil_div(rows, block_rows)))
    while not reducing and ahead > 1 and tiles * rows < 2 * multiprocessors * block_rows * ahead:
        ahead //= 2
    turns = ceil_div(rows, block_rows * ahead)
    splits = min(turns, max(1, multiprocessors * (REDUCING_BLOCKS if reducing else STREAMING_BLOCKS) // tiles))
    if reducing and (not may_split or turns <= 4):  # a second launch costs as much as a few turns
        splits = 1
    return Schedule(block_columns, block_rows, ahead, tiles, ceil_div(turns, ceil_div(turns, splits)))
