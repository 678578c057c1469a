"""Typed values of LLVM IR, and the instructions on them. Text is several times quicker to write than llvmlite's IR."""

from __future__ import annotations

import functools
import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from minidl.devices.cpu.isa import Isa


class Type(NamedTuple):
    """A scalar, or a vector of `lanes` of them."""

    kind: str  # "f" for floats, "i" for integers
    bits: int
    lanes: int = 1

    @functools.cache  # noqa: B019 - there are few types
    def __str__(self) -> str:
        name = {16: "half", 32: "float", 64: "double"}[self.bits] if self.kind == "f" else f"i{self.bits}"
        return name if self.lanes == 1 else f"<{self.lanes} x {name}>"

    def vector(self, lanes: int) -> Type:
        return Type(self.kind, self.bits, lanes)

    @property
    def mangled(self) -> str:
        return f"{f'v{self.lanes}' if self.lanes > 1 else ''}{self.kind}{self.bits}"


I1, I8, I16, I32, I64 = (Type("i", bits) for bits in (1, 8, 16, 32, 64))
F32, F64 = Type("f", 32), Type("f", 64)


@dataclass(slots=True, eq=False)
class Value:
    """A number or a vector. Operators emit instructions; integers are signed, and `//` and `%` round towards zero."""

    builder: Function
    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while the kernel is built. Use Builder.when or Builder.select.")

    # fmt: off
    def __add__(self, other: Operand) -> Value: return self.builder.binary("add", self, other)
    def __radd__(self, other: Operand) -> Value: return self.builder.binary("add", self, other)
    def __sub__(self, other: Operand) -> Value: return self.builder.binary("sub", self, other)
    def __rsub__(self, other: Operand) -> Value: return self.builder.binary("sub", other, self)
    def __mul__(self, other: Operand) -> Value: return self.builder.binary("mul", self, other)
    def __rmul__(self, other: Operand) -> Value: return self.builder.binary("mul", self, other)
    def __truediv__(self, other: Operand) -> Value: return self.builder.binary("div", self, other)
    def __rtruediv__(self, other: Operand) -> Value: return self.builder.binary("div", other, self)
    def __floordiv__(self, other: Operand) -> Value: return self.builder.binary("sdiv", self, other)
    def __mod__(self, other: Operand) -> Value: return self.builder.binary("srem", self, other)
    def __and__(self, other: Operand) -> Value: return self.builder.binary("and", self, other)
    def __or__(self, other: Operand) -> Value: return self.builder.binary("or", self, other)
    def __xor__(self, other: Operand) -> Value: return self.builder.binary("xor", self, other)
    def __lshift__(self, other: Operand) -> Value: return self.builder.binary("shl", self, other)
    def __rshift__(self, other: Operand) -> Value: return self.builder.binary("ashr", self, other)
    def __invert__(self) -> Value: return self ^ -1
    def __neg__(self) -> Value: return -0.0 - self  # The zero's sign matters only to floats.
    def __lt__(self, other: Operand) -> Value: return self.builder.compare("lt", self, other)
    def __le__(self, other: Operand) -> Value: return self.builder.compare("le", self, other)
    def __gt__(self, other: Operand) -> Value: return self.builder.compare("gt", self, other)
    def __ge__(self, other: Operand) -> Value: return self.builder.compare("ge", self, other)
    def equals(self, other: Operand) -> Value: return self.builder.compare("eq", self, other)
    # fmt: on


Operand = Value | float
Index = Value | int  # An integer that may be known while the kernel is written.


@dataclass(slots=True)
class Loop:
    """A loop's index, and the values that it carries.

    Inside the loop, read `carried` and assign it the next iteration's values. After the loop it holds the last ones.
    """

    index: Value
    carried: list[Value]


