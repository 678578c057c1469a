"""How a nest becomes loops, and its loops tasks. generate.py explains groups, rows and columns."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from minidl.codegen.index import At, Counter, Digit, Index
from minidl.codegen.nest import Nest
from minidl.support.sizes import ceil_div

# None of these depends on the number of threads, and so neither does the order of any sum.
MOST_TASKS = 128
LEAST_WORK = 2**16  # scalar operations in a task, which take a few times as long as handing it over
LEAST_TERMS = 128  # behind one partial result, so that merging them is a small part of the work
LEAST_COLUMNS = 1024  # in a tile: shorter runs of memory defeat the prefetcher


class Loops(NamedTuple):
    """Counters, outermost first. One that stands for several axes has the innermost's name."""

    groups: tuple[Counter, ...]
    rows: tuple[Counter, ...]
    columns: Counter
    columns_reduced: bool

    @property
    def extents(self) -> tuple[int, int, int]:
        return math.prod(c.size for c in self.groups), math.prod(c.size for c in self.rows), self.columns.size

    @property
    def kept(self) -> int:
        """How many results a reduction has."""
        return self.extents[0] * (1 if self.columns_reduced else self.columns.size)


class Task(NamedTuple):
    first_group: int
    end_group: int
    first_row: int
    end_row: int
    first_column: int
    end_column: int
    destination: int  # where its partial results start


def point_of(nest: Nest) -> At:
    return tuple(Index.counting(f"i{axis}", size) for axis, size in enumerate(nest.shape))


def loops_of(nest: Nest, indices: Iterable[Index]) -> Loops:
    """Neighbouring axes become one loop where every index takes them as one. `indices` are in terms of `point_of`."""
    factors = [{atom.name: f for atom, f in index.terms if isinstance(atom, Counter)} for index in set(indices)]
    divided = {name for i in indices for atom, _ in i.terms if isinstance(atom, Digit) for name in atom.base.counters}
    found: list[tuple[Counter, bool]] = []  # innermost first, each with whether it is reduced
    for axis in reversed(nest.order):
        name, size, reduced = f"i{axis}", nest.shape[axis], axis in (nest.reduced or ())
        if size == 1:
            continue
        alike = found and found[-1][1] == reduced and divided.isdisjoint((name, (inner := found[-1][0]).name))
        if alike and all(each.get(name, 0) == each.get(inner.name, 0) * inner.size for each in factors):
            found[-1] = (Counter(inner.name, inner.size * size), reduced)
        else:
            found.append((Counter(name, size), reduced))
    columns, *outer = found or [(Counter("i", 1), False)]
    groups, rows = (tuple(c for c, reduced in reversed(outer) if reduced == wanted) for wanted in (False, True))
    return Loops(groups, rows, *columns)


def _pieces(extent: int, count: int, unit: int = 1) -> Sequence[tuple[int, int]]:
    units = ceil_div(extent, unit)
    count = max(1, min(count, units))
    return list(itertools.pairwise(min(extent, units * n // count * unit) for n in range(count + 1)))


def tasks_of(loops: Loops, work: int, unit: int, widest: int | None) -> tuple[list[Task], int]:
    """The tasks in the order of memory, and how many partial results each result has.

    `work` is the operations at one point. Tiles of columns start at multiples of `unit`, and are at most `widest`.
    """
    groups, rows, columns = loops.extents
    wanted = max(1, min(MOST_TASKS, groups * rows * columns * work // LEAST_WORK))
    least_tiles = ceil_div(columns, widest) if widest else 1
    across_groups = _pieces(groups, wanted // least_tiles)
    wanted //= len(across_groups)
    terms = rows * (columns if loops.columns_reduced else 1)
    across_rows = _pieces(rows, min(wanted // least_tiles, terms // LEAST_TERMS))
    tiles = _pieces(columns, max(least_tiles, min(wanted // len(across_rows), columns // LEAST_COLUMNS)), unit)
    each = len(tiles) if loops.columns_reduced else 1
    tasks = [
        Task(*group, *row, *tile, (split * each + number % each) * loops.kept)
        for group in across_groups
        for split, row in enumerate(across_rows)
        for number, tile in enumerate(tiles)
    ]
    return tasks, len(across_rows) * each
