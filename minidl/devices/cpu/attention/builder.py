"""The builder of attention kernels: their arguments, their scratch, and one tile of scores.

A task owns QUERIES queries of one head and meets the keys KEYS at a time. Scores are kept transposed, a row for each
key, so a vector's lanes are queries and a softmax needs no sum across lanes. Lengths and strides are arguments, so one
kernel serves every length.
"""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from minidl.codegen.heads import GRADIENTS, Addresses, Heads
from minidl.devices.cpu.isa import LINE, Isa
from minidl.devices.cpu.llvm.builder import Pointer
from minidl.devices.cpu.llvm.primitives import from_memory, primitive, stored_as, to_memory
from minidl.devices.cpu.llvm.tiles import Count, Matrix, Tile, TileBuilder
from minidl.devices.cpu.llvm.values import F32, F64, I1, I64, Index, Value
from minidl.ir.dtypes import BOOL, FLOAT32, DType, widened
from minidl.support.sizes import round_up

QUERIES = 128  # These repay copying a block of keys.
KEYS = 48  # A multiple of every tile's rows. With heads of 64, a block of keys and its scores fill a first-level cache.
PITCH = QUERIES + 16  # Rows that were a power of two apart would share few sets of the cache.
ROWS_AHEAD = 8  # A head's rows lie far apart, so the processor does not fetch them ahead by itself.
_OPERANDS = ("q", "k", "v", "y", "lse", "dy", *GRADIENTS, "draws")
_NUMBERS = ("queries", "keys", "group", "parts", "scratch", "slabs", "seed", "draw", "scale", "dropout", "kept_scale")


class Signature(NamedTuple):
    """All that a kernel's code depends on."""

    dtype: DType
    width: int
    value_width: int
    axes: int
    is_causal: bool
    has_dropout: bool
    masks: tuple[tuple[DType, bool], ...]  # Each one's type, and whether it differs between queries.

    @staticmethod
    def of(heads: Heads) -> "Signature":
        op, masks = heads.op, tuple((mask.dtype, bool(mask.row)) for mask in heads.masks)
        sizes = heads.width, heads.value_width, len(heads.stack)
        return Signature(heads.dtype, *sizes, op.is_causal, op.dropout_p > 0, masks)

    @property
    def is_masked(self) -> bool:
        return self.is_causal or bool(self.masks)


class Layout:
    """How a kernel's scratch is laid out, in elements. Rows are padded to whole register tiles either way."""

    def __init__(self, isa: Isa, signature: Signature) -> None:
        self.itemsize = widened(signature.dtype).itemsize
        self.tile = Tile(6 if isa.registers < 32 else 8, 2)
        self.panel = self.tile.vectors * isa.lanes(self.itemsize)
        widths = signature.width, signature.value_width
        self.key_row, self.value_row = (round_up(round_up(width, self.tile.rows), self.panel) for width in widths)
        widest = max(self.key_row, self.value_row)
        self.parts = {
            "q": QUERIES * self.key_row,
            "dy": QUERIES * self.value_row,
            "rows": QUERIES * widest,
            "k": KEYS * self.key_row,
            "v": KEYS * self.value_row,
            "q_columns": self.key_row * PITCH,
            "dy_columns": self.value_row * PITCH,
            "sum_columns": widest * PITCH,
        }
        self.parts |= dict.fromkeys(("scores", "d_scores"), KEYS * PITCH)
        self.parts |= dict.fromkeys(("spoilt_queries", "spoilt_keys", "top", "total", "expected", "counts"), QUERIES)
        self.scratch = sum(self.parts.values())

    def slab(self, keys: int) -> int:
        """Return the size of one task's sums of the gradients of a group's keys and values."""
        return (keys + KEYS) * (self.key_row + self.value_row)


def arguments(heads: Heads, at: Addresses, parts: int, slabs: int) -> list[int]:
    """Return a kernel's arguments: the numbers, the sizes of the stack, and each operand's address and strides."""
    p = heads.op.dropout_p
    floats = struct.unpack("3q", struct.pack("3d", heads.op.scale, p, 1 / (1 - p) if p < 1 else 0))
    words = [heads.queries, heads.keys, heads.group, parts, at.free, slabs, *at.draw, *floats, *heads.stack]
    known = heads.operands | {"draws": heads.draws}
    operands = [(at.operands.get(name, 0), known.get(name, heads.draws)) for name in _OPERANDS]
    for address, x in (*operands, *zip(at.masks, heads.masks, strict=True)):
        words += [address, x.row, x.column, *x.stack]
    return words


class Head(NamedTuple):
    """One head's matrix of an operand."""

    base: Pointer
    offset: Value
    row: Value
    column: Value

    def at(self, row: Index) -> Pointer:
        return self.base + self.offset + self.row * row


