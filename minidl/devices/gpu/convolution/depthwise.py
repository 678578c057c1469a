"""Depthwise convolutions, which cuDNN runs some twenty times slower than memory allows, by kernels/depthwise.cuh."""

import functools
import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from minidl.core.device import Buffer, Launch, in_order
from minidl.devices.gpu.solver import KernelSolver
from minidl.devices.gpu.sources import specialised
from minidl.devices.gpu.target import Target
from minidl.ir.dtypes import FLOAT32, FLOAT64
from minidl.ir.operation import Problem
from minidl.ir.spec import Shape
from minidl.ops.convolution import ConvBackwardData, ConvBackwardFilter, Convolve
from minidl.support.sizes import ceil_div, round_up
from minidl.tuning.planar import planar
from minidl.tuning.solver import Candidate, Context

THREADS = 128
MERGE_THREADS, MERGE_COLUMNS = 256, 8
SPARE_REGISTERS = 24  # of a thread's, for addresses and counters
BUDGETS = ((8, 3), (8, 4), (4, 5))  # bytes in one load and blocks on a multiprocessor, the likely fastest first
LONGEST_TILE, LONGEST_STRIP = 8, 16
LINE_BUDGETS = ((4, 4), (4, 5), (2, 7))  # lanes, and blocks on a multiprocessor
MANY_TAPS = 25
WIDTHS, MOST_PADDING = (16, 8, 4, 2, 1), 1.15  # Threads along the channels, of which the last block may have some idle.


class Span(NamedTuple):
    """One axis of a tile."""

    cells: int
    window: tuple[int, ...]  # The offsets of the other operand's cells that those meet.
    tiles: int


_ONE_PLANE = Span(1, (0,), 1)


class Blocking(NamedTuple):
    """How a thread's tile is shaped, and how many blocks must fit on a multiprocessor.

    With one span, that of the last axis, the filter is taken line by line.
    """

    lanes: int
    resident_blocks: int
    spans: tuple[Span, ...]

    def __str__(self) -> str:
        tile = "x".join(str(span.cells) for span in self.spans)
        return f"depthwise {tile}x{self.lanes}, {self.resident_blocks} blocks"

    @property
    def cells(self) -> int:
        return math.prod(span.cells for span in self.spans)

    @property
    def by_lines(self) -> bool:
        return len(self.spans) == 1

    @property
    def configuration(self) -> tuple[Any, ...]:
        """The flat form in which a candidate holds it, and the database stores it."""
        return self.lanes, self.resident_blocks, *self.spans

    @classmethod
    def of(cls, candidate: Candidate) -> "Blocking":
        assert isinstance(candidate.configuration, tuple)
        lanes, resident_blocks, *spans = candidate.configuration
        return cls(lanes, resident_blocks, tuple(spans))


class Registers(NamedTuple):
    """What other work in the kernel takes of a thread's registers."""

    by_lane: int = 0
    by_cell: int = 0


class Grid(NamedTuple):
    blocks: tuple[int, int]
    workers: int
    splits: int


def _shapes(problem: Problem) -> tuple[Shape, Shape, Shape]:
    """Return the shapes of the operand that is cut into tiles, of the filter, and of the one read in windows."""
    assert isinstance(problem.op, Convolve)
    x, w, y = problem.op.shapes(*problem.inputs)
    return (x, w, y) if isinstance(problem.op, ConvBackwardData) else (y, w, x)


