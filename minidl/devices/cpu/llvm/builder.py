"""The builder of a kernel: its arguments, its loads and stores, and its positions in arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from minidl.devices.cpu.isa import LINE, Isa
from minidl.devices.cpu.llvm.sizes import Given, Size
from minidl.devices.cpu.llvm.values import I1, I32, I64, Function, Index, Type, Value
from minidl.support.sizes import ceil_div


@dataclass(slots=True, eq=False)
class Pointer:
    """An address of scalars. Adding to it counts in elements, and may leave the buffer as long as nothing is read."""

    builder: Builder
    element: Type
    name: str

    def __str__(self) -> str:
        return f"ptr {self.name}"

    def __add__(self, offset: Index) -> Pointer:
        if isinstance(offset, int) and not offset:
            return self
        index = f"i64 {offset}" if isinstance(offset, int) else offset
        moved = self.builder.emit(I64, f"getelementptr {self.element}, {self}, {index}")
        return Pointer(self.builder, self.element, moved.name)

    def to(self, element: Type) -> Pointer:
        return Pointer(self.builder, element, self.name)

    def as_integer(self) -> Value:
        return self.builder.emit(I64, f"ptrtoint {self} to i64")


class Builder(Function):
    """Builds one kernel, `void kernel(i64 *arguments, i64 task, i64 thread)`."""

    def __init__(self, isa: Isa) -> None:
        super().__init__(isa)
        self.arguments = Pointer(self, I64, "%arguments")
        self.task, self.thread = Value(self, I64, "%task"), Value(self, I64, "%thread")
        self._constants: list[str] = []
        self._entry: list[str] = []
        self._given: dict[Given, Value] = {}
        self._gathers = False

    def source(self, optimised: bool = True) -> str:
        attributes = "#0" if optimised else "#0 noinline optnone"
        head = f"define void @kernel(ptr %arguments, i64 %task, i64 %thread) {attributes} {{\nentry:"
        width = self.isa.vector_bytes * 8  # Without these attributes, LLVM splits 512-bit vectors in two.
        tail = f'attributes #0 = {{ nounwind "min-legal-vector-width"="{width}" "prefer-vector-width"="{width}" }}'
        return "\n".join([*self._constants, *self._declarations, head, *self._entry, *self._lines, "ret void\n}", tail])

    # Arguments

    def integer(self, slot: Index) -> Value:
        return self.load(self.arguments + slot)

    def size(self, size: Size) -> Index:
        """Return a number of a signature. One that is given at launch is loaded once, at the kernel's start."""
        return size if isinstance(size, int) else self.given(size)

    def given(self, number: Given) -> Value:
        if number not in self._given:
            name = f"%given{number.slot}"
            self._entry.append(f"{name}.at = getelementptr i64, ptr %arguments, i64 {number.slot}")
            self._entry.append(f"{name} = load i64, ptr {name}.at")
            self._given[number] = Value(self, I64, name)
        return self._given[number]

    def divided(self, value: Value, divisor: Size, signed: bool = False) -> Value:
        """Return a quotient, rounded towards zero, by one of `Sizes.divisor`. `value` must fit in an int32."""
        if isinstance(divisor, int):
            return self.binary("sdiv" if signed else "udiv", value, divisor) if divisor > 1 else value
        if signed:
            magnitude = self.divided(self.maximum(value, 0 - value), divisor)
            return self.select(value < 0, 0 - magnitude, magnitude)
        factor, shift = (self.given(Given(divisor.slot + n)) for n in (1, 2))
        product = self.cast("zext", value, I64) * (self.splat(factor, value.type.lanes) & (2**32 - 1))
        return self.convert(self.binary("lshr", product, shift), value.type)

    def remainder(self, value: Value, divisor: Size, signed: bool = False) -> Value:
        """Return what `divided` leaves."""
        if isinstance(divisor, int):
            return self.binary("srem" if signed else "urem", value, divisor)
        return value - self.divided(value, divisor, signed) * self.convert(self.given(divisor), value.type)

    def pointer(self, slot: Index, element: Type) -> Pointer:
        return Pointer(self, element, self.emit(I64, f"load ptr, {self.arguments + slot}").name)

    # Memory

    def stack(self, element: Type, count: int) -> Pointer:
        """Return scratch for one task. Keep it small, as a thread's whole stack may have only 512 KiB."""
        name = f"%stack{len(self._entry)}"
        self._entry.append(f"{name} = alloca [{count} x {element}], align 64")
        return Pointer(self, element, name)

    def spilled(self, *vectors: Value) -> Pointer:
        """Store some vectors one after another on the stack, and return their address."""
        type = vectors[0].type
        start = self.stack(type.vector(1), len(vectors) * type.lanes)
        for number, vector in enumerate(vectors):
            self.store(start + number * type.lanes, vector)
        return start

    def _constant(self, element: Type, count: int, contents: str) -> Pointer:
        name = f"@constant{len(self._constants)}"
        self._constants.append(f"{name} = private constant [{count} x {element}] {contents}, align {LINE}")
        return Pointer(self, element, name)

    def table(self, rows: Sequence[Sequence[int]]) -> Callable[[Index], list[Value]]:
        """Store a table of integers with the kernel, and return a function that loads one of its rows."""
        cells, width = [f"i64 {int(cell)}" for row in rows for cell in row], len(rows[0])
        start = self._constant(I64, len(cells), f"[{', '.join(cells)}]")
        return lambda row: [self.load(start + row * width + column) for column in range(width)]

    def address(self, number: Value, element: Type) -> Pointer:
        return Pointer(self, element, self.emit(I64, f"inttoptr {number} to ptr").name)

    def either(self, condition: Value, then: Pointer, otherwise: Pointer) -> Pointer:
        return Pointer(self, then.element, self.emit(I64, f"select {condition}, {then}, {otherwise}").name)

    def load(self, pointer: Pointer, lanes: int = 1, mask: Index | None = None) -> Value:
        """Return `lanes` neighbours. `mask` is a vector of bools, or how many to read. The rest are zero."""
        type, align = pointer.element.vector(lanes), pointer.element.bits // 8
        if (mask := self._mask(mask, lanes)) is None:
            return self.emit(type, f"load {type}, {pointer}, align {align}")
        if lanes == 1:
            with self.when(mask, [self.constant(type, 0)]) as loaded:
                loaded[0] = self.load(pointer)
            return loaded[0]
        operands = (pointer, self.constant(I32, align), mask, self.constant(type, 0))
        return self.call(f"llvm.masked.load.{type.mangled}.p0", type, *operands)

    def store(self, pointer: Pointer, value: Value, mask: Index | None = None) -> None:
        assert value.type.vector(1) == pointer.element, f"{value.type} stored as {pointer.element}"
        align = pointer.element.bits // 8
        if (mask := self._mask(mask, value.type.lanes)) is None:
            self.do(f"store {value}, {pointer}, align {align}")
        elif value.type.lanes == 1:
            with self.when(mask):
                self.store(pointer, value)
        else:
            operands = (value, pointer, self.constant(I32, align), mask)
            self.call(f"llvm.masked.store.{value.type.mangled}.p0", None, *operands)

    def store_uncached(self, pointer: Pointer, value: Value) -> None:
        """Store an aligned vector without first fetching its line. Other threads see it only after a fence."""
        align = value.type.lanes * pointer.element.bits // 8
        self.do(f"store {value}, {pointer}, align {align}, !nontemporal !{{i32 1}}")

    def store_result(self, pointer: Pointer, value: Value, mask: Index | None, is_large: Value | bool) -> None:
        """Store a vector of a result. One that `is_large` would leave the cache unread, so whole lines go past it.

        That saves reading each line from memory first. The atomic operation that ends a task is their fence. A kernel
        that gathers stores as usual, since a gather waits for all such stores to reach memory.
        """
        is_whole = mask is None or (isinstance(mask, int) and mask >= value.type.lanes)
        if is_large is False or self._gathers or not is_whole or value.type.lanes * value.type.bits != 8 * LINE:
            return self.store(pointer, value, mask)
        passes = (pointer.as_integer() & (LINE - 1)).equals(0) & is_large
        with self.when(passes):
            self.store_uncached(pointer, value)
        with self.when(~passes):
            self.store(pointer, value)

    def gather(self, pointer: Pointer, offsets: Value) -> Value:
        """Return a vector with each lane from its own offset."""
        self._gathers = True
        type, lanes = pointer.element.vector(offsets.type.lanes), offsets.type.lanes
        addresses = f"<{lanes} x ptr> {self.emit(I64, f'getelementptr {pointer.element}, {pointer}, {offsets}').name}"
        function = f"{type} @llvm.masked.gather.{type.mangled}.v{lanes}p0"
        self._declarations[f"declare {function}(<{lanes} x ptr>, <{lanes} x i1>, {type})"] = None
        return self.emit(type, f"call {function}({addresses}, {self.constant(I1.vector(lanes), 1)}, {type} poison)")

    def _mask(self, mask: Index | None, lanes: int) -> Value | None:
        if isinstance(mask, int):
            return None if mask >= lanes else self.constants(I1, [lane < mask for lane in range(lanes)])
        if mask is None:
            return None
        return self.splat(mask, lanes) if mask.type.bits == 1 else self.first_lanes(mask, lanes)

    def first_lanes(self, count: Value, lanes: int) -> Value:
        """Return the mask of the lanes below `count`."""
        return self.constants(I32, range(lanes)) < self.convert(count, I32)

    def prefetch(self, pointer: Pointer, soon: bool = True) -> None:
        """Fetch a line into the first-level cache or, unless it is needed `soon`, into the second."""
        self.call("llvm.prefetch.p0", None, pointer, *(self.constant(I32, n) for n in (0, 3 if soon else 2, 1)))

    # Positions

    @contextmanager
    def each(self, count: int) -> Iterator[Index]:
        """Loop over the numbers below `count`. One number takes no loop."""
        if count == 1:
            yield 0
            return
        with self.loop("each", 0, count) as loop:
            yield loop.index

    def blocks(self, count: Index, size: Index) -> Index:
        """Return how many blocks of `size` it takes to hold `count` items."""
        if isinstance(count, int) and isinstance(size, int):
            return ceil_div(count, size)
        return self.binary("udiv", count + (size - 1), size)

    def unravel(self, position: Value, *sizes: Index) -> list[Value]:
        """Return the indices of an array's element, given the sizes of all its axes but the first."""
        indices = []
        for size in reversed(sizes):
            above = self.binary("udiv", position, size)
            indices.append(position - above * size)
            position = above
        return [position, *reversed(indices)]

    def inside(self, index: Value, size: Index) -> Value:
        """Return whether `0 <= index < size`."""
        return self.compare("lt", index, size, unsigned=True)


def ravel(indices: Sequence[Any], sizes: Sequence[int]) -> Any:
    """Return the row-major position of an array's element, given the sizes of all its axes but the first."""
    position = indices[0]
    for index, size in zip(indices[1:], sizes, strict=True):
        position = position * size + index
    return position
