"""Depthwise convolutions, which cuDNN runs some twenty times slower than memory allows, by kernels/depthwise.cu."""

import functools
import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from minidl.core.device import Buffer, Launch, in_order
from minidl.devices.gpu.generated import size_refusal
from minidl.devices.gpu.kernel_cache import Runner
from minidl.devices.gpu.sources import specialised
from minidl.devices.gpu.target import Target
from minidl.ir.dtypes import FLOAT32, FLOAT64
from minidl.ir.operation import Problem
from minidl.ir.spec import Shape
from minidl.ops.convolution import ConvBackwardData, ConvBackwardFilter, Convolve
from minidl.support.sizes import ceil_div
from minidl.tuning.planar import planar
from minidl.tuning.solver import Candidate, Context, Solver

THREADS = 128
MERGE_THREADS, MERGE_COLUMNS = 256, 8
SPARE_REGISTERS = 24  # of a thread's, for addresses and counters
BUDGETS = ((8, 3), (8, 4), (4, 5))  # bytes in one load and blocks on a multiprocessor, the likely fastest first
LONGEST_TILE = 8


class Span(NamedTuple):
    """One axis of a tile."""

    cells: int
    window: tuple[int, ...]  # The offsets of the other operand's cells that those meet.
    tiles: int


_ONE_PLANE = Span(1, (0,), 1)


class Blocking(NamedTuple):
    """How a thread's tile is shaped, and how many blocks must fit on a multiprocessor."""

    lanes: int
    resident_blocks: int
    spans: tuple[Span, ...]

    @property
    def configuration(self) -> tuple[Any, ...]:
        """The flat form in which a candidate holds it, and the database stores it."""
        return self.lanes, self.resident_blocks, *self.spans

    @classmethod
    def of(cls, candidate: Candidate) -> "Blocking":
        assert isinstance(candidate.configuration, tuple)
        lanes, resident_blocks, *spans = candidate.configuration
        return cls(lanes, resident_blocks, tuple(spans))


class Grid(NamedTuple):
    blocks: int
    workers: int
    splits: int


def _shapes(problem: Problem) -> tuple[Shape, Shape, Shape]:
    """Return the shapes of the operand that is cut into tiles, of the filter, and of the one read in windows."""
    assert isinstance(problem.op, Convolve)
    x, w, y = problem.op.shapes(*problem.inputs)
    return (x, w, y) if isinstance(problem.op, ConvBackwardData) else (y, w, x)


