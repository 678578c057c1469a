"""The filter's gradient where a plane of a window fits one register tile, as in a first layer on grey images.

Copying such a window would cost more than its products. So a tile is every cell of the window's plane, read where it
lies, by some vectors of output channels, and the gradients stream through it. A task has one such tile, and a split
of the rows.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

from minidl.devices.cpu.builder import Pointer, Value
from minidl.devices.cpu.convolution import splits
from minidl.devices.cpu.convolution.builder import ConvBuilder
from minidl.devices.cpu.convolution.plan import Conv, KernelCall, Offer, Plan
from minidl.devices.cpu.isa import Isa, Machine
from minidl.devices.cpu.tiles import Fetch, Index, Matrix
from minidl.support.sizes import ceil_div, even_block

LONGEST_ROW = 2**14  # In elements. The kernel holds a row of zeros, which stands for the padding.
MOST_VECTORS = 4


def offers(machine: Machine, conv: Conv) -> Iterator[Offer]:
    cells, row = conv.plane_taps * conv.x.channels, conv.x.size[-1] * conv.x.channels
    if conv.by_filter and conv.groups == 1 and cells <= 12 and row <= LONGEST_ROW:
        needed = ceil_div(conv.y.channels, machine.isa.lanes(conv.itemsize))
        yield 1.5, (even_block(needed, min((machine.isa.registers - 2) // (cells + 1), MOST_VECTORS)),)


def plan(machine: Machine, conv: Conv, vectors: int) -> Plan:
    width = vectors * machine.isa.lanes(conv.itemsize)
    tiles = conv.planes * ceil_div(conv.y.channels, width)
    count = splits.count(machine, tiles, conv.batch * math.prod(conv.y.size[:-1]))
    call = KernelCall(_gradient, conv, (vectors,), tiles * count, (count,))
    return splits.plan(machine, f"windows {conv.plane_taps * conv.x.channels}x{width}", call, count, 0)


def _gradient(isa: Isa, conv: Conv, vectors: int) -> str:
    b, x, y = ConvBuilder(isa, conv), conv.x, conv.y
    (count,), output_rows = b.counts, b.batch * math.prod(y.size[:-1])
    cells = list(itertools.product(range(conv.kernel[-2]), conv.tap_offsets(-1), range(x.channels)))
    width, stride, zeros = vectors * b.lanes, conv.stride[-1], b.zeros(x.size[-1] * x.channels)
    task, filter_plane = b.task_and_filter_plane()
    split, panel = b.unravel(task, ceil_div(y.channels, width))
    masks = [b.tail_mask(panel * width + n * b.lanes, y.channels, width) for n in range(vectors)]
    # The columns from `left` to `right` have windows that are clear of the padding at their sides.
    left = min(ceil_div(conv.before[-1], stride), y.size[-1])
    right = max(min(ceil_div(x.size[-1] - conv.tap_offsets(-1)[-1], stride), y.size[-1]), left)
    nothing = [b.zero] * (len(cells) * vectors)
    with b.loop("rows", *splits.partition(split, count, output_rows), 1, nothing) as line:
        sample, *plane, row = b.unravel(line.index, *y.size[:-1])
        input_plane, input_rows = b.source_plane(plane, filter_plane), []
        for down in conv.tap_offsets(-2):
            start, real = b.pixel(x, sample, *input_plane, row * conv.stride[-2] + down, row * 0)
            input_rows.append(b.either(real, b.read + start * x.channels, zeros))
        gradients = b.written + (line.index * (y.size[-1] * y.channels) + panel * width)

        def add_columns(sums: list[Value], first: Value, columns: int) -> list[Value]:
            places = [(input_rows[r], first * stride + across, channel) for r, across, channel in cells]
            lefts = [b.either(b.inside(at, x.size[-1]), own + (at * x.channels + n), zeros) for own, at, n in places]
            factors, distance = Matrix(gradients + first * y.channels, y.channels), b.prefetch_distance(y.channels)
            later = Fetch(factors.start + distance, min(width, y.channels), columns, y.channels)
            return b.product(sums, lefts, factors, columns, stride * x.channels, masks, [later])

        # Each row is summed apart and then added to the total, which keeps the rounding of a long sum small.
        sums = add_columns(nothing, b.task * 0 + left, right - left) if right > left else nothing
        with b.loop("edges", 0, y.size[-1] - (right - left), 1, sums) as edge:
            column = b.select(edge.index < left, edge.index, edge.index + (right - left))
            edge.carried = add_columns(edge.carried, column, 1)
        line.carried = [total + own for total, own in zip(line.carried, edge.carried, strict=True)]

    result, _ = splits.buffers(b, split, count, 0)
    _store_transposed(b, line.carried, vectors, panel, filter_plane, result)
    return b.source()


def _store_transposed(
    b: ConvBuilder, sums: Sequence[Value], vectors: int, panel: Value, filter_plane: Index, result: Pointer
) -> None:
    """Store a tile, whose vectors run along the output channels, in a filter, where those are outermost."""
    cells, width = len(sums) // vectors, vectors * b.lanes
    tile, start = b.stack(b.element, cells * width), result + filter_plane * cells
    for n, value in enumerate(sums):
        b.store(tile + n * b.lanes, value)
    with b.loop("outputs", 0, b.minimum(b.conv.y.channels - panel * width, width)) as output:
        for n in range(cells):
            at = (panel * width + output.index) * (b.conv.planes * cells) + n
            b.store(start + at, b.load(tile + (output.index + n * width)))
