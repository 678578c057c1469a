"""Depthwise convolutions, in all three directions. Vectors run along the channels.

They are bound by memory, so a kernel walks the target in order: a small tile of one plane's pixels at a time, and
within it through the channels. The tile's pixels share the loads of their weights and of their window of the source.
A filter of several planes is applied a plane at a time, and the tile's sums pass through the target in between.

The packed weights, and the sums of their gradient, are laid out as [vector of channels][tap][lane].
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from minidl.devices.cpu.convolution import splits
from minidl.devices.cpu.convolution.builder import ConvBuilder
from minidl.devices.cpu.convolution.packing import packing
from minidl.devices.cpu.convolution.plan import Conv, KernelCall, Offer, Plan, Side
from minidl.devices.cpu.epilogue import Vector
from minidl.devices.cpu.isa import Isa, Machine
from minidl.devices.cpu.llvm.builder import Pointer
from minidl.devices.cpu.llvm.values import Index, Value
from minidl.support.arguments import Pair
from minidl.support.sizes import ceil_div, even_block, round_up

MOST_TAPS = 128  # Every tap of a plane is unrolled.
FEW_TAPS = 25
FEW_MASKED_TAPS = 9  # This takes the place of FEW_TAPS where the channels do not fill a vector.
MOST_STRIDE = 4  # So is every phase of a plane's stride, in the data gradient.

Cells = dict[Pair, tuple[Value, Value]]  # By row and column in a tile: a pixel's offset, and whether it is real.


class Blocking(NamedTuple):
    tile: Pair
    channels: int  # The channels in a task.
    may_split: int


class Term(NamedTuple):
    """One product of a tile. Cells are (row, column), counted from the tile's corner on their own side."""

    target: Pair
    tap: int
    source: Pair


def offers(machine: Machine, conv: Conv) -> Iterator[Offer]:
    depthwise = conv.x.channels == conv.y.channels == 1 < conv.groups
    if depthwise and conv.plane_taps <= MOST_TAPS and max(conv.stride[-2:]) <= MOST_STRIDE:
        # Taller tiles save loads, but read more rows at once, which pays only where those are short.
        columns = 4 if conv.plane_taps <= FEW_TAPS and conv.stride[-1] == 1 else 2
        tiles = [(2 if conv.target.size[-1] <= 8 else 1, columns), (1, columns), (2, columns), (1, 2)]
        # A tile holds the address of each cell of its window, and with many taps those no longer fit in registers.
        lanes = machine.isa.lanes(conv.itemsize)
        speed = lanes * (2 if conv.plane_taps <= FEW_TAPS else 0.5)
        # Part of a vector is loaded with a mask at every tap, and by `narrow` only once. Signals stay here even so, as
        # these kernels take any length.
        if conv.groups < lanes and conv.plane_taps > FEW_MASKED_TAPS and conv.x.size[-2] > 1:
            speed = min(speed, 1 + conv.groups / 2)
        yield from ((speed, (*tile, 1)) for tile in dict.fromkeys(tiles))
        if conv.by_filter:  # Without splits it needs no workspace.
            yield speed / 2, (*tiles[0], 0)


