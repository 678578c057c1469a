"""Expressions as CUDA statements. A value that differs between lanes is an array; any other is computed once."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from minidl.codegen.dependence import Dependence, unknown_nodes
from minidl.codegen.index import ZERO, Atom, Counter, Index
from minidl.devices.gpu.nests import sizes
from minidl.devices.gpu.sources import c_type
from minidl.ir import expr
from minidl.ir.dtypes import FLOATS, DType
from minidl.ir.expr import Expr

LANE, SHIFT = "l", "shift"  # the names of two counters


def indented(header: str, lines: Sequence[str]) -> list[str]:
    return [f"{header} {{", *(f"  {line}" for line in lines), "}"]


def _atom(atom: Atom) -> str:
    if isinstance(atom, Counter):
        return atom.name
    base = f"u32({c_index(atom.base)})" if atom.base.low >= 0 else f"({c_index(atom.base)})"  # Unsigned is quicker.
    quotient = f"{base} / {sizes.divisor(atom.divisor)}" if atom.divisor > 1 else base
    return f"int({quotient} % {sizes.divisor(atom.modulus)})" if atom.modulus else f"int({quotient})"


def c_index(index: Index) -> str:
    terms = [_atom(atom) + ("" if factor == 1 else f" * {sizes.size(factor)}") for atom, factor in index.terms]
    return " + ".join([*terms, sizes.size(index.constant)] if index.constant or not terms else terms)


def _literal(constant: Expr) -> str:
    value, name = expr.constant_value(constant), c_type(constant.dtype)
    if math.isfinite(value):
        is_wide = constant.dtype not in FLOATS and abs(value) >= 2**31
        text = repr(value) if constant.dtype in FLOATS else f"{int(value) % 2**64}ull" if is_wide else str(int(value))
        return f"{name}({text})" if expr.is_trivial(constant) else sizes.constant(name, text)
    bits = "0x7fc00000u" if math.isnan(value) else "0x7f800000u" if value > 0 else "0xff800000u"
    return f"{name}(reinterpret<f32>({bits}))"


@functools.lru_cache(maxsize=2**12)
def first_lane(offset: Index, lanes: int, aligned: Index = ZERO) -> Index | None:
    """Return the offset of lane 0, if the lanes are neighbours in memory and start on a multiple of their number.

    `aligned` is known to be such a multiple.
    """
    base = offset - Index.counting(LANE, lanes)
    rest = base - aligned
    is_aligned = all(factor % lanes == 0 for factor in (rest.constant, *(factor for _, factor in rest.terms)))
    return base if is_aligned and LANE not in base.counters else None


class Block:
    """The statements of one C scope. Values named in an enclosing scope are not computed again.

    `aligned` is an offset that is a multiple of `lanes`. Where it is not ZERO rows are shifted, and loads must keep to
    the lanes that are `live`.
    """

    def __init__(self, dependence: Dependence, lanes: int, aligned: Index, outer: Block | None = None) -> None:
        self.dependence, self.lanes, self.aligned = dependence, lanes, aligned
        self.lines: list[str] = []
        self.names: dict[Expr, str] = dict(outer.names) if outer else {}
        self._numbers: itertools.count[int] = outer._numbers if outer else itertools.count()

    def inner(self) -> Block:
        return Block(self.dependence, self.lanes, self.aligned, self)

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def varies(self, node: Expr) -> bool:
        return LANE in self.dependence[node]

    def _vector_offset(self, load: Expr) -> Index | None:
        """Return where one access finds the elements of all lanes, unless each lane must fetch its own."""
        return None if any(map(self.varies, load.args)) else first_lane(load.value.offset, self.lanes, self.aligned)

    def packs_of(self, load: Expr) -> tuple[int, int]:
        """Return how many accesses a load takes for all lanes, and how many elements each fetches."""
        if not self.varies(load):
            return 1, 1
        return (self.lanes, 1) if self._vector_offset(load) is None else (1, self.lanes)

    def pack_declaration(self, load: Expr, name: str) -> str:
        packs, count = self.packs_of(load)
        return f"Pack<{c_type(load.value.dtype)}, {count}> {name}{'[LANES]' if packs > 1 else ''}"

    def fetch(self, load: Expr, name: str) -> str:
        """Load into what `pack_declaration` has declared, and return C for the current lane's element."""
        packs, count = self.packs_of(load)
        offset = self._vector_offset(load) if count > 1 else load.value.offset
        assert offset is not None
        pack, source = f"{name}[{LANE}]" if packs > 1 else name, f"in{load.value.slot} + ({c_index(offset)})"
        conditions = [self.value(condition) for condition in load.args]
        is_shifted = self.aligned != ZERO
        if is_shifted and packs > 1:
            conditions.append(f"live.has({LANE})")
        valid = " && ".join(conditions)
        if is_shifted and count > 1:
            call = f"load_live({valid or 'true'}, {source}, live)"
        else:
            call = f"load_if({valid}, {source})" if valid else f"load({source})"
        self.lines.append(f"{f'EACH({LANE}, LANES) ' if packs > 1 else ''}{pack}.{call};")
        return f"{pack}[{LANE if count > 1 else 0}]"

    def prefetch(self, load: Expr) -> list[str]:
        """Return the statement that starts to bring a load into the L2 cache, if it is one unconditional vector."""
        offset = None if load.args or not self.varies(load) else self._vector_offset(load)
        return [] if offset is None else [f"prefetch(in{load.value.slot} + ({c_index(offset)}));"]

    def value(self, root: Expr) -> str:
        """Return C for the expression's value in the current lane, after any statements that it needs."""
        for node in unknown_nodes(root, self.names, opaque="loop"):
            self.names[node] = self._define(node)
        return self.names[root]

    def array(self, node: Expr) -> str:
        """Return the name of a new array with the value of every lane."""
        text = self.value(node)
        return self.declare(node.dtype, self.fresh("v"), text)

    def declare(self, dtype: DType, name: str, text: str, lanes: int | str = "LANES") -> str:
        """Declare an array that holds the value of `text` in each lane, and return its name."""
        self.lines.append(f"{c_type(dtype)} {name}[{lanes}]; EACH({LANE}, {lanes}) {name}[{LANE}] = {text};")
        return name

    def _define(self, node: Expr) -> str:
        if node.op == "const":
            return _literal(node)
        if node.op == "loop":
            return self._loop(node)
        if node.op == "result":
            return f"{self.names[node.args[0]]}_{node.value}[{LANE}]"
        if node.op == "load":
            pack = self.fresh("p")
            self.lines.append(f"{self.pack_declaration(node, pack)};")
            return self.fetch(node, pack)
        text, name = self._formula(node), self.fresh("v")
        if self.varies(node):
            return f"{self.declare(node.dtype, name, text)}[{LANE}]"
        self.lines.append(f"const {c_type(node.dtype)} {name} = {text};")
        return name

    def _formula(self, node: Expr) -> str:
        operands = [self.names[operand] for operand in node.args]
        if node.op == "index":
            return c_index(node.value)
        if node.op == "gather":
            return f"load_one(in{node.value.slot} + {operands[0]})"
        if expr.rounds(node):
            return f"op::rounded<{c_type(node.value)}>({operands[0]})"
        if node.op == "cast":
            return f"{c_type(node.dtype)}({operands[0]})"
        if node.op in ("exp", "sigmoid") and node.args[0].op == "multiply" and node.args[0].args[1].op == "const":
            operands = [self.value(factor) for factor in node.args[0].args]  # The constant joins the function's own.
        return f"op::{node.op}({', '.join(operands)})"

    def _loop(self, loop: Expr) -> str:
        (counter, iterations), name, count = loop.value, self.fresh("c"), len(loop.args) // 2
        for node in expr.walk(loop.args):
            if counter not in self.dependence[node]:
                self.value(node)
        body = self.inner()
        for position, first in enumerate(loop.args[:count]):
            carried = self.declare(first.dtype, f"{name}_{position}", self.names[first])
            body.names[Expr("carry", (), first.dtype, (counter, position))] = f"{carried}[{LANE}]"
        following = [body.array(value) for value in loop.args[count:]]
        for position, array in enumerate(following):
            body.lines.append(f"EACH({LANE}, LANES) {name}_{position}[{LANE}] = {array}[{LANE}];")
        self.lines += indented(f"for (int {counter} = 0; {counter} < {iterations}; ++{counter})", body.lines)
        return name