def _spans(problem: Problem, axis: int, longest: int = LONGEST_TILE) -> Iterator[Span]:
    assert isinstance(problem.op, Convolve)
    (tiled, w, _), geometry = _shapes(problem), problem.op.geometry
    stride, size = geometry.stride[axis], tiled[2 + axis]
    reaches = [tap * geometry.dilation[axis] - geometry.padding[axis][0] for tap in range(w[2 + axis])]
    by_data = isinstance(problem.op, ConvBackwardData)
    step = stride if by_data else 1
    for cells in range(step, longest + 1, step):
        pairs = itertools.product(range(cells), reaches)
        if by_data:
            window = {(cell - reach) // stride for cell, reach in pairs if (cell - reach) % stride == 0}
        else:
            window = {cell * stride + reach for cell, reach in pairs}
        yield Span(cells, tuple(sorted(window)), ceil_div(size, cells))


def _cells(spans: Sequence[Span]) -> tuple[int, int]:
    """Return the number of cells in a tile's window, and in the tile."""
    return math.prod(len(span.window) for span in spans), math.prod(span.cells for span in spans)


def best_blocking(
    problem: Problem, target: Target, load_bytes: int, resident_blocks: int, taken: Registers
) -> Blocking | None:
    """Return, of the tiles that fit in registers, the one that covers a sample with the fewest loads and stores."""
    (channels, _, *kernel), itemsize = _shapes(problem)[1], problem.inputs[0].dtype.itemsize
    registers, taps = target.registers // (THREADS * resident_blocks) - SPARE_REGISTERS, math.prod(kernel)
    lanes = math.gcd(channels, load_bytes // itemsize)
    while lanes > 1 and 2 * lanes * taps > registers:
        lanes //= 2
    words = ceil_div(lanes * itemsize, 4)

    def fits(spans: Sequence[Span]) -> bool:
        window, tile = _cells(spans)
        # The window's registers come free as a tile's sums fill up, so only about half of those are extra.
        extra = tile * words if isinstance(problem.op, ConvBackwardFilter) else tile * lanes // 2
        return lanes * (taps + taken.by_lane) + window * words + extra + tile * taken.by_cell <= registers

    def accesses(spans: Sequence[Span]) -> int:
        return math.prod(span.tiles for span in spans) * sum(_cells(spans))

    fitting = list(filter(fits, itertools.product(*(_spans(problem, axis) for axis in range(len(kernel))))))
    return Blocking(lanes, resident_blocks, min(fitting, key=accesses)) if fitting else None


def has_many_taps(problem: Problem) -> bool:
    """Whether each cell of the input meets so many taps that the filter is best taken line by line."""
    assert isinstance(problem.op, Convolve)
    return math.prod(_shapes(problem)[1][2:]) >= MANY_TAPS * math.prod(problem.op.geometry.stride)


def _width(problem: Problem, lanes: int, target: Target) -> int | None:
    """Return how many of a block's threads lie along the channels, when their filters must fit in shared memory."""
    (channels, *filter_shape), itemsize = _shapes(problem)[1], problem.inputs[0].dtype.itemsize
    room = target.shared_bytes // (math.prod(filter_shape) * lanes * itemsize)
    even = (width for width in WIDTHS if round_up(channels, width * lanes) <= MOST_PADDING * channels)
    return next((width for width in even if width <= room), None)


def _best_strip(problem: Problem, target: Target, most_lanes: int, resident_blocks: int) -> Blocking | None:
    """Return, of the strips that fit in registers beside a line of taps, the one that takes the fewest instructions."""
    (channels, _, *kernel), itemsize = _shapes(problem)[1], problem.inputs[0].dtype.itemsize
    registers, taps = target.registers // (THREADS * resident_blocks) - SPARE_REGISTERS, kernel[-1]
    spans, lanes = list(_spans(problem, len(kernel) - 1, LONGEST_STRIP)), math.gcd(channels, most_lanes)

    def instructions(blocking: Blocking) -> float:
        lanes, _, (span,) = blocking
        return span.tiles * (span.cells * taps + len(span.window) + (len(span.window) + taps + 20) / lanes)

    def fits(blocking: Blocking) -> bool:
        lanes, _, (span,) = blocking
        needed = lanes * (taps + span.cells) + len(span.window) * ceil_div(lanes * itemsize, 4) // 2
        return needed <= registers and _width(problem, lanes, target) is not None

    strips = (Blocking(n, resident_blocks, (span,)) for n in (4, 2, 1) if n <= lanes for span in spans)
    return min(filter(fits, strips), key=instructions, default=None)


@functools.lru_cache(maxsize=512)
def _blockings(problem: Problem, target: Target) -> tuple[Blocking, ...]:
    """Return a blocking for each budget. There are none if a line of the filter is too long for the registers."""
    tiles = [blocking for budget in BUDGETS if (blocking := best_blocking(problem, target, *budget, Registers()))]
    if tiles and not has_many_taps(problem):
        return tuple(tiles)
    return *(blocking for budget in LINE_BUDGETS if (blocking := _best_strip(problem, target, *budget))), *tiles


def tile_constants(problem: Problem, blocking: Blocking) -> dict[str, int | tuple[int, ...]]:
    """Return what kernels/depthwise.cuh must know of a problem and its tiles."""
    assert isinstance(problem.op, Convolve)
    (tiled, w, windowed), geometry = _shapes(problem), problem.op.geometry
    spans = (_ONE_PLANE, _ONE_PLANE, *blocking.spans)[-3:]
    per_axis = {  # Each starts with the value for the depth of an image.
        "TILED": (1, *tiled[2:]),
        "WINDOWED": (1, *windowed[2:]),
        "KERNEL": (1, *w[2:]),
        "STRIDE": (1, *geometry.stride),
        "DILATION": (1, *geometry.dilation),
        "BEFORE": (0, *geometry.before),
        "TILE": tuple(span.cells for span in spans),
        "WINDOW": tuple(len(span.window) for span in spans),
    }
    return {
        **{f"{name}_{axis}": n for name, each in per_axis.items() for axis, n in zip("DHW", each[-3:], strict=True)},
        "WINDOW_PLANES": spans[0].window,
        "WINDOW_ROWS": spans[1].window,
        "WINDOW_COLUMNS": spans[2].window,
        "AXES": geometry.rank,
        "CHANNELS": w[0],
        "BY_DATA": isinstance(problem.op, ConvBackwardData),
    }


def _source(problem: Problem, blocking: Blocking, target: Target) -> str:
    constants = tile_constants(problem, blocking) | {
        "LANES": blocking.lanes,
        "BY_FILTER": isinstance(problem.op, ConvBackwardFilter),
        "THREADS": THREADS,
        "RESIDENT_BLOCKS": blocking.resident_blocks,
        "MERGE_THREADS": MERGE_THREADS,
        "MERGE_COLUMNS": MERGE_COLUMNS,
    }
    if blocking.by_lines:
        constants["WIDTH"] = width = _width(problem, blocking.lanes, target) or 1
        wide_bytes = math.prod(_shapes(problem)[1][2:]) * width * blocking.lanes * FLOAT32.itemsize
        constants["WIDE_TAPS"] = wide_bytes <= target.shared_bytes // 2
    return specialised(
        "depthwise_lines.cu" if blocking.by_lines else "depthwise.cu", problem.inputs[0].dtype, constants
    )


def is_depthwise(problem: Problem) -> bool:
    """Whether a problem is a convolution in which each channel has one filter of its own, in a type that we take."""
    if not isinstance(problem.op, Convolve):
        return False
    (x, w, _), geometry = problem.op.shapes(*problem.inputs), problem.op.geometry
    are_usable = all(spec.size and spec.dtype != FLOAT64 for spec in problem.inputs)
    return geometry.rank <= 3 and 1 < geometry.groups == x[1] == w[0] and are_usable


class Depthwise(KernelSolver):
    """Runs depthwise convolutions. The filter's gradient needs workspace, and without any is left to other solvers."""

    ops = (Convolve,)

    def suits(self, problem: Problem, context: Context) -> bool:
        problem = planar(problem)
        return is_depthwise(problem) and bool(_blockings(problem, self.target))

    def _grid(self, problem: Problem, blocking: Blocking) -> Grid:
        """Take no more blocks than run at once, so that a thread loads its filter, or writes its sums, only once."""
        if blocking.by_lines:
            return self._grid_of_strips(problem, blocking)
        batch, channels, *_ = _shapes(problem)[0]
        team, tiles = channels // blocking.lanes, batch * math.prod(span.tiles for span in blocking.spans)
        resident_threads = self.target.multiprocessors * blocking.resident_blocks * THREADS
        workers = max(min(resident_threads // team, tiles), 1)
        blocks = ceil_div(workers * team, THREADS)
        return Grid((blocks, 1), workers, min(blocks, workers))

    def _grid_of_strips(self, problem: Problem, blocking: Blocking) -> Grid:
        ((batch, channels, *size), w, _), target = _shapes(problem), self.target
        width = _width(problem, blocking.lanes, target) or 1
        across, height = ceil_div(channels, width * blocking.lanes), THREADS // width
        places = max(target.multiprocessors * blocking.resident_blocks // across, 1) * height
        lines = math.prod(w[2:-1]) if isinstance(problem.op, ConvBackwardFilter) else 1
        workers = max(min(places // lines, batch * math.prod(size[:-1]) * blocking.spans[0].tiles), 1)
        return Grid((across, ceil_div(workers * lines, height)), workers, workers)

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        problem = planar(problem)
        split_bytes = problem.outputs[0].size * FLOAT32.itemsize if isinstance(problem.op, ConvBackwardFilter) else 0
        for blocking in _blockings(problem, self.target):
            yield Candidate(str(blocking), self._grid(problem, blocking).splits * split_bytes, blocking.configuration)

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        return [_source(planar(problem), Blocking.of(candidate), self.target)]

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        problem, blocking = planar(problem), Blocking.of(candidate)
        source, grid = _source(problem, blocking, self.target), self._grid(problem, blocking)
        pointers = [buffer.address for buffer in (*inputs, *outputs, workspace)]
        job = struct.pack("4Q3i0Q", *pointers, problem.inputs[0].shape[0], grid.workers, grid.splits)
        first = self.runner.launcher(source, "depthwise", grid.blocks, THREADS, job)
        if not isinstance(problem.op, ConvBackwardFilter):
            return first
        blocks = ceil_div(problem.outputs[0].size, MERGE_COLUMNS)
        return in_order([first, self.runner.launcher(source, "merge", (blocks, 1), MERGE_THREADS, job)])
