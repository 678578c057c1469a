"""Scatter. Each row of the result belongs to one task, which applies its updates in order, so the bits repeat."""

from collections.abc import Iterator

from minidl.devices.cpu import kernel_cache
from minidl.devices.cpu.isa import Isa
from minidl.devices.cpu.llvm.builder import Builder
from minidl.devices.cpu.llvm.primitives import from_memory, primitive, stored_as
from minidl.devices.cpu.llvm.values import I64, Value
from minidl.devices.cpu.solver import Kernel, KernelSolver
from minidl.ir.dtypes import DType
from minidl.ir.operation import Problem
from minidl.ops.gathering import Scatter, accumulated
from minidl.support.sizes import ceil_div, power_of_two_above
from minidl.tuning.solver import Candidate

TASK_ELEMENTS = 2**15  # The least that is worth a task.
WIDE = 16  # Tasks that share a batch each read all its keys, which costs little if a key stands for this many elements.
AHEAD = 8  # The row of the result that is this many keys ahead is fetched early.


def _vectors(b: Builder, count: Value, lanes: int) -> Iterator[tuple[Value, Value | None]]:
    """Yield a position and a mask twice: inside a loop over the whole vectors, and for the rest if there is any."""
    whole = count & -lanes
    with b.loop("vectors", 0, whole, lanes) as vector:
        yield vector.index, None
    if lanes > 1:
        with b.when(whole < count):
            yield whole, count - whole


def _source(isa: Isa, combine: str, dtype: DType, lanes: int, has_one_start: bool) -> str:
    """Return the kernel, in which a task has some batches, and a range of the rows in each. One lane means width 1."""
    b, wide = Builder(isa), accumulated(dtype)
    x, rows, keys, y = map(b.pointer, range(4), (stored_as(wide), stored_as(dtype), I64, stored_as(wide)))
    batch, length, count, width, key_pitch, task_batches, parts, part_rows = map(b.integer, range(5, 13))
    width, all_lanes = width if lanes > 1 else b.constant(I64, 1), isa.lanes(wide.itemsize)
    first_batch, first = b.task // parts * task_batches, b.minimum(b.task % parts * part_rows, count)
    own_rows = b.minimum(part_rows, count - first)

    def start(target: Value, mask: Value | None) -> None:
        value = b.splat(b.load(x), all_lanes) if has_one_start else b.load(x + target, all_lanes, mask)
        b.store(y + target, value, mask)

    def update(target: Value, source: Value, mask: Value | None) -> None:
        old, new = b.load(y + target, lanes, mask), from_memory(b.load(rows + source, lanes, mask), dtype)
        b.store(y + target, primitive(combine, wide, old, new), mask)

    with b.loop("batches", first_batch, b.minimum(first_batch + task_batches, batch)) as n:
        own_keys, top = keys + n.index * key_pitch, n.index * count + first
        for column, mask in _vectors(b, own_rows * width, all_lanes):
            start(top * width + column, mask)
        with b.loop("keys", 0, length) as place:
            if lanes > 1:
                later = b.load(own_keys + b.minimum(place.index + AHEAD, length - 1))
                b.prefetch(y + (top + later - first) * width)
            row = b.load(own_keys + place.index) - first
            with b.when(b.inside(row, own_rows)):
                target, source = (top + row) * width, (n.index * length + place.index) * width
                for column, mask in _vectors(b, width, lanes):
                    update(target + column, source + column, mask)
    return b.source()


class Scatters(KernelSolver):
    ops = (Scatter,)
    algorithm = "in order"

    def kernel(self, problem: Problem, candidate: Candidate, fixed_sizes: bool) -> Kernel:
        assert isinstance(problem.op, Scatter)
        (x, rows, keys), count = problem.inputs, problem.op.count
        batch, length, width = rows.shape
        lanes = min(power_of_two_above(width), self.isa.lanes(x.dtype.itemsize))
        source = kernel_cache.source(_source, self.isa, problem.op.combine, rows.dtype, lanes, not x.shape)
        elements = (length + count) * width
        task_batches, parts = ceil_div(TASK_ELEMENTS, elements), 1
        if elements >= WIDE * length:
            parts = min(ceil_div(self.machine.threads, batch), ceil_div(elements, TASK_ELEMENTS))
        sizes = batch, length, count, width, length * (keys.shape[0] > 1), task_batches, parts, ceil_div(count, parts)
        return Kernel(source, ceil_div(batch, task_batches) * parts, sizes)
