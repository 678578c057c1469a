"""How kernels/few_channels.cuh divides a convolution among blocks and warps. That file explains the terms."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from minidl.devices.gpu.target import RESERVED_BYTES, Target
from minidl.ir.operation import Problem
from minidl.ops.convolution import ConvBackwardData, ConvBackwardFilter, Convolve
from minidl.support.sizes import ceil_div

FRAGMENT, PIECE, PIECE_BYTES = 16, 8, 16
SPARE_REGISTERS = 56  # of a thread's, for fragments, addresses and counters
MOST_SUMS = 108  # of a thread's, for the filter's gradient
LONGEST_SIDE = 64  # of a tile

# What a multiprocessor of an H100 does in one cycle, or how many it takes.
CYCLES_TO_MULTIPLY, CYCLES_TO_LOAD, CYCLES_TO_COPY, CYCLES_TO_MEET, BYTES_IN_A_CYCLE = 1.6, 4, 0.25, 400, 13


@functools.lru_cache(maxsize=256)
def _ends_of(reaches: tuple[tuple[int | None, ...], ...]) -> tuple[int, int]:
    """Return the first and the last place in a window at which a tap lies."""
    places = [reach for each in reaches for reach in each if reach is not None]
    return min(places, default=0), max(places, default=0)


class Axis(NamedTuple):
    """A spatial axis. `tiled` is the size of the output or, for the input's gradient, of the input."""

    tiled: int
    windowed: int
    step: int  # From one cell's window to the next.
    reaches: tuple[tuple[int | None, ...], ...]  # For each phase, where each tap lies in a window, if it has a part.

    @property
    def start(self) -> int:
        return _ends_of(self.reaches)[0]

    def box(self, cells: int) -> int:
        start, end = _ends_of(self.reaches)
        return (cells - 1) * self.step + end - start + 1

    def tiles(self, cells: int) -> int:
        return ceil_div(self.tiled, cells * len(self.reaches))


