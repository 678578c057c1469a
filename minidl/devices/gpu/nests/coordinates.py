"""The C that tells a thread where it is: its coordinates in a tile, the tile's in the table, and its loops."""

import math
from collections.abc import Mapping, Sequence

from minidl.devices.gpu.nests import sizes
from minidl.devices.gpu.nests.emit import LANE, SHIFT, c_index, indented
from minidl.devices.gpu.nests.table import Order, Table
from minidl.devices.gpu.nests.tiling import Tiling
from minidl.support.sizes import ceil_div


def _digits(number: str, radices: Mapping[int, int]) -> dict[int, str]:
    """Return C for the digits of a number with these radices, lowest first. The highest has no bound."""
    digits, divisor = {}, 1
    for position, (d, radix) in enumerate(radices.items(), 1):
        quotient = number if divisor == 1 else f"{number} / {divisor}"
        digits[d] = quotient if position == len(radices) else f"{quotient} % {radix}" if radix > 1 else "0"
        divisor *= radix
    return digits


def _open_digits(number: str, radices: Mapping[int, int]) -> dict[int, str]:
    """Return the same for radices that are known at launch."""
    digits = {}
    for position, (d, radix) in enumerate(radices.items(), 1):
        digits[d] = number if position == len(radices) else f"{number} % {sizes.radix(radix)}"
        number = f"{number} / {sizes.radix(radix)}"
    return digits


def _small_digits(number: str, dimensions: Order, radices: Sequence[int]) -> dict[int, str]:
    """Return C for the digits of a number that is known to be less than the product of its radices."""
    return dict.fromkeys(dimensions, "0") | _digits(number, {d: radices[d] for d in dimensions if radices[d] > 1})


def _weighted(digits: Mapping[int, str], weights: Mapping[int, int]) -> str:
    """Return C for the sum of the digits that have a weight, each times its weight."""
    terms = [digits[d] + (f" * {weight}" if weight > 1 else "") for d, weight in weights.items() if digits[d] != "0"]
    return " + ".join(terms) or "0"


def _place_values(radices: Mapping[int, int]) -> dict[int, int]:
    return {d: math.prod(list(radices.values())[:position]) for position, d in enumerate(radices)}


