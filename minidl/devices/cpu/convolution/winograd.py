"""Winograd's convolution, for dense filters whose planes are 3×3 or 5×5 and that have no stride, in every direction.

Transformed, the convolution is one matrix product for each cell of a tile: tiles × source channels by source channels
× target channels, or for the filter's gradient outputs × tiles by tiles × inputs. A task takes a block of tiles
through the transform, the products and the inverse transform in its thread's scratch, so that they stay in cache.

Tiles lie in one plane. The planes of a larger filter count as further source channels, side by side in one product.
In the filter's gradient each of them has tasks of its own.

The transforms mix all the pixels of a tile, so an infinity or a NaN would spoil outputs whose windows do not hold it.
The kernels therefore add up their results as they store them, and report a sum that is not finite. The solver then
does the whole convolution again by the direct algorithm.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from minidl.devices.cpu.builder import Pointer, Value
from minidl.devices.cpu.convolution import splits
from minidl.devices.cpu.convolution.builder import ConvBuilder
from minidl.devices.cpu.convolution.packing import copy_square
from minidl.devices.cpu.convolution.plan import Conv, KernelCall, Offer, Plan
from minidl.devices.cpu.convolution.transforms import POINTS, Transforms, load_cell, transform, transform_back
from minidl.devices.cpu.epilogue import Vector
from minidl.devices.cpu.isa import LINE, Isa, Machine
from minidl.devices.cpu.tiles import Fetch, Index, Matrix, Tile, best_tiles
from minidl.support.sizes import ceil_div, even_block, round_up

FEWEST_CHANNELS = 8
CACHED_BYTES = 2**24  # A larger transformed filter has left the cache by the time it is read.
TILE_UNIT = 2  # A block of the gradient has a multiple of this many tiles, which lets its products be unrolled.
SMALL_SCRATCH = 2**19  # bytes. More may leave a core's own cache between its uses, so it is prefetched.


class Blocking(NamedTuple):
    side: int  # The side of a transformed tile.
    tile: Tile  # The register tile of the products.
    tiles: int  # The scratch has room for a block of this many tiles.
    sources: int  # The source channels in a block, in whole vectors.
    targets: int  # The target channels in a block, in whole vectors.


def _tiles(conv: Conv, side: int) -> int:
    return conv.batch * Transforms(conv, side).sample_tiles


def speedup(machine: Machine, conv: Conv, side: int) -> float:
    """Return the gain over the direct algorithm, from the cycles of products, transforms and moving the filter."""
    lanes, sources, targets = machine.isa.lanes(conv.itemsize), conv.source.channels, conv.target.channels
    product = sources * ceil_div(targets, lanes) / 2
    tiles, tap_bytes = _tiles(conv, side), sources * targets * conv.itemsize
    packing = 0 if conv.constant_filter else 0.25 * tap_bytes
    # A tile of the target is transformed once for all planes, but for the filter's gradient once for each.
    target_vectors = ceil_div(targets, lanes) / (1 if conv.by_filter else conv.planes)
    transforms = 7 * tiles * (ceil_div(sources, lanes) + target_vectors)
    direct = conv.plane_taps * (1.07 * conv.pixels(conv.target) * product + 0.1 * tap_bytes + packing)
    return direct / (side**2 * (max(1.1 * tiles * product, 0.18 * tap_bytes) + transforms + packing))


def _blocks(machine: Machine, conv: Conv) -> list[tuple[int, ...]]:
    """Return the most tiles in a block, and for the filter's gradient the most channels. The likely fastest is first.

    Each block passes over the whole transformed filter, or over its sums, so many channels repay more tiles.
    """
    pairs = conv.x.channels * conv.y.channels
    if not conv.by_filter:
        return [(72,), (36,), (18,)] if conv.planes * pairs > 128**2 else [(36,), (18,), (72,)]
    wide = [(64, 256)] if conv.planes * pairs >= machine.threads * 256**2 else []
    if pairs > 64**2:
        return [*wide, (64, 128), (32, 128), (12, 64)]
    return [(16 if pairs > 48**2 else 32, 128), (64, 128), (12, 64)]  # The first of these stays in the cache.


def _spills(conv: Conv, side: int, slots: int) -> bool:
    """Return whether scratch with this much room for each cell is worth prefetching."""
    return side**2 * slots * conv.itemsize > SMALL_SCRATCH


def _share(start: Pointer, size: int, part: Value, parts: int) -> Fetch:
    return Fetch(start + part * ceil_div(size, parts), ceil_div(size, parts))


def offers(machine: Machine, conv: Conv) -> Iterator[Offer]:
    dense = conv.groups == max(*conv.stride, *conv.dilation[-2:]) == 1
    if not dense or conv.kernel[-2:] not in ((3, 3), (5, 5)) or min(conv.x.channels, conv.y.channels) < FEWEST_CHANNELS:
        return
    for side in (n for n in POINTS if n > conv.kernel[-1]):
        for place, block in enumerate(_blocks(machine, conv)):
            yield speedup(machine, conv, side) * (1 - place / 10), (side, *block)


def plan(machine: Machine, conv: Conv, side: int, *block: int) -> Plan:
    return (_plan_gradient if conv.by_filter else _plan_convolution)(machine, conv, side, *block)


def _name(conv: Conv, blocking: Blocking) -> str:
    taps = conv.kernel[-1]
    cells = blocking.side - taps + 1
    return f"winograd F({cells}x{cells}, {taps}x{taps}) by {blocking.tiles}"


# The forward convolution and the data gradient


def _plan_convolution(machine: Machine, conv: Conv, side: int, most_tiles: int) -> Plan:
    isa, lanes, all_tiles = machine.isa, machine.isa.lanes(conv.itemsize), _tiles(conv, side)
    tile = best_tiles(isa, conv.itemsize, conv.target.channels, None, 16)[0]
    width, blocks = tile.vectors * lanes, ceil_div(all_tiles, most_tiles)
    # With few blocks of tiles, the target channels are divided among threads too, and each transforms the same windows.
    wanted_parts = min(ceil_div(machine.threads, blocks), ceil_div(conv.target.channels, width))
    targets = round_up(ceil_div(conv.target.channels, wanted_parts), width)
    parts = ceil_div(conv.target.channels, targets)
    tiles = ceil_div(all_tiles, round_up(blocks * parts, machine.threads) // parts)
    tiles = round_up(tiles, tile.rows) if blocks > 8 * machine.threads or not conv.fixed_sizes else tiles
    room = tiles if conv.fixed_sizes else round_up(most_tiles, tile.rows)
    blocking = Blocking(side, tile, room, round_up(conv.source.channels, lanes), targets)
    call = KernelCall(_convolve, conv, (blocking,), parts * ceil_div(all_tiles, tiles), (tiles,))
    packing_tasks = parts * targets // width * ceil_div(conv.source.channels, lanes)
    packing = KernelCall(_transform_filter, conv._replace(epilogue=None), (blocking,), packing_tasks)
    scratch = machine.threads * (side**2 + 1) * _slot(conv, blocking) * conv.itemsize
    packed = parts * side**2 * _filter_step(conv, blocking) * conv.itemsize
    return Plan(_name(conv, blocking), (call,), scratch, packed, packing, transformed=True, finite_only=True)


def _depth(conv: Conv) -> int:
    """Return the length of the products' sums: the source channels of each plane of the filter."""
    return conv.planes * conv.source.channels


