"""Argsort: a stable radix sort of each row, behind a filter that passes only what can still be among the first few.

A value becomes an unsigned key of its own size that sorts as it should. A row's keys and positions are appended to a
list. Whenever that is full it is sorted and cut back to the wanted count, and from then on only keys below its last one
enter. So the best 50 of 50,000 take some ten short sorts, and one comparison for each vector of the row.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from minidl.devices.cpu import kernel_cache
from minidl.devices.cpu.isa import LINE, Isa
from minidl.devices.cpu.llvm.builder import Builder, Pointer
from minidl.devices.cpu.llvm.values import I1, I8, I32, I64, Type, Value
from minidl.devices.cpu.solver import Kernel, KernelSolver
from minidl.ir.dtypes import FLOATS, DType
from minidl.ir.operation import Problem
from minidl.ops.sorting import Argsort
from minidl.support.sizes import ceil_div, round_up
from minidl.tuning.solver import Candidate, Context

LANES = 16
DIGITS = 256  # A pass sorts by one byte.
LONGEST_INSERTED = 48  # A longer list repays the time that it takes to clear and sum the counts of its digits.
TASK_ELEMENTS = 2**11  # The least that is worth a task.


class _List(NamedTuple):
    """Keys, and beside each its position in the row."""

    keys: Pointer
    positions: Pointer

    def read(self, at: Value) -> tuple[Value, Value]:
        return self.keys.builder.load(self.keys + at), self.keys.builder.load(self.positions + at)

    def write(self, at: Value, key: Value, position: Value) -> None:
        self.keys.builder.store(self.keys + at, key)
        self.keys.builder.store(self.positions + at, position)

    def unless(self, swapped: Value, other: "_List") -> "_List":
        """Return this list, or the other one if `swapped` holds."""
        return _List(*(own.builder.either(swapped, theirs, own) for own, theirs in zip(self, other, strict=True)))


def _below(key: Value, other: Value) -> Value:
    return key.builder.compare("lt", key, other, unsigned=True)


def _keys_of(bits: Value, dtype: DType) -> Value:
    """Return keys in the order of the values that have these bits. Both zeros have one key, and every NaN the last."""
    b, sign = bits.builder, -(1 << bits.type.bits - 1)
    if dtype not in FLOATS:
        return bits ^ sign if dtype.kind == "i" else bits
    size, infinity = bits & ~sign, np.array(np.inf, dtype).view(f"i{dtype.itemsize}").item()
    return b.select(size > infinity, -1, b.select(bits < 0, 0 - size, size) ^ sign)


def _insertion_sort(b: Builder, items: _List, start: Value, length: Value) -> None:
    """Sort a list whose first `start` items are in order."""
    hole = b.stack(I64, 1)
    with b.loop("insertions", start, length) as turn:
        key, position = items.read(turn.index)
        b.store(hole, turn.index)
        with b.repeat("moves") as again:
            at = b.load(hole)
            earlier = items.read(b.maximum(at - 1, 0))
            again.append((at > 0) & _below(key, earlier[0]))
            items.write(at, *earlier)
            b.store(hole, at - 1)
        items.write(at, key, position)


def _radix_sort(b: Builder, items: _List, spare: _List, length: Value, wanted: Value) -> None:
    """Leave the first `wanted` of the sorted items at the start of their list. A byte that all share is skipped."""
    passes = items.keys.element.bits // 8
    counts = b.stack(I32, passes * DIGITS)

    def count_of(key: Value, byte: Value | int) -> Pointer:
        wide = b.cast("zext", key, I64)
        return counts + (b.binary("lshr", wide, byte * 8) & DIGITS - 1) + byte * DIGITS

    with b.loop("clear", 0, passes * DIGITS, LANES) as digit:
        b.store(counts + digit.index, b.constant(I32.vector(LANES), 0))
    with b.loop("count", 0, length) as item:
        key = b.load(items.keys + item.index)
        for count in (count_of(key, byte) for byte in range(passes)):
            b.store(count, b.load(count) + 1)
    with b.loop("passes", 0, passes, carried=[b.constant(I1, 0)]) as byte:
        source, target = items.unless(byte.carried[0], spare), spare.unless(byte.carried[0], items)
        differs = b.convert(b.load(count_of(b.load(source.keys), byte.index)), I64) < length
        with b.when(differs):
            _to_starts(b, counts + byte.index * DIGITS)
            with b.loop("move", 0, length) as item:
                key, position = source.read(item.index)
                at = b.load(count := count_of(key, byte.index))
                b.store(count, at + 1)
                target.write(at, key, position)
        byte.carried = [byte.carried[0] ^ differs]
    with b.when(byte.carried[0]), b.loop("back", 0, wanted) as item:
        items.write(item.index, *spare.read(item.index))


def _to_starts(b: Builder, counts: Pointer) -> None:
    """Replace each digit's count by the sum of those before it, a vector at a time."""
    zero = b.constant(I32.vector(LANES), 0)
    with b.loop("starts", 0, DIGITS, LANES, [zero]) as digit:
        sums = own = b.load(counts + digit.index, LANES)
        for distance in (1 << n for n in range(LANES.bit_length() - 1)):
            sums += b.shuffle(zero, sums, range(LANES - distance, 2 * LANES - distance))
        sums += digit.carried[0]
        b.store(counts + digit.index, sums - own)
        digit.carried = [b.shuffle(sums, sums, [LANES - 1] * LANES)]