class Coordinates:
    """The coordinates of one tiling. Its variables end in `suffix`, so that several tilings can share a kernel.

    Unless `holds_whole_rows` fixes the rows, the outermost dimension's extent is known only at launch. Where sizes
    are open, all are.
    """

    copies_whole_tiles = True  # Whether `each_point_twice` can tell the tiles that need no conditions.

    def __init__(self, table: Table, tiling: Tiling, holds_whole_rows: bool, suffix: str = "") -> None:
        self.table, self.tiling, self.suffix = table, tiling, suffix
        extents = [dimension.extent for dimension in table.dimensions]
        self.counts = [extent // tiling.lanes_along(d) for d, extent in enumerate(extents)] if suffix else table.counts
        self.points = math.prod(tiling.unroll)
        self.own_columns = math.prod(tiling.unroll[d] for d in table.columns)
        self._open = None if holds_whole_rows and table.dimensions[-1].is_row else len(extents) - 1
        self._thread = _small_digits("thread", tiling.order, tiling.threads)
        self._point = _small_digits("u", (*table.columns, *table.rows), tiling.unroll)

    def _is_bounded(self, d: int) -> bool:
        """Return whether a tile may stick out along a dimension."""
        return d == self._open or not self.table.fixed_sizes or self.counts[d] % self.tiling.span(d) > 0

    def _count(self, d: int) -> str:
        lanes = self.tiling.lanes_along(d)
        if d != self._open:
            return sizes.extent(self.counts[d])
        is_shifted = d == 0 and self.table.row_start is not None
        return f"(job.extent + {2 * (lanes - 1)}) / {lanes}" if is_shifted else f"job.extent / {lanes}"

    def corner(self, number: str, dimensions: Order) -> list[str]:
        """Return the declarations of the thread's first coordinates in the tile with this number along `dimensions`."""
        digits = _digits if self.table.fixed_sizes else _open_digits
        tile = (
            dict.fromkeys(dimensions, "0")
            if number == "0"
            else digits(number, {d: ceil_div(self.counts[d], self.tiling.span(d)) for d in dimensions})
        )
        lines = []
        for d in dimensions:
            first = f"first{d}{self.suffix}"
            lines.append(f"const int {first} = {tile[d]} * {self.tiling.span(d)}u + {self._thread[d]};")
            if self._is_bounded(d):
                lines.append(f"const int left{d}{self.suffix} = {self._count(d)} - {first};")
        return lines

    def _inside(self, d: int, move: str) -> str:
        """Return the condition that a point is inside the table. Where it must be, that is plain to the compiler."""
        condition = f"{move} < left{d}{self.suffix}"
        if d != self._open and self.table.fixed_sizes and self.counts[d] <= self.tiling.span(d):
            return f"({move} <= {self.counts[d] - self.tiling.threads[d]} || {condition})"
        return condition

    def _loop(self, header: str, steps: Mapping[int, str], lines: Sequence[str], whole: Order = ()) -> list[str]:
        """Return a loop that runs `lines` at the points inside the table, as all are along the dimensions `whole`."""
        moves = {d: _weighted(steps, {d: self.tiling.threads[d]}) for d in steps}
        bounded = [d for d in steps if self._is_bounded(d) and d not in whole]
        once = " && ".join(self._inside(d, "0") for d in bounded if moves[d] == "0")
        each = " && ".join(self._inside(d, moves[d]) for d in bounded if moves[d] != "0")
        coordinates = [f"const int x{d} = first{d}{self.suffix} + {moves[d]};" for d in steps]
        return indented(f"if ({once or 'true'}) {header} if ({each or 'true'})", [*coordinates, *lines])

    def each_point(self, lines: Sequence[str], whole: Order = ()) -> list[str]:
        """Return a loop over the thread's points `u` in a tile. Each is in the thread's column `c`."""
        names = [f"const int c = u % {self.own_columns};"]
        if self.table.row_start is not None:
            extent = "job.extent" if self._open == 0 else sizes.extent(self.table.dimensions[0].extent)
            names.append(f"const int {SHIFT} = u32({c_index(self.table.row_start)}) % LANES;")
            names.append(f"const Live live = {{{SHIFT} - x0 * LANES, int({extent} + {SHIFT} - x0 * LANES)}};")
        return self._loop(f"EACH(u, {self.points})", self._point, [*names, *lines], whole) if lines else []

    def each_point_twice(self, lines: Sequence[str]) -> list[str]:
        """Return `each_point`, with a copy that has no conditions for the tiles that lie inside the rows.

        A multiprocessor has few predicate registers. With a condition for each of many points, the compiler frees them
        by using the first loads before it has issued the last.
        """
        unrolled = tuple(d for d in self.table.rows if self.tiling.unroll[d] > 1 and self._is_bounded(d))
        if not (unrolled and self.copies_whole_tiles):
            return self.each_point(lines)
        is_whole = " && ".join(f"left{d} + int({self._thread[d]}) >= {self.tiling.span(d)}" for d in unrolled)
        return indented(f"if ({is_whole})", self.each_point(lines, unrolled)) + indented("else", self.each_point(lines))

    def each_column(self, lines: Sequence[str]) -> list[str]:
        """Return a loop over the thread's columns `c`."""
        steps = _small_digits("c", self.table.columns, self.tiling.unroll)
        return self._loop(f"EACH(c, {self.own_columns})", steps, lines) if lines else []

    def thread_among(self, dimensions: Order) -> str:
        """Return the thread's number among those that differ along these dimensions alone."""
        return _weighted(self._thread, _place_values({d: self.tiling.threads[d] for d in dimensions}))

    def place_in_tile(self, order: Order, with_lane: bool = True) -> str:
        """Return where the current point's element lies in a tile of shared memory that is laid out in `order`."""
        tiling = self.tiling
        strides = _place_values({d: tiling.span(d) * tiling.lanes_along(d) for d in order})
        by_thread = {d: stride * tiling.lanes_along(d) for d, stride in strides.items()}
        by_point = _weighted(self._point, {d: stride * tiling.threads[d] for d, stride in by_thread.items()})
        lane = f" + {LANE} * {strides[tiling.order[0]]}" if with_lane else ""
        return f"skewed({_weighted(self._thread, by_thread)}) + skewed({by_point}{lane})"
