"""Winograd's convolution, for dense 3×3 and 5×5 filters with no stride, in all three directions.

Transformed, the convolution is one matrix product for each cell of a tile: tiles × source channels by source channels
× target channels, or for the filter's gradient outputs × tiles by tiles × inputs. A task takes a block of tiles
through all three steps in its thread's scratch, so that they stay in cache.

The transforms mix all the pixels of a tile, so an infinity or a NaN would spoil outputs whose windows do not hold it.
The kernels therefore add up their results as they store them, and report a sum that is not finite. The solver then
does the whole convolution again by the direct algorithm.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from minidl.devices.cpu.builder import Value
from minidl.devices.cpu.convolution import splits
from minidl.devices.cpu.convolution.kernel import Ahead, Kernel, Matrix, Tile, best_tiles
from minidl.devices.cpu.convolution.packing import copy_square
from minidl.devices.cpu.convolution.plan import LINE, Conv, Machine, Offer, Plan, Stage, even_block, padded
from minidl.devices.cpu.convolution.transforms import POINTS, Transforms, gather, spread
from minidl.devices.cpu.isa import Isa
from minidl.support.sizes import ceil_div

FEWEST_CHANNELS = 8
CACHED_BYTES = 2**24  # a larger transformed filter has left the cache by the time it is read


class Blocking(NamedTuple):
    side: int  # of a transformed tile
    tile: Tile
    tiles: int  # in a block
    sources: int  # channels in a block, in whole vectors
    targets: int
    splits: int = 1


def speedup(machine: Machine, conv: Conv, side: int) -> float:
    """Over the direct algorithm, estimated from cycles spent on products, on transforms and on moving the filter."""
    lanes, sources, targets = machine.isa.lanes(conv.itemsize), conv.source.channels, conv.target.channels
    product = sources * ceil_div(targets, lanes) / 2
    tiles, tap_bytes = Transforms(conv, side).tiles, sources * targets * conv.itemsize
    packing = 0 if conv.addends else 0.25 * tap_bytes  # a fused convolution's filter is kept packed
    transforms = 7 * tiles * (ceil_div(sources, lanes) + ceil_div(targets, lanes))
    direct = conv.taps * (1.07 * conv.pixels(conv.target) * product + 0.1 * tap_bytes + packing)
    return direct / (side**2 * (max(1.1 * tiles * product, 0.18 * tap_bytes) + transforms + packing))


def offers(machine: Machine, conv: Conv) -> Iterator[Offer]:
    plain = conv.groups == 1 and conv.stride == conv.dilation == (1, 1) and conv.kernel in ((3, 3), (5, 5))
    if not plain or min(conv.x.channels, conv.y.channels) < FEWEST_CHANNELS:
        return
    for side in (n for n in POINTS if n > conv.kernel[0]):
        for n, blocks in enumerate(((32, 128), (64, 128), (12, 64)) if conv.by_filter else ((36,), (18,), (96,))):
            yield speedup(machine, conv, side) * (1 - n / 10), (side, *blocks)


def plan(machine: Machine, conv: Conv, side: int, most_tiles: int, most_channels: int = 0) -> Plan:
    isa, lanes, transforms = machine.isa, machine.isa.lanes(conv.itemsize), Transforms(conv, side)
    name = f"winograd F({transforms.cells}x{transforms.cells}, {conv.kernel[0]}x{conv.kernel[0]})"
    if conv.by_filter:
        tile = best_tiles(isa, conv.itemsize, conv.x.channels, None, 16)[0]
        sources = even_block(conv.x.channels, most_channels, tile.vectors * lanes)
        targets, tiles = even_block(conv.y.channels, most_channels, lanes), even_block(transforms.tiles, most_tiles, 2)
        blocks = ceil_div(conv.x.channels, sources) * ceil_div(conv.y.channels, targets)
        count = splits.count(machine, blocks, ceil_div(transforms.tiles, tiles), 1)
        blocking = Blocking(side, tile, tiles, sources, targets, count)
        scratch = side**2 * sum(_gradient_steps(conv, blocking))
        source = partial(_gradient, isa, conv, blocking)
        return splits.plan(machine, conv, f"{name} by {tiles}", source, blocks, count, scratch)._replace(
            finite_only=True
        )
    tile = best_tiles(isa, conv.itemsize, conv.target.channels, None, 16)[0]
    width, blocks = tile.vectors * lanes, ceil_div(transforms.tiles, most_tiles)
    # With few blocks of tiles, threads share out the target channels too, and each transforms the same windows.
    shares = min(ceil_div(machine.threads, blocks), ceil_div(conv.target.channels, width))
    targets = padded(ceil_div(conv.target.channels, shares), width)
    shares = ceil_div(conv.target.channels, targets)
    tiles = ceil_div(transforms.tiles, padded(blocks * shares, machine.threads) // shares)
    tiles = padded(tiles, tile.rows) if blocks > 8 * machine.threads else tiles
    blocking = Blocking(side, tile, tiles, padded(conv.source.channels, lanes), targets)
    stage = Stage(partial(_convolve, isa, conv, blocking), shares * ceil_div(transforms.tiles, tiles))
    panels = shares * targets // width
    packing = Stage(partial(_transform_filter, isa, conv, blocking), panels * ceil_div(conv.source.channels, lanes))
    scratch = machine.threads * (side**2 + 1) * _slot(conv, blocking)
    packed = shares * side**2 * _filter_step(conv, blocking)
    sizes = scratch * conv.itemsize, packed * conv.itemsize
    return Plan(f"{name} by {tiles}", (stage,), *sizes, packing, transformed=True, finite_only=True)


def _slot(conv: Conv, blocking: Blocking) -> int:
    """The room for one cell of a block's tiles, before or after the product."""
    return conv.pitch(blocking.tiles * conv.pitch(max(blocking.sources, blocking.targets)))


