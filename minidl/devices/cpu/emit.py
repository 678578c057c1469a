"""A nest's expressions as LLVM IR. A value that differs between lanes is a vector; any other is a scalar."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from minidl.codegen.index import Counter, Digit, Index
from minidl.devices.cpu import primitives
from minidl.devices.cpu.builder import I1, I8, I32, I64, Builder, Pointer, Type, Value
from minidl.ir import expr
from minidl.ir.expr import Expr
from minidl.ir.spec import Spec

STREAMED_BYTES = 2**20  # a larger tensor is not in a core's own cache
AHEAD_BYTES = 2048  # the processor's own prefetcher stops at the end of each page
FEWEST_GATHERED = 5  # lanes: fewer are quicker loaded one by one


class Memory(NamedTuple):
    start: Pointer
    spec: Spec


def dependence(roots: Iterable[Expr], names: Collection[str], lane: str) -> dict[Expr, frozenset[str]]:
    """Which counters each node changes with, operands first. Those of a nest's own loops count only if named."""
    found: dict[Expr, frozenset[str]] = {}
    nodes = list(expr.walk(roots))
    live = {*names, *(node.value.name for node in nodes if node.op == "loop")}
    for node in nodes:
        counters = frozenset[str]().union(*(found[operand] for operand in node.args))
        if node.op in ("index", "load"):
            counters |= (node.value if node.op == "index" else node.value.offset).counters & live
        elif node.op == "carry":
            counters = frozenset({node.value[0], lane})
        elif node.op == "loop":
            counters = counters - {node.value.name} | {lane}
        found[node] = counters
    return found


class Point:
    """The values at some setting of the counters. The lanes run along the counter `lane`; one not set counts as 0."""

    def __init__(self, b: Builder, inputs: Sequence[Memory], depends: dict[Expr, frozenset[str]], lane: str) -> None:
        self.b, self.inputs, self.depends, self.lane, self.lanes = b, inputs, depends, lane, 1
        self.counters: dict[str, Value] = {}
        self.values: dict[Expr, Value] = {}

    def within(self, counters: dict[str, Value], lanes: int | None = None) -> Point:
        """Inside a loop. What is known here is not computed again."""
        inner = Point(self.b, self.inputs, self.depends, self.lane)
        inner.counters, inner.values, inner.lanes = self.counters | counters, dict(self.values), lanes or self.lanes
        return inner

    def hoist(self) -> Point:
        """Compute whatever the counters set so far decide."""
        for node, counters in self.depends.items():
            if counters <= self.counters.keys():
                self.value(node)
        return self

    def value(self, root: Expr) -> Value:
        pending = [root]
        while pending:
            node = pending[-1]
            operands = () if node.op == "result" or node in self.values else node.args
            if missing := [operand for operand in operands if operand not in self.values]:
                pending += reversed(missing)
            elif pending.pop() not in self.values:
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
            return self._load(self.inputs[node.value.slot], node.value.offset, *operands)
        if node.op == "gather":
            start, spec = self.inputs[node.value.slot]
            return primitives.from_memory(self._gather(start, *operands), spec.dtype)
        if node.op == "cast":
            return primitives.cast(operands[0], node.args[0].dtype, node.value)
        return primitives.primitive(node.op, node.args[-1].dtype, *operands)

    def _loop(self, loop: Expr) -> None:
        (counter, turns), count = loop.value, len(loop.args) // 2
        for node in expr.walk(loop.args):
            if counter not in self.depends[node] and node.op != "loop":
                self.value(node)
        with self.b.loop("turns", 0, turns, carried=[self.vector(first) for first in loop.args[:count]]) as turn:
            body = self.within({counter: turn.index})
            for position, carried in enumerate(turn.carried):
                body.values[Expr("carry", (), loop.args[position].dtype, (counter, position))] = carried
            turn.carried = [body.vector(following) for following in loop.args[count:]]
        for position, carried in enumerate(turn.carried):
            self.values[Expr("result", (loop,), loop.args[position].dtype, position)] = carried

    # Addresses

    def _parts(self, index: Index) -> tuple[Value, Value | None]:
        """A scalar, and a vector of int32 to add to it if the lanes differ."""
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
        """Whether the lanes are neighbours in memory and, if they are bits, fill whole bytes."""
        along = [(a, f) for a, f in offset.terms if self.lane in (a.base.counters if isinstance(a, Digit) else a[:1])]
        if len(along) != 1 or not isinstance(along[0][0], Counter) or along[0][1] != 1:
            return False
        others = (self.lanes, offset.constant, *(f for atom, f in offset.terms if atom != along[0][0]))
        return not packed or all(number % 8 == 0 for number in others)

    def _streamed(self, memory: Memory, first: Value) -> Pointer:
        """The address of a run, with what follows it on its way into the cache."""
        address = memory.start + first
        if memory.spec.nbytes > STREAMED_BYTES:
            self.b.prefetch(address + AHEAD_BYTES // memory.spec.dtype.itemsize)
        return address

    def _load(self, memory: Memory, offset: Index, valid: Value | None = None) -> Value:
        b, (start, spec), packed = self.b, memory, memory.spec.bits
        if self._is_run(offset, packed) and spec.size >= self.lanes:
            first = self._parts(offset)[0]
            if valid is None or valid.type.lanes == 1:
                first = first if valid is None else b.select(valid, first, 0)  # where it is invalid, anything will do
                if not packed:
                    return primitives.from_memory(b.load(self._streamed(memory, first), self.lanes), spec.dtype)
                word = b.emit(Type("i", self.lanes), f"load i{self.lanes}, {start + (first >> 3)}, align 1")
                return b.emit(I1.vector(self.lanes), f"bitcast {word} to {I1.vector(self.lanes)}")
            if not packed:
                return primitives.from_memory(b.load(start + first, self.lanes, valid), spec.dtype)
        at = self._index(offset)
        at = at if valid is None else b.select(valid, at, 0)
        if packed:
            return ~((self._gather(start, at >> 3) >> b.convert(at & 7, I8)) & 1).equals(0)
        return primitives.from_memory(self._gather(start, at), spec.dtype)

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
            b.store(self._streamed(memory, self._parts(offset)[0]), primitives.to_memory(value, spec.dtype))
        else:
            raw, at = primitives.to_memory(value, spec.dtype), self._index(offset)
            for n in range(self.lanes):
                b.store(start + b.lane(at, n), b.lane(raw, n))