def plan(machine: Machine, conv: Conv, rows: int, columns: int, may_split: int) -> Plan:
    isa, lanes, size = machine.isa, machine.isa.lanes(conv.itemsize), conv.target.size
    # A tile of the data gradient holds every phase of the stride, so that all tiles are alike.
    tile = (round_up(rows, conv.stride[-2]), round_up(columns, conv.stride[-1])) if conv.by_data else (rows, columns)
    name, strips = f"depthwise {tile[0]}x{tile[1]}", conv.batch * math.prod(_strips(conv, tile))
    # This many tasks divide the strips, or rows of tiles, among them.
    count = min(strips, (2 if conv.by_filter else 8) * machine.threads) if may_split else 1
    channels = even_block(conv.groups, conv.groups * count // machine.threads, lanes)
    blocks = ceil_div(conv.groups, channels)
    blocking = Blocking(tile, channels, may_split)
    call = KernelCall(_Depthwise.generate, conv, (blocking,), blocks * count, (count,), any_length=True)
    if not conv.by_filter:
        as_matrix = conv._replace(direction="forward", groups=1, kernel=(1, 1), epilogue=None)
        as_matrix = as_matrix._replace(x=Side(size, conv.taps), y=Side(size, conv.groups))
        return Plan(name, (call,), 0, *packing(isa, as_matrix, lanes))
    if not may_split:  # The sums then take the room of the one packed filter that is not workspace.
        return Plan(name, (call,), 0, blocks * channels * conv.taps * conv.itemsize)
    return splits.plan(machine, name, call, count, conv.pitch(channels * conv.taps))


def _strips(conv: Conv, tile: Pair) -> tuple[int, ...]:
    """Return the number of a sample's rows of tiles along each axis but the last."""
    return *conv.target.size[:-2], ceil_div(conv.target.size[-2], tile[0])


def _meetings(conv: Conv, axis: int, cells: int) -> list[tuple[int, int, int]]:
    """Return, along one axis, each cell of a tile with each tap that reaches it and the source cell of that tap."""
    stride, pairs = conv.stride[axis], itertools.product(range(cells), enumerate(conv.tap_offsets(axis)))
    if not conv.by_data:
        return [(cell, tap, cell * stride + offset) for cell, (tap, offset) in pairs]
    return [(cell, tap, (cell - offset) // stride) for cell, (tap, offset) in pairs if (cell - offset) % stride == 0]


def _terms(conv: Conv, tile: Pair) -> list[Term]:
    """Return a tile's products, in an order that uses up each cell of the source before the next is loaded."""
    pairs = itertools.product(_meetings(conv, -2, tile[0]), _meetings(conv, -1, tile[1]))
    terms = [Term((r, s), up * conv.kernel[-1] + over, (row, column)) for (r, up, row), (s, over, column) in pairs]
    return sorted(terms, key=lambda term: term.source)


class _Depthwise(ConvBuilder):
    def __init__(self, isa: Isa, conv: Conv, blocking: Blocking) -> None:
        super().__init__(isa, conv)
        (self.tile, channels, may_split), (count,), strips = blocking, self.counts, _strips(conv, blocking.tile)
        self.terms, self.padding = _terms(conv, self.tile), self.zeros(channels)
        split, block = self.unravel(self.task, ceil_div(conv.groups, channels))
        self.first_channel = block * channels
        self.channels = self.minimum(conv.groups - self.first_channel, channels)
        self.weights, result = self.packed + self.first_channel * conv.taps, self.filter
        if conv.by_filter:
            if may_split:
                result, self.weights = splits.buffers(self, split, count, conv.pitch(channels * conv.taps))
            self.fill(self.weights, channels * conv.taps)
        with (
            self.loop("strips", *splits.partition(split, count, self.batch * math.prod(strips))) as strip,
            self.loop("tiles", 0, self.blocks(self.size_of(conv.target)[-1], self.tile[1])) as across,
            self.each(conv.planes) as filter_plane,
        ):
            sample, *plane, down = self.unravel(strip.index, *strips)
            self._compute_tile(sample, plane, (down, across.index), filter_plane)
        if conv.by_filter:
            self._store_gradient(result)

    def _cells(
        self, side: Side, plane: Sequence[Value], tile: Sequence[Value], steps: Sequence[int], cells: Iterable[Pair]
    ) -> Cells:
        """Locate some cells around a tile's corner. `plane` is the sample and the outer indices."""
        top, left, pitch = tile[0] * steps[0], tile[1] * steps[1], self.conv.groups
        corner = self.pixel(side, *plane, top, left)[0] * pitch + self.first_channel
        width = self.size_of(side)[-1]
        return {
            (r, s): (corner + (r * width + s) * pitch, self.pixel(side, *plane, top + r, left + s)[1]) for r, s in cells
        }

    def _addresses(self, start: Pointer, cells: Cells) -> dict[Pair, Pointer]:
        return {cell: self.either(real, start + offset, self.padding) for cell, (offset, real) in cells.items()}

    def _coming(self, start: Pointer, cells: Cells, steps: Sequence[int]) -> list[Pointer]:
        """Return the pixels that a later tile will be the first to touch."""
        distance = self.prefetch_distance(steps[1] * self.conv.groups)
        return [
            start + (offset + distance)
            for (r, s), (offset, _) in cells.items()
            if (r + steps[0], s) not in cells and (r, s + steps[1]) not in cells
        ]

    def _compute_tile(self, sample: Value, plane: list[Value], tile: Sequence[Value], filter_plane: Index) -> None:
        """Apply one plane of the filter to one tile, in all the task's channels."""
        conv = self.conv
        steps = [n // s if conv.by_data else n * s for n, s in zip(self.tile, conv.stride[-2:], strict=True)]
        source_plane, window = self.source_plane(plane, filter_plane), dict.fromkeys(t.source for t in self.terms)
        source_cells = self._cells(conv.source, [sample, *source_plane], tile, steps, window)
        sources = self._addresses(self.read, source_cells)
        target_cells = self._cells(conv.target, [sample, *plane], tile, self.tile, _cells_of(self.tile))
        targets = self._addresses(self.written, target_cells)
        coming = self._coming(self.read, source_cells, steps)
        if conv.by_filter or conv.planes > 1 or not self.bypasses_cache:
            coming += self._coming(self.written, target_cells, self.tile)
        plane_weights = self.weights + filter_plane * (conv.plane_taps * self.lanes)
        with self.loop("channels", 0, self.channels, self.lanes) as at:
            mask = self.tail_mask(self.first_channel + at.index, conv.groups)
            weights = plane_weights + at.index * conv.taps
            for pixel in coming:
                self.prefetch(pixel + at.index)
            source, target = (self._loader(addresses, at.index, mask) for addresses in (sources, targets))
            if conv.by_filter:
                self._add_to_gradient(source, target, target_cells, weights)
            else:
                for cell, value in self._sums(source, target, weights, filter_plane).items():
                    offset, real = target_cells[cell]
                    with self.when(real):
                        self._store(Vector(value, self.first_channel + at.index, offset + at.index, mask), filter_plane)

    def _loader(self, addresses: dict[Pair, Pointer], channel: Value, mask: Index | None) -> Callable[[Pair], Value]:
        """Return a function that gives a vector of a cell's channels, and loads each only once."""
        return cache(lambda cell: self.load(addresses[cell] + channel, self.lanes, mask))

    def _add_to_gradient(
        self, source: Callable[[Pair], Value], target: Callable[[Pair], Value], cells: Cells, gradient: Pointer
    ) -> None:
        """Add a tile's terms. Those of a cell beyond the target are left out, since 0 × ∞ is NaN."""
        plane = (1, 1) if self.conv.lengths else self.conv.y.size[-2:]  # A last tile may then have only one cell.
        in_every_tile = [(size - 1) % tile + 1 for size, tile in zip(plane, self.tile, strict=True)]
        totals, stored = dict[int, Value](), self.vectors(gradient, self.lanes)
        for term in self.terms:
            factors = source(term.source), target(term.target)
            earlier = totals[term.tap] if term.tap in totals else stored(term.tap)
            totals[term.tap] = self.fmuladd(*factors, earlier)
            if any(map(operator.ge, term.target, in_every_tile)):
                totals[term.tap] = self.select(cells[term.target][1], totals[term.tap], earlier)
        for tap, value in totals.items():
            self.store(gradient + tap * self.lanes, value)

    def _sums(
        self, source: Callable[[Pair], Value], target: Callable[[Pair], Value], weights: Pointer, filter_plane: Index
    ) -> dict[Pair, Value]:
        """Return each cell's sum over this plane of the filter and those before it."""
        sums, weight = dict.fromkeys(_cells_of(self.tile), self.zero), cache(self.vectors(weights, self.lanes))
        if isinstance(filter_plane, Value):
            with self.when(filter_plane > 0, list(sums.values())) as earlier:
                earlier[:] = map(target, sums)
            sums = dict(zip(sums, earlier, strict=True))
        for term in self.terms:
            sums[term.target] = self.fmuladd(source(term.source), weight(term.tap), sums[term.target])
        return sums

    def _store(self, vector: Vector, filter_plane: Index) -> None:
        if isinstance(filter_plane, int):
            return self.store_target(vector)
        with self.when(filter_plane.equals(self.conv.planes - 1), [vector.value]) as last:
            last[:] = self.finished(vector)
        self.store(self.written + vector.offset, last[0], vector.mask)

    def _store_gradient(self, result: Pointer) -> None:
        taps = self.conv.taps
        with self.loop("channels", 0, self.channels) as at, self.loop("taps", 0, taps) as tap:
            vector, lane = self.unravel(at.index, self.lanes)
            value = self.load(self.weights + ((vector * taps + tap.index) * self.lanes + lane))
            self.store(result + ((self.first_channel + at.index) * taps + tap.index), value)


def _cells_of(tile: Pair) -> Iterator[Pair]:
    return itertools.product(range(tile[0]), range(tile[1]))