def _source(isa: Isa, dtype: DType) -> str:
    """Return the kernel, in which a task has some rows, and two lists of `room` items in the workspace."""
    b, key_type = Builder(isa), Type("i", 8 * dtype.itemsize)
    x, y, workspace = map(b.pointer, range(3), (key_type, I64, I8))
    rows, length, count, flip, task_rows, capacity, room = map(b.integer, range(3, 10))
    starts = [workspace + (b.task * 2 + n) * room * (4 + dtype.itemsize) for n in range(2)]
    items, spare = (_List((start + room * 4).to(key_type), start.to(I32)) for start in starts)
    zero = b.constant(I64, 0)

    def keys_at(source: Pointer, left: Value) -> Value:
        with b.when(left >= LANES, [b.constant(key_type.vector(LANES), 0)]) as bits:
            bits[0] = b.load(source, LANES)
        with b.when(left < LANES, bits) as bits:
            bits[0] = b.load(source, LANES, left)
        return _keys_of(bits[0], dtype) ^ b.convert(flip, key_type)

    def appended(filled: Value, keys: Value, first: Value, lanes: Value) -> Value:
        """Append the keys of the lanes whose bits are set, and return the list's new length."""
        staged, end = b.spilled(keys), filled + b.cast("zext", b.intrinsic("ctpop", lanes), I64)
        with b.loop("append", filled, end, carried=[lanes]) as item:
            left = item.carried[0]
            lane = b.cast("zext", b.intrinsic("cttz", left, b.constant(I1, 1)), I64)
            items.write(item.index, b.load(staged + lane), b.convert(first + lane, I32))
            item.carried = [left & left - 1]
        return end

    with b.loop("rows", b.task * task_rows, b.minimum((b.task + 1) * task_rows, rows)) as row:
        with b.loop("vectors", 0, length, LANES, [zero, zero, b.constant(key_type, 0)]) as vector:
            (filled, in_order, limit), left = vector.carried, length - vector.index
            keys = keys_at(x + row.index * length + vector.index, left)
            enters = (_below(keys, limit) | in_order.equals(0)) & b.first_lanes(left, LANES)
            lanes = b.as_bits(enters)
            with b.when(~lanes.equals(0) | (left <= LANES), vector.carried) as state:
                filled = appended(filled, keys, vector.index, lanes)
                with b.when((filled >= capacity) | (left <= LANES), [filled, in_order, limit]) as cut:
                    with b.when(filled <= LONGEST_INSERTED):
                        _insertion_sort(b, items, in_order, filled)
                    with b.when(filled > LONGEST_INSERTED):
                        _radix_sort(b, items, spare, filled, count)
                    cut[:] = count, count, b.load(items.keys + (count - 1))
                state[:] = cut
            vector.carried = state
        with b.loop("results", 0, count) as item:
            b.store(y + row.index * count + item.index, b.convert(b.load(items.positions + item.index), I64))
    return b.source()


class Sorts(KernelSolver):
    ops = (Argsort,)

    def refusal(self, problem: Problem, context: Context) -> str | None:
        return "a sorted axis must have fewer than 2³¹ elements" if problem.inputs[0].shape[1] >= 2**31 else None

    def _plan(self, problem: Problem) -> tuple[int, int, int]:
        """Return the number of tasks, the length at which a list is sorted, and the items that it has room for."""
        (x,), (y,) = problem.inputs, problem.outputs
        capacity = min(2 * y.shape[1], x.shape[1])
        tasks = min(self.machine.threads, x.shape[0], ceil_div(x.size, TASK_ELEMENTS))
        return tasks, capacity, round_up(capacity + LANES, LINE)

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        tasks, _, room = self._plan(problem)
        yield Candidate("radix", tasks * 2 * room * (4 + problem.inputs[0].dtype.itemsize))

    def kernel(self, problem: Problem, candidate: Candidate, fixed_sizes: bool) -> Kernel:
        assert isinstance(problem.op, Argsort)
        (x,), (tasks, capacity, room) = problem.inputs, self._plan(problem)
        sizes = *x.shape, problem.op.count, -problem.op.descending, ceil_div(x.shape[0], tasks), capacity, room
        return Kernel(kernel_cache.source(_source, self.isa, x.dtype), tasks, sizes)
