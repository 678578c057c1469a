"""How a nest becomes loops, and its loops tasks. The package explains groups, rows and columns."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from minidl.codegen.index import Counter, Digit, Index
from minidl.codegen.nest import Nest
from minidl.devices.cpu.llvm.sizes import SMALL
from minidl.ir import expr
from minidl.support.sizes import ceil_div

# Roughly how many vector instructions a node takes, if not one.
INSTRUCTIONS = {"power": 60, "philox": 60, "remainder": 30, "floor_divide": 30, "load": 2, "const": 0}
INSTRUCTIONS |= dict.fromkeys(expr.TRANSCENDENTALS, 16)

# None of these depends on the number of threads, and so neither does the order of any sum.
MOST_TASKS = 128
LEAST_WORK = 2**16  # Scalar operations in a task, which take a few times as long as handing it over.
LEAST_TERMS = 128  # Behind one partial result, so that merging them is a small part of the work.
LEAST_COLUMNS = 1024  # In a tile. Shorter runs of memory defeat the prefetcher.
SHORT_ROW = 4
TILE_UNIT = 64  # Columns. Tasks never write to the same cache line, and every vector width divides it.
STAGED_POINTS = 2**17  # Of a tile that is passed over several times, and so should stay in the second-level cache.
TRANSPOSED_COLUMNS = 128  # In a tile. Each is read from a line of its own, which must last in the cache for 16 groups.
CACHED_POINTS = 2**18  # Up to here a transposed operand stays in the cache whole, and needs no tiles.


class Loops(NamedTuple):
    """Counters, outermost first. One that stands for several axes has the innermost's name."""

    groups: tuple[Counter, ...]
    rows: tuple[Counter, ...]
    columns: Counter
    columns_reduced: bool
    results_at_point: int = 1  # Those of each reduction. There are several if an axis that it keeps is unrolled.

    @property
    def extents(self) -> tuple[int, int, int]:
        return math.prod([c.size for c in self.groups]), math.prod([c.size for c in self.rows]), self.columns.size

    @property
    def results(self) -> int:
        """How many results a reduction has."""
        return self.results_at_point * self.extents[0] * (1 if self.columns_reduced else self.columns.size)


class Task(NamedTuple):
    """The part of the loops that one thread runs at a time."""

    first_group: int
    end_group: int
    first_row: int
    end_row: int
    first_column: int
    end_column: int
    destination: int  # Where its partial results start.


def loops_of(nest: Nest, indices: Iterable[Index]) -> Loops:
    """Return a nest's loops. Neighbouring axes become one loop where every index takes them as one.

    `indices` are in terms of `counters_of(nest.shape)`.
    """
    distinct = {index.terms for index in indices}
    factors = [{atom.name: f for atom, f in terms if isinstance(atom, Counter)} for terms in distinct]
    divided = {name for terms in distinct for x, _ in terms if isinstance(x, Digit) for name in x.base.counters}
    found: list[tuple[Counter, bool]] = []  # Innermost first, each with whether it is reduced.
    for axis in reversed(nest.order):
        name, size, reduced = f"i{axis}", nest.shape[axis], axis in (nest.reduced or ())
        if size == 1:
            continue
        alike = found and found[-1][1] == reduced and divided.isdisjoint((name, (inner := found[-1][0]).name))
        if alike and all(each.get(name, 0) == each.get(inner.name, 0) * inner.size for each in factors):
            found[-1] = (Counter(inner.name, inner.size * size), reduced)
        else:
            found.append((Counter(name, size), reduced))
    if len(found) > 1 and found[0][1] and not found[1][1] and found[0][0].size <= SHORT_ROW < found[1][0].size // 4:
        found[:2] = found[1::-1]  # So short a row would leave most lanes idle, so each lane takes a row of its own.
    columns, *outer = found or [(Counter("i", 1), False)]
    groups, rows = [c for c, reduced in outer if not reduced], [c for c, reduced in outer if reduced]
    return Loops(tuple(groups[::-1]), tuple(rows[::-1]), *columns)


def widest_step(lanes: int) -> int:
    """Return how far apart lanes may lie for it to be quicker to load all between them than to gather them."""
    return max(SMALL, lanes // 2)


def _pieces(extent: int, count: int, unit: int = 1) -> Sequence[tuple[int, int]]:
    units = ceil_div(extent, unit)
    if (count := min(count, units)) <= 1:
        return [(0, extent)]
    return list(itertools.pairwise([min(extent, units * n // count * unit) for n in range(count + 1)]))


def widest_table(column_bytes: int, room: int) -> int:
    """Return the most columns, in whole units, that fit in `room`."""
    return max(room // column_bytes // TILE_UNIT, 1) * TILE_UNIT


def widest_tile(loops: Loops, column_bytes: int, room: int, staged: bool) -> int | None:
    """Return the most columns that a task may have, if each takes `column_bytes` of `room`, or None for any number."""
    if not column_bytes or (staged and loops.columns_reduced):
        return None
    widest = widest_table(column_bytes, room)
    return min(widest, widest_table(loops.extents[1], STAGED_POINTS)) if staged else widest


def widest_transposed(loops: Loops, widest: int | None) -> int | None:
    """Return the most columns that a task may have if it reads an operand across that one's rows."""
    if math.prod(loops.extents) <= CACHED_POINTS:
        return widest
    return min(widest or loops.columns.size, max(TRANSPOSED_COLUMNS, loops.columns.size // MOST_TASKS))


def tasks_of(loops: Loops, work: int, widest: int | None, whole_rows: bool) -> tuple[list[Task], int]:
    """Return the tasks in the order of memory, and how many partial results each result has.

    `work` is the number of operations at one point. With `whole_rows`, no two tasks share a result.
    """
    groups, rows, columns = loops.extents
    wanted = max(1, min(MOST_TASKS, groups * rows * columns * work // LEAST_WORK))
    least_tiles = ceil_div(columns, widest) if widest else 1
    across_groups = _pieces(groups, wanted // least_tiles)
    wanted //= len(across_groups)
    terms = rows * (columns if loops.columns_reduced else 1)
    across_rows = _pieces(rows, 1 if whole_rows else min(wanted // least_tiles, terms // LEAST_TERMS))
    most_tiles = columns // LEAST_COLUMNS
    if whole_rows:
        most_tiles = 1 if loops.columns_reduced else columns // TILE_UNIT
    tiles = _pieces(columns, max(least_tiles, min(wanted // len(across_rows), most_tiles)), TILE_UNIT)
    each, results = len(tiles) if loops.columns_reduced else 1, loops.results
    tasks = [
        Task(*group, *row, *tile, (split * each + number % each) * results)
        for group in across_groups
        for split, row in enumerate(across_rows)
        for number, tile in enumerate(tiles)
    ]
    return tasks, len(across_rows) * each
