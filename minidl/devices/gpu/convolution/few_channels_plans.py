"""How kernels/few_channels.cuh divides a convolution among blocks and warps. That file explains the terms."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from minidl.devices.gpu.convolution.volume import Volume, best_tile
from minidl.devices.gpu.target import RESERVED_BYTES, Target
from minidl.support.sizes import ceil_div, round_up

FRAGMENT, PIECE, PIECE_BYTES = 16, 8, 16
SPARE_REGISTERS = 56  # of a thread's, for fragments, addresses and counters
MOST_SUMS = 108  # of a thread's, for the filter's gradient
MOST_WARPS, MOST_UNIT_SUMS = 16, 2**15  # of a block, and of all the warps that share a unit's taps

# What a multiprocessor of an H100 does in one cycle, or how many it takes.
CYCLES_TO_MULTIPLY, CYCLES_TO_LOAD, CYCLES_TO_COPY, CYCLES_TO_MEET, BYTES_IN_A_CYCLE = 1.6, 4, 0.25, 400, 13


class Plan(NamedTuple):
    """A block's work. It has `units` × `warps` warps, and for the filter's gradient that many for each set of taps."""

    tile: tuple[int, ...]
    units: int
    warps: int  # These share a unit's cells.
    own: int  # A warp's fragments of 16 cells or, for the filter's gradient, its taps.
    chunk: int  # The channels of a unit that one box holds.
    resident: int = 1

    def all_warps(self, volume: Volume) -> int:
        return self.units * self.warps * (ceil_div(volume.taps, self.own) if volume.by_filter else 1)

    def blocks(self, volume: Volume, target: Target) -> tuple[int, int]:
        """Return how many blocks divide the channels, and how many the tiles."""
        (unit_in, unit_out), (spans, inputs, outputs) = unit_of(volume), spans_of(volume)
        dense_inputs = inputs // unit_in if volume.by_filter and not is_diagonal(volume) else 1
        across, tiles = spans * dense_inputs * outputs // unit_out // self.units, volume.tiles(self.tile)
        return across, min(max(target.multiprocessors * self.resident // across, 1), tiles)

    def boxes(self, volume: Volume) -> list[tuple[int, int]]:
        """Return the cells and the pieces of each box that is fetched for one turn."""
        abreast, cells = self.units if is_diagonal(volume) else 1, math.prod(volume.box(self.tile))
        if not volume.by_filter:
            return [(cells, self.chunk * abreast // PIECE)]
        steps = ceil_div(math.prod(self.tile), FRAGMENT)
        outputs = unit_of(volume)[1] * abreast
        return [(cells, self.chunk * self.units // PIECE), (steps * FRAGMENT, outputs // PIECE)]

    def shared_bytes(self, volume: Volume) -> int:
        filter_bytes = 0 if volume.by_filter else 2 * self.units * volume.taps * math.prod(unit_of(volume))
        return filter_bytes + 2 * PIECE_BYTES * sum(cells * (pieces | 1) for cells, pieces in self.boxes(volume))

    def workspace_bytes(self, volume: Volume, target: Target) -> int:
        """Return the size of the packed filter, or of the partial sums of its gradient."""
        if not volume.by_filter:
            spans, _, outputs = spans_of(volume)
            return 2 * spans * outputs * volume.taps * unit_of(volume)[0]
        size = volume.outputs * volume.taps * volume.inputs // volume.groups
        return 4 * size * self.blocks(volume, target)[1] * self.warps

    def cycles(self, volume: Volume, target: Target) -> float:
        """Return an estimate of the kernel's time."""
        (unit_in, unit_out), warps = unit_of(volume), self.all_warps(volume)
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
        results = math.prod(self.tile) * volume.phases * self.units * unit_out
        stored = 0 if volume.by_filter else results * self.chunk / unit_in
        short_runs = max(4 / self.boxes(volume)[0][1], 1) ** 0.5
        moved = pieces * PIECE_BYTES * short_runs * 0.6 + 2 * stored
        memory = moved / BYTES_IN_A_CYCLE * (1 + 0.5 / self.resident**2)
        waiting = max(12 / (warps * self.resident), 1) ** 0.3
        turn = math.hypot((work + pieces * CYCLES_TO_COPY) * waiting, memory) + CYCLES_TO_MEET / self.resident
        across, down = self.blocks(volume, target)
        turns = ceil_div(volume.tiles(self.tile), down) * unit_in // self.chunk + 0.5
        merging = 2 * self.workspace_bytes(volume, target) / BYTES_IN_A_CYCLE / target.multiprocessors
        return turns * turn * ceil_div(across * down, target.multiprocessors) + merging


def is_diagonal(volume: Volume) -> bool:
    """Whether whole groups fill the units, which are what one warp multiplies."""
    width = volume.inputs // volume.groups
    has_square_groups = volume.groups > 1 and volume.inputs == volume.outputs and width in (2, 4, 8, 16, 32)
    return has_square_groups and volume.taps * width**2 <= MOST_UNIT_SUMS


def spans_of(volume: Volume) -> tuple[int, int, int]:
    """Return the number of spans, and the inputs and the outputs of one with its padding.

    A span is the channels that units are cut from: one group or, if the groups are diagonal, all of them.
    """
    if not is_diagonal(volume):
        inputs, outputs = (
            round_up(channels // volume.groups, FRAGMENT) for channels in (volume.inputs, volume.outputs)
        )
        return volume.groups, inputs, outputs
    unit = unit_of(volume)[0]
    units = ceil_div(volume.inputs, unit)
    if units > 4:  # A block should have three or four, so that it fetches long runs of each cell.
        units = min(round_up(units, 3), round_up(units, 4))
    return 1, units * unit, units * unit


def unit_of(volume: Volume) -> tuple[int, int]:
    """Return the inputs and the outputs of a unit."""
    if is_diagonal(volume):
        return (max(volume.inputs // volume.groups, FRAGMENT),) * 2
    _, inputs, outputs = spans_of(volume)
    unit_out = next(n for n in (32, 48, FRAGMENT) if outputs % n == 0)
    if not volume.by_filter:
        return inputs, unit_out
    wider = (math.gcd(inputs, 32), unit_out), (FRAGMENT, unit_out)
    return next((unit for unit in wider if volume.taps * math.prod(unit) <= MOST_UNIT_SUMS), (FRAGMENT, FRAGMENT))


def _own_taps(taps: int, most: int) -> int:
    """Return the taps of each warp. They divide the filter evenly, unless that would take too many warps."""
    even = max(n for n in range(1, most + 1) if taps % n == 0)
    return even if taps // even < MOST_WARPS else ceil_div(taps, ceil_div(taps, most))


def _drafts(volume: Volume) -> Iterator[tuple[Plan, int]]:
    """Yield plans, each with the registers that its sums take."""
    (unit_in, unit_out), (_, inputs, outputs) = unit_of(volume), spans_of(volume)
    available = inputs // unit_in if volume.by_filter else outputs // unit_out
    for units in (n for n in (1, 2, 3, 4, 8) if available % n == 0):
        if volume.by_filter:
            own = _own_taps(volume.taps, MOST_SUMS * 32 // (unit_in * unit_out))
            for warps, cells in itertools.product((1, 2, 4), (64, 128, 256, 512)):
                yield Plan(best_tile(volume, cells), units, warps, own, unit_in), own * unit_in * unit_out // 32
            continue
        may_chunk = not is_diagonal(volume) and volume.phases == 1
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
        if resident and 128 <= threads <= MOST_WARPS * 32:
            found.add(plan._replace(resident=resident))
    return sorted(found, key=lambda plan: (plan.cycles(volume, target), plan))
