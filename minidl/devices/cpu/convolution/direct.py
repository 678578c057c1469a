"""The forward convolution and the data gradient of any shape, with no workspace.

This is a matrix product whose left rows are never copied. A tile is some neighbouring pixels of the flattened batch
by one panel of the packed filter, and for each tap every pixel points at its source pixel, or at zeros. With a 1×1
filter that is a plain GEMM. The data gradient of a strided convolution is one dense convolution for each phase of the
stride, with the taps that reach that phase.
"""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from minidl.devices.cpu.builder import I1, I32, I64, Pointer, Value
from minidl.devices.cpu.convolution.kernel import Kernel, Matrix, Tile, best_tiles
from minidl.devices.cpu.convolution.packing import packing
from minidl.devices.cpu.convolution.plan import Conv, Machine, Offer, Plan, Stage, even_block
from minidl.devices.cpu.convolution.windows import spans
from minidl.devices.cpu.isa import Isa
from minidl.support.sizes import ceil_div

THIN_CHANNELS = 16
MOST_FETCHED_LINES = 32  # each is an instruction, and a wide stride would ask for any number
MOST_TILES = 64  # in a task
LONGEST_RUN = 1024  # channels; longer pixels are cut up, where they divide


class Blocking(NamedTuple):
    tile: Tile
    run: int  # source channels in one product
    runs: int  # products in one pass over a task's pixels
    panels: int  # in a task
    tiles: int  # in a task


def offers(machine: Machine, conv: Conv) -> Iterator[Offer]:
    if not conv.by_filter:
        pixels = conv.batch * math.prod(_grid(conv))
        for tile in best_tiles(machine.isa, conv.itemsize, conv.target.channels, pixels)[:2]:
            yield 1, tile