def _tile_pitch(conv: Conv, blocking: Blocking) -> int:
    """Return the room for one cell of one tile, before or after the product. The last plane ends in a whole vector."""
    return conv.pitch(max(_depth(conv) - conv.source.channels + blocking.sources, blocking.targets))


def _slot(conv: Conv, blocking: Blocking) -> int:
    """Return the room for one cell of all a block's tiles."""
    return conv.pitch(blocking.tiles * _tile_pitch(conv, blocking))


def _filter_step(conv: Conv, blocking: Blocking) -> int:
    """Return the room for one cell of the transformed filter: [part][cell][panel][plane][source][target channel]."""
    return conv.pitch(_depth(conv) * blocking.targets)


def _transform_filter(isa: Isa, conv: Conv, blocking: Blocking) -> str:
    """Return the kernel that transforms the filter. A task takes a vector's worth of source channels of one panel."""
    b, sources, step = ConvBuilder(isa, conv), conv.source.channels, _filter_step(conv, blocking)
    width, square, taps = blocking.tile.vectors * b.lanes, b.lanes**2, conv.plane_taps
    part, panel, block = b.unravel(b.task, blocking.targets // width, ceil_div(sources, b.lanes))
    first, squares = block * b.lanes, b.stack(b.element, taps * square)
    start = b.packed + (part * (blocking.side**2 * step) + (panel * _depth(conv) + first) * width)
    nbytes = blocking.side**2 * _depth(conv) * conv.target.channels * conv.itemsize
    uncached = nbytes > CACHED_BYTES and isa.vector_bytes == LINE  # Memory is slow to take part of a line.
    with b.each_filter_plane() as plane, b.loop("vectors", 0, width, b.lanes) as column:
        with b.loop("taps", 0, taps) as tap:
            to = squares + (taps - 1 - tap.index if conv.by_data else tap.index) * square
            target = part * blocking.targets + panel * width + column.index
            copy_square(b, 0, tap.index + plane * taps if conv.planes > 1 else tap.index, first, target, to, b.lanes)
        with b.loop("sources", 0, b.minimum(sources - first, b.lanes)) as row:
            weights = squares + row.index * b.lanes
            to = start + (row.index * width + column.index) + plane * (sources * width)
            for n, value in transform(b, Transforms(conv, blocking.side).g, b.vectors(weights, square)):
                (b.store_uncached if uncached else b.store)(to + n * step, value)
    if uncached:
        b.do("fence seq_cst")
    return b.source()


def _convolve(isa: Isa, conv: Conv, blocking: Blocking) -> str:
    """Return the kernel of the forward convolution or the data gradient.

    Its scratch has a slot for each cell, and one more. A cell's product goes over the previous cell's windows.
    """
    b, transforms, depth = ConvBuilder(isa, conv), Transforms(conv, blocking.side), _depth(conv)
    (side, tile, room, sources, targets), (tiles,), all_tiles = blocking, b.counts, b.batch * transforms.sample_tiles
    slot, pitch, step = _slot(conv, blocking), _tile_pitch(conv, blocking), _filter_step(conv, blocking)
    width, scratch = tile.vectors * b.lanes, b.workspace + b.thread * ((side**2 + 1) * slot)
    spills = _spills(conv, side, slot)
    part, block = b.unravel(b.task, b.blocks(all_tiles, tiles))
    count = b.minimum(all_tiles - block * tiles, tiles)
    computed = tiles if conv.fixed_sizes else b.blocks(count, tile.rows) * tile.rows

    with b.loop("windows", 0, computed) as at, b.each_filter_plane() as plane:
        number, to = block * tiles + at.index, scratch + (slot + at.index * pitch) + plane * conv.source.channels
        transforms.transform_tile(b, number, plane, 0, sources, to, slot)

    with b.loop("cells", 0, side**2) as cell:
        weights, results = b.packed + (part * side**2 + cell.index) * step, scratch + cell.index * slot

        def fetch_ahead(panel: Value, row: Value) -> list[Fetch]:
            """Fetch a register tile's part of the next panel and cell, the next source and this block's target."""
            rows, panels = ceil_div(room, tile.rows), targets // width
            own = (cell.index * panels + panel) * rows + row, side**2 * panels * rows
            sides = [True] if b.bypasses_cache else [True, False]
            fetches = [transforms.share(b, source, (block + int(source)) * tiles, room, *own) for source in sides]
            next_windows = [_share(results + 2 * slot, slot, panel * rows + row, panels * rows)] if spills else []
            return [*fetches, *next_windows, _share(weights + (panel + 1) * (depth * width), depth * width, row, rows)]

        left, right = Matrix(results + slot, pitch), Matrix(weights, width, depth * width)
        b.multiply(tile, (computed, depth, targets), left, right, Matrix(results, pitch), None, fetch_ahead)

    _store_results(b, blocking, scratch, part * targets, block * tiles, count)
    return b.source()


def _store_results(
    b: ConvBuilder, blocking: Blocking, scratch: Pointer, first_channel: Value, first_tile: Value, tiles: Index
) -> None:
    """Transform a block's products back, and store those that lie inside the target."""
    target, transforms = b.conv.target, Transforms(b.conv, blocking.side)
    slot, pitch, size = _slot(b.conv, blocking), _tile_pitch(b.conv, blocking), transforms.cells
    with b.loop("results", 0, tiles, 1, [b.zero]) as at:
        *plane, top, left = transforms.corner(b, first_tile + at.index)
        corner = b.pixel(target, *plane, top, left)[0] * target.channels + first_channel
        channels = b.minimum(target.channels - first_channel, blocking.targets)
        with b.loop("channels", 0, channels, b.lanes, at.carried) as channel:
            mask = b.tail_mask(first_channel + channel.index, target.channels)
            products = partial(load_cell, b, scratch + (at.index * pitch + channel.index), slot)
            for n, value in transform_back(b, transforms.a, products):
                channel.carried[0] += value
                r, s = divmod(n, size)
                offset = corner + channel.index + (r * target.size[-1] + s) * target.channels
                for stream in b.streams if b.bypasses_cache else (b.written, *b.streams):
                    b.prefetch(stream + offset + size * target.channels)
                with b.when(b.pixel(target, *plane, top + r, left + s)[1]):
                    b.store_target(Vector(value, first_channel + channel.index, offset, mask))
        at.carried = channel.carried
    b.report_unless_finite(at.carried[0])


# The filter's gradient


def _plan_gradient(machine: Machine, conv: Conv, side: int, most_tiles: int, most_channels: int) -> Plan:
    lanes, all_tiles = machine.isa.lanes(conv.itemsize), _tiles(conv, side)
    tile = best_tiles(machine.isa, conv.itemsize, conv.x.channels, None, 16)[0]
    inputs = even_block(conv.x.channels, most_channels, tile.vectors * lanes)
    outputs, tiles = even_block(conv.y.channels, most_channels, lanes), even_block(all_tiles, most_tiles, TILE_UNIT)
    blocks = conv.planes * ceil_div(conv.x.channels, inputs) * ceil_div(conv.y.channels, outputs)
    count = splits.count(machine, blocks, ceil_div(all_tiles, tiles))
    blocking = Blocking(side, tile, tiles if conv.fixed_sizes else most_tiles, inputs, outputs)
    call = KernelCall(_gradient, conv, (blocking,), blocks * count, (count, tiles))
    scratch = side**2 * sum(_gradient_slots(conv, blocking))
    return splits.plan(machine, _name(conv, blocking), call, count, scratch)._replace(finite_only=True)


def _gradient_slots(conv: Conv, blocking: Blocking) -> tuple[int, ...]:
    """Return the room for one cell of the windows, of the gradients and of the sums."""
    _, _, tiles, inputs, outputs = blocking
    shapes = (tiles, inputs), (tiles, outputs), (outputs, inputs)
    return tuple(conv.pitch(rows * conv.pitch(columns)) for rows, columns in shapes)


def _gradient(isa: Isa, conv: Conv, blocking: Blocking) -> str:
    """Return the filter gradient's kernel. A task sums some channels of one plane over a split of the tiles."""
    b, transforms, x, y = ConvBuilder(isa, conv), Transforms(conv, blocking.side), conv.x, conv.y
    (side, tile, room, inputs, outputs), (count, tiles) = blocking, b.counts
    window_slot, gradient_slot, sum_slot = slots = _gradient_slots(conv, blocking)
    x_pitch, y_pitch, spills = conv.pitch(inputs), conv.pitch(outputs), _spills(conv, side, sum(slots))
    task, plane = b.task_and_filter_plane()
    split, output_block, input_block = b.unravel(task, ceil_div(y.channels, outputs), ceil_div(x.channels, inputs))
    first_output, first_input = output_block * outputs, input_block * inputs
    result, windows = splits.buffers(b, split, count, side**2 * sum(slots))
    gradients, sums = windows + side**2 * window_slot, windows + side**2 * (window_slot + gradient_slot)

    first_chunk, end_chunk = splits.partition(split, count, b.blocks(b.batch * transforms.sample_tiles, tiles))
    with b.loop("chunks", first_chunk, end_chunk) as chunk:
        with b.loop("tiles", 0, tiles) as at:
            number = chunk.index * tiles + at.index
            transforms.transform_tile(b, number, plane, first_input, inputs, windows + at.index * x_pitch, window_slot)
            to = gradients + at.index * y_pitch
            transforms.transform_tile(b, number, None, first_output, outputs, to, gradient_slot)
        with b.loop("cells", 0, side**2) as cell:

            def fetch_next_chunk(panel: Value, row: Value) -> list[Fetch]:
                rows, panels = ceil_div(outputs, tile.rows), inputs // (tile.vectors * b.lanes)
                own = (cell.index * panels + panel) * rows + row, side**2 * panels * rows
                fetches = [
                    transforms.share(b, source, (chunk.index + 1) * tiles, room, *own) for source in (True, False)
                ]
                for start, slot in zip((windows, gradients, sums), slots, strict=True) if spills else ():
                    fetches.append(_share(start + (cell.index + 1) * slot, slot, panel * rows + row, panels * rows))
                return fetches

            left = Matrix(gradients + cell.index * gradient_slot, 1, y_pitch)
            right = Matrix(windows + cell.index * window_slot, x_pitch, tile.vectors * b.lanes)
            total = Matrix(sums + cell.index * sum_slot, x_pitch)
            adding = chunk.index > first_chunk
            b.multiply(tile, (outputs, tiles, inputs), left, right, total, adding, fetch_next_chunk, TILE_UNIT, room)

    _store_gradient(b, blocking, sums, result + plane * (conv.plane_taps * x.channels), first_output, first_input)
    return b.source()


def _store_gradient(
    b: ConvBuilder, blocking: Blocking, sums: Pointer, result: Pointer, first_output: Value, first_input: Value
) -> None:
    """Transform a block's sums back into taps. `result` is the first tap of the task's plane."""
    conv, inputs, g = b.conv, b.conv.x.channels, Transforms(b.conv, blocking.side).g
    pitch, slot = conv.pitch(blocking.sources), _gradient_slots(conv, blocking)[2]
    with b.loop("outputs", 0, b.minimum(conv.y.channels - first_output, blocking.targets), 1, [b.zero]) as output:
        with b.loop("inputs", 0, b.minimum(inputs - first_input, blocking.sources), b.lanes, output.carried) as at:
            to = result + ((first_output + output.index) * (conv.taps * inputs) + first_input + at.index)
            mask = b.tail_mask(first_input + at.index, inputs)
            for tap, value in transform_back(
                b, g, partial(load_cell, b, sums + (output.index * pitch + at.index), slot)
            ):
                at.carried[0] += value
                b.store(to + tap * inputs, value, mask)
        output.carried = at.carried
    b.report_unless_finite(output.carried[0])