class AttentionBuilder(TileBuilder):
    def __init__(self, isa: Isa, signature: Signature) -> None:
        self.signature, self.layout = signature, Layout(isa, signature)
        super().__init__(isa, self.layout.itemsize)
        self.numbers = {name: self.integer(slot) for slot, name in enumerate(_NUMBERS)}
        self.queries, self.keys = self.numbers["queries"], self.numbers["keys"]
        self.scale = self.real("scale")
        self.scratch: dict[str, Pointer] = {}
        start = self.address(self.numbers["scratch"], self.element) + self.thread * self.layout.scratch
        for name, size in self.layout.parts.items():
            self.scratch[name], start = start, start + size
        self.head: dict[str, Head] = {}
        self.masks: list[Head] = []

    def real(self, name: str) -> Value:
        return self.convert(self.cast("bitcast", self.numbers[name], F64), self.element)

    def enter_head(self, head: Value) -> None:
        """Point `head` and `masks` at the matrices of the head with this number."""
        signature = self.signature
        _, *indices = self.unravel(head, *(self.integer(len(_NUMBERS) + axis) for axis in range(signature.axes)))

        def matrix(number: int, dtype: DType) -> Head:
            slot = len(_NUMBERS) + signature.axes + number * (3 + signature.axes)
            terms = [index * self.integer(slot + 3 + axis) for axis, index in enumerate(indices)]
            strides = self.integer(slot + 1), self.integer(slot + 2)
            return Head(self.pointer(slot, stored_as(dtype)), sum(terms[1:], terms[0]), *strides)

        types = [widened(signature.dtype) if name == "lse" else signature.dtype for name in _OPERANDS]
        self.head = {name: matrix(n, types[n]) for n, name in enumerate(_OPERANDS)}
        self.masks = [matrix(n, dtype) for n, (dtype, _) in enumerate(signature.masks, len(_OPERANDS))]

    # Memory

    def read(self, start: Pointer, column: int, width: int) -> Value:
        """Return the vector at a column of an operand's row, with zeros beyond its width."""
        if column >= width:
            return self.zero
        return from_memory(self.load(start + column, self.lanes, width - column), self.signature.dtype)

    def write(self, start: Pointer, column: int, width: int, value: Value) -> None:
        self.store(start + column, to_memory(value, self.signature.dtype), width - column)

    def shape_of(self, name: str) -> tuple[int, int]:
        """Return the width of an operand, and that of its rows in the scratch."""
        if name in ("q", "k", "dq", "dk"):
            return self.signature.width, self.layout.key_row
        return self.signature.value_width, self.layout.value_row

    def prefetch_row(self, name: str, row: Value) -> None:
        for column in range(0, self.shape_of(name)[0], LINE // self.signature.dtype.itemsize):
            self.prefetch(self.head[name].at(row) + column)

    def copy_in(self, name: str, target: Pointer, first: Value, count: Value, cleans: bool, spoilt: str = "") -> None:
        """Copy rows of an operand, with zeros past its last. If it `cleans`, what is not finite becomes 0 too.

        The scratch called `spoilt` then has NaN for each row that held such a value, and 0 for the others.
        """
        (width, pitch), length = self.shape_of(name), self.keys if name in ("k", "v") else self.queries
        with self.loop("pack", 0, count) as row:
            source, inside = self.head[name].at(self.minimum(first + row.index, length - 1)), first + row.index < length
            self.prefetch_row(name, first + row.index + ROWS_AHEAD)
            alarm = self.zero
            for column in range(0, pitch, self.lanes):
                value = self.select(inside, self.read(source, column, width), 0)
                if cleans:
                    alarm, value = alarm + (value - value), self.select((value - value).equals(0), value, 0)
                self.store(target + row.index * pitch + column, value)
            if cleans and spoilt:
                self.store(self.scratch[spoilt] + row.index, self.total(alarm))

    def clear_sums(self, pitch: int, queries: Value) -> None:
        with self.loop("clear", 0, pitch) as row:
            self.fill(self.scratch["sum_columns"] + row.index * PITCH, queries, 0)

    def transpose(self, source: Matrix, target: Matrix, rows: Index, columns: Index) -> None:
        with self.loop("down", 0, rows, self.lanes) as row, self.loop("across", 0, columns, self.lanes) as column:
            vector = self.vectors(source.start + row.index * source.row_step + column.index, source.row_step)
            corner = target.start + column.index * target.row_step + row.index
            for n, value in enumerate(self.transposed(list(map(vector, range(self.lanes))))):
                self.store(corner + n * target.row_step, value)

    def rows_of(self, name: str, skipped: Index = 0) -> Matrix:
        """Return a part of the scratch, without its first `skipped` queries."""
        if name not in _OPERANDS:
            return Matrix(self.scratch[name] + skipped, PITCH)
        pitch = self.shape_of(name)[1]
        return Matrix(self.scratch[name] + skipped * pitch, pitch)

    def store_sums(self, name: str, first: Value, count: Value) -> None:
        """Write the transposed sums as rows of an operand."""
        (width, pitch), rows = self.shape_of(name), self.scratch["rows"]
        self.transpose(self.rows_of("sum_columns"), Matrix(rows, pitch), width, count)
        with self.loop("results", 0, count) as row:
            self.prefetch_row(name, first + row.index + ROWS_AHEAD)
            for column in range(0, width, self.lanes):
                value = self.load(rows + row.index * pitch + column, self.lanes)
                self.write(self.head[name].at(first + row.index), column, width, value)

    # Arithmetic

    def times(self, left: Matrix, right: Matrix, result: Matrix, sizes: tuple[Index, Index, Index], adds: bool) -> None:
        """Store or add `left @ right`. `sizes` are (rows, depth, columns), and the result is written in whole tiles."""
        rows, depth = (n if isinstance(n, int) else Count(n) for n in sizes[:2])
        rows = round_up(rows, self.layout.tile.rows) if isinstance(rows, int) else rows
        panels = right._replace(column_step=self.layout.panel)
        self.multiply(self.layout.tile, (rows, depth, sizes[2]), left, panels, result, adds)

    def whole(self, count: Value, multiple: int) -> Value:
        """Return a count, rounded up to a multiple."""
        return (count + (multiple - 1)) // multiple * multiple

    @contextmanager
    def key_blocks(self, first_query: Value, queries: Value) -> Iterator[tuple[Value, Value]]:
        """Loop over the blocks of keys that these queries can see, as (first, count). The count fills whole tiles."""
        visible = self.minimum(self.keys, first_query + queries) if self.signature.is_causal else self.keys
        with self.loop("keys", 0, visible, KEYS) as block:
            keys = self.minimum(self.whole(visible - block.index, self.layout.tile.rows), KEYS)
            with self.when(self._any_allowed(first_query, queries, block.index, keys)):
                yield block.index, keys

    def _any_allowed(self, first_query: Value, queries: Value, first_key: Value, keys: Value) -> Value:
        if not self.masks:
            return self.constant(I1, 1)
        with self.loop("search", 0, keys, carried=[self.constant(I1, 0)]) as key:
            with self.when(~key.carried[0], key.carried) as found:
                with self.loop("lanes", 0, queries, self.lanes, found) as lane:
                    allowed, _ = self.mask_terms(self.query_numbers(first_query + lane.index), first_key + key.index)
                    lane.carried = [lane.carried[0] | self.any(allowed)]
                found[:] = lane.carried
            key.carried = found
        return key.carried[0]

    def blind_queries(self, first_query: Value, first_key: Value) -> Index:
        """Return how many of a block's queries, in whole panels, come before all these keys under a causal mask."""
        if not self.signature.is_causal:
            return 0
        return self.maximum(first_key - first_query, 0) // self.layout.panel * self.layout.panel

    def query_numbers(self, first: Value) -> Value:
        """Return the queries of a vector that starts at one. Lanes past the last repeat it."""
        return self.minimum(self.constants(I64, range(self.lanes)) + first, self.queries - 1)

    def mask_terms(self, queries: Value, key: Value) -> tuple[Value, Value]:
        """Return whether each query may attend to a key, and what the masks add to its score."""
        allowed, added = key < self.keys, self.constant(self.element, 0)
        key = self.minimum(key, self.keys - 1)
        if self.signature.is_causal:
            allowed = allowed & (key <= queries)
        for mask, (dtype, varies) in zip(self.masks, self.signature.masks, strict=True):
            start = mask.at(0) + key * mask.column
            if varies and queries.type.lanes > 1:
                term = from_memory(self.gather(start, queries * mask.row), dtype)
            else:
                term = from_memory(self.load(start + queries * mask.row if varies else start), dtype)
            if dtype == BOOL:
                allowed = allowed & term
            else:
                term = self.convert(term, self.element)
                allowed, added = allowed & ~term.equals(-math.inf), added + term
        return allowed, added

    def score(self, product: Value, allowed: Value, added: Value) -> Value:
        """Return a scaled and masked score. Under a mask an infinite product is NaN, and cannot pass for masked."""
        product = product + (product - product) if self.signature.is_masked else product
        return self.select(allowed, product * self.scale + added, -math.inf)

    def dropped_out(self, values: list[Value], queries: Value, key: Value) -> list[Value]:
        """Return values of these pairs after dropout."""
        if not self.signature.has_dropout:
            return values
        seed, draw = (self.load(self.address(self.numbers[name], I64)) for name in ("seed", "draw"))
        draws = self.head["draws"]
        uniform = primitive("philox", FLOAT32, seed, draw, queries * draws.row + (draws.offset + key))
        stays = uniform >= self.convert(self.cast("bitcast", self.numbers["dropout"], F64), F32)
        return [self.select(stays, value * self.real("kept_scale"), 0) for value in values]