class Volume(NamedTuple):
    """A convolution as the kernel sees it. Its inputs are the channels of the windowed operand."""

    samples: int
    axes: tuple[Axis, ...]
    inputs: int
    outputs: int
    groups: int
    taps: int
    by_filter: bool

    @classmethod
    def of(cls, problem: Problem) -> "Volume":
        op = problem.op
        assert isinstance(op, Convolve)
        (x, w, y), geometry, axes = op.shapes(*problem.inputs), op.geometry, []
        by_data = isinstance(op, ConvBackwardData)
        for size, output, taps, stride, (before, _), dilation in zip(x[2:], y[2:], w[2:], *geometry[:3], strict=True):
            reaches = [tap * dilation - before for tap in range(taps)]
            if by_data:
                phases = ([None if (n - r) % stride else (n - r) // stride for r in reaches] for n in range(stride))
                axes.append(Axis(size, output, 1, tuple(map(tuple, phases))))
            else:
                axes.append(Axis(output, size, stride, (tuple(reaches),)))
        samples, planes = (x[0], []) if len(axes) == 3 else (1, [Axis(x[0], x[0], 1, ((0,),))])
        channels = (y[1], x[1]) if by_data else (x[1], y[1])
        by_filter = isinstance(op, ConvBackwardFilter)
        return cls(samples, (*planes, *axes), *channels, geometry.groups, math.prod(w[2:]), by_filter)

    @property
    def phases(self) -> int:
        return math.prod(len(axis.reaches) for axis in self.axes)

    @property
    def unit(self) -> tuple[int, int] | None:
        """The inputs and outputs that a warp multiplies, or None if the channels do not divide into such."""
        if self.inputs % FRAGMENT or self.outputs % FRAGMENT:
            return None
        if self.groups == 1:
            return math.gcd(self.inputs, 32) if self.by_filter else self.inputs, math.gcd(self.outputs, 32)
        width = self.inputs // self.groups
        return (max(width, FRAGMENT),) * 2 if self.inputs == self.outputs and width in (2, 4, 8, 16, 32) else None

    def box(self, tile: Sequence[int]) -> tuple[int, ...]:
        return tuple(axis.box(cells) for axis, cells in zip(self.axes, tile, strict=True))

    def tiles(self, tile: Sequence[int]) -> int:
        return self.samples * math.prod(axis.tiles(cells) for axis, cells in zip(self.axes, tile, strict=True))

    def offsets(self, tile: Sequence[int]) -> tuple[int, ...]:
        """Return, for each phase and tap, the cell of a box that the tile's first cell meets, or -1."""
        (_, height, width), found = self.box(tile), []
        for phase in itertools.product(*(axis.reaches for axis in self.axes)):
            for tap in itertools.product(*phase):
                cell = [reach - axis.start for reach, axis in zip(tap, self.axes, strict=True) if reach is not None]
                found.append((cell[0] * height + cell[1]) * width + cell[2] if len(cell) == 3 else -1)
        return tuple(found)


class Plan(NamedTuple):
    """A block's work. It has `units` × `warps` warps, and for the filter's gradient that many for each set of taps."""

    tile: tuple[int, ...]
    units: int
    warps: int  # These share a unit's cells.
    own: int  # A warp's fragments of 16 cells or, for the filter's gradient, its taps.
    chunk: int  # The channels of a unit that one box holds.
    resident: int = 1

    def all_warps(self, volume: Volume) -> int:
        return self.units * self.warps * (volume.taps // self.own if volume.by_filter else 1)

    def blocks(self, volume: Volume, target: Target) -> tuple[int, int]:
        """Return how many blocks divide the channels, and how many the tiles."""
        unit_in, unit_out = _unit(volume)
        dense_inputs = volume.inputs // unit_in if volume.by_filter and volume.groups == 1 else 1
        across, tiles = dense_inputs * volume.outputs // unit_out // self.units, volume.tiles(self.tile)
        return across, min(max(target.multiprocessors * self.resident // across, 1), tiles)

    def boxes(self, volume: Volume) -> list[tuple[int, int]]:
        """Return the cells and the pieces of each box that is fetched for one turn."""
        is_diagonal, cells = volume.groups > 1, math.prod(volume.box(self.tile))
        if not volume.by_filter:
            return [(cells, self.chunk * self.units**is_diagonal // PIECE)]
        steps = ceil_div(math.prod(self.tile), FRAGMENT)
        outputs = _unit(volume)[1] * self.units**is_diagonal
        return [(cells, self.chunk * self.units // PIECE), (steps * FRAGMENT, outputs // PIECE)]

    def shared_bytes(self, volume: Volume) -> int:
        filter_bytes = 0 if volume.by_filter else 2 * self.units * volume.taps * math.prod(_unit(volume))
        return filter_bytes + 2 * PIECE_BYTES * sum(cells * (pieces | 1) for cells, pieces in self.boxes(volume))

    def workspace_bytes(self, volume: Volume, target: Target) -> int:
        """Return the size of the packed filter, or of the partial sums of its gradient."""
        if not volume.by_filter:
            return 2 * volume.outputs * volume.taps * _unit(volume)[0]
        size = volume.outputs * volume.taps * volume.inputs // volume.groups
        return 4 * size * self.blocks(volume, target)[1] * self.warps

    def cycles(self, volume: Volume, target: Target) -> float:
        """Return an estimate of the kernel's time."""
        (unit_in, unit_out), warps = _unit(volume), self.all_warps(volume)
        ins, outs = self.chunk // FRAGMENT, unit_out // FRAGMENT
        if volume.by_filter:
            steps = ceil_div(math.prod(self.tile), FRAGMENT * self.warps)
            products, loads = steps * 2 * self.own * ins * outs, steps * (outs + self.own * ins)
        else:
            products, loads = volume.taps * ins * 2 * self.own * outs, volume.taps * ins * (self.own + outs)
        last = volume.axes[-1]
        conflicts = math.gcd(last.step, 8) * (1 if self.tile[-1] % 8 == 0 or last.box(1) == 1 else 1.3)
        uneven = ceil_div(warps * self.resident, 4) * 4 / (warps * self.resident)
        work = warps * math.hypot(products * CYCLES_TO_MULTIPLY * uneven, loads * CYCLES_TO_LOAD * conflicts)
        pieces = sum(cells * pieces for cells, pieces in self.boxes(volume))
        stored = (
            0
            if volume.by_filter
            else math.prod(self.tile) * volume.phases * self.units * unit_out * self.chunk / unit_in
        )
        short_runs = max(4 / self.boxes(volume)[0][1], 1) ** 0.5
        memory = (
            (pieces * PIECE_BYTES * short_runs * 0.6 + 2 * stored) / BYTES_IN_A_CYCLE * (1 + 0.5 / self.resident**2)
        )
        waiting = max(12 / (warps * self.resident), 1) ** 0.3
        turn = math.hypot((work + pieces * CYCLES_TO_COPY) * waiting, memory) + CYCLES_TO_MEET / self.resident
        across, down = self.blocks(volume, target)
        turns = ceil_div(volume.tiles(self.tile), down) * unit_in // self.chunk + 0.5
        merging = 2 * self.workspace_bytes(volume, target) / BYTES_IN_A_CYCLE / target.multiprocessors
        return turns * turn * ceil_div(across * down, target.multiprocessors) + merging


def _unit(volume: Volume) -> tuple[int, int]:
    assert volume.unit is not None
    return volume.unit


@functools.lru_cache(maxsize=256)
def best_tile(volume: Volume, cells: int) -> tuple[int, ...]:
    """Return the tile of at most so many cells that covers the volume with the least work."""

    def sides(axis: Axis) -> set[int]:
        size = axis.tiles(1)
        return {min(side, size) for side in (4, 8, 16)} | {
            side for side in range(1, min(size, LONGEST_SIDE) + 1) if ceil_div(size, ceil_div(size, side)) == side
        }

    def work(tile: tuple[int, ...]) -> float:
        return volume.tiles(tile) * (cells * (1 if tile[-1] % 8 == 0 else 1.15) + math.prod(volume.box(tile)) / 2)

    planes = volume.axes[0].tiles(1)
    faces = [face for face in itertools.product(*map(sides, volume.axes[1:])) if math.prod(face) <= cells]
    return min(((min(cells // math.prod(face), planes), *face) for face in faces), key=work)


def _drafts(volume: Volume) -> Iterator[tuple[Plan, int]]:
    """Yield plans, each with the registers that its sums take."""
    (unit_in, unit_out), is_dense = _unit(volume), volume.groups == 1
    available = volume.inputs // unit_in if volume.by_filter else volume.outputs // unit_out
    for units in (n for n in (1, 2, 3, 4, 8) if available % n == 0):
        if volume.by_filter:
            fitting = range(1, MOST_SUMS * 32 // (unit_in * unit_out) + 1)
            own = max(n for n in fitting if volume.taps % n == 0)
            for warps, cells in itertools.product((1, 2, 4), (64, 128, 256, 512)):
                yield Plan(best_tile(volume, cells), units, warps, own, unit_in), own * unit_in * unit_out // 32
            continue
        may_chunk = is_dense and volume.phases == 1
        chunks = [n for n in (16, 32, 64) if unit_in % n == 0] if may_chunk else [unit_in]
        for warps, own, chunk in itertools.product((1, 2, 4, 8), (2, 4), chunks):
            yield Plan(best_tile(volume, warps * own * FRAGMENT), units, warps, own, chunk), own * unit_out // 2


@functools.lru_cache(maxsize=512)
def plans(volume: Volume, target: Target) -> list[Plan]:
    """Return the plans that fit a multiprocessor, the likely fastest first."""
    found = set()
    for plan, sums in _drafts(volume):
        threads = plan.all_warps(volume) * target.warp_width
        by_registers = target.registers // (threads * (sums + SPARE_REGISTERS))
        resident = min(by_registers, target.product_bytes // (plan.shared_bytes(volume) + RESERVED_BYTES), 4)
        if resident and 128 <= threads <= 512:
            found.add(plan._replace(resident=resident))
    return sorted(found, key=lambda plan: (plan.cycles(volume, target), plan))