def plan(machine: Machine, conv: Conv, rows: int, vectors: int) -> Plan:
    """A task's panels stay in the second-level cache while pixels stream by. A panel too deep for that takes passes."""
    width, depth = vectors * machine.isa.lanes(conv.itemsize), conv.source.channels
    panels, tiles = ceil_div(conv.target.channels, width), ceil_div(conv.batch * math.prod(_grid(conv)), rows)
    cached = machine.cache_bytes * 3 // 8 // (width * conv.itemsize)  # rows of panels
    run = next((n for n in range(min(depth, LONGEST_RUN), LONGEST_RUN // 8, -1) if depth % n == 0), depth)
    wanted = ceil_div(4 * machine.threads, conv.groups)  # tasks
    together = even_block(panels, min(cached // (conv.taps * depth), panels * tiles // wanted))
    blocks = ceil_div(wanted, ceil_div(panels, together))
    runs = even_block(conv.taps * depth // run, cached // run)
    blocking = Blocking(Tile(rows, vectors), run, runs, together, even_block(tiles, min(tiles // blocks, MOST_TILES)))
    tasks = conv.groups * ceil_div(panels, together) * ceil_div(tiles, blocking.tiles)
    stage = Stage(partial(_convolve, machine.isa, conv, blocking), tasks)
    return Plan(
        f"{'gemm' if conv.taps == 1 else 'direct'} {rows}x{width}", (stage,), 0, *packing(machine.isa, conv, width)
    )


def _grid(conv: Conv) -> tuple[int, ...]:
    """The size of the images that tiles are cut from: of one phase, for the data gradient."""
    return tuple(map(ceil_div, conv.x.size, conv.stride)) if conv.by_data else conv.y.size


def _phases(conv: Conv, axis: int) -> list[list[tuple[int, int]]]:
    """Each phase's taps along one axis, with the offset of the source cell that each meets."""
    reaches, stride = list(enumerate(conv.reaches(axis))), conv.stride[axis]
    if not conv.by_data:
        return [reaches]
    phases = range(min(stride, conv.x.size[axis]))
    return [[(tap, (at - reach) // stride) for tap, reach in reaches if (at - reach) % stride == 0] for at in phases]


def _schedule(conv: Conv, blocking: Blocking) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
    """The passes, as (phase's row, column, first run, end, whether it adds to an earlier pass, whether it is the last);
    and the runs, as (source's row, column, channel, panel's row)."""
    passes, runs, depth = list[tuple[int, ...]](), list[tuple[int, ...]](), conv.source.channels
    for (top, rows), (left, columns) in itertools.product(enumerate(_phases(conv, 0)), enumerate(_phases(conv, 1))):
        first = len(runs)
        for (r, down), (s, across), channel in itertools.product(rows, columns, range(0, depth, blocking.run)):
            runs.append((down, across, channel, (r * conv.kernel[1] + s) * depth + channel))
        for start in range(first, len(runs), blocking.runs) or [first]:
            end = min(start + blocking.runs, len(runs))
            passes.append((top, left, start, end, start > first, end == len(runs)))
    return passes, runs or [(0, 0, 0, 0)]


def _mostly_padding(conv: Conv) -> bool:
    """Whether most taps meet padding, as under wide padding or dilation. A tile then skips those that it can."""
    met = (sum(max(end - first, 0) for _, first, end in conv.meetings(axis)) for axis in (0, 1))
    return 2 * math.prod(met) < conv.taps * math.prod(conv.y.size)


def _scalars(b: Kernel, vector: Value, count: int) -> list[Value]:
    """The first lanes, by way of memory: extracting them would take turns from the multiplications."""
    spill = b.stack(I64, vector.type.lanes)
    b.store(spill, vector)
    return [b.emit(I64, f"load volatile i64, {spill + lane}") for lane in range(count)]


def _convolve(isa: Isa, conv: Conv, blocking: Blocking) -> str:
    b, (rows, vectors), grid = Kernel(isa, conv), blocking.tile, _grid(conv)
    source, target, width = conv.source, conv.target, vectors * b.lanes
    pixels, panels, panel_size = (
        conv.batch * math.prod(grid),
        ceil_div(target.channels, width),
        conv.taps * source.channels * width,
    )
    source_step, target_step = ((1, 1), conv.stride) if conv.by_data else (conv.stride, (1, 1))
    source_pitch, target_pitch = source.channels * conv.groups, target.channels * conv.groups
    passes, runs = _schedule(conv, blocking)
    # With few channels, a tile that is clear of the padding at its sides takes a whole row of taps in one product.
    thin = not conv.by_data and source.channels < THIN_CHANNELS and len(passes) == 1
    joined = conv.taps // spans(conv)[0] if thin else 1
    pass_at, run_at, zeros = b.table(passes), b.table(runs), b.zeros(joined * blocking.run)
    step = rows * source_step[1]  # each turn of a product fetches this much of a later tile's source
    fetched = range(0, step * (source.channels >= THIN_CHANNELS), b.line)[:MOST_FETCHED_LINES]
    several, skipping = any(adds for *_, adds, _ in passes), _mostly_padding(conv)
    block_size = blocking.tiles * rows
    group, together, block = b.digits(b.task, ceil_div(panels, blocking.panels), ceil_div(pixels, block_size))
    first_panel, first_pixel = together * blocking.panels, block * block_size

    def number(pointer: Pointer) -> Value:
        return b.emit(I64, f"ptrtoint {pointer} to i64")

    def narrow(value: Value) -> Value:
        return b.convert(value, I32)

    with b.loop("passes", 0, len(passes)) as turn:
        top, left, first_run, end_run, adds, last = pass_at(turn.index)
        with b.loop("tiles", first_pixel, b.minimum(first_pixel + block_size, pixels), rows) as tile:
            cells = b.constants(I32, [min(n, rows - 1) for n in range(4 if rows <= 4 else 8 if rows <= 8 else 16)])
            cells += narrow(tile.index)
            if skipping:  # samples innermost, so that a tile's pixels meet the padding together
                row, column, sample = b.digits(b.minimum(cells, pixels - 1), grid[1], conv.batch)
            else:
                sample, row, column = b.digits(b.minimum(cells, pixels - 1), *grid)
            place, kept = b.pixel(
                target, sample, row * target_step[0] + narrow(top), column * target_step[1] + narrow(left)
            )
            places = b.convert(b.select(kept & (cells < pixels), place, -1), I64)
            row, column = row * source_step[0], column * source_step[1]
            # A window's corner may lie far into the padding, where a pixel's number needs 64 bits.
            corners = b.pixel(source, *(b.convert(n, I64) for n in (sample, row, column)))[0]
            corners *= source_pitch * conv.itemsize
            ways = [(1, first_run)]  # the taps in one product, and the run to start from
            if joined > 1:
                outside = ~b.inside(column + conv.reaches(1)[0], max(source.size[1] - joined + 1, 0))
                whole = b.total(narrow(outside)).equals(0)
                ways = [(joined, b.select(whole, first_run, end_run)), (1, b.select(whole, end_run, first_run))]
            with b.loop("panels", first_panel, b.minimum(first_panel + blocking.panels, panels)) as panel:
                weights = b.packed + (group * panels + panel.index) * panel_size
                sums = [b.zero] * (rows * vectors)
                for taps, start in ways:
                    with b.loop("runs", start, end_run, taps, sums) as run:
                        down, across, channel, depth = run_at(run.index)
                        real = b.pixel(source, sample, row + narrow(down), column + narrow(across))[1]
                        shift = (down * source.size[1] + across) * source_pitch + group * source.channels + channel
                        addresses = b.select(real, corners + number(b.read + shift), number(zeros))
                        lefts = list(map(b.address, _scalars(b, addresses, rows)))
                        right = Matrix(weights + depth * width, width)
                        ahead = [(lefts[0] + (b.lead(step * source_pitch) + n), step) for n in fetched]
                        needed = b.total(narrow(real)) > 0 if skipping else b.constant(I1, 1)
                        with b.when(needed, run.carried) as more:
                            more[:] = b.product(more, lefts, right, taps * blocking.run, ahead=ahead)
                        run.carried = more
                    sums = run.carried
                firsts = [panel.index * width + n * b.lanes for n in range(vectors)]
                for r, place in enumerate(_scalars(b, places, rows)):
                    with b.when(place >= 0):
                        for first, value in zip(firsts, run.carried[r * vectors :], strict=False):
                            channel, mask = group * target.channels + first, b.left(first, target.channels, width)
                            offset = place * target_pitch + channel
                            if several:
                                with b.when(adds > 0, [value]) as total:
                                    total[0] += b.load(b.written + offset, b.lanes, mask)
                                value = b.select(last > 0, b.finished(total[0], channel, offset, mask), total[0])
                            else:
                                value = b.finished(value, channel, offset, mask)
                            b.prefetch(b.written + offset + b.lead(rows * target_step[1] * target_pitch))
                            b.store(b.written + offset, value, mask)
    return b.source()