def _filter_step(conv: Conv, blocking: Blocking) -> int:
    """The transformed filter is [share of the targets][cell][panel][source channel][target channel]."""
    return conv.pitch(conv.source.channels * blocking.targets)


def _transform_filter(isa: Isa, conv: Conv, blocking: Blocking) -> str:
    b, depth, step = Kernel(isa, conv), conv.source.channels, _filter_step(conv, blocking)
    width, square = blocking.tile.vectors * b.lanes, b.lanes**2
    share, panel, block = b.digits(b.task, blocking.targets // width, ceil_div(depth, b.lanes))
    first, squares = block * b.lanes, b.stack(b.element, conv.taps * square)
    start = b.packed + (share * (blocking.side**2 * step) + (panel * depth + first) * width)
    nbytes = blocking.side**2 * depth * conv.target.channels * conv.itemsize
    uncached = nbytes > CACHED_BYTES and isa.vector_bytes == LINE  # memory takes part of a line slowly
    with b.loop("vectors", 0, width, b.lanes) as column:
        with b.loop("taps", 0, conv.taps) as tap:
            to = squares + (conv.taps - 1 - tap.index if conv.by_data else tap.index) * square
            copy_square(b, 0, tap.index, first, share * blocking.targets + panel * width + column.index, to, b.lanes)
        with b.loop("sources", 0, b.minimum(depth - first, b.lanes)) as row:
            taps, to = squares + row.index * b.lanes, start + (row.index * width + column.index)
            for n, value in spread(b, Transforms(conv, blocking.side).g, b.vectors(taps, square)):
                (b.store_uncached if uncached else b.store)(to + n * step, value)
    if uncached:
        b.do("fence seq_cst")
    return b.source()


def _convolve(isa: Isa, conv: Conv, blocking: Blocking) -> str:
    """Each cell's product is stored over the previous cell's windows, which halves the scratch."""
    b, transforms, target, depth = Kernel(isa, conv), Transforms(conv, blocking.side), conv.target, conv.source.channels
    side, tile, tiles, sources, targets, _ = blocking
    slot, pitch, step = _slot(conv, blocking), conv.pitch(max(sources, targets)), _filter_step(conv, blocking)
    width, scratch = tile.vectors * b.lanes, b.workspace + b.thread * ((side**2 + 1) * slot)
    share, block = b.digits(b.task, ceil_div(transforms.tiles, tiles))

    with b.loop("windows", 0, tiles) as at:
        transforms.spread_tile(b, True, block * tiles + at.index, 0, sources, scratch + (slot + at.index * pitch), slot)

    with b.loop("cells", 0, side**2) as cell:
        weights, results = b.packed + (share * side**2 + cell.index) * step, scratch + cell.index * slot

        def next_panel(panel: Value, row: Value) -> Ahead:
            """Each register tile fetches its part of that, of the next block's source and of this block's target."""
            rows, panels = ceil_div(tiles, tile.rows), targets // width
            part = (cell.index * panels + panel) * rows + row, side**2 * panels * rows
            for windows in (True, False):
                transforms.prefetch(b, windows, (block + int(windows)) * tiles, tiles, *part)
            lines = ceil_div(width, b.line * rows) * b.line
            start = weights + ((panel + 1) * (depth * width) + b.minimum(row * lines, max(width - lines, 0)) * depth)
            return [(start + n, min(lines, width)) for n in range(0, lines, b.line)]

        left, right = Matrix(results + slot, pitch), Matrix(weights, width, depth * width)
        b.multiply(tile, (tiles, depth, targets), left, right, Matrix(results, pitch), None, next_panel)

    first, size = share * targets, transforms.cells
    with b.loop("results", 0, b.minimum(transforms.tiles - block * tiles, tiles), 1, [b.zero]) as at:
        sample, top, back = transforms.corner(b, block * tiles + at.index)
        corner = b.pixel(target, sample, top, back)[0] * target.channels + first
        with b.loop("channels", 0, b.minimum(target.channels - first, targets), b.lanes, at.carried) as channel:
            mask = b.left(first + channel.index, target.channels)
            products = b.vectors(scratch + (at.index * pitch + channel.index), slot)
            for n, value in gather(b, transforms.a, products):
                channel.carried[0] += value
                r, s = divmod(n, size)
                offset = corner + channel.index + (r * target.size[1] + s) * target.channels
                for images in (b.written, *b.addends[1:]):
                    b.prefetch(images + offset + size * target.channels)
                with b.when(b.pixel(target, sample, top + r, back + s)[1]):
                    b.store(b.written + offset, b.finished(value, first + channel.index, offset, mask), mask)
        at.carried = channel.carried
    b.report_unless_finite(at.carried[0])
    return b.source()


def _gradient_steps(conv: Conv, blocking: Blocking) -> tuple[int, ...]:
    """The room for one cell of the windows, of the gradients and of the sums."""
    _, _, tiles, sources, targets, _ = blocking
    shapes = (tiles, sources), (tiles, targets), (targets, sources)
    return tuple(conv.pitch(rows * conv.pitch(columns)) for rows, columns in shapes)


def _gradient(isa: Isa, conv: Conv, blocking: Blocking) -> str:
    b, transforms, x, y = Kernel(isa, conv), Transforms(conv, blocking.side), conv.x, conv.y
    side, tile, tiles, inputs, outputs, count = blocking
    steps, x_pitch, y_pitch = _gradient_steps(conv, blocking), conv.pitch(inputs), conv.pitch(outputs)
    split, *block = b.digits(b.task, ceil_div(y.channels, outputs), ceil_div(x.channels, inputs))
    first_output, first_input = block[0] * outputs, block[1] * inputs
    result, windows = splits.buffers(b, split, count, side**2 * sum(steps))
    gradients, sums = windows + side**2 * steps[0], windows + side**2 * (steps[0] + steps[1])

    first_chunk, end_chunk = splits.share(split, count, ceil_div(transforms.tiles, tiles))
    with b.loop("chunks", first_chunk, end_chunk) as chunk:
        with b.loop("tiles", 0, tiles) as at:
            number = chunk.index * tiles + at.index
            transforms.spread_tile(b, True, number, first_input, inputs, windows + at.index * x_pitch, steps[0])
            transforms.spread_tile(b, False, number, first_output, outputs, gradients + at.index * y_pitch, steps[1])
        with b.loop("cells", 0, side**2) as cell:

            def next_chunk(panel: Value, row: Value) -> Ahead:
                rows, panels = ceil_div(outputs, tile.rows), inputs // (tile.vectors * b.lanes)
                part = (cell.index * panels + panel) * rows + row, side**2 * panels * rows
                for source in (True, False):
                    transforms.prefetch(b, source, (chunk.index + 1) * tiles, tiles, *part)
                return ()

            left = Matrix(gradients + cell.index * steps[1], 1, y_pitch)
            right = Matrix(windows + cell.index * steps[0], x_pitch, tile.vectors * b.lanes)
            total = Matrix(sums + cell.index * steps[2], x_pitch)
            b.multiply(tile, (outputs, tiles, inputs), left, right, total, chunk.index > first_chunk, next_chunk)

    with b.loop("outputs", 0, b.minimum(y.channels - first_output, outputs), 1, [b.zero]) as output:
        with b.loop("inputs", 0, b.minimum(x.channels - first_input, inputs), b.lanes, output.carried) as at:
            to = result + ((first_output + output.index) * (conv.taps * x.channels) + first_input + at.index)
            mask = b.left(first_input + at.index, x.channels)
            for tap, value in gather(b, transforms.g, b.vectors(sums + (output.index * x_pitch + at.index), steps[2])):
                at.carried[0] += value
                b.store(to + tap * x.channels, value, mask)
        output.carried = at.carried
    b.report_unless_finite(output.carried[0])
    return b.source()