class Function:
    """The instructions of one function: its arithmetic and its control flow. `Builder` adds arguments and memory."""

    def __init__(self, isa: Isa) -> None:
        self.isa = isa
        self._lines: list[str] = []
        self._declarations: dict[str, None] = {}
        self._block, self._count = "entry", 0

    def emit(self, type: Type, instruction: str) -> Value:
        """Add an instruction that has a result, and return that."""
        self._count += 1
        self._lines.append(f"%v{self._count} = {instruction}")
        return Value(self, type, f"%v{self._count}")

    def do(self, instruction: str) -> None:
        """Add an instruction that has no result."""
        self._lines.append(instruction)

    def call(self, function: str, result: Type | None, *operands: object) -> Value:
        """Call a function by its name. An operand that is not a Value is a pointer."""
        types = ", ".join(str(x.type) if isinstance(x, Value) else "ptr" for x in operands)
        self._declarations[f"declare {result or 'void'} @{function}({types})"] = None
        instruction = f"call {result or 'void'} @{function}({', '.join(map(str, operands))})"
        if result is not None:
            return self.emit(result, instruction)
        self.do(instruction)
        return Value(self, I1, "poison")

    def intrinsic(self, name: str, *operands: Value) -> Value:
        """Call an intrinsic whose result has its first operand's type, such as "sqrt", "fabs" or "smin"."""
        return self.call(f"llvm.{name}.{operands[0].type.mangled}", operands[0].type, *operands)

    # Values

    def constant(self, type: Type, number: float) -> Value:
        literal = _literal(type, number)
        return Value(self, type, literal if type.lanes == 1 else f"splat ({type.vector(1)} {literal})")

    def constants(self, element: Type, numbers: Sequence[float]) -> Value:
        if len(numbers) == 1:
            return self.constant(element, numbers[0])
        literals = ", ".join(f"{element} {_literal(element, number)}" for number in numbers)
        return Value(self, element.vector(len(numbers)), f"<{literals}>")

    def splat(self, value: Value, lanes: int) -> Value:
        if value.type.lanes == lanes:
            return value
        assert value.type.lanes == 1, f"{value.type} where {lanes} lanes were expected"
        type = value.type.vector(lanes)
        first = self.emit(type, f"insertelement {type} poison, {value}, i32 0")
        return self.emit(type, f"shufflevector {first}, {type} poison, <{lanes} x i32> zeroinitializer")

    def shuffle(self, a: Value, b: Value, lanes: Sequence[int]) -> Value:
        """Return the chosen lanes of `a` followed by `b`."""
        if len(lanes) == 1:
            return self.lane((a, b)[lanes[0] // a.type.lanes], lanes[0] % a.type.lanes)
        return self.emit(a.type.vector(len(lanes)), f"shufflevector {a}, {b}, {self.constants(I32, lanes)}")

    def concatenated(self, vectors: Sequence[Value]) -> Value:
        """Return one vector that begins with the lanes of several of one type."""
        while len(vectors) > 1:
            pairs = itertools.zip_longest(vectors[::2], vectors[1::2], fillvalue=vectors[-1])
            vectors = [self.shuffle(a, b, range(2 * a.type.lanes)) for a, b in pairs]
        return vectors[0]

    def lane(self, value: Value, lane: int) -> Value:
        if value.type.lanes == 1:
            return value
        return self.emit(value.type.vector(1), f"extractelement {value}, i32 {lane}")

    def as_bits(self, mask: Value) -> Value:
        """Return a vector of bools as one integer, with a bit for each lane."""
        return self.emit(Type("i", mask.type.lanes), f"bitcast {mask} to i{mask.type.lanes}")

    def any(self, mask: Value) -> Value:
        return ~self.as_bits(mask).equals(0)

    def pack(self, scalars: Sequence[Value]) -> Value:
        packed = Value(self, scalars[0].type.vector(len(scalars)), "poison")
        for lane, scalar in enumerate(scalars if len(scalars) > 1 else ()):
            packed = self.emit(packed.type, f"insertelement {packed}, {scalar}, i32 {lane}")
        return packed if len(scalars) > 1 else scalars[0]

    def total(self, value: Value) -> Value:
        """Return the sum of the lanes, added by halves."""
        while (half := value.type.lanes // 2) > 0:
            value = self.shuffle(value, value, range(half)) + self.shuffle(value, value, range(half, 2 * half))
        return value

    def cast(self, instruction: str, value: Value, element: Type) -> Value:
        """Apply an LLVM conversion, such as "zext" or "bitcast", to each lane."""
        type = element.vector(value.type.lanes)
        return value if type == value.type else self.emit(type, f"{instruction} {value} to {type}")

    def convert(self, value: Value, element: Type) -> Value:
        """Return the same number in another type. Integers are signed, but a bool is 0 or 1."""
        wider, kinds, boolean = element.bits > value.type.bits, value.type.kind + element.kind, value.type.bits == 1
        instructions = {
            "ii": ("zext" if boolean else "sext") if wider else "trunc",
            "ff": "fpext" if wider else "fptrunc",
            "if": "uitofp" if boolean else "sitofp",
            "fi": "fptosi",
        }
        return self.cast(instructions[kinds], value, element)

    def alike(self, *operands: Operand, lanes: int = 1) -> list[Value]:
        """Return the operands in one type. Numbers become constants, and scalars fill the lanes of any vector."""
        types = [x.type for x in operands if isinstance(x, Value)] or [I64]
        if types.count(type := types[0]) == len(types) and lanes <= type.lanes:  # They mostly have one type.
            return [x if isinstance(x, Value) else self.constant(type, x) for x in operands]
        type = types[0].vector(max(lanes, *(t.lanes for t in types)))
        assert all(t[:2] == type[:2] for t in types), f"operands of types {', '.join(map(str, types))}"
        return [self.splat(x, type.lanes) if isinstance(x, Value) else self.constant(type, x) for x in operands]

    def binary(self, instruction: str, a: Operand, b: Operand) -> Value:
        x, y = self.alike(a, b)
        return self.emit(x.type, f"{'f' * (x.type.kind == 'f')}{instruction} {x}, {y.name}")

    def compare(self, relation: str, a: Operand, b: Operand, unsigned: bool = False) -> Value:
        x, y = self.alike(a, b)
        test = "fcmp o" if x.type.kind == "f" else "icmp " if relation == "eq" else "icmp u" if unsigned else "icmp s"
        return self.emit(I1.vector(x.type.lanes), f"{test}{relation} {x}, {y.name}")

    def select(self, condition: Value, then: Operand, otherwise: Operand) -> Value:
        x, y = self.alike(then, otherwise, lanes=condition.type.lanes)
        return self.emit(x.type, f"select {self.splat(condition, x.type.lanes)}, {x}, {y}")

    def minimum(self, a: Operand, b: Operand) -> Value:
        """Return the smaller, or `a` if either is NaN."""
        return self.select(self.compare("lt", b, a), b, a)

    def maximum(self, a: Operand, b: Operand) -> Value:
        """Return the larger, or `a` if either is NaN."""
        return self.select(self.compare("gt", b, a), b, a)

    def fmuladd(self, a: Operand, b: Operand, c: Operand) -> Value:
        """Return `a * b + c`, in one instruction where the set has one."""
        return self.intrinsic("fmuladd", *self.alike(a, b, c))

    # Control

    def _label(self, name: str) -> str:
        self._count += 1
        return f"{name}.{self._count}"

    def _enter(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._block = label

    def _merge(self, block: str, values: Sequence[Value], other: str, others: Sequence[Value]) -> list[Value]:
        pairs = zip(values, others, strict=True)
        return [self.emit(a.type, f"phi {a.type} [{a.name}, %{block}], [{b.name}, %{other}]") for a, b in pairs]

    @contextmanager
    def loop(
        self, name: str, start: Value | int, stop: Value | int, step: Value | int = 1, carried: Sequence[Value] = ()
    ) -> Iterator[Loop]:
        """Write `for index in range(start, stop, step)`, with a positive step."""
        first, end = self.alike(start, stop)
        before, body, after = self._block, self._label(name), self._label(f"{name}.done")
        self.do(f"br {first < end}, label %{body}, label %{after}")
        self._enter(body)
        entering, line = [first, *carried], len(self._lines)
        phis = [self.emit(value.type, "") for value in entering]
        loop = Loop(phis[0], phis[1:])
        yield loop
        following = self.binary("add nsw", phis[0], step)
        for n, (phi, a, b) in enumerate(zip(phis, entering, [following, *loop.carried], strict=True)):
            self._lines[line + n] += f"phi {phi.type} [{a.name}, %{before}], [{b.name}, %{self._block}]"
        last = self._block
        self.do(f"br {following < end}, label %{body}, label %{after}")
        self._enter(after)
        loop.carried = self._merge(before, carried, last, loop.carried)

    @contextmanager
    def repeat(self, name: str) -> Iterator[list[Value]]:
        """Write code that runs once, and again for as long as the condition that it appends to the list holds."""
        body, after, again = self._label(name), self._label(f"{name}.done"), list[Value]()
        self.do(f"br label %{body}")
        self._enter(body)
        yield again
        self.do(f"br {again[0]}, label %{body}, label %{after}")
        self._enter(after)

    @contextmanager
    def when(self, condition: Value, carried: Sequence[Value] = ()) -> Iterator[list[Value]]:
        """Write code that runs if `condition` holds. It may change the list in place, which then has either values."""
        before, body, after = self._block, self._label("then"), self._label("end")
        self.do(f"br {condition}, label %{body}, label %{after}")
        self._enter(body)
        values = list(carried)
        yield values
        last = self._block
        self.do(f"br label %{after}")
        self._enter(after)
        values[:] = self._merge(before, carried, last, values)


def _literal(type: Type, number: float) -> str:
    if type.kind == "i":
        assert number == int(number), f"{number} as an integer"
        return str(int(number) & 1 if type.bits == 1 else int(number))
    if type.bits == 32 and math.isfinite(number):  # LLVM spells a float as the double that equals it.
        (number,) = struct.unpack("f", struct.pack("f", number))
    return f"0x{struct.pack('>d', number).hex()}"
