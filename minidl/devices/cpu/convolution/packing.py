"""Repacking a filter into panels, [group][panel][tap][source channel][target channel], as products read it."""

from minidl.devices.cpu.convolution.builder import ConvBuilder
from minidl.devices.cpu.convolution.plan import Conv, KernelCall
from minidl.devices.cpu.isa import Isa
from minidl.devices.cpu.llvm.builder import Pointer
from minidl.devices.cpu.llvm.values import Index, Value
from minidl.support.sizes import ceil_div, round_up

TASK_CHANNELS = 64  # One task packs this many source channels of one panel.


def copy_square(
    b: ConvBuilder, group: Index, tap: Value, source: Value, target: Value, to: Pointer, pitch: int
) -> None:
    """Copy one tap's weights between a vector's worth of source channels and as many target channels.

    Each source channel that exists gets a row. Lanes past the last target channel hold weights that nothing keeps.
    """
    conv = b.conv
    output, channel = (source, target) if conv.by_data else (target, source)
    mask = conv.x.channels - channel if conv.by_data else b.tail_mask(channel, conv.x.channels)
    start = b.filter + (tap * conv.x.channels + channel)
    rows = []
    for lane in range(b.lanes):
        row = b.minimum(output + lane, conv.y.channels - 1) + group * conv.y.channels
        rows.append(b.load(start + row * (conv.taps * conv.x.channels), b.lanes, mask))
    end = conv.source.channels if conv.source.channels % b.lanes else 2**62  # LLVM drops a test against the latter.
    for lane, vector in enumerate((rows if conv.by_data else b.transposed(rows))[: conv.source.channels]):
        with b.when(source + lane < end):
            b.store(to + lane * pitch, vector)


def packing(isa: Isa, conv: Conv, width: int) -> tuple[int, KernelCall]:
    """Return the bytes of a filter in panels `width` target channels wide, and the call that packs it."""
    depth, columns = conv.source.channels, conv.groups * round_up(conv.target.channels, width)
    tasks = columns // width * ceil_div(depth, TASK_CHANNELS)
    call = KernelCall(_pack, conv._replace(epilogue=None), (width,), tasks, any_length=True)
    return columns * conv.taps * depth * conv.itemsize, call


def _pack(isa: Isa, conv: Conv, width: int) -> str:
    b, depth, panels = ConvBuilder(isa, conv), conv.source.channels, ceil_div(conv.target.channels, width)
    group, panel, block = b.unravel(b.task, panels, ceil_div(depth, TASK_CHANNELS))
    first = block * TASK_CHANNELS
    with (
        b.loop("taps", 0, conv.taps) as tap,
        b.loop("vectors", 0, width, b.lanes) as column,
        b.loop("squares", first, b.minimum(first + TASK_CHANNELS, depth), b.lanes) as source,
    ):
        row = ((group * panels + panel) * conv.taps + tap.index) * depth + source.index
        to = b.packed + (row * width + column.index)
        copy_square(b, group, tap.index, source.index, panel * width + column.index, to, width)
    return b.source()
