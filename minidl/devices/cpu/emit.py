"""A nest's expressions as LLVM IR. A value that differs between lanes is a vector; any other is a scalar."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from minidl.codegen.dependence import Dependence, unknown_nodes
from minidl.codegen.index import Counter, Digit, Index
from minidl.devices.cpu import primitives
from minidl.devices.cpu.builder import I1, I8, I32, I64, Builder, Pointer, Type, Value
from minidl.ir import expr
from minidl.ir.expr import Expr
from minidl.ir.spec import Spec
from minidl.support.sizes import power_of_two_below

STREAMED_BYTES = 2**20  # A larger tensor is not in a core's own cache.
AHEAD_BYTES = 2048  # The processor's own prefetcher stops at the end of each page.
AHEAD_ROWS = 8  # Fewer do not hide the wait for memory.
FEWEST_GATHERED = 5  # Lanes. Fewer are quicker loaded one by one.
LONGEST_STEP = 4  # Between lanes that are picked out of whole vectors, rather than gathered.


class Memory(NamedTuple):
    """A tensor that a kernel reads or writes."""

    start: Pointer
    spec: Spec


def lane_step(offset: Index, lane: str) -> int | None:
    """Return how far apart in memory neighbouring lanes are, or None if that varies."""
    if any(isinstance(atom, Digit) and lane in atom.base.counters for atom, _ in offset.terms):
        return None
    return sum(factor for atom, factor in offset.terms if isinstance(atom, Counter) and atom.name == lane)


def is_run(offset: Index, lane: str) -> bool:
    """Return whether the lanes are neighbours in memory."""
    return lane_step(offset, lane) == 1


class Point:
    """The values at some setting of the counters. The lanes run along the counter `lane`; one not set counts as 0."""

    def __init__(self, b: Builder, inputs: Sequence[Memory], depends: Dependence, lane: str) -> None:
        self.b, self.inputs, self.depends, self.lane, self.lanes = b, inputs, depends, lane, 1
        self.down: str | None = None  # The counter to prefetch along, where a tile has only a short part of each row.
        self.counters: dict[str, Value] = {}
        self.values: dict[Expr, Value] = {}

    def within(self, counters: dict[str, Value], lanes: int | None = None) -> Point:
        """Return the point inside a loop. What is known here is not computed again there."""
        inner = Point(self.b, self.inputs, self.depends, self.lane)
        inner.counters, inner.values, inner.lanes = self.counters | counters, dict(self.values), lanes or self.lanes
        inner.down = self.down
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
        if node.op == "index":
            return self.b.convert(self._index(node.value), I32)
        if node.op == "result":
            self._loop(node.args[0])
            return self.values[node]
        operands = [self.values[operand] for operand in node.args]
        if node.op == "load":
            return self.load(self.inputs[node.value.slot], node.value.offset, *operands)
        if node.op == "gather":
            start, spec = self.inputs[node.value.slot]
            return primitives.from_memory(self._gather(start, *operands), spec.dtype)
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

    def _parts(self, index: Index) -> tuple[Value, Value | None]:
        """Return an index as a scalar, and a vector of int32 to add to it if the lanes differ."""
        b = self.b
        scalar, vectors = b.constant(I64, index.constant), []
        for atom, factor in index.terms:
            if isinstance(atom, Digit):
                term = self._digit(atom)
            elif atom.name in self.counters:
                term = self.counters[atom.name]
                if atom.name == self.lane and self.lanes > 1:
                    vectors.append(b.constants(I32, [n * factor for n in range(self.lanes)]))
            else:
                continue
            term = term if factor == 1 else term * factor
            if term.type.lanes > 1:
                vectors.append(term)
            else:
                scalar = term if scalar.name == "0" else scalar + term
        return scalar, sum(vectors[1:], vectors[0]) if vectors else None

    def _index(self, index: Index) -> Value:
        scalar, vector = self._parts(index)
        return scalar if vector is None else vector + self.b.convert(scalar, I32)

    def _digit(self, digit: Digit) -> Value:
        value, sign = self._index(digit.base), "s" if digit.base.low < 0 else "u"
        value = self.b.binary(f"{sign}div", value, digit.divisor) if digit.divisor > 1 else value
        return self.b.binary(f"{sign}rem", value, digit.modulus) if digit.modulus else value

    def _is_run(self, offset: Index, packed: bool) -> bool:
        """Return whether the lanes are neighbours in memory and, if they are bits, fill whole bytes."""
        if not is_run(offset, self.lane):
            return False
        others = (self.lanes, offset.constant, *(factor for atom, factor in offset.terms if atom[0] != self.lane))
        return not packed or all(number % 8 == 0 for number in others)

    def _streamed(self, memory: Memory, first: Value, offset: Index) -> Pointer:
        """Return the address of a run, with what follows it on its way into the cache."""
        address = memory.start + first
        if self.down is not None:
            if pitch := lane_step(offset, self.down):
                self.b.prefetch(address + AHEAD_ROWS * pitch)
        elif memory.spec.nbytes > STREAMED_BYTES:
            backwards = bool(offset.terms) and offset.terms[0][1] < 0  # The outermost loop decides.
            self.b.prefetch(address + (-AHEAD_BYTES if backwards else AHEAD_BYTES) // memory.spec.dtype.itemsize)
        return address

    def load(self, memory: Memory, offset: Index, valid: Value | None = None) -> Value:
        """Return each lane's element, or anything at all where `valid` is false."""
        b, (start, spec), packed = self.b, memory, memory.spec.bits
        if self._is_run(offset, packed) and spec.span >= self.lanes:
            first = self._parts(offset)[0]
            if valid is None or valid.type.lanes == 1:
                first = first if valid is None else b.select(valid, first, 0)
                if not packed:
                    return primitives.from_memory(b.load(self._streamed(memory, first, offset), self.lanes), spec.dtype)
                word = b.emit(Type("i", self.lanes), f"load i{self.lanes}, {start + (first >> 3)}, align 1")
                return b.emit(I1.vector(self.lanes), f"bitcast {word} to {I1.vector(self.lanes)}")
            if not packed:
                return primitives.from_memory(b.load(start + first, self.lanes, valid), spec.dtype)
        step = lane_step(offset, self.lane)
        if step and abs(step) <= LONGEST_STEP and valid is None and not packed and self.lanes > 1:
            return primitives.from_memory(self._load_strided(memory, offset, step), spec.dtype)
        at = self._index(offset)
        at = at if valid is None else b.select(valid, at, 0)
        if packed:
            return ~((self._gather(start, at >> 3) >> b.convert(at & 7, I8)) & 1).equals(0)
        return primitives.from_memory(self._gather(start, at), spec.dtype)

    def _load_strided(self, memory: Memory, offset: Index, step: int) -> Value:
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

    def _gather(self, start: Pointer, at: Value) -> Value:
        b, type = self.b, start.element.vector(at.type.lanes)
        if type.lanes < FEWEST_GATHERED or type.lanes & (type.lanes - 1):
            return b.pack([b.load(start + b.lane(at, n)) for n in range(type.lanes)])
        return b.gather(start, at)

    def store(self, memory: Memory, offset: Index, value: Value) -> None:
        b, (start, spec) = self.b, memory
        if spec.bits:
            assert self._is_run(offset, packed=True)
            word = b.emit(Type("i", self.lanes), f"bitcast {value} to i{self.lanes}")
            b.do(f"store {word}, {start + (self._parts(offset)[0] >> 3)}, align 1")
        elif self._is_run(offset, packed=False):
            b.store(self._streamed(memory, self._parts(offset)[0], offset), primitives.to_memory(value, spec.dtype))
        else:
            raw, at = primitives.to_memory(value, spec.dtype), self._index(offset)
            for n in range(self.lanes):
                b.store(start + b.lane(at, n), b.lane(raw, n))
