"""Dividing a filter's gradient among tasks: by blocks of the filter, and by splits of the pixels, which are added up.

Which task sums what depends only on the number of threads, so the result does not depend on their timing.
"""

from minidl.devices.cpu.convolution.builder import ConvBuilder
from minidl.devices.cpu.convolution.plan import Conv, KernelCall, Plan
from minidl.devices.cpu.isa import LINE, Isa, Machine
from minidl.devices.cpu.llvm.builder import Pointer
from minidl.devices.cpu.llvm.values import Index, Value
from minidl.support.sizes import ceil_div, round_up

MERGED_WEIGHTS = 4096  # One task adds up the splits of this many weights.


def count(machine: Machine, blocks: int, chunks: int) -> int:
    """Return the number of splits that ends soonest, if starting and merging a task costs as much as a chunk."""

    def duration(splits: int) -> float:
        return ceil_div(blocks * splits, machine.threads) * (ceil_div(chunks, splits) + 1)

    return min(range(1, min(chunks, 4 * machine.threads) + 1), key=duration)


def plan(machine: Machine, name: str, call: KernelCall, splits: int, scratch: int) -> Plan:
    """Return the plan that makes a call with a task for each block and split, and then adds up the splits.

    The workspace is a gradient for each split, if there are several, and then `scratch` elements for each thread.
    """
    conv, calls = call.conv, [call]
    if splits > 1 or not conv.fixed_sizes:  # It is then there for any batch that needs it.
        tasks = ceil_div(conv.weights, MERGED_WEIGHTS) if splits > 1 else 0
        calls.append(KernelCall(_merge, conv, (), tasks, (splits,), any_length=True))
    elements = machine.threads * scratch + (splits * _pitch(conv) if splits > 1 else 0)
    return Plan(name, tuple(calls), elements * conv.itemsize)


def buffers(b: ConvBuilder, split: Value, splits: Index, scratch: int) -> tuple[Pointer, Pointer]:
    """Return where a task leaves its gradient, and its thread's scratch."""
    is_split, pitch = b.compare("gt", splits, 1), _pitch(b.conv)
    gradient = b.either(is_split, b.workspace + split * pitch, b.filter)
    return gradient, b.workspace + (b.select(is_split, splits * pitch, 0) + b.thread * scratch)


def partition(split: Value, splits: Index, chunks: Index) -> tuple[Value, Value]:
    """Return the range of the chunks that a split takes, which is never empty."""
    return split * chunks // splits, (split + 1) * chunks // splits


def _pitch(conv: Conv) -> int:
    return round_up(conv.weights, LINE // conv.itemsize)


def _merge(isa: Isa, conv: Conv) -> str:
    b = ConvBuilder(isa, conv)
    first = b.task * MERGED_WEIGHTS
    with b.loop("weights", first, b.minimum(first + MERGED_WEIGHTS, conv.weights), b.lanes) as weight:
        mask = b.tail_mask(weight.index, conv.weights)
        with b.loop("splits", 0, b.counts[0], 1, [b.zero]) as split:
            split.carried[0] += b.load(b.workspace + (split.index * _pitch(conv) + weight.index), b.lanes, mask)
        b.store(b.filter + weight.index, split.carried[0], mask)
    return b.source()
