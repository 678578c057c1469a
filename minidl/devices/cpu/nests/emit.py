"""A nest's expressions as LLVM IR. A value that differs between lanes is a vector; any other is a scalar."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from minidl.codegen.dependence import Dependence, unknown_nodes
from minidl.devices.cpu.isa import LINE
from minidl.devices.cpu.llvm import primitives
from minidl.devices.cpu.llvm.builder import Builder, Pointer
from minidl.devices.cpu.llvm.sizes import Size
from minidl.devices.cpu.llvm.values import F64, I1, I8, I32, Type, Value
from minidl.devices.cpu.nests.schedule import widest_step
from minidl.devices.cpu.nests.signature import Offset, Operand, Quotient
from minidl.ir import expr
from minidl.ir.expr import Expr
from minidl.support.sizes import power_of_two_below

AHEAD_BYTES = 2048  # The processor's own prefetcher stops at the end of each page.
AHEAD_ROWS = 8  # Fewer do not hide the wait for memory.
FEWEST_GATHERED = 5  # Lanes. Fewer are quicker loaded one by one.


class Memory(NamedTuple):
    """A tensor that a kernel reads or writes."""

    start: Pointer
    operand: Operand


class Point:
    """The values at some setting of the counters. The lanes run along the counter `lane`; one not set counts as 0."""

    def __init__(self, b: Builder, inputs: Sequence[Memory], depends: Dependence, lane: str) -> None:
        self.b, self.inputs, self.depends, self.lane, self.lanes = b, inputs, depends, lane, 1
        self.down: str | None = None  # The counter to prefetch along, where a tile has only a short part of each row.
        # In a last vector whose length is not in the code: how many of its lanes exist, and their mask.
        self.tail: tuple[Value, Value] | None = None
        self.counters: dict[str, Value] = {}
        self.values: dict[Expr, Value] = {}

    def within(self, counters: dict[str, Value], lanes: int | None = None) -> Point:
        """Return the point inside a loop. What is known here is not computed again there."""
        inner = Point(self.b, self.inputs, self.depends, self.lane)
        inner.counters, inner.values, inner.lanes = self.counters | counters, dict(self.values), lanes or self.lanes
        inner.down, inner.tail = self.down, self.tail
        return inner

    def hoist(self) -> Point:
        """Compute whatever the counters set so far decide."""
        for node, counters in self.depends.items():
            if counters <= self.counters.keys():
                self.value(node)
        return self

    def value(self, root: Expr) -> Value:
        for node in unknown_nodes(root, self.values, opaque="result"):
            self.values[node] = self._define(node)
        return self.values[root]

    def vector(self, node: Expr) -> Value:
        return self.b.splat(self.value(node), self.lanes)

    def _define(self, node: Expr) -> Value:
        if node.op == "const":
            return self.b.constant(primitives.held_as(node.dtype), expr.constant_value(node))
        if node.op == "given":
            type, word = primitives.held_as(node.dtype), self.b.given(node.value)
            return self.b.convert(self.b.cast("bitcast", word, F64) if type.kind == "f" else word, type)
        if node.op == "index":
            return self.b.convert(self._index(node.value), I32)
        if node.op == "result":
            self._loop(node.args[0])
            return self.values[node]
        operands = [self.values[operand] for operand in node.args]
        if node.op == "load":
            return self.load(self.inputs[node.value.slot], node.value.offset, *operands)
        if node.op == "gather":
            start, operand = self.inputs[node.value.slot]
            return primitives.from_memory(self._look_up(start, *operands), operand.dtype)
        if node.op == "add" and node.value == expr.FUSED and node.args[0].op == "multiply":
            left, right = map(self.value, node.args[0].args)
            return self.b.fmuladd(left, right, operands[1])
        if node.op == "cast":
            return primitives.cast(operands[0], node.args[0].dtype, node.value)
        return primitives.primitive(node.op, node.args[-1].dtype, *operands)

    def _loop(self, loop: Expr) -> None:
        (counter, iterations), count = loop.value, len(loop.args) // 2
        for node in expr.walk(loop.args):
            if counter not in self.depends[node] and node.op != "loop":
                self.value(node)
        with self.b.loop("inner", 0, iterations, carried=[*map(self.vector, loop.args[:count])]) as inner:
            body = self.within({counter: inner.index})
            for position, carried in enumerate(inner.carried):
                body.values[Expr("carry", (), loop.args[position].dtype, (counter, position))] = carried
            inner.carried = [body.vector(following) for following in loop.args[count:]]
        for position, carried in enumerate(inner.carried):
            self.values[Expr("result", (loop,), loop.args[position].dtype, position)] = carried

    # Addresses

    def _times(self, value: Value, factor: Size) -> Value:
        if isinstance(factor, int):
            return value if factor == 1 else value * factor
        return value * self.b.convert(self.b.given(factor), value.type)

    def _parts(self, offset: Offset) -> tuple[Value, Value | None]:
        """Return an offset as a scalar, and a vector of int32 to add to it if the lanes differ."""
        b = self.b
        (scalar,), vectors = b.alike(b.size(offset.constant)), []
        for atom, factor in offset.terms:
            if isinstance(atom, Quotient):
                term = self._quotient(atom)
            elif atom in self.counters:
                term = self.counters[atom]
                if atom == self.lane and self.lanes > 1:
                    vectors.append(self._times(b.constants(I32, range(self.lanes)), factor))
            else:
                continue
            term = self._times(term, factor)
            if term.type.lanes > 1:
                vectors.append(term)
            else:
                scalar = term if scalar.name == "0" else scalar + term
        return scalar, sum(vectors[1:], vectors[0]) if vectors else None

    def _index(self, offset: Offset) -> Value:
        scalar, vector = self._parts(offset)
        return scalar if vector is None else vector + self.b.convert(scalar, I32)

    def _quotient(self, quotient: Quotient) -> Value:
        base, divisor, modulus, signed = quotient
        value = self.b.divided(self._index(base), divisor, signed)
        return self.b.remainder(value, modulus, signed) if modulus else value

    def _is_run(self, offset: Offset, packed: bool) -> bool:
        """Return whether the lanes are neighbours in memory and, if they are bits, fill whole bytes."""
        return offset.step(self.lane) == 1 and (not packed or (offset.in_bytes and self.lanes % 8 == 0))

    def _streamed(self, memory: Memory, first: Value, offset: Offset) -> Pointer:
        """Return the address of a run, with what follows it on its way into the cache."""
        address, is_read_again = memory.start + first, len(offset.counters) < min(len(self.counters), 2)
        if self.down is not None:
            if pitch := offset.step(self.down):
                self.b.prefetch(address + AHEAD_ROWS * self.b.size(pitch))
        elif memory.operand.is_streamed and not is_read_again:
            ahead = -AHEAD_BYTES if offset.backwards else AHEAD_BYTES
            self.b.prefetch(address + ahead // memory.operand.dtype.itemsize)
        return address

    def load(self, memory: Memory, offset: Offset, valid: Value | None = None) -> Value:
        """Return each lane's element, or anything at all where `valid` is false."""
        b, (start, operand), packed = self.b, memory, memory.operand.bits
        if self.tail is not None and (self.lane in offset.counters or (valid is not None and valid.type.lanes > 1)):
            if packed and valid is None and self._is_run(offset, packed):
                return self._load_bits(start, self._parts(offset)[0], (self.tail[0] + 7) >> 3)
            valid = self.tail[1] if valid is None else valid & self.tail[1]
        if self._is_run(offset, packed):
            first = self._parts(offset)[0]
            if valid is None or (valid.type.lanes == 1 and not operand.is_short):
                first = first if valid is None else b.select(valid, first, 0)
                if packed:
                    return self._load_bits(start, first)
                return primitives.from_memory(b.load(self._streamed(memory, first, offset), self.lanes), operand.dtype)
            if not packed:
                return primitives.from_memory(b.load(start + first, self.lanes, valid), operand.dtype)
        step = offset.step(self.lane)
        if isinstance(step, int) and 0 < abs(step) <= widest_step(self.lanes) and not packed and self.lanes > 1:
            if valid is None:
                return primitives.from_memory(self._load_strided(memory, offset, step), operand.dtype)
            if valid.type.lanes == 1:
                with b.when(valid, [b.constant(start.element.vector(self.lanes), 0)]) as found:
                    found[0] = self._load_strided(memory, offset, step)
                return primitives.from_memory(found[0], operand.dtype)
        at = self._index(offset)
        at = at if valid is None else b.select(valid, at, 0)
        if packed:
            return ~((self._gather(start, at >> 3) >> b.convert(at & 7, I8)) & 1).equals(0)
        return primitives.from_memory(self._gather(start, at), operand.dtype)

    def _load_bits(self, start: Pointer, first: Value, nbytes: Value | None = None) -> Value:
        b, address, lanes = self.b, start + (first >> 3), self.lanes
        if nbytes is None or lanes == 8:
            word = b.emit(Type("i", lanes), f"load i{lanes}, {address}, align 1")
        else:
            word = b.load(address, lanes // 8, nbytes)
        return b.emit(I1.vector(lanes), f"bitcast {word} to {I1.vector(lanes)}")

    def _load_strided(self, memory: Memory, offset: Offset, step: int) -> Value:
        """Load all that lies between the first lane and the last, and pick the lanes out."""
        b, first, reach = self.b, self._parts(offset)[0], (self.lanes - 1) * abs(step)
        lowest = first - reach if step < 0 else first
        # Two whole vectors that overlap are quicker to load than one of an odd length.
        length = power_of_two_below(reach)
        low = b.load(self._streamed(memory, lowest, offset), length)
        high = b.load(memory.start + lowest + (reach + 1 - length), length)
        places = [n * step + (reach if step < 0 else 0) for n in range(self.lanes)]
        if length == 1:
            return b.pack([(low, high)[place] for place in places])
        return b.shuffle(low, high, [place if place < length else place + 2 * length - reach - 1 for place in places])

    def _look_up(self, start: Pointer, at: Value) -> Value:
        """Return the elements at offsets that are data. Those of a table's row are neighbours, and take one load."""
        b, lanes = self.b, at.type.lanes
        if lanes < FEWEST_GATHERED:
            return self._gather(start, at)
        first = b.lane(at, 0)
        is_run = b.as_bits(at.equals(b.constants(I32, range(lanes)) + first)).equals(-1)
        with b.when(is_run, [b.constant(start.element.vector(lanes), 0)]) as found:
            found[0] = b.load(start + first, lanes)
        with b.when(~is_run, found) as found:
            found[0] = self._gather(start, at)
        return found[0]

    def _gather(self, start: Pointer, at: Value) -> Value:
        b, type = self.b, start.element.vector(at.type.lanes)
        if type.lanes < FEWEST_GATHERED or type.lanes & (type.lanes - 1):
            return b.pack([b.load(start + b.lane(at, n)) for n in range(type.lanes)])
        return b.gather(start, at)

    def store(self, memory: Memory, offset: Offset, value: Value) -> None:
        b, (start, operand), (count, mask) = self.b, memory, self.tail or (None, None)
        if operand.bits:
            assert self._is_run(offset, packed=True)
            address = start + (self._parts(offset)[0] >> 3)
            if count is None:
                b.do(f"store {b.as_bits(value)}, {address}, align 1")
            else:
                type = I8.vector(self.lanes // 8)
                b.store(address, b.emit(type, f"bitcast {value} to {type}"), count >> 3)
        elif self._is_run(offset, packed=False):
            first, raw = self._parts(offset)[0], primitives.to_memory(value, operand.dtype)
            if operand.is_large and raw.type.lanes * raw.type.bits == 8 * LINE:
                b.store_result(start + first, raw, mask, is_large=True)
            else:
                b.store(self._streamed(memory, first, offset), raw, mask)
        else:
            raw, at = primitives.to_memory(value, operand.dtype), self._index(offset)
            for n in range(self.lanes):
                b.store(start + b.lane(at, n), b.lane(raw, n), None if count is None or n == 0 else count > n)

    def store_interleaved(self, memory: Memory, offset: Offset, values: Sequence[Value]) -> None:
        """Store the first lane of each value, then the second of each, and so on, from `offset` onwards."""
        b, lanes, count, first = self.b, self.lanes, len(values), self._parts(offset)[0]
        joined = b.concatenated([primitives.to_memory(value, memory.operand.dtype) for value in values])
        for start in range(0, count * lanes, lanes):
            vector = b.shuffle(joined, joined, [n % count * lanes + n // count for n in range(start, start + lanes)])
            mask = None if self.tail is None else self.tail[0] * count - start
            b.store(self._streamed(memory, first + start, offset), vector, mask)
