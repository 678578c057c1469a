"""Sharing a filter's gradient among tasks: by blocks of the filter, and by splits of the pixels that are then added up.

Which task sums what depends only on the number of threads, so the result does not depend on their timing.
"""

from collections.abc import Callable
from functools import partial

from minidl.devices.cpu.builder import Pointer, Value
from minidl.devices.cpu.convolution.kernel import Kernel
from minidl.devices.cpu.convolution.plan import LINE, Conv, Machine, Plan, Stage, padded
from minidl.devices.cpu.isa import Isa
from minidl.support.sizes import ceil_div

MERGED_WEIGHTS = 4096  # by one task


def count(machine: Machine, blocks: int, chunks: int, overhead: float) -> int:
    """The number of splits that ends soonest, if starting and merging a task costs as much as `overhead` chunks."""

    def duration(splits: int) -> float:
        return ceil_div(blocks * splits, machine.threads) * (ceil_div(chunks, splits) + overhead)

    return min(range(1, min(chunks, 4 * machine.threads) + 1), key=duration)


def plan(
    machine: Machine, conv: Conv, name: str, source: Callable[[], str], blocks: int, splits: int, scratch: int
) -> Plan:
    """The workspace is a gradient for each split, if there are several, then `scratch` elements for each thread."""
    stages = [Stage(source, blocks * splits)]
    if splits > 1:
        stages.append(Stage(partial(_merge, machine.isa, conv, splits), ceil_div(conv.weights, MERGED_WEIGHTS)))
    return Plan(name, tuple(stages), (_pitch(conv) * splits * (splits > 1) + machine.threads * scratch) * conv.itemsize)


def buffers(b: Kernel, split: Value, splits: int, scratch: int) -> tuple[Pointer, Pointer]:
    """Where a task leaves its gradient, and its thread's scratch."""
    if splits == 1:
        return b.filter, b.workspace + b.thread * scratch
    return b.workspace + split * _pitch(b.conv), b.workspace + (splits * _pitch(b.conv) + b.thread * scratch)


def share(split: Value, splits: int, chunks: int) -> tuple[Value, Value]:
    """The range of the chunks that a split sums, which is never empty."""
    return split * chunks // splits, (split + 1) * chunks // splits


def _pitch(conv: Conv) -> int:
    return padded(conv.weights, LINE // conv.itemsize)


def _merge(isa: Isa, conv: Conv, splits: int) -> str:
    b = Kernel(isa, conv)
    first = b.task * MERGED_WEIGHTS
    with b.loop("weights", first, b.minimum(first + MERGED_WEIGHTS, conv.weights), b.lanes) as weight:
        mask = b.left(weight.index, conv.weights)
        with b.loop("splits", 0, splits, 1, [b.zero]) as split:
            split.carried[0] += b.load(b.workspace + (split.index * _pitch(conv) + weight.index), b.lanes, mask)
        b.store(b.filter + weight.index, split.carried[0], mask)
    return b.source()
