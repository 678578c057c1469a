"""The filter's gradient where a whole window fits one register tile, as in a first layer on grey images.

Copying such a window would cost more than its products. So a tile is every cell of the window, read where it lies, by
some vectors of output channels, and the gradients stream through it once.
"""

import itertools
from collections.abc import Iterator
from functools import partial

from minidl.devices.cpu.builder import Value
from minidl.devices.cpu.convolution import splits
from minidl.devices.cpu.convolution.kernel import MOST_ROWS, Kernel, Matrix
from minidl.devices.cpu.convolution.plan import Conv, Machine, Offer, Plan, even_block
from minidl.devices.cpu.isa import Isa
from minidl.support.sizes import ceil_div

LONGEST_ROW = 2**14  # elements; the kernel holds a row of zeros


def offers(machine: Machine, conv: Conv) -> Iterator[Offer]:
    window = conv.taps * conv.x.channels
    if conv.by_filter and conv.groups == 1 and window <= MOST_ROWS and conv.x.size[1] * conv.x.channels <= LONGEST_ROW:
        needed = ceil_div(conv.y.channels, machine.isa.lanes(conv.itemsize))
        yield 1.5, (even_block(needed, min((machine.isa.registers - 2) // (window + 1), 4)),)


def plan(machine: Machine, conv: Conv, vectors: int) -> Plan:
    width = vectors * machine.isa.lanes(conv.itemsize)
    panels = ceil_div(conv.y.channels, width)
    count = splits.count(machine, panels, conv.batch * conv.y.size[0], 1)
    source = partial(_gradient, machine.isa, conv, vectors, count)
    return splits.plan(machine, conv, f"windows {conv.taps * conv.x.channels}x{width}", source, panels, count, 0)


def _gradient(isa: Isa, conv: Conv, vectors: int, count: int) -> str:
    b, x, y = Kernel(isa, conv), conv.x, conv.y
    cells = list(itertools.product(range(conv.kernel[0]), conv.reaches(1), range(x.channels)))
    width, stride, zeros = vectors * b.lanes, conv.stride[1], b.zeros(x.size[1] * x.channels)
    split, panel = b.digits(b.task, ceil_div(y.channels, width))
    masks = [b.left(panel * width + n * b.lanes, y.channels, width) for n in range(vectors)]
    # The columns from `left` to `right` have windows that are clear of the padding at their sides.
    left = min(ceil_div(conv.before[1], stride), y.size[1])
    right = max(min(ceil_div(x.size[1] - conv.reaches(1)[-1], stride), y.size[1]), left)
    totals = [b.zero] * (len(cells) * vectors)
    with b.loop("rows", *splits.share(split, count, conv.batch * y.size[0]), 1, totals) as line:
        sample, row = b.digits(line.index, y.size[0])
        starts = (b.pixel(x, sample, row * conv.stride[0] + down, row * 0) for down in conv.reaches(0))
        rows = [b.either(real, b.read + start * x.channels, zeros) for start, real in starts]
        gradients = b.written + (line.index * (y.size[1] * y.channels) + panel * width)

        def added(sums: list[Value], column: Value, length: int) -> list[Value]:
            places = [(rows[r], column * stride + across, channel) for r, across, channel in cells]
            lefts = [b.either(b.inside(at, x.size[1]), own + (at * x.channels + n), zeros) for own, at, n in places]
            right = Matrix(gradients + column * y.channels, y.channels)
            ahead = [(right.start + (b.lead(y.channels) + n), y.channels) for n in range(0, width, b.line)]
            return b.product(sums, lefts, right, length, stride * x.channels, masks, ahead)

        sums = added([b.zero] * len(totals), b.task * 0 + left, right - left) if right > left else totals
        with b.loop("edges", 0, y.size[1] - (right - left), 1, sums) as edge:
            edge.carried = added(edge.carried, b.select(edge.index < left, edge.index, edge.index + (right - left)), 1)
        line.carried = [total + own for total, own in zip(line.carried, edge.carried, strict=True)]

    tile, (result, _) = b.stack(b.element, len(cells) * width), splits.buffers(b, split, count, 0)
    for n, value in enumerate(line.carried):
        b.store(tile + n * b.lanes, value)
    with b.loop("outputs", 0, b.minimum(y.channels - panel * width, width)) as output:
        for n in range(len(cells)):
            at = (panel * width + output.index) * len(cells) + n
            b.store(result + at, b.load(tile + (output.index + n * width)))
    return b.source()