def _spans(problem: Problem, axis: int) -> Iterator[Span]:
    assert isinstance(problem.op, Convolve)
    (tiled, w, _), geometry = _shapes(problem), problem.op.geometry
    stride, size = geometry.stride[axis], tiled[2 + axis]
    reaches = [tap * geometry.dilation[axis] - geometry.padding[axis][0] for tap in range(w[2 + axis])]
    by_data = isinstance(problem.op, ConvBackwardData)
    step = stride if by_data else 1
    for cells in range(step, LONGEST_TILE + 1, step):
        pairs = itertools.product(range(cells), reaches)
        if by_data:
            window = {(cell - reach) // stride for cell, reach in pairs if (cell - reach) % stride == 0}
        else:
            window = {cell * stride + reach for cell, reach in pairs}
        yield Span(cells, tuple(sorted(window)), ceil_div(size, cells))


def _cells(spans: Sequence[Span]) -> tuple[int, int]:
    """Return the number of cells in a tile's window, and in the tile."""
    return math.prod(len(span.window) for span in spans), math.prod(span.cells for span in spans)


def _best_blocking(problem: Problem, target: Target, load_bytes: int, resident_blocks: int) -> Blocking | None:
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
        return lanes * taps + window * words + extra <= registers

    def accesses(spans: Sequence[Span]) -> int:
        return math.prod(span.tiles for span in spans) * sum(_cells(spans))

    fitting = list(filter(fits, itertools.product(*(_spans(problem, axis) for axis in range(len(kernel))))))
    return Blocking(lanes, resident_blocks, min(fitting, key=accesses)) if fitting else None


@functools.lru_cache(maxsize=512)
def _blockings(problem: Problem, target: Target) -> tuple[Blocking, ...]:
    """Return a blocking for each budget. There are none if the kernel or the stride is too large for the registers."""
    return tuple(blocking for budget in BUDGETS if (blocking := _best_blocking(problem, target, *budget)))


def _source(problem: Problem, blocking: Blocking) -> str:
    assert isinstance(problem.op, Convolve)
    (tiled, w, windowed), geometry = _shapes(problem), problem.op.geometry
    spans = (_ONE_PLANE, *blocking.spans)[-3:]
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
    constants: dict[str, int | tuple[int, ...]] = {
        **{f"{name}_{axis}": n for name, each in per_axis.items() for axis, n in zip("DHW", each[-3:], strict=True)},
        "WINDOW_PLANES": spans[0].window,
        "WINDOW_ROWS": spans[1].window,
        "WINDOW_COLUMNS": spans[2].window,
        "AXES": geometry.rank,
        "CHANNELS": w[0],
        "LANES": blocking.lanes,
        "BY_DATA": isinstance(problem.op, ConvBackwardData),
        "BY_FILTER": isinstance(problem.op, ConvBackwardFilter),
        "THREADS": THREADS,
        "RESIDENT_BLOCKS": blocking.resident_blocks,
        "MERGE_THREADS": MERGE_THREADS,
        "MERGE_COLUMNS": MERGE_COLUMNS,
        "QUICK": False,
    }
    return specialised("depthwise.cu", problem.inputs[0].dtype, constants)


class Depthwise(Solver):
    """Runs depthwise convolutions. The filter's gradient needs workspace, and without any is left to other solvers."""

    engine = "cuda"
    ops = (Convolve,)

    def __init__(self, runner: Runner) -> None:
        self.runner = runner

    def suits(self, problem: Problem, context: Context) -> bool:
        problem = planar(problem)
        assert isinstance(problem.op, Convolve)
        x, w, _ = problem.op.shapes(*problem.inputs)
        return (
            problem.op.geometry.rank <= 3
            and 1 < problem.op.geometry.groups == x[1] == w[0]
            and all(spec.size and spec.dtype != FLOAT64 for spec in problem.inputs)
            and bool(_blockings(problem, self.runner.target))
        )

    def refusal(self, problem: Problem, context: Context) -> str | None:
        return size_refusal(problem)

    def _grid(self, problem: Problem, blocking: Blocking) -> Grid:
        """Take no more blocks than run at once, so that a thread loads its filter, or writes its sums, only once."""
        batch, channels, *_ = _shapes(problem)[0]
        team, tiles = channels // blocking.lanes, batch * math.prod(span.tiles for span in blocking.spans)
        resident_threads = self.runner.target.multiprocessors * blocking.resident_blocks * THREADS
        workers = max(min(resident_threads // team, tiles), 1)
        blocks = ceil_div(workers * team, THREADS)
        return Grid(blocks, workers, min(blocks, workers))

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        problem = planar(problem)
        split_bytes = problem.outputs[0].size * FLOAT32.itemsize if isinstance(problem.op, ConvBackwardFilter) else 0
        for blocking in _blockings(problem, self.runner.target):
            tile = "x".join(str(span.cells) for span in blocking.spans)
            name = f"depthwise {tile}x{blocking.lanes}, {blocking.resident_blocks} blocks"
            yield Candidate(name, self._grid(problem, blocking).splits * split_bytes, blocking.configuration)

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        return [_source(planar(problem), Blocking.of(candidate))]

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
        source, grid = _source(problem, blocking), self._grid(problem, blocking)
        pointers = [buffer.address for buffer in (*inputs, *outputs, workspace)]
        job = struct.pack("4Q3i0Q", *pointers, problem.inputs[0].shape[0], grid.workers, grid.splits)
        first = self.runner.launcher(source, "depthwise", (grid.blocks, 1), THREADS, job)
        if not isinstance(problem.op, ConvBackwardFilter):
            return first
        blocks = ceil_div(problem.outputs[0].size, MERGE_COLUMNS)
        return in_order([first, self.runner.launcher(source, "merge", (blocks, 1), MERGE_THREADS, job)])
