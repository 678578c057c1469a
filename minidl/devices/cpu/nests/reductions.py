"""Accumulators, and the kernel that merges the partial results of several tasks.

Floats are added as float64, which costs nothing beside the wait for memory and keeps any number of terms accurate.
Moments are sums of differences from the first term, so a large mean costs no accuracy either. Every merge has a fixed
order, so a reduction gives the same bits in every run.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minidl.devices.cpu.isa import Isa
from minidl.devices.cpu.llvm import primitives
from minidl.devices.cpu.llvm.builder import Builder, Pointer
from minidl.devices.cpu.llvm.values import F64, Type, Value
from minidl.ir.dtypes import BOOL, FLOAT64, FLOATS, INT64, DType, widened

State = list[Value]
MERGED_COLUMNS = 64  # By one task.


class Reduction(NamedTuple):
    """The arithmetic of one kind of reduction, on a state of one or more words."""

    kind: str
    dtype: DType  # Of the results.

    @property
    def held(self) -> DType:
        """The type of its state."""
        if self.kind in ("max", "min"):
            return widened(self.dtype)
        return FLOAT64 if self.dtype in FLOATS else INT64

    @property
    def words(self) -> int:
        """How many values its state has. Moments have the sums of differences and of squares, and the first term."""
        return 3 if self.kind == "moments" else 1

    def empty(self, b: Builder, lanes: int, first: Value | None = None) -> State:
        number: float = 0
        if self.kind in ("max", "min"):
            held = self.held
            ends = (-math.inf, math.inf) if held in FLOATS else (0, 1) if held == BOOL else _limits(held)
            number = ends[self.kind == "min"]
        nothing = b.constant(primitives.held_as(self.held).vector(lanes), number)
        return [nothing] if first is None else [nothing, nothing, b.splat(b.convert(first, F64), lanes)]

    def add(self, state: State, terms: Sequence[Value]) -> State:
        b = state[0].builder
        if self.kind == "moments":
            (step,) = (b.convert(term, F64) - state[2] for term in terms)
            return [state[0] + step, b.fmuladd(step, step, state[1])]
        total = terms[0]
        for term in terms[1:]:
            total = self._joined(total, term)
        return [self._joined(state[0], b.convert(total, state[0].type))]

    def _joined(self, x: Value, y: Value) -> Value:
        b = x.builder
        if self.kind in ("max", "min") and self.held in FLOATS:
            # A NaN in `x` stays, and one in `y` sets every bit. Only two quick instructions then wait for `x`.
            x, y = b.alike(x, y)
            best, integers = (b.maximum if self.kind == "max" else b.minimum)(x, y), Type("i", x.type.bits)
            bits = b.cast("bitcast", best, integers) | b.cast("sext", ~y.equals(y), integers)
            return b.cast("bitcast", bits, x.type)
        return primitives.primitive({"max": "maximum", "min": "minimum"}.get(self.kind, "add"), self.held, x, y)

    def across_lanes(self, state: State) -> State:
        b, folded = state[0].builder, []
        for value in state[:2]:
            while half := value.type.lanes // 2:
                value = self._joined(*(b.shuffle(value, value, range(n, n + half)) for n in (0, half)))
            folded.append(value)
        return folded + [b.lane(first, 0) for first in state[2:]]

    def results(self, state: State, count: Value) -> list[Value]:
        """Return the reduction's one or two results, from a state that holds `count` terms."""
        b = count.builder
        if self.kind == "moments":
            weight = 1 / b.convert(count, F64)
            step = state[0] * weight
            state = [state[2] + step, b.maximum(state[1] * weight - step * step, 0)]
        type = primitives.held_as(widened(self.dtype))
        return [b.convert(value, type) for value in state]

    def merged(self, state: State, other: State, count: Value) -> State:
        """Return the state for the terms of both, where `other` holds `count` of them."""
        if self.kind != "moments":
            return self.add(state, other)
        distance = other[2] - state[2]
        moved = other[0] + distance * count.builder.convert(count, F64)
        return [state[0] + moved, state[1] + other[1] + distance * (other[0] + moved), state[2]]


def _limits(dtype: DType) -> tuple[int, int]:
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


class Table(NamedTuple):
    """States in memory, with an array for each word."""

    arrays: Sequence[Pointer]
    held: DType

    def load(self, at: Value | int, lanes: int, mask: Value | None = None) -> State:
        words = (array.builder.load(array + at, lanes, mask) for array in self.arrays)
        return [primitives.from_memory(word, self.held) for word in words]

    def store(self, at: Value | int, state: State) -> None:
        for array, value in zip(self.arrays, state, strict=False):  # `add` leaves out what it does not change.
            array.builder.store(array + at, primitives.to_memory(value, self.held))


def merge(isa: Isa, reduction: Reduction) -> str:
    """Return the kernel that merges partial results.

    Its arguments are the number of results, the number of parts, each part's count of terms, the partial results and
    the outputs.
    """
    b = Builder(isa)
    width, parts, counts = b.integer(0), b.integer(1), b.pointer(2, primitives.held_as(INT64))
    held, lanes = reduction.held, isa.lanes(4)
    partials = Table([b.pointer(3 + n, primitives.stored_as(held)) for n in range(reduction.words)], held)
    start = b.task * MERGED_COLUMNS
    with b.loop("columns", start, b.minimum(start + MERGED_COLUMNS, width), lanes) as column:
        mask = b.first_lanes(b.minimum(width - column.index, lanes), lanes)
        with b.loop("parts", 1, parts, carried=[b.load(counts), *partials.load(column.index, lanes, mask)]) as part:
            (total, *state), count = part.carried, b.load(counts + part.index)
            other = partials.load(part.index * width + column.index, lanes, mask)
            part.carried = [total + count, *reduction.merged(state, other, count)]
        for n, value in enumerate(reduction.results(part.carried[1:], part.carried[0])):
            output = b.pointer(3 + reduction.words + n, primitives.stored_as(reduction.dtype))
            b.store(output + column.index, primitives.to_memory(value, reduction.dtype), mask)
    return b.source()
